"""The hardware layer: all that a backend imports, beside `hwrt.bricks` and `hwrt.graph`."""

from hwrt.bricks.accuracy import Accuracy
from hwrt.bricks.layout import View
from hwrt.bricks.reductions import Reduction
from hwrt.bricks.windows import Slide
from hwrt.hardware.allocations import Allocations
from hwrt.hardware.backend import DriverBackend
from hwrt.hardware.background import BackgroundDriver
from hwrt.hardware.changing import ChangingBackend
from hwrt.hardware.claim import Claim
from hwrt.hardware.compile_cache import CompileCache
from hwrt.hardware.driver import NEVER, Driver, Executable, Kernel, run_to_end
from hwrt.hardware.experts.types import SlotDriver, SlotExecutable, SlotLayer
from hwrt.hardware.extra_kernel import ExtraKernel, ReferenceKernel
from hwrt.hardware.hooks import API_VERSION, hookimpl
from hwrt.hardware.host import host_cores, host_memory, host_zeros, processor_name
from hwrt.hardware.limits import Limits, MeasuredDevice
from hwrt.hardware.lowering import (
    DTYPE_CODES,
    MAX_RANK,
    Axis,
    Lowering,
    LoweringTable,
    broadcast_strides,
    contiguous_strides,
    merged_axes,
    rank_refusal,
)
from hwrt.hardware.mapping import Image, MappingDevice, MappingDriver
from hwrt.hardware.policy import PlacementPolicy
from hwrt.hardware.protocols import (
    AsyncHardwareOperation,
    HardwareBackend,
    HardwareDevice,
    HardwareOperation,
    HardwareScheduler,
)
from hwrt.hardware.sharing import SharingDevice, SharingDriver
from hwrt.hardware.splicing import SplicedExecutable
from hwrt.hardware.timeouts import time_limit
from hwrt.hardware.types import (
    DeviceStatus,
    Estimate,
    Feature,
    Forecast,
    HardwareCapabilities,
    HardwareConfig,
    HardwareMetrics,
    HardwareType,
    JobStatus,
    Launch,
    MemoryUsage,
    OperationHandle,
    Placement,
    RouteMarks,
    SchedulerStatistics,
    Survey,
)
from hwrt.hardware.worker import Worker
from hwrt.values import dlpack
from hwrt.values.arrays import pack, split_blocks, widen
from hwrt.values.cache import warn_unwritable
from hwrt.values.digests import digest_of_files
from hwrt.values.dtypes import BLOCK_FORMATS, BUILT_IN_DTYPES, WIDE_DTYPES
from hwrt.values.errors import describe
from hwrt.values.memory import DeviceMemory, MemoryType
from hwrt.values.requirements import OperationRequirements, PerformanceRequirements
from hwrt.values.route_record import RouteCell, mark_routes
from hwrt.values.settings import AnyCase, Names, Section

__all__ = [
    "API_VERSION",
    "BLOCK_FORMATS",
    "BUILT_IN_DTYPES",
    "DTYPE_CODES",
    "MAX_RANK",
    "NEVER",
    "WIDE_DTYPES",
    "Accuracy",
    "Allocations",
    "AnyCase",
    "AsyncHardwareOperation",
    "Axis",
    "BackgroundDriver",
    "ChangingBackend",
    "Claim",
    "CompileCache",
    "DeviceMemory",
    "DeviceStatus",
    "Driver",
    "DriverBackend",
    "Estimate",
    "Executable",
    "ExtraKernel",
    "Feature",
    "Forecast",
    "HardwareBackend",
    "HardwareCapabilities",
    "HardwareConfig",
    "HardwareDevice",
    "HardwareMetrics",
    "HardwareOperation",
    "HardwareScheduler",
    "HardwareType",
    "Image",
    "JobStatus",
    "Kernel",
    "Launch",
    "Limits",
    "Lowering",
    "LoweringTable",
    "MappingDevice",
    "MappingDriver",
    "MeasuredDevice",
    "MemoryType",
    "MemoryUsage",
    "Names",
    "OperationHandle",
    "OperationRequirements",
    "PerformanceRequirements",
    "Placement",
    "PlacementPolicy",
    "Reduction",
    "ReferenceKernel",
    "RouteCell",
    "RouteMarks",
    "SchedulerStatistics",
    "Section",
    "SharingDevice",
    "SharingDriver",
    "Slide",
    "SlotDriver",
    "SlotExecutable",
    "SlotLayer",
    "SplicedExecutable",
    "Survey",
    "View",
    "Worker",
    "broadcast_strides",
    "contiguous_strides",
    "describe",
    "digest_of_files",
    "dlpack",
    "hookimpl",
    "host_cores",
    "host_memory",
    "host_zeros",
    "mark_routes",
    "merged_axes",
    "pack",
    "processor_name",
    "rank_refusal",
    "run_to_end",
    "split_blocks",
    "time_limit",
    "warn_unwritable",
    "widen",
]
