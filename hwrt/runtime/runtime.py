"""The runtime: the one object that a program opens."""

import contextlib
import operator
import os
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Self, TypeVar

import anyio
from numpy.typing import DTypeLike

from hwrt.bricks.base import Brick
from hwrt.bricks.budget import TokenBudget
from hwrt.hardware.discovery import DeviceReport
from hwrt.hardware.limits import Limits
from hwrt.hardware.plugin import Plugin
from hwrt.hardware.protocols import HardwareBackend, HardwareDevice, HardwareOperation, HardwareScheduler
from hwrt.hardware.records import Placement, Survey
from hwrt.runtime.cache_entry import CacheEntry
from hwrt.runtime.config import Config
from hwrt.runtime.job import Job
from hwrt.runtime.memory_needs import MemoryNeeds
from hwrt.runtime.operations import admit_operation
from hwrt.runtime.options import USUAL, Devices, Options
from hwrt.runtime.program import Program
from hwrt.runtime.result import Run, TokenResult
from hwrt.runtime.scope import LiveTensor, Origin, Scope
from hwrt.runtime.session import Session
from hwrt.scheduling.scheduler import wish_for
from hwrt.stations.health import DeviceHealth
from hwrt.values.arrays import dtype_of
from hwrt.values.dtypes import Array, DType, float32, float64, precision_of
from hwrt.values.errors import ConfigError, HwrtError, InvalidInputError, RuntimeStateError
from hwrt.values.lru import Lru
from hwrt.values.memory import Tensor
from hwrt.values.requirements import OperationRequirements
from hwrt.values.spec import Spec

T = TypeVar("T")
Work = Brick | Program | HardwareOperation | Callable[..., Any]

MAX_BRICK_PROGRAMS = 256
_STARTS_IN_A_ROW = 64
"""After this many, other tasks get to run."""
_LONGEST_HOLD_S = 250e-6
"""Tiny runs in a row let the other tasks run this often."""


