"""Find the OpenCL devices, and drive one."""

import contextlib
from collections.abc import Mapping
from typing import Literal

import numpy as np
import pyopencl as cl

from hwrt import Array, DeviceUnavailableError, DType, Spec
from hwrt.graph import Graph, Node, Value
from hwrt.hardware import (
    DTYPE_CODES,
    Driver,
    Feature,
    HardwareCapabilities,
    HardwareConfig,
    HardwareType,
    MemoryType,
    Section,
)
from hwrt_opencl import lowering
from hwrt_opencl.device import Buffer, Device
from hwrt_opencl.executable import OpenClExecutable
from hwrt_opencl.steps import LANES

_ACCELERATOR = HardwareType("accelerator")


class OpenClOptions(Section):
    """The `[backends.opencl]` table."""

    platform: str = ""
    """Only devices whose platform has this in its name, in any letter case."""
    kind: Literal["any", "gpu", "cpu", "accelerator"] = "any"


class OpenClDriver(Driver[Buffer]):
    """Drives one OpenCL device."""

    hardware_type = HardwareType.GPU
    other_types = (HardwareType.CPU, _ACCELERATOR)
    memory_type = MemoryType.LOCAL
    options = OpenClOptions
    operations = lowering.LOWERINGS.operations

    @classmethod
    def count(cls, options: OpenClOptions) -> int:
        return len(find_devices(options))

    def __init__(self, config: HardwareConfig) -> None:
        super().__init__(config)
        hardware = find_devices(config.options)[config.index]
        dtypes = frozenset(map(DType.of, DTYPE_CODES))
        self.hardware_type = _type_of(hardware)
        self.capabilities = HardwareCapabilities(
            _name_of(hardware),
            dtypes,
            memory_size=hardware.global_mem_size,
            compute_units=hardware.max_compute_units,
            features=frozenset({Feature.CONCURRENT_LINK, Feature.RAGGED, Feature.ROUTES, Feature.TIMED}),
            parameters=lowering.LOWERINGS.parameters,
            exact_weights=dtypes,
        )
        self._device = Device(config.device_id, hardware)

    def supports(self, node: Node) -> str | None:
        return lowering.LOWERINGS.refusal(node)

    def allocate(self, spec: Spec) -> Buffer:
        with self._device.typed_errors():
            return Buffer(self._device.zeros(spec.nbytes), spec)

    def borrow(self, array: Array) -> Buffer:
        with self._device.typed_errors():
            buffer = Buffer(self._device.reserve(array.nbytes), Spec.of(array))
        self.write(buffer, array, 0)
        return buffer

    def free(self, buffer: Buffer) -> None:
        buffer.memory.release()

    def write(self, buffer: Buffer, array: Array, at: int) -> None:
        if array.size:
            offset = buffer.spec.with_rows(at).nbytes if at else 0
            with self._device.typed_errors():
                cl.enqueue_copy(self._device.queue, buffer.memory, _bytes_of(array), dst_offset=offset)

    def read(self, buffer: Buffer) -> Array:
        array = np.empty(buffer.spec.storage_shape, buffer.spec.dtype.storage)
        if array.size:
            with self._device.typed_errors():
                cl.enqueue_copy(self._device.queue, _bytes_of(array), buffer.memory)
        return array

    def link(self, graph: Graph, constants: Mapping[Value, Buffer]) -> OpenClExecutable:
        with self._device.typed_errors():
            return OpenClExecutable(self._device, graph, constants)


def find_devices(options: OpenClOptions) -> list[cl.Device]:
    """Return the usable devices: GPUs first, and otherwise in the drivers' order."""
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise DeviceUnavailableError(
            f"no OpenCL driver was found ({error}). Install your GPU's, or PoCL to use the processor"
        ) from None
    found = []
    for platform in platforms:
        with contextlib.suppress(cl.Error):  # A driver for hardware that is not here.
            found += platform.get_devices()
    objections = {device: _objection(device, options) for device in found}
    usable = [device for device in found if not objections[device]]
    if not usable:
        reasons = [f"{_name_of(device)} {objection}" for device, objection in objections.items()]
        raise DeviceUnavailableError("; ".join(reasons) or "no OpenCL driver here has a device")
    return sorted(usable, key=lambda device: _type_of(device) != HardwareType.GPU)


def _objection(device: cl.Device, options: OpenClOptions) -> str | None:
    checks = {
        "is left out by backends.opencl.platform": options.platform.lower() in device.platform.name.lower(),
        "is left out by backends.opencl.kind": options.kind in ("any", _type_of(device)),
        "is not available": device.available,
        "has no compiler": device.compiler_available,
        "is older than OpenCL 1.2": not device.version.startswith(("OpenCL 1.0", "OpenCL 1.1")),
        "has no 64-bit integers": device.profile == "FULL_PROFILE" or "cles_khr_int64" in device.extensions,
        "is big-endian": device.endian_little,
        f"cannot run groups of {LANES} work-items": device.max_work_group_size >= LANES,
    }
    return next((objection for objection, passes in checks.items() if not passes), None)


def _type_of(device: cl.Device) -> HardwareType:
    if device.type & cl.device_type.CPU:
        return HardwareType.CPU
    return HardwareType.GPU if device.type & cl.device_type.GPU else _ACCELERATOR


def _name_of(device: cl.Device) -> str:
    return f"{device.name.strip()} ({device.platform.name.strip()})"


def _bytes_of(array: Array) -> Array:
    """View an array as bytes. The buffer protocol has no word for bfloat16."""
    return array.reshape(-1).view(np.uint8)
