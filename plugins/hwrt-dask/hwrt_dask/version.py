"""The plugin's version. Clients and workers must have the same one."""

VERSION = "0.1.0"
