"""The runtime: the one object that a program opens."""

import logging
import operator
import os
import time
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from typing import Any, Self, TypeVar

from numpy.typing import DTypeLike

from hwrt.bricks.base import Brick
from hwrt.bricks.budget import TokenBudget
from hwrt.hardware.discovery import DeviceReport
from hwrt.hardware.protocols import HardwareBackend, HardwareDevice, HardwareOperation, HardwareScheduler
from hwrt.hardware.records import Placement, Survey
from hwrt.runtime.config import Config
from hwrt.runtime.job import Job, Run
from hwrt.runtime.program import Options, Program
from hwrt.runtime.result import TokenResult
from hwrt.runtime.session import Session
from hwrt.values.dtypes import Array, DType
from hwrt.values.errors import ConfigError, InvalidInputError, RuntimeStateError
from hwrt.values.lru import Lru
from hwrt.values.memory import Tensor
from hwrt.values.settings import SettingError, suggest
from hwrt.values.spec import Spec

logger = logging.getLogger("hwrt")

T = TypeVar("T")
Work = Brick | Program | HardwareOperation | Callable[..., Any]

MAX_BRICK_PROGRAMS = 256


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
            await self._open_devices(session)
            session.scheduler.check_preferences()
        except BaseException:
            await session.close()
            raise
        self._opened = session
        return self

    async def __aexit__(self, *exception: object) -> None:
        """Cancel unfinished jobs, wait for the kernels that have started, and release everything."""
        session, self._opened = self._opened, None
        self._brick_programs.clear()
        if session is not None and session.pid == os.getpid():
            await session.close()

    @property
    def devices(self) -> list[HardwareDevice]:
        return list(self._session.devices.values())

    @property
    def scheduler(self) -> HardwareScheduler:
        return self._session.scheduler

    def device(self, name: str) -> HardwareDevice:
        """The device with this id, or a backend's first."""
        session = self._session
        return session.devices[session.scheduler.place(Survey("a lookup", {}), name).device_id]

    def inventory(self) -> list[DeviceReport]:
        """Every device, then every backend and plugin that gave none, with the reason."""
        return self._session.discovery.reports()

    async def run(
        self,
        work: Work,
        *inputs: Any,
        device: str | None = None,
        fallback: bool | None = None,
        keep: bool = False,
        budget: TokenBudget | None = None,
        tokens: int | None = None,
    ) -> TokenResult:
        """Run a brick, a program, or a function of bricks, which is then traced for this call alone.

        Inputs are arrays, DLPack producers or tensors, positional or as one mapping by name. An array
        is borrowed: leave it unchanged until the call returns. A named `device` is strict, unless
        `fallback`. With `keep` the outputs stay on their device, as tensors. `budget` replaces the
        derived one, and `tokens` says how many tokens the call counts as.

        A cancelled call returns at once. Work that has not started is dropped.
        """
        _, run = await self._admit(work, inputs, Options(device, fallback, keep, budget, tokens))
        return await run(lambda: None)

    async def start(
        self,
        work: Work,
        *inputs: Any,
        device: str | None = None,
        fallback: bool | None = None,
        keep: bool = False,
        budget: TokenBudget | None = None,
        tokens: int | None = None,
    ) -> Job:
        """Like `run`, but return a `Job` once the work is placed. Arrays are borrowed until it ends."""
        placement, run = await self._admit(work, inputs, Options(device, fallback, keep, budget, tokens))
        return Job(
            self._session, getattr(work, "name", getattr(work, "__name__", "work")), placement.device_id, run
        )

    async def capture(
        self, function: Callable[..., Any], *inputs: Any, device: str | None = None, fallback: bool = False
    ) -> Program:
        """Trace a pure function of bricks with the shapes and dtypes of `inputs`, and link it.

        A `Spec` will do for an input, and is the way to declare ragged rows. Tensors that the function
        closes over stay live: the program sees each `write`. NumPy arrays are copied, once.
        `device` and `fallback` become the defaults of the program's runs.
        """
        program = Program(self._session, function, inputs, Options(device, fallback))
        await program.warm(*inputs)
        return program

    async def place(
        self, function: Callable[..., Any], *inputs: Any, device: str | None = None, fallback: bool = False
    ) -> Placement:
        """Say where a function would run. A `Spec` may stand for any tensor, so none need exist yet."""
        _, placement = await Program(self._session, function, inputs)._place(
            inputs, Options(device, fallback)
        )
        return placement

    async def put(
        self, values: Any, *, device: str | None = None, dtype: DType | DTypeLike | None = None
    ) -> Tensor:
        """Copy an array or a tensor to a device, as `dtype` (such as "q8_0") if one is given."""
        tensors = self._session.tensors
        if dtype is None and not isinstance(values, Tensor):
            values = await tensors.shared(values, copy=True)
            if isinstance(values, Tensor) and (
                device is None or self.device(device).device_id == values.device_id
            ):
                return values
        array = await (self.get(values) if isinstance(values, Tensor) else tensors.on_host(values))
        home = self._home_for(DType.of(array.dtype if dtype is None else dtype), device)
        return await tensors.put(await tensors.plain(array, dtype), home)

    async def zeros(
        self, shape: Iterable[int], dtype: DType | DTypeLike = "float32", *, device: str | None = None
    ) -> Tensor:
        """A tensor of zeros. Host devices commit its memory only as it is written."""
        spec = Spec(shape, dtype)
        return await self._session.tensors.zeros(spec, self._home_for(spec.dtype, device))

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

    async def to_thread(self, function: Callable[..., T], *args: Any) -> T:
        """Call a blocking function on one of the runtime's threads, which the application does not share."""
        return await self._session.host.call(lambda: function(*args))

    def start_soon(self, function: Callable[[], Awaitable[object]]) -> None:
        """Run `function` in a task of the runtime's own, which is cancelled when the runtime closes."""
        self._session.spawn(function)

    @property
    def _session(self) -> Session:
        if self._opened is None:
            raise RuntimeStateError(
                "the runtime is not open. Use it inside `async with hwrt.Runtime() as rt:`"
            )
        self._opened.require_usable()
        return self._opened

    async def _open_devices(self, session: Session) -> None:
        config, discovery = self.config, session.discovery
        await discovery.load_plugins(self._backends)
        try:
            await discovery.open_devices(config.backends, config.for_device)
        except SettingError as error:
            raise SettingError(error.key, error.problem, config.source_of(*error.key)) from None
        present = {*discovery.backends, *discovery.devices}
        for table, names, known in (
            (("backends",), config.backends, set(discovery.backends)),
            (("device", "memory_limit"), config.device.memory_limit, present),
            (
                ("plugins", "disable"),
                config.plugins.disable,
                present | {each.id for each in discovery.failures},
            ),
        ):
            for name in sorted(set(names) - known):
                source, key = config.source_of(*table, name), ".".join((*table, name))
                logger.warning(
                    "%s: %s is ignored, as %r is not here. %s", source, key, name, suggest(name, known)
                )

    def _home_for(self, dtype: DType, device: str | None) -> str:
        session = self._session
        refusals = {
            device_id: (f"it cannot hold {dtype}",)
            for device_id, candidate in session.devices.items()
            if dtype not in candidate.capabilities.dtypes
        }
        return session.scheduler.place(Survey(f"a {dtype} tensor", refusals), device).device_id

    async def _admit(self, work: Work, inputs: Sequence[Any], options: Options) -> tuple[Placement, Run]:
        session = self._session
        if isinstance(work, Brick):
            work = self._program_of(work)
        elif not isinstance(work, Program):
            if isinstance(work, HardwareOperation):
                return _admit_operation(session, work, inputs, options)
            work = Program(session, work, inputs)
        if work._session is not session:
            raise RuntimeStateError(f"{work} was captured by another runtime")
        return await work._admit(inputs, options)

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


def _admit_operation(
    session: Session, operation: HardwareOperation, inputs: Sequence[Any], options: Options
) -> tuple[Placement, Run]:
    """Place an operation that is not a program. It runs itself, whole, on one device."""
    operation.validate_params()
    scheduler = session.scheduler
    placement = scheduler.schedule_operation(
        operation, inputs, device=options.device, fallback=bool(options.fallback)
    )
    device_id = placement.device_id

    async def run(on_start: Callable[[], None]) -> TokenResult:
        on_start()
        start = time.perf_counter()
        try:
            output = await operation.execute(session.devices[device_id], inputs)
        except Exception:
            scheduler.record_failure(placement)
            raise
        run_us, tokens = 1e6 * (time.perf_counter() - start), 1 if options.tokens is None else options.tokens
        budget = options.budget or TokenBudget()
        return TokenResult(output, tokens, run_us, 0.0, budget, device_id, (device_id,), placement)

    return placement, run
