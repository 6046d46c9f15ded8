"""The memory of an open driver: checked handles, the quota, and copies."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

from hwrt.hardware.allocations import Allocations
from hwrt.hardware.driver import Driver
from hwrt.hardware.experts.types import SlotDriver
from hwrt.hardware.mapping import Image, MappingDriver
from hwrt.hardware.quota import Quota
from hwrt.hardware.sharing import SharingDriver
from hwrt.hardware.types import Feature, HardwareCapabilities, HardwareConfig
from hwrt.values.arrays import as_plain
from hwrt.values.dtypes import Array
from hwrt.values.errors import HandleError, InvalidInputError, UnsupportedError, require
from hwrt.values.memory import DeviceMemory
from hwrt.values.spec import Spec


class Resource(Protocol):
    """What a handle stands for: a tensor's buffer or a linked graph."""

    def close(self) -> None: ...


@dataclass(slots=True)
class Stored:
    """A tensor's buffer."""

    driver: Driver[Any]
    buffer: Any
    spec: Spec

    @property
    def operand(self) -> Any:
        """What an executable gets for it."""
        return self.buffer

    def read(self) -> Array:
        return self.driver.read(self.buffer)

    def write(self, array: Array, at: int) -> None:
        self.driver.write(self.buffer, array, at)

    def close(self) -> None:
        self.driver.free(self.buffer)


@dataclass(slots=True)
class Counters:
    """A device's totals since it was opened."""

    done: int = 0
    failed: int = 0
    busy_s: float = 0.0
    bytes_moved: int = 0


class DriverMemory:
    """Checks each memory call before the driver sees it, so a driver never meets a dead or misfit buffer.

    Its methods are called on the device's thread, unless they say otherwise.
    """

    def __init__(
        self,
        driver: Driver[Any],
        config: HardwareConfig,
        allocations: Allocations[Resource],
        counters: Counters,
    ) -> None:
        self.driver, self.config, self.allocations, self.counters = driver, config, allocations, counters
        driver.capabilities = driver.complete_capabilities()
        self.capabilities = _capabilities_of(driver)
        self.quota = Quota(driver, config, allocations)
        self._pins = Counter[DeviceMemory]()
        self._deferred: dict[DeviceMemory, Resource] = {}
        """Tensors that were freed while they were pinned."""
        self._is_closed = False

    def close(self) -> None:
        """Release everything and close the driver. Each step runs even if an earlier one fails."""
        if not self._is_closed:
            self._is_closed = True
            with ExitStack() as steps:
                steps.callback(self.driver.close)
                for resource in reversed(self.allocations.clear()):
                    steps.callback(resource.close)

    def allocate(self, spec: Spec) -> DeviceMemory:
        if spec.dtype not in self.driver.capabilities.dtypes:
            raise UnsupportedError(f"{self.config.device_id} cannot hold {spec.dtype}")
        require(spec.ragged is None, f"a tensor cannot be ragged, but {spec} is")
        return self.allocate_bytes(spec)

    def allocate_bytes(self, spec: Spec) -> DeviceMemory:
        self.quota.require(self.driver.footprint(spec))
        return self.store(self.driver.allocate(spec), spec)

    def store(self, buffer: Any, spec: Spec) -> DeviceMemory:
        """Return a new handle for one of the driver's buffers."""
        driver = self.driver
        return self.allocations.add(Stored(driver, buffer, spec), driver.footprint(spec), driver.memory_type)

    def free(self, handle: DeviceMemory) -> None:
        resource = self.allocations.remove(handle)
        if handle in self._pins:
            self._deferred[handle] = resource
        else:
            resource.close()

    @contextmanager
    def pinned(self, handles: Iterable[DeviceMemory]) -> Iterator[None]:
        """Keep these tensors' buffers alive during the block, even if their handles are freed."""
        pins = Counter(handles)
        self._pins += pins
        try:
            yield
        finally:
            self._pins -= pins
            for handle in self._deferred.keys() - self._pins.keys():
                self._deferred.pop(handle).close()

    def write(self, handle: DeviceMemory, array: Array, at: int) -> None:
        stored, array = self.stored(handle), as_plain(array)
        target, source = stored.spec, Spec.of(array)
        require(
            (source.dtype, source.ndim, source.shape[1:]) == (target.dtype, target.ndim, target.shape[1:]),
            f"cannot write {source} into {target}: the dtype and all axes but the first must match",
        )
        rows, room = (source.shape or (1,))[0], (target.shape or (1,))[0]
        require(0 <= at <= room - rows, f"{rows} rows at {at} do not fit {target}")
        if target.ndim == 1:
            require(at % target.dtype.block == 0, f"{at} is inside a block of {target}")
        stored.write(array, at)
        self.counters.bytes_moved += array.nbytes

    def read(self, handle: DeviceMemory) -> Array:
        stored = self.stored(handle)
        self.quota.require(0, passing=stored.spec.nbytes)
        array = stored.read()
        self.counters.bytes_moved += array.nbytes
        return array

    def stored(self, handle: DeviceMemory) -> Stored:
        """Look a tensor up. This only reads the table, so any thread may call it."""
        resource = self.allocations.get(handle)
        if not isinstance(resource, Stored):
            raise HandleError("this handle is a linked graph, not a tensor")
        return resource

    def buffer_for(self, spec: Spec, handle: DeviceMemory) -> Any:
        stored = self.stored(handle)
        if stored.spec != spec:
            raise InvalidInputError(f"the graph needs {spec}, but the tensor is {stored.spec}")
        return stored.operand

    @property
    def sharing(self) -> SharingDriver[Any]:
        if not isinstance(self.driver, SharingDriver):
            raise UnsupportedError(f"{self.config.device_id} shares no memory through DLPack")
        return self.driver

    def import_capsule(self, capsule: Any, copy: bool) -> tuple[DeviceMemory, Spec]:
        buffer, spec = self.sharing.import_capsule(capsule, copy)
        return self.store(buffer, spec), spec

    @property
    def mapping(self) -> MappingDriver[Any]:
        if not isinstance(self.driver, MappingDriver):
            raise UnsupportedError(f"{self.config.device_id} maps no files")
        return self.driver

    def adopt(self, images: Mapping[DeviceMemory, Image]) -> None:
        for handle, image in images.items():
            self.mapping.adopt(self.stored(handle).buffer, image)


def _capabilities_of(driver: Driver[Any]) -> HardwareCapabilities:
    """Add the features that follow from a driver's class, so that all other code reads only `features`."""
    features = set(driver.capabilities.features)
    if type(driver).link is Driver.link:
        features |= {Feature.LOWERS, Feature.PAUSABLE, Feature.TIMED}
    if type(driver).claim is not Driver.claim:
        features.add(Feature.SUBGRAPHS)
    if isinstance(driver, SharingDriver):
        features.add(Feature.DLPACK)
    if isinstance(driver, MappingDriver):
        features.add(Feature.MAPPING)
    if isinstance(driver, SlotDriver):
        features.add(Feature.EXPERT_SLOTS)
    return replace(driver.capabilities, features=frozenset(features))
