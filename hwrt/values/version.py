"""The version of this installation, which is also that of the built-in backends."""

from importlib.metadata import version

VERSION = version("hwrt-runtime")
