"""Programs that run in parts, with Python code between them that may look at values."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from hwrt.bricks.budget import TokenBudget
from hwrt.compiler.function import CompiledFunction
from hwrt.compiler.signature import DynamicAxes, InputLayout
from hwrt.compiler.specialization import Specialization
from hwrt.hardware.types import Forecast, Placement, Survey
from hwrt.runs.options import Options, plain_options
from hwrt.runs.result import TokenResult
from hwrt.runs.run import Run
from hwrt.runtime.dispatch import Dispatcher, new_run
from hwrt.runtime.part_observers import ObservedCall, PartObserver
from hwrt.runtime.session import Session
from hwrt.values.dtypes import Array, opaque
from hwrt.values.errors import InvalidInputError, UseAfterFreeError
from hwrt.values.lru import Lru
from hwrt.values.memory import Tensor
from hwrt.values.spec import Spec

T = TypeVar("T")
Conductor = Callable[..., Awaitable[Any]]
"""An async function that takes a `StagedRun` and the program's inputs, and returns its output."""

_MOST_PARTS = 4096
_MOST_CHECKED = 64
_NO_BUDGET = TokenBudget(1e18)
"""A caller's budget is for the whole call, so no part is held to one of its own."""
_is_comparing = ContextVar("hwrt compares calls", default=False)


@contextmanager
def comparing() -> Iterator[None]:
    """Mark the calls in this block as compared with each other."""
    token = _is_comparing.set(True)
    try:
        yield
    finally:
        _is_comparing.reset(token)


class PartDispatcher(Dispatcher):
    """Runs one part. The whole call holds the job slot, and the position among the users of its tensors."""

    takes_job_slot = False
    latest_survey: Survey | None = None

    def _enqueue_dependency(self, run: Run, specialization: Specialization | None) -> None:
        self._select_hooks(run)
        if specialization is not None and (specialization.tensors or specialization.written_inputs):
            raise InvalidInputError(
                f"the part {run.name} closes over a Tensor or writes in place. "
                "Pass the tensor as an input, and return a new value"
            )


