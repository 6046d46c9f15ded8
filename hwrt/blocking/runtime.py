"""The blocking wrappers of the runtime, its programs, jobs and scopes."""

import contextlib
import os
import weakref
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

import anyio

import hwrt
from hwrt.blocking.bridge import Bridge
from hwrt.blocking.facade import Closable, Facade, blocking, waiting
from hwrt.blocking.models import Model
from hwrt.blocking.routes import RouteRecorder

if TYPE_CHECKING:
    from hwrt.onnx import OnnxModel

T = TypeVar("T")


class Program(Closable[hwrt.Program]):
    """An `hwrt.Program`, with blocking methods."""

    warm = blocking(hwrt.Program.warm)


class Job(Facade[hwrt.Job]):
    """An `hwrt.Job`. Call `result` instead of awaiting it."""

    def result(self, timeout: float | None = None) -> hwrt.TokenResult:
        """Wait for the job. After `timeout` seconds that is a `TimeoutError`, and the job runs on."""

        async def wait() -> hwrt.TokenResult:
            with anyio.fail_after(timeout):
                return await self._inner

        result: hwrt.TokenResult = self._bridge.call(wait)
        return result


class Scope(Facade[hwrt.Scope]):
    """Frees the tensors that this thread made inside its `with`, but for those it `keep`s."""

    def __enter__(self) -> Self:
        self._inner.enter()
        return self

    def __exit__(self, *exception: object) -> None:
        self._inner.leave()
        with contextlib.suppress(hwrt.RuntimeStateError):  # Closing has freed them already.
            self._bridge.call(self._inner.free_all)


class Runtime(Facade[hwrt.Runtime]):
    """An `hwrt.Runtime` on a thread of its own, with the same calls. Any number of threads may share it.

    It is open once it is made. It closes at the end of a `with` block, at `close()`, when it and all that
    it made have been dropped, or when the process exits.
    """

    def __init__(
        self, config: hwrt.Config | None = None, *, backends: Sequence[hwrt.HardwareBackend] = ()
    ) -> None:
        self._inner = hwrt.Runtime(config, backends=backends)
        self._bridge = Bridge(self._inner)
        weakref.finalize(self, self._bridge.close_soon).atexit = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._bridge.close(*exception)

    def close(self) -> None:
        """Give unfinished work `config.drain_timeout`, cancel the rest, and wait for the threads to end."""
        self._bridge.close()

    run = blocking(hwrt.Runtime.run)
    start = waiting(hwrt.Runtime.start, Job)
    capture = waiting(hwrt.Runtime.capture, Program)
    place = blocking(hwrt.Runtime.place)
    memory_needs = blocking(hwrt.Runtime.memory_needs)
    put = blocking(hwrt.Runtime.put)
    zeros = blocking(hwrt.Runtime.zeros)
    get = blocking(hwrt.Runtime.get)
    write = blocking(hwrt.Runtime.write)
    freeze = blocking(hwrt.Runtime.freeze)
    free = blocking(hwrt.Runtime.free)
    limits = blocking(hwrt.Runtime.limits)
    drain = blocking(hwrt.Runtime.drain)

    @property
    def devices(self) -> list[Any]:
        return [Facade(device, self) for device in self._call(lambda: self._inner.devices)]

    def device(self, name: str) -> Any:
        """Return the device with this id, or a backend's first."""
        return Facade(self._call(self._inner.device, name), self)

    def scope(self) -> Scope:
        return Scope(self._call(self._inner.scope), self)

    def load(self, model: str | os.PathLike[str], **options: Any) -> Model:
        """Load a language model, with the options of `hwrt.llm.load`."""
        from hwrt import llm

        return Model(self._call(llm.load, self, model, **options), self)

    def load_onnx(
        self, path: str | os.PathLike[str] | bytes | bytearray | memoryview, **options: Any
    ) -> Program:
        """Load an ONNX model as a program, from the sources and with the options of `hwrt.onnx.load`."""
        from hwrt import onnx

        return Program(self._call(onnx.load, self, path, **options), self)

    def export_onnx(self, work: Any, *inputs: Any, **options: Any) -> "OnnxModel":
        """Export work as an ONNX model, with the options of `hwrt.onnx.export`."""
        from hwrt import onnx

        model: OnnxModel = self._call(onnx.export, self, work, *inputs, **options)
        return model

    def routes(self, work: Any, *inputs: Any, **options: Any) -> RouteRecorder:
        """Record the routes of a program, a brick or a function, with the options of `hwrt.routes.record`."""
        from hwrt import routes

        return RouteRecorder(self._call(routes.record, self, work, *inputs, **options), self)

    def call(self, function: Callable[..., Awaitable[T]], /, *args: Any, **options: Any) -> T:
        """Wait for `function(rt, *args, **options)`, which gets the async runtime, programs and models."""
        result: T = self._call(function, self, *args, **options)
        return result
