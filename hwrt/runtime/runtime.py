"""The runtime: the one object that a program opens."""

import contextlib
import operator
import os
import threading
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar

import anyio
from numpy.typing import DTypeLike

from hwrt.bricks.base import Brick
from hwrt.bricks.budget import TokenBudget
from hwrt.compiler.forecasts import MemoryNeeds, memory_needs_of, placement_of
from hwrt.compiler.function import CompiledFunction
from hwrt.config.model import Config
from hwrt.devices.health import DeviceHealth
from hwrt.graph.graph import Graph
from hwrt.hardware.discovery import DeviceReport
from hwrt.hardware.experts.types import ExpertLayer
from hwrt.hardware.limits import Limits
from hwrt.hardware.plugin import Plugin
from hwrt.hardware.protocols import HardwareBackend, HardwareDevice, HardwareOperation, HardwareScheduler
from hwrt.hardware.types import Placement, Survey
from hwrt.memory.cache_entry import CacheEntry
from hwrt.memory.expert_cache import ExpertCache
from hwrt.memory.expert_tier import ExpertNeeds, needs_of
from hwrt.memory.homes import home_for
from hwrt.memory.lock import TensorLock
from hwrt.memory.scope import LiveTensor, Origin, Scope
from hwrt.runs.attachments import Attachment, ProgramKey
from hwrt.runs.options import Devices, Options, plain_options
from hwrt.runs.result import TokenResult
from hwrt.runs.run import RunHook
from hwrt.runtime.dispatch import Dispatcher, new_run
from hwrt.runtime.job import Job
from hwrt.runtime.operations import OperationCall
from hwrt.runtime.program import Program, start_job
from hwrt.runtime.session import Session
from hwrt.runtime.staged import StagedDispatcher
from hwrt.runtime.traced_work import TracedWork, traced_work
from hwrt.scheduling.scheduler import device_request
from hwrt.values.arrays import dtype_of
from hwrt.values.dtypes import Array, DType
from hwrt.values.errors import (
    ConfigError,
    HwrtError,
    InvalidInputError,
    RuntimeStateError,
    UnsupportedError,
    require,
)
from hwrt.values.lru import Lru
from hwrt.values.memory import Tensor
from hwrt.values.requirements import OperationRequirements
from hwrt.values.spec import Spec

T = TypeVar("T")
Work = Brick | Program | HardwareOperation | Callable[..., Any]

MAX_BRICK_PROGRAMS = 256
_STARTS_IN_A_ROW = 64
"""After this many calls of `start`, other tasks get to run."""