class StagedDispatcher(Dispatcher):
    """Runs the calls of a staged program. Its own function is never traced, and only binds the inputs."""

    def __init__(
        self,
        session: Session,
        function: CompiledFunction,
        defaults: Options,
        check: Callable[..., None] | None,
    ) -> None:
        super().__init__(session, function, defaults, is_reused=True)
        self.parts = Lru[Callable[..., Any], PartDispatcher](_MOST_PARTS)
        self._is_closed = False
        self._check, self._checked = check, Lru[InputLayout, bool](_MOST_CHECKED)

    def part_for(self, work: Callable[..., Any], dynamic_axes: DynamicAxes | None) -> PartDispatcher:
        if self._is_closed:
            raise UseAfterFreeError(f"{self.function.name} has been closed. Load it again to use it")
        if (part := self.parts.touch(work)) is None:
            function = CompiledFunction(self.session.compiler, work)
            function.signature.dynamic_axes, function.signature.starts_symbolic = dynamic_axes or {}, True
            function.share_constants_with(self.function)
            part = PartDispatcher(self.session, function, self.placer.defaults, is_reused=True)
            part.key = self.key  # Hooks on the program see the run of each part.
            self.parts.put(work, part)
            self._show_part(part)
        return part

    def close_parts(self) -> None:
        for part in self.parts.values():
            part.function.close()
        self.parts.clear()
        self._is_closed, self._check = True, None

    def update_observers(self) -> None:
        for part in self.parts.values():
            self._show_part(part)

    def survey(self) -> Survey:
        """Return what the devices say of the parts that have run, at the shapes that each last ran with."""
        surveys = [part.latest_survey for part in self.parts.values() if part.latest_survey]
        devices = self.session.devices
        refusals = {id: tuple(x for each in surveys for x in each.refusals.get(id, ())) for id in devices}
        run_us = {
            id: sum(each.forecasts[id].run_us for each in surveys if id in each.forecasts) for id in devices
        }
        forecasts = {id: Forecast(us, basis="its parts' forecasts") for id, us in run_us.items()}
        return Survey(self.function.name, refusals, forecasts=forecasts)

    def first_placement(self, options: Options) -> Placement:
        """Return where the call's device names lead, before any part is known."""
        survey = Survey(self.function.name, {})
        return self.session.scheduler.place(survey, options.request(self.placer.defaults))

    async def admit(self, run: Run) -> None:
        session, function, backlog = self.session, self.function, self.session.backlog
        if not backlog.jobs.try_acquire():
            await backlog.jobs.acquire()
        backlog.unfinished[run] = run.name
        try:
            run.inputs = inputs = function.signature.bind_known(run.given) or await function.bind(run.given)
            for at in inputs.layout.tensors:
                session.tensors.check(inputs.operands[at])
            if self._check is not None and inputs.layout not in self._checked:
                self._check(*inputs.layout.specs)
                self._checked.put(inputs.layout, True)
            self._enqueue_dependency(run, None)
            run.tokens = 1 if run.options.tokens is None else run.options.tokens
            run.placed_at = session.loop.now()
        except BaseException:
            self._release(run)
            raise

    async def dispatch(self, run: Run) -> TokenResult:
        if run.placed_at is None:
            await self.admit(run)
        totals = _Totals()
        staged = StagedRun(self, run, totals)
        try:
            if observers := self.checker.observers:
                with ObservedCall(observers, run.tokens):
                    output = await self._conduct(run, staged)
            else:
                output = await self._conduct(run, staged)
            result = totals.result(run, output, totals.placement or self.first_placement(run.options))
            if run.keep is not None:
                result = replace(result, output=await self._kept(output, result.device_id, run))
        finally:
            self._release(run)
        if run.options.budget is not None and not result.budget_met:
            self.checker.note_miss(run.name, result.device_id, result.budget, result.us_per_token)
        return result

    async def rehearse(
        self, inputs: Sequence[Any], options: Options
    ) -> list[tuple[Dispatcher, Sequence[Any]]]:
        """Return the parts that a call reaches, with their inputs, from the shortest to the longest.

        To find them it runs all but the last, as far as the inputs have values.
        """
        run = new_run(self.session, self.function.name, inputs, options)
        await self.admit(run)
        reached: dict[Dispatcher, Sequence[Any]] = {}
        try:
            await self._conduct(run, StagedRun(self, run, _Totals(), reached))
        except _EndOfRehearsal:
            pass
        finally:
            self._release(run)
        request, expected_us = options.request(self.placer.defaults), {}
        for part, given in reached.items():
            _, survey = await part.function.specialize(await part.function.bind(given), request)
            expected_us[part] = min((each.run_us for each in survey.forecasts.values()), default=0.0)
        return sorted(reached.items(), key=lambda pair: expected_us[pair[0]])

    async def _conduct(self, run: Run, staged: "StagedRun") -> Any:
        if run.dependency is not None and run.dependency.earlier:
            await run.dependency.wait()
        tensors, inputs = self.session.tensors, list(run.inputs.operands)
        for at, (given, spec) in enumerate(zip(inputs, run.inputs.layout.specs, strict=True)):
            if spec.dtype is opaque:
                continue
            if isinstance(given, np.ndarray):
                if given.dtype != spec.dtype.storage:
                    inputs[at] = await tensors.plain(given, spec.dtype)
            elif isinstance(given, Tensor):
                if given.dtype is not spec.dtype:
                    inputs[at] = await tensors.converted(given, spec.dtype)
            elif staged.is_rehearsal:
                inputs[at] = spec
            else:
                raise InvalidInputError(f"{given} has no values; a run needs an array or a Tensor")
        return await self.function.work(staged, *inputs)

    async def _kept(self, output: Any, device_id: str, run: Run) -> Any:
        """Return the output with a tensor in place of each array."""
        assert run.keep is not None
        if isinstance(output, np.ndarray) and output.dtype.kind not in "OSU":
            return await self.session.tensors.put(output, device_id, run.keep)
        if isinstance(output, Mapping):
            return {key: await self._kept(each, device_id, run) for key, each in output.items()}
        if isinstance(output, tuple | list):
            items = [await self._kept(each, device_id, run) for each in output]
            return getattr(type(output), "_make", type(output))(items)
        return output

    def _show_part(self, part: PartDispatcher) -> None:
        part.checker.set_observers([PartObserver(each) for each in self.checker.observers])
        part.fast_path.calls.clear()


class _EndOfRehearsal(BaseException):
    """Unwinds a conductor once the rest of its work is not wanted, or needs values that were not given."""


