"""The runtime and its models without `await`: for scripts, notebooks and threads."""

from hwrt.blocking.models import Generation, Model
from hwrt.blocking.routes import RouteRecorder
from hwrt.blocking.runtime import Job, Program, Runtime, Scope

__all__ = ["Generation", "Job", "Model", "Program", "RouteRecorder", "Runtime", "Scope"]