class Runtime:
    """Open it with `async with`, and share it between the tasks of one event loop.

    Without a `config` it reads the file that `HWRT_CONFIG` names, and the environment. `backends` are
    opened beside those of the installed plugins.
    """

    def __init__(self, config: Config | None = None, *, backends: Sequence[HardwareBackend] = ()) -> None:
        if not (config is None or isinstance(config, Config)):
            raise ConfigError(f"a runtime takes a Config, not {config!r}. Read a file with hwrt.Config.load")
        self.config = Config.load() if config is None else config
        self._backends = tuple(backends)
        self._opened: Session | None = None
        self._brick_programs = Lru[Hashable, Program](MAX_BRICK_PROGRAMS)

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
        is_ours = session is not None and session.pid == os.getpid()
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
        return [station.device for station in self._session.stations.values()]

    @property
    def backends(self) -> dict[str, HardwareBackend]:
        return dict(self._session.discovery.backends)

    @property
    def plugins(self) -> dict[str, Plugin]:
        """Those that loaded, by name, each with its settings and what it brings."""
        return dict(self._session.discovery.plugins)

    @property
    def scheduler(self) -> HardwareScheduler:
        return self._session.scheduler

    def device(self, name: str) -> HardwareDevice:
        """The device with this id, or a backend's first."""
        session = self._session
        if isinstance(name, str) and (station := session.stations.get(name.lower())):
            return station.device
        return session.stations[
            session.scheduler.place(Survey("a lookup", {}), wish_for(name)).device_id
        ].device

    def inventory(self) -> list[DeviceReport]:
        """Every device, then every backend and plugin that gave none, with the reason."""
        return self._session.reports()

    def health(self) -> dict[str, DeviceHealth]:
        """For each device its state, its queue, its faults and misses, and its quarantined kernels."""
        return {id: station.health() for id, station in self._session.stations.items()}

    async def limits(self, device: str, *, again: bool = False) -> Limits:
        """How fast a device is. That is measured once and stored, unless `again`."""
        session = self._session
        station = session.stations[self.device(device).device_id]
        await session.calibration.prepare([] if again else [station])
        if again:
            await session.calibration.measure(station, again=True)
        return station.limits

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
        `priority` first, and then the earlier `deadline`, in seconds from now. A late call still runs.

        A cancelled call returns at once. Work that has not started is dropped.
        """
        session = self._session
        work = self._program_of(work) if isinstance(work, Brick) else work
        is_plain = fallback is None and budget is None and tokens is None and deadline is None
        is_plain = is_plain and not keep and priority is USUAL.priority
        if is_plain and isinstance(work, Program) and work._shortcuts and work._session is session:
            result = work._shortcuts.repeat(device, inputs)
            if result is not None:
                if session.loop.now() > session.paused_at + _LONGEST_HOLD_S:
                    await session.loop.pause()
                    session.paused_at = session.loop.now()
                return result
        options = USUAL
        if not (is_plain and device is None):
            options = Options(device, fallback, keep, budget, tokens, priority, deadline)
        _, run = await self._admit(work, inputs, options)
        return await run(lambda: None)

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
        options = Options(device, fallback, keep, budget, tokens, priority, deadline)
        placement, run = await self._admit(work, inputs, options)
        name = getattr(work, "name", getattr(work, "__name__", "work"))
        job = Job(self._session, name, placement.device_id, run)
        if job.id % _STARTS_IN_A_ROW == 0:
            try:
                await self._session.loop.pause()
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
        program = Program(self._session, function, inputs, Options(device, fallback), requirements)
        await program._capture(inputs)
        return program

    async def place(
        self,
        work: Callable[..., Any] | Program,
        *inputs: Any,
        device: Devices = None,
        fallback: bool | None = None,
    ) -> Placement:
        """Say where work would run. A `Spec` may stand for any tensor, so none need exist yet."""
        program = work if isinstance(work, Program) else Program(self._session, work, inputs)
        return await self._own(program)._foresee(inputs, Options(device, fallback))

    async def memory_needs(
        self, work: Callable[..., Any] | Program, *inputs: Any, device: Devices = None
    ) -> MemoryNeeds:
        """Say how much memory work would allocate, whatever is free. It takes `Spec`s as `place` does."""
        program = work if isinstance(work, Program) else Program(self._session, work, inputs)
        return await self._own(program)._memory_needs(inputs, Options(device))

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
        self, shape: Iterable[int], dtype: DType | DTypeLike = "float32", *, device: str | None = None
    ) -> Tensor:
        """A tensor of zeros. Host devices commit its memory only as it is written."""
        spec, tensors = Spec(shape, dtype), self._session.tensors
        home, held = self._home_for(spec.dtype, device)
        return await tensors.zeros(Spec(spec.shape, held), home, Origin.of_caller(tensors))

    async def get(self, tensor: Tensor) -> Array:
        """Read a tensor into a new array, after the earlier jobs that write it."""
        session = self._session
        async with session.claims.claim({session.tensors.check(tensor)}):
            return await session.tensors.read(tensor)

    async def write(self, tensor: Tensor, rows: Any, *, at: int = 0) -> None:
        """Overwrite the rows from `at` on, in order with the jobs that use the tensor."""
        session = self._session
        if not hasattr(at, "__index__"):
            raise InvalidInputError(f"at must be a row's number, not {at!r}")
        source = {session.tensors.check(rows)} if isinstance(rows, Tensor) else set()
        async with session.claims.claim({session.tensors.check(tensor), *source}, {tensor}):
            array = await session.tensors.plain(await session.tensors.on_host(rows), tensor.dtype)
            await session.tensors.write(tensor, array, operator.index(at))

    async def free(self, tensor: Tensor) -> None:
        """Free a tensor, after the earlier jobs that use it. Otherwise the garbage collector frees it."""
        session = self._session
        async with session.claims.claim({session.tensors.check(tensor)}, {tensor}):
            await session.tensors.free(tensor)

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
        from hwrt.runtime.packed import cached

        session = self._session
        if not isinstance(tensors, Mapping) or isinstance(sources, str | os.PathLike):
            raise InvalidInputError("`cached` takes a dict of tensors by label, and a list of files")
        checked = {label: session.tensors.check(tensor) for label, tensor in tensors.items()}
        return cached(session, checked, title, [Path(source) for source in sources], version)

    def live_tensors(self) -> list[LiveTensor]:
        """Every tensor that holds memory, oldest first, with where it was made."""
        return self._session.tensors.live()

    async def to_thread(self, function: Callable[..., T], *args: Any) -> T:
        """Call a blocking function on one of the runtime's threads, which the application does not share."""
        session = self._session
        session.backlog.blocking_calls += 1
        try:
            return await session.guests.call(lambda: function(*args))
        finally:
            session.backlog.blocking_calls -= 1

    def start_soon(self, function: Callable[[], Awaitable[object]]) -> None:
        """Run `function` in a task of the runtime's own, which is cancelled when the runtime closes."""
        session, ticket = self._session, object()

        async def errand() -> None:
            try:
                await function()
            finally:
                del session.backlog.tasks[ticket]

        session.spawn(errand)
        session.backlog.tasks[ticket] = getattr(function, "__qualname__", type(function).__name__)

    @property
    def _session(self) -> Session:
        if self._opened is None:
            raise RuntimeStateError(
                "the runtime is not open. Use it inside `async with hwrt.Runtime() as rt:`"
            )
        self._opened.require_usable()
        return self._opened

    def _home_for(self, dtype: DType, device: str | None) -> tuple[str, DType]:
        """The device for a new tensor, and its dtype there. A named device may round float64 to float32."""
        session, wish = self._session, wish_for(device)
        has = {id: each.device.capabilities for id, each in session.stations.items()}
        named = session.scheduler.named_below(float64, _holding(dtype), wish) if dtype is float64 else ()
        held = {id: float32 if id in named else dtype for id in has}
        unable = (id for id in has if held[id] not in has[id].dtypes)
        home = session.scheduler.place(_holding(dtype, *unable), wish).device_id
        return home, held[home]

    async def _admit(self, work: Work, inputs: Sequence[Any], options: Options) -> tuple[Placement, Run]:
        session = self._session
        if isinstance(work, Brick):
            work = self._program_of(work)
        elif not isinstance(work, Program):
            if isinstance(work, HardwareOperation):
                place = partial(admit_operation, session, work, inputs, options)
                return await session.admission.admit(place, work.name)
            work = Program(session, work, inputs)
        return await self._own(work)._admit(inputs, options)

    def _own(self, program: Program) -> Program:
        if program._session is not self._session:
            raise RuntimeStateError(f"{program} was captured by another runtime")
        return program

    def _program_of(self, brick: Brick) -> Program:
        """A frozen dataclass keeps its program. A brick that can change is traced for each call."""
        if not getattr(getattr(brick, "__dataclass_params__", None), "frozen", False):
            return Program(self._session, brick)
        # Equality leaves out a subclass's own attributes, and takes 2 for 2.0. The text does neither.
        key = (brick, *vars(brick).values(), repr(vars(brick)))
        try:
            program = self._brick_programs.use(key)
        except TypeError:  # An attribute is an array or a list.
            return Program(self._session, brick)
        return program or self._brick_programs.keep(key, Program(self._session, brick))


@lru_cache
def _holding(dtype: DType, *unable: str) -> Survey:
    """One survey for a model's hundreds of tensors, so that they share a decision."""
    refusals = dict.fromkeys(unable, (f"it cannot hold {dtype}",))
    return Survey(f"a {dtype} tensor", refusals, precision=precision_of([dtype]))
