"""One GPU: its context, its stream and its kernels. Use it only on the thread that opened it."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hwrt import DeviceUnavailableError
from hwrt_cuda import compiler
from hwrt_cuda.api import bindings, call

LEAST_ARCHITECTURE = 75


class Gpu:
    """An open GPU.

    It uses the primary context, which is the one that PyTorch and CuPy use. `cleanup` closes it.
    """

    def __init__(self, ordinal: int, cache_dir: Path | None, cleanup: ExitStack) -> None:
        self.ordinal, self._cache_dir, self._cleanup = ordinal, cache_dir, cleanup
        self.handle = call("cuDeviceGet", ordinal)
        self.name: str = call("cuDeviceGetName", 256, self.handle).partition(b"\0")[0].decode()
        self.bus_id: str = call("cuDeviceGetPCIBusId", 32, self.handle).partition(b"\0")[0].decode()
        self.architecture = 10 * self.attribute("COMPUTE_CAPABILITY_MAJOR") + self.attribute(
            "COMPUTE_CAPABILITY_MINOR"
        )
        if self.architecture < LEAST_ARCHITECTURE:
            raise DeviceUnavailableError(
                f"{self.name} is sm_{self.architecture}, and CUDA 13 needs sm_{LEAST_ARCHITECTURE} or newer"
            )
        self.multiprocessors = self.attribute("MULTIPROCESSOR_COUNT")
        self.memory_size: int = call("cuDeviceTotalMem", self.handle)

        self._context = call("cuDevicePrimaryCtxRetain", self.handle)
        cleanup.callback(call, "cuDevicePrimaryCtxRelease", self.handle)
        self.use_on_this_thread()
        # Capturing has its own stream, since other libraries add waits to the first at any time.
        self.stream, self._capture_stream = new_stream(cleanup), new_stream(cleanup)
        self._event = new_event(cleanup)
        self._modules: dict[str, Any] = {}
        cleanup.callback(self._unload)

    def use_on_this_thread(self) -> None:
        """Let the calling thread work on streams of its own. Any thread may call this."""
        call("cuCtxSetCurrent", self._context)
        # Else this thread's waits and allocations would break a capture that PyTorch has under way.
        relaxed = bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        call("cuThreadExchangeStreamCaptureMode", relaxed)

    def own(self, destructor: str, handle: Any) -> Any:
        """While the GPU opens: have `handle` destroyed when it closes."""
        self._cleanup.callback(call, destructor, handle)
        return handle

    def attribute(self, name: str) -> int:
        key = getattr(bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", key, self.handle))

    @property
    def bandwidth(self) -> float:
        """Bytes a second, from the memory's clock and bus."""
        return 2e3 * self.attribute("MEMORY_CLOCK_RATE") * self.attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8

    @property
    def throughput(self) -> float:
        """Float32 operations a second, without tensor cores."""
        lanes = 64 if self.architecture in (75, 80) else 128
        return 2e3 * self.attribute("CLOCK_RATE") * lanes * self.multiprocessors

    def wait(self) -> None:
        """Sleep until the stream is empty. A blocking event holds neither a core nor the GIL."""
        call("cuEventRecord", self._event, self.stream)
        call("cuEventSynchronize", self._event)

    def wait_for_all_streams(self) -> bool:
        """Sleep until other libraries' work is done too. That fails while one of them is capturing."""
        (status,) = bindings().cuCtxRecordEvent(self._context, self._event)
        if not status:
            call("cuEventSynchronize", self._event)
        return not status

    def compile(self, families: Iterable[str]) -> dict[str, bytes]:
        """Return the cubins of those families that are not loaded yet. Any thread may call this."""
        missing = sorted(family for family in set(families) if family not in self._modules)
        with ThreadPoolExecutor(thread_name_prefix="hwrt nvrtc") as threads:
            images = threads.map(
                lambda name: compiler.cubin(name, self.architecture, self._cache_dir), missing
            )
            return dict(zip(missing, images, strict=True))

    def load(self, images: Mapping[str, bytes]) -> None:
        """Load what `compile` returned."""
        for family in sorted(images.keys() - self._modules.keys()):
            self._modules[family] = call("cuModuleLoadData", images[family])

    def _unload(self) -> None:
        for module in self._modules.values():
            call("cuModuleUnload", module)

    def function(self, family: str, name: str) -> Any:
        return call("cuModuleGetFunction", self._modules[family], name.encode())

    def record(self, enqueue: Callable[[Any], None]) -> Any:
        """Return the launches of `enqueue(stream)`, as an executable graph.

        It must not allocate, free or wait.
        """
        call(
            "cuStreamBeginCapture",
            self._capture_stream,
            bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
        )
        try:
            enqueue(self._capture_stream)
        except BaseException:
            status, graph = bindings().cuStreamEndCapture(self._capture_stream)
            if not status:
                call("cuGraphDestroy", graph)
            raise
        graph = call("cuStreamEndCapture", self._capture_stream)
        try:
            return call("cuGraphInstantiate", graph, 0)
        finally:
            call("cuGraphDestroy", graph)


def new_stream(cleanup: ExitStack) -> Any:
    stream = call("cuStreamCreate", bindings().CUstream_flags.CU_STREAM_NON_BLOCKING)
    cleanup.callback(call, "cuStreamDestroy", stream)
    return stream


def new_event(cleanup: ExitStack) -> Any:
    """Make an event that a thread sleeps on."""
    flags = bindings().CUevent_flags
    event = call("cuEventCreate", flags.CU_EVENT_BLOCKING_SYNC | flags.CU_EVENT_DISABLE_TIMING)
    cleanup.callback(call, "cuEventDestroy", event)
    return event