class Runtime:
    """Runs bricks and programs on the machine's devices, and owns their tensors.

    Open it with `async with`, and share it between the tasks of one event loop. No method blocks the loop.
    Without a `config` it reads the file that `HWRT_CONFIG` names, and the environment. `backends` are
    opened beside those of the installed plugins.
    """

    def __init__(self, config: Config | None = None, *, backends: Sequence[HardwareBackend] = ()) -> None:
        if not (config is None or isinstance(config, Config)):
            raise ConfigError(f"a runtime takes a Config, not {config!r}. Read a file with hwrt.Config.load")
        self.config = Config.load() if config is None else config
        self._backends = tuple(backends)
        self._opened: Session | None = None
        self._brick_programs = Lru[Hashable, Dispatcher](MAX_BRICK_PROGRAMS)

    async def __aenter__(self) -> Self:
        if self._opened is not None:
            raise RuntimeStateError("the runtime is open already")
        session = Session(self.config)
        try:
            await session.open(self._backends)
        except BaseException:
            await session.close()
            raise
        self._opened = session
        return self

    async def __aexit__(self, failure: object, *details: object) -> None:
        """Let unfinished jobs end, and release everything. Work that has to be cancelled is logged.

        `config.drain_timeout` limits the wait. A block that failed or was cancelled waits only for the
        kernels that have started.
        """
        session = self._opened
        is_ours = session is not None and not session.is_forked
        try:
            if session is not None and is_ours and failure is None:
                if self.config.drain_timeout is None:
                    await session.backlog.finish()
                elif self.config.drain_timeout:
                    await self.drain(self.config.drain_timeout)
        finally:
            self._opened = None
            self._brick_programs.clear()
            if session is not None and is_ours:
                await session.close()

    async def drain(self, timeout: float | None = None) -> bool:
        """Wait until no job, generation or `start_soon` task is left. `False` if `timeout` s pass first.

        New work is still taken meanwhile, and is waited for too.
        """
        if not (timeout is None or (isinstance(timeout, int | float) and timeout >= 0)):
            raise InvalidInputError(f"timeout must be a number of seconds, not {timeout!r}")
        session = self._session
        with anyio.move_on_after(timeout):
            await session.backlog.drain()
        return not session.backlog.is_busy

    @property
    def devices(self) -> list[HardwareDevice]:
        return [supervisor.device for supervisor in self._session.devices.values()]

    @property
    def backends(self) -> dict[str, HardwareBackend]:
        return dict(self._session.discovery.backends)

    @property
    def plugins(self) -> dict[str, Plugin]:
        """The plugins that loaded, by name, each with its settings and what it provides."""
        return dict(self._session.discovery.plugins)

    @property
    def scheduler(self) -> HardwareScheduler:
        return self._session.scheduler

    def device(self, name: str) -> HardwareDevice:
        """Return the device with this id, or a backend's first."""
        session = self._session
        if isinstance(name, str) and (supervisor := session.devices.get(name.lower())):
            return supervisor.device
        return session.devices[
            session.scheduler.place(Survey("a lookup", {}), device_request(name)).device_id
        ].device

    def inventory(self) -> list[DeviceReport]:
        """List every device, then every backend and plugin that gave none, with the reason."""
        return self._session.reports()

    def health(self) -> dict[str, DeviceHealth]:
        """Return each device's state, jobs, faults, budget misses and quarantined kernels."""
        return {id: supervisor.health() for id, supervisor in self._session.devices.items()}

    async def limits(self, device: str, *, again: bool = False) -> Limits:
        """Return how fast a device is. That is measured once and stored, unless `again`."""
        session = self._session
        supervisor = session.devices[self.device(device).device_id]
        await session.compiler.calibration.prepare([] if again else [supervisor])
        if again:
            await session.compiler.calibration.measure(supervisor, again=True)
        return supervisor.limits

    async def run(
        self,
        work: Work,
        *inputs: Any,
        device: Devices = None,
        fallback: bool | None = None,
        keep: bool = False,
        budget: TokenBudget | None = None,
        tokens: int | None = None,
        priority: float = 0,
        deadline: float | None = None,
    ) -> TokenResult:
        """Run a brick, a program, or a function of bricks, which is then traced for this call alone.

        Inputs are arrays, DLPack producers or tensors, positional or as one mapping by name. An array
        is borrowed: leave it unchanged until the call returns. A named `device` is strict, unless
        `fallback`. With `keep` the outputs stay on their device, as tensors. `budget` replaces the
        derived one, and `tokens` says how many tokens the call counts as. A device takes the higher
        `priority` first, and then the earlier `deadline`, in seconds from now. Such a call, or a far shorter
        one, preempts a long program at its next node boundary. A late call still runs.

        A cancelled call returns at once. Its work is dropped, or stops at the next node boundary.
        """
        session = self._session
        has_default_options = (
            fallback is None and budget is None and tokens is None and deadline is None and not keep
        )
        has_default_options = (
            has_default_options
            and type(priority) is int
            and not priority
            and (device is None or type(device) is str)
        )
        options = (
            plain_options(device)
            if has_default_options
            else Options(device, fallback, keep, budget, tokens, priority, deadline)
        )
        if (dispatcher := self._dispatcher_of(work, inputs, session)) is None:
            return await (await _admit_operation(session, work, inputs, options)).finish()
        fast_path, signature = dispatcher.fast_path, dispatcher.function.signature
        if len(inputs) == 1 and type(named := inputs[0]) is dict and named.keys() == signature.keyword_set:
            ordered = tuple([named[name] for name in signature.keywords or ()])
            inputs = inputs if len(ordered) == 1 and isinstance(ordered[0], dict) else ordered
        if (
            has_default_options
            and fast_path.calls
            and (result := fast_path.repeat(device, inputs)) is not None
        ):
            await session.yield_if_due()
            return result
        return await dispatcher.dispatch(new_run(session, dispatcher.function.name, inputs, options))

    async def start(
        self,
        work: Work,
        *inputs: Any,
        device: Devices = None,
        fallback: bool | None = None,
        keep: bool = False,
        budget: TokenBudget | None = None,
        tokens: int | None = None,
        priority: float = 0,
        deadline: float | None = None,
    ) -> Job:
        """Like `run`, but return a `Job` once the work is placed. Arrays are borrowed until it ends."""
        session, options = self._session, Options(device, fallback, keep, budget, tokens, priority, deadline)
        if (dispatcher := self._dispatcher_of(work, inputs, session)) is not None:
            job = await start_job(dispatcher, inputs, options)
        else:
            call = await _admit_operation(session, work, inputs, options)
            job = Job(session, call.run, call.placement.device_id, call.finish)
        if job.id % _STARTS_IN_A_ROW == 0:
            try:
                await self._session.loop.checkpoint()
            except BaseException:
                job.cancel()
                raise
        return job

    async def capture(
        self,
        function: Callable[..., Any],
        *inputs: Any,
        device: Devices = None,
        fallback: bool = False,
        requirements: OperationRequirements | None = None,
    ) -> Program:
        """Trace a pure function of bricks with the shapes and dtypes of `inputs`, and link it.

        A `Spec` will do for an input, and is the way to declare ragged rows. Tensors that the function
        closes over stay live: the program sees each `write`. NumPy arrays are copied, once.
        `device` and `fallback` become the defaults of the program's runs, and only a device that meets
        the `requirements` gets any of them.
        """
        if not isinstance(requirements, OperationRequirements | None):
            raise InvalidInputError(f"requirements must be an OperationRequirements, not {requirements!r}")
        session = self._session
        compiled = CompiledFunction(session.compiler, function, inputs, requirements)
        program = Program(Dispatcher(session, compiled, Options(device, fallback), is_reused=True))
        example = await compiled.bind(inputs)
        compiled.signature.keep_precisions(example)
        await program.warm(*inputs)
        return program

    async def trace(self, work: Callable[..., Any] | Program, *inputs: Any) -> Graph:
        """Return the fused graph at the shapes of `inputs`, or without inputs a program's latest.

        Of a staged program it is that of the longest part. `program.graphs` has them all.
        """
        dispatcher = self._dispatcher_for_function(work, inputs)
        if isinstance(work, Program) and work.is_staged and work.graphs and not inputs:
            return work.graphs[-1]
        dispatcher, given = (await _parts_of(dispatcher, inputs, Options()))[-1]
        function, request = dispatcher.function, Options().request(dispatcher.placer.defaults)
        if function.latest is not None and not inputs:
            return function.latest.as_last_used
        return (await function.specialize(await function.bind(given), request))[0].graph

    async def place(
        self,
        work: Callable[..., Any] | Program,
        *inputs: Any,
        device: Devices = None,
        fallback: bool | None = None,
    ) -> Placement:
        """Say where work would run. A `Spec` may stand for any tensor, so none need exist yet.

        A staged program answers for its longest part. To find that, it runs the parts before the last.
        """
        dispatcher, options = self._dispatcher_for_function(work, inputs), Options(device, fallback)
        given: Sequence[Any] = inputs
        if isinstance(dispatcher, StagedDispatcher):
            if not (parts := await dispatcher.rehearse(inputs, options)):
                return dispatcher.first_placement(options)
            dispatcher, given = parts[-1]
        request = options.request(dispatcher.placer.defaults)
        return await placement_of(dispatcher.session.compiler, dispatcher.function, given, request)

    async def trace_symbolic(
        self,
        work: Callable[..., Any] | Program,
        *inputs: Any,
        dynamic_axes: Mapping[str | int, Mapping[int, str]] | None = None,
    ) -> TracedWork:
        """Trace work afresh with symbolic sizes, and ask no device. A `Spec` will do for each input.

        `dynamic_axes` names the sizes that stay symbolic, by an input's name or position and then by axis.
        The default is those that a program declares.
        """
        if isinstance(dispatcher := self._dispatcher_for_function(work, inputs), StagedDispatcher):
            raise UnsupportedError(
                f"{dispatcher.function.name} runs in parts, with Python between them, so it is not one "
                "graph. After a run, its `graphs` has each part"
            )
        return await traced_work(dispatcher.function, inputs, dynamic_axes)

    async def memory_needs(
        self, work: Callable[..., Any] | Program, *inputs: Any, device: Devices = None
    ) -> MemoryNeeds:
        """Say how much memory work would allocate, whatever is free. It takes `Spec`s as `place` does."""
        dispatcher, options = self._dispatcher_for_function(work, inputs), Options(device)
        compiler, request = dispatcher.session.compiler, options.request(dispatcher.placer.defaults)
        *others, longest = [
            await memory_needs_of(compiler, part.function, given, request)
            for part, given in await _parts_of(dispatcher, inputs, options)
        ]
        total = {id: size + sum(x.total.get(id, 0) for x in others) for id, size in longest.total.items()}
        return replace(longest, total=total, working=longest.working + sum(x.working for x in others))

    async def put(
        self, values: Any, *, device: str | None = None, dtype: DType | DTypeLike | None = None
    ) -> Tensor:
        """Copy an array or a tensor to a device, as `dtype` (such as "q8_0") if one is given."""
        tensors = self._session.tensors
        origin = Origin.of_caller(tensors)
        if dtype is None and not isinstance(values, Tensor):
            values = await tensors.shared(values, copy=True)
            if isinstance(values, Tensor) and (
                device is None or self._home_for(values.dtype, device) == (values.device_id, values.dtype)
            ):
                return values
        array = await (self.get(values) if isinstance(values, Tensor) else tensors.on_host(values))
        home, held = self._home_for(dtype_of(values, array) if dtype is None else DType.of(dtype), device)
        return await tensors.put(await tensors.plain(array, held), home, origin)

    async def zeros(
        self,
        shape: Iterable[int],
        dtype: DType | DTypeLike = "float32",
        *,
        device: str | None = None,
        owner: str | None = None,
    ) -> Tensor:
        """Make a tensor of zeros. Host devices commit its memory only as it is written.

        A library that frees the tensor itself names its `owner`. No scope then frees it, and `live_tensors`
        shows that name.
        """
        spec, tensors = Spec(shape, dtype), self._session.tensors
        home, held = self._home_for(spec.dtype, device)
        return await tensors.zeros(
            Spec(spec.shape, held), home, Origin(owner) if owner else Origin.of_caller(tensors)
        )

    async def get(self, tensor: Tensor) -> Array:
        """Read a tensor into a new array, after the earlier jobs that write it."""
        session = self._session
        async with session.tensors.dependencies.enqueue({session.tensors.check(tensor)}):
            return await session.tensors.read(tensor)

    async def write(self, tensor: Tensor, rows: Any, *, at: int = 0) -> None:
        """Overwrite the rows from `at` on, in order with the jobs that use the tensor."""
        session = self._session
        if not hasattr(at, "__index__"):
            raise InvalidInputError(f"at must be a row's number, not {at!r}")
        source = {session.tensors.check(rows)} if isinstance(rows, Tensor) else set()
        async with session.tensors.dependencies.enqueue({session.tensors.check(tensor), *source}, {tensor}):
            array = await session.tensors.plain(await session.tensors.on_host(rows), tensor.dtype)
            await session.tensors.write(tensor, array, operator.index(at))

    async def freeze(self, *tensors: Tensor) -> None:
        """Make tensors read-only for good, after earlier writes. Devices may then compile their values in."""
        owner = self._session.tensors
        frozen = set(map(owner.check, tensors))
        async with owner.dependencies.enqueue(frozen, frozen):
            for tensor in frozen:
                owner.freeze(tensor)

    async def free(self, tensor: Tensor) -> None:
        """Free a tensor, after the earlier jobs that use it. Otherwise the garbage collector frees it."""
        session = self._session
        async with session.tensors.dependencies.enqueue({session.tensors.check(tensor)}, {tensor}):
            await session.tensors.free(tensor)

    def lock(self, *tensors: Tensor) -> TensorLock:
        """Get exclusive use of tensors, after all earlier calls and before all later ones."""
        owner = self._session.tensors
        return TensorLock(owner, frozenset(map(owner.check, tensors)))

    def attach(self, hook: RunHook, work: Callable[..., Any] | Program) -> Attachment:
        """Attach a hook to a program, or to every program that is made from a brick or a function."""
        require(isinstance(hook, RunHook), f"expected a RunHook, not {hook!r}")
        return self._session.attachments.add(self._attachment(hook, work))

    def hooks(self, work: Callable[..., Any] | Program) -> list[RunHook]:
        """Return the attached hooks that see some of the runs that `attach` would cover for this work."""
        return self._session.attachments.overlapping(self._attachment(RunHook(), work))

    def skip_measuring(self) -> None:
        """From now on, time no device before its first run. Stored limits count, or else declared ones."""
        self._session.compiler.calibration.waive()

    def scope(self) -> Scope:
        """`async with rt.scope() as scope:` frees the tensors made inside it, but for those it `keep`s."""
        tensors = self._session.tensors

        async def free(tensor: Tensor) -> None:
            if not tensors.is_freed(tensor):
                with contextlib.suppress(HwrtError):  # A reset or a shutdown has freed it already.
                    await self.free(tensor)

        return Scope(tensors, free)

    def cached(
        self,
        tensors: Mapping[str, Tensor],
        *,
        sources: Iterable[str | os.PathLike[str]],
        title: str,
        version: str = "",
    ) -> contextlib.AbstractAsyncContextManager[CacheEntry]:
        """Fill tensors from the cache on disk, as one mapped copy for all processes, or else keep them there.

        In `async with rt.cached(...) as entry:`, write those in `entry.missing` and capture the programs
        that use them. When the block ends they are kept, as their device has packed them by then.
        Their values must follow from their labels and specs, the contents of the files `sources`, and the
        `version` of your code. The `title` stands in warnings, and tells which entries a new one succeeds.
        """
        from hwrt.memory.packed_cache import cached
        from hwrt.memory.packing import CacheContext

        session = self._session
        if not isinstance(tensors, Mapping) or isinstance(sources, str | os.PathLike):
            raise InvalidInputError("`cached` takes a dict of tensors by label, and a list of files")
        checked = {label: session.tensors.check(tensor) for label, tensor in tensors.items()}
        return cached(
            CacheContext(session.config, session.tensors, session.user_pool),
            checked,
            title,
            [Path(source) for source in sources],
            version,
        )

    def expert_needs(self, layers: Sequence[ExpertLayer], *, device: str, routes: int = 512) -> ExpertNeeds:
        """Say how much of a device's memory an `expert_cache` of these layers takes at least, and at most."""
        return needs_of(self._session.devices[self.device(device).device_id], layers, routes)

    async def expert_cache(
        self,
        layers: Sequence[ExpertLayer],
        *,
        memory: int,
        device: str,
        sources: Iterable[str | os.PathLike[str]],
        title: str,
        version: str = "",
        label: str | None = None,
        routes: int = 512,
        progress: Callable[[int], None] = lambda count: None,
    ) -> ExpertCache:
        """Make stacks of experts of which only `memory` bytes are on the device at a time.

        The others are on disk, packed under `cache_dir` if they can be. For a device with memory of its own,
        they are on the host, which also computes them. `sources`, `title` and `version` are as for `cached`,
        but the files are not read whole. One call to a kernel has at most so many `routes`. Any thread may
        call `progress`, with the bytes of the experts that have been packed or read.

        The `label` tells sets of experts in the same files apart, and defaults to the title.
        """
        from hwrt.memory.packing import CacheContext

        session = self._session
        require(not isinstance(sources, str | os.PathLike), "sources must be a list of files")
        return await ExpertCache.open(
            CacheContext(session.config, session.tensors, session.user_pool),
            session.devices[self.device(device).device_id],
            layers,
            memory,
            routes,
            [Path(source).absolute() for source in sources],
            title,
            repr((title if label is None else label, version)),
            progress,
        )

    def live_tensors(self) -> list[LiveTensor]:
        """List every tensor that holds memory, oldest first, with where it was made."""
        return self._session.tensors.live()

    async def to_thread(self, function: Callable[..., T], *args: Any) -> T:
        """Call a blocking function on one of the runtime's threads, which the application does not share."""
        session = self._session
        session.backlog.blocking_calls += 1
        try:
            return await session.user_pool.call(lambda: function(*args))
        finally:
            session.backlog.blocking_calls -= 1

    def start_soon(self, function: Callable[[], Awaitable[object]]) -> None:
        """Run `function` in a task of the runtime's own, which is cancelled when the runtime closes."""
        session, ticket = self._session, object()

        async def task() -> None:
            try:
                await function()
            finally:
                del session.backlog.tasks[ticket]

        session.tasks.spawn(task)
        session.backlog.tasks[ticket] = getattr(function, "__qualname__", type(function).__name__)

    @property
    def _session(self) -> Session:
        if self._opened is None:
            raise RuntimeStateError(
                "the runtime is not open. Use it inside `async with hwrt.Runtime() as rt:`"
            )
        if self._opened.thread != threading.get_ident():
            self._opened.require_usable()
        return self._opened

    def _home_for(self, dtype: DType, device: str | None) -> tuple[str, DType]:
        session = self._session
        return home_for(session.devices, session.scheduler, dtype, device_request(device))

    def _attachment(self, hook: RunHook, work: Callable[..., Any] | Program) -> Attachment:
        key = self._dispatcher_for_function(work, ()).key if isinstance(work, Program) else ProgramKey(work)
        return Attachment(self._session.attachments, hook, key, not isinstance(work, Program))

    def _dispatcher_for_function(
        self, work: Callable[..., Any] | Program, inputs: Sequence[Any]
    ) -> Dispatcher:
        """Return the dispatcher of a program, or a new one for work that is compiled for this call alone."""
        session = self._session
        if not isinstance(work, Program):
            return Dispatcher(
                session, CompiledFunction(session.compiler, work, inputs), Options(), is_reused=False
            )
        if (dispatcher := work._dispatcher).session is not session:
            raise RuntimeStateError(f"{work} was captured by another runtime")
        return dispatcher

    def _dispatcher_of(self, work: Any, inputs: Sequence[Any], session: Session) -> Dispatcher | None:
        """Return the dispatcher that runs the work, or `None` for an operation that runs itself.

        A brick that is a frozen dataclass keeps its program. One that can change is traced for each call.
        """
        if isinstance(work, Program) and work._dispatcher.session is session:
            return work._dispatcher
        if not isinstance(work, Brick):
            is_operation = not isinstance(work, Program) and isinstance(work, HardwareOperation)
            return None if is_operation else self._dispatcher_for_function(work, inputs)
        key: Hashable = None
        if getattr(getattr(work, "__dataclass_params__", None), "frozen", False):
            # `==` ignores a subclass's own attributes and treats 2 as 2.0, so the key has their repr.
            attributes = work.__dict__
            is_bare = not (attributes or getattr(work, "__slots__", None))
            key = type(work) if is_bare else (work, *attributes.values(), repr(attributes))
            try:
                if (known := self._brick_programs.get(key)) is not None:
                    self._brick_programs.move_to_end(key)
                    return known
            except TypeError:  # An attribute is an array or a list.
                key = None
        dispatcher = Dispatcher(session, CompiledFunction(session.compiler, work), Options(), key is not None)
        return dispatcher if key is None else self._brick_programs.put(key, dispatcher)


async def _parts_of(
    dispatcher: Dispatcher, inputs: Sequence[Any], options: Options
) -> list[tuple[Dispatcher, Sequence[Any]]]:
    """Return the parts of a call with their inputs, the longest last. An ordinary program is one part."""
    if not isinstance(dispatcher, StagedDispatcher):
        return [(dispatcher, inputs)]
    parts = await dispatcher.rehearse(inputs, options)
    require(
        parts, f"what {dispatcher.function.name} runs depends on its inputs' values. Give arrays, not Specs"
    )
    return parts


async def _admit_operation(
    session: Session, work: Any, inputs: Sequence[Any], options: Options
) -> OperationCall:
    call = OperationCall(session, work, inputs, options)
    await call.admit()
    return call