class StagedRun:
    """One call of a staged program, as its conductor sees it. See `Program.staged`."""

    def __init__(
        self,
        dispatcher: StagedDispatcher,
        run: Run,
        totals: "_Totals",
        reached: dict[Dispatcher, Sequence[Any]] | None = None,
    ) -> None:
        self._dispatcher, self._session, self._run = dispatcher, dispatcher.session, run
        self._totals, self._reached, self._plain = totals, reached, _plain_options_of(run.options)

    @property
    def is_compared(self) -> bool:
        """Whether `parity` made the call. All such calls should draw the same noise."""
        return _is_comparing.get()

    @property
    def is_rehearsal(self) -> bool:
        """Whether `warm`, `rt.place` or their like made the call. Then an input may be a `Spec`."""
        return self._reached is not None

    async def part(
        self,
        function: Callable[..., Any],
        *inputs: Any,
        is_last: bool = False,
        dynamic_axes: DynamicAxes | None = None,
    ) -> Any:
        """Run a pure function of bricks, and return its output as arrays.

        It is compiled once for the program, so pass the same function in each call. With `is_last`, its
        outputs go to the caller untouched, and are tensors if the call has `keep`. `dynamic_axes` names, by
        input and axis, sizes that are symbolic from its first call.
        """
        session, whole = self._session, self._run
        part = self._dispatcher.part_for(function, dynamic_axes)
        if self._reached is not None:
            self._reached[part] = inputs
            if is_last or any(isinstance(each, Spec) for each in inputs):
                raise _EndOfRehearsal
        keep = whole.keep if is_last else None
        plain = self._plain if keep is None else None
        if plain and part.fast_path.calls and (result := part.fast_path.repeat(plain.device, inputs)):
            if whole.on_start is not None:
                whole.on_start()
            await session.yield_if_due()
        else:
            options = plain or _options_of_parts(whole.options, keep is not None)
            run = Run(part.function.name, inputs, options, session.devices, whole.priority, keep)
            run.on_start = whole.on_start
            result = await part.dispatch(run)
            part.latest_survey = run.decision.survey
        self._totals.add(result)
        return result.output

    async def read(self, value: Array | Tensor | Spec) -> Array:
        """Return an input as an array. A `Spec` has no values, so it ends a rehearsal."""
        if isinstance(value, Spec):
            raise _EndOfRehearsal
        tensors = self._session.tensors
        return await tensors.read(tensors.check(value)) if isinstance(value, Tensor) else value

    async def to_thread(self, function: Callable[..., T], *args: Any) -> T:
        """Call a blocking function on one of the runtime's threads."""
        return await self._session.user_pool.call(partial(function, *args))

    async def checkpoint(self) -> None:
        """Let other tasks run if that is due. Call it in a loop that may run no part."""
        await self._session.yield_if_due()


class _Totals:
    """What the parts of one call add up to."""

    def __init__(self) -> None:
        self._run_us: dict[str, float] = {}
        self._devices: dict[str, None] = {}
        self._budget_us, self._longest_us = 0.0, -1.0
        self.placement: Placement | None = None
        """That of the longest part."""

    def add(self, result: TokenResult) -> None:
        run_us, times = result.run_us, self._run_us
        times[result.device_id] = times.get(result.device_id, 0.0) + run_us
        for device_id in result.devices:
            self._devices[device_id] = None
        self._budget_us += result.budget.us_per_token * (result.tokens_processed or 1)
        if run_us > self._longest_us:
            self._longest_us, self.placement = run_us, result.placement

    def result(self, run: Run, output: Any, placement: Placement) -> TokenResult:
        times, now = self._run_us, run.devices.loop.now()
        run_us = sum(times.values())
        return TokenResult(
            output,
            run.tokens,
            run_us,
            max(1e6 * (now - (run.placed_at or now)) - run_us, 0.0),
            run.options.budget or TokenBudget(self._budget_us / max(run.tokens, 1)),
            max(times, key=times.__getitem__, default=placement.device_id),
            tuple(self._devices) or placement.devices[:1],
            placement,
            None if run.options.deadline is None else now <= run.priority.deadline,
        )


def _options_of_parts(given: Options, keep: bool) -> Options:
    """Return the options that a call passes on. Its deadline is in the priority that the parts share."""
    budget = None if given.budget is None else _NO_BUDGET
    return Options(given.device, given.fallback, keep, budget, None, given.priority)


def _plain_options_of(given: Options) -> Options | None:
    """Return the shared options that allow the fast path, if the call sets none that the parts need."""
    is_plain = given.fallback is None and given.budget is None and not given.priority
    return plain_options(given.device) if is_plain and isinstance(given.device, str | None) else None
