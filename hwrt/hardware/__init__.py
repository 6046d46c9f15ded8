"""The hardware layer: all that a backend imports, beside `hwrt.bricks` and `hwrt.graph`."""

from hwrt.hardware.allocations import Allocations
from hwrt.hardware.backend import DriverBackend
from hwrt.hardware.changing import ChangingBackend
from hwrt.hardware.driver import Driver, Executable, Kernel
from hwrt.hardware.extra_kernel import ExtraKernel
from hwrt.hardware.hooks import API_VERSION, hookimpl
from hwrt.hardware.host import host_cores, host_memory, host_zeros, processor_name
from hwrt.hardware.limits import Limits, MeasuredDevice
from hwrt.hardware.mapping import Image, MappingDevice, MappingDriver
from hwrt.hardware.policy import PlacementPolicy
from hwrt.hardware.protocols import (
    AsyncHardwareOperation,
    HardwareBackend,
    HardwareDevice,
    HardwareOperation,
    HardwareScheduler,
)
from hwrt.hardware.records import (
    DeviceStatus,
    Estimate,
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
from hwrt.hardware.sharing import SharingDevice, SharingDriver
from hwrt.hardware.timeouts import time_limit
from hwrt.hardware.worker import Worker
from hwrt.values.memory import DeviceMemory, MemoryType
from hwrt.values.requirements import OperationRequirements, PerformanceRequirements
from hwrt.values.route_record import RouteCell
from hwrt.values.settings import Names, Section

__all__ = [
    "API_VERSION",
    "Allocations",
    "AsyncHardwareOperation",
    "ChangingBackend",
    "DeviceMemory",
    "DeviceStatus",
    "Driver",
    "DriverBackend",
    "Estimate",
    "Executable",
    "ExtraKernel",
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
    "RouteCell",
    "RouteMarks",
    "SchedulerStatistics",
    "Section",
    "SharingDevice",
    "SharingDriver",
    "Survey",
    "Worker",
    "hookimpl",
    "host_cores",
    "host_memory",
    "host_zeros",
    "processor_name",
    "time_limit",
]
