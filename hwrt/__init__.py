"""An async, plugin-based hardware runtime."""

import importlib
from types import ModuleType

from hwrt import bricks, graph, hardware
from hwrt.bricks import Brick, TokenBudget
from hwrt.bricks.sizing import Static
from hwrt.compiler.forecasts import MemoryNeeds
from hwrt.config.model import Config
from hwrt.devices.health import DeviceHealth, Quarantine
from hwrt.hardware import (
    AsyncHardwareOperation,
    Feature,
    HardwareBackend,
    HardwareDevice,
    HardwareOperation,
    HardwareScheduler,
    JobStatus,
    Placement,
)
from hwrt.hardware.discovery import DeviceReport
from hwrt.hardware.experts.types import ExpertLayer, ExpertPass, ExpertStack
from hwrt.hardware.limiter import Limiter
from hwrt.hardware.plugin import Plugin
from hwrt.memory.cache_entry import CacheEntry
from hwrt.memory.expert_cache import ExpertCache
from hwrt.memory.expert_tier import ExpertNeeds
from hwrt.memory.lock import TensorLock
from hwrt.memory.scope import LiveTensor, Scope
from hwrt.runs.attachments import Attachment
from hwrt.runs.result import TokenResult
from hwrt.runs.run import Run, RunHook, RunListener
from hwrt.runtime.job import Job
from hwrt.runtime.program import Program
from hwrt.runtime.runtime import Runtime
from hwrt.runtime.staged import StagedRun
from hwrt.runtime.traced_work import TracedWork
from hwrt.values.arrays import convert
from hwrt.values.direct_io import DirectFile
from hwrt.values.dtypes import Array, DType
from hwrt.values.errors import (
    AssertionFailedError,
    BrickError,
    BrokenReferenceError,
    BudgetExceededError,
    ComputeError,
    ConfigError,
    ContextLengthError,
    DeviceError,
    DeviceHungError,
    DeviceLostError,
    DeviceUnavailableError,
    DoubleFreeError,
    ExpertReadError,
    FileFormatError,
    HandleError,
    HwrtError,
    InvalidInputError,
    JobCancelledError,
    MissingExtraError,
    ModelError,
    OutOfMemoryError,
    QueueFullError,
    RuntimeStateError,
    TensorLostError,
    TraceError,
    UnsupportedError,
    UseAfterFreeError,
    UseAfterResetError,
    UserCodeTimeoutError,
    WrongDeviceError,
)
from hwrt.values.memory import Tensor
from hwrt.values.settings import parse_size
from hwrt.values.spec import Spec
from hwrt.values.version import VERSION as __version__

__all__ = [
    "Array",
    "AssertionFailedError",
    "AsyncHardwareOperation",
    "Attachment",
    "Brick",
    "BrickError",
    "BrokenReferenceError",
    "BudgetExceededError",
    "CacheEntry",
    "ComputeError",
    "Config",
    "ConfigError",
    "ContextLengthError",
    "DType",
    "DeviceError",
    "DeviceHealth",
    "DeviceHungError",
    "DeviceLostError",
    "DeviceReport",
    "DeviceUnavailableError",
    "DirectFile",
    "DoubleFreeError",
    "ExpertCache",
    "ExpertLayer",
    "ExpertNeeds",
    "ExpertPass",
    "ExpertReadError",
    "ExpertStack",
    "Feature",
    "FileFormatError",
    "HandleError",
    "HardwareBackend",
    "HardwareDevice",
    "HardwareOperation",
    "HardwareScheduler",
    "HwrtError",
    "InvalidInputError",
    "Job",
    "JobCancelledError",
    "JobStatus",
    "Limiter",
    "LiveTensor",
    "MemoryNeeds",
    "MissingExtraError",
    "ModelError",
    "OutOfMemoryError",
    "Placement",
    "Plugin",
    "Program",
    "Quarantine",
    "QueueFullError",
    "Run",
    "RunHook",
    "RunListener",
    "Runtime",
    "RuntimeStateError",
    "Scope",
    "Spec",
    "StagedRun",
    "Static",
    "Tensor",
    "TensorLock",
    "TensorLostError",
    "TokenBudget",
    "TokenResult",
    "TraceError",
    "TracedWork",
    "UnsupportedError",
    "UseAfterFreeError",
    "UseAfterResetError",
    "UserCodeTimeoutError",
    "WrongDeviceError",
    "__version__",
    "bricks",
    "convert",
    "graph",
    "hardware",
    "parse_size",
]

_LOADED_ON_ACCESS = ("blocking", "llm", "observe", "onnx", "routes", "serve", "testing")


def __getattr__(name: str) -> ModuleType:
    if name in _LOADED_ON_ACCESS:
        return importlib.import_module(f"hwrt.{name}")
    raise AttributeError(f"module 'hwrt' has no attribute {name!r}")
