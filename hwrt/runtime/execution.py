"""One call of a program, from its placement to its result, on as many devices as that takes."""

import itertools
import logging
import math
from collections.abc import Callable
from typing import NamedTuple

from hwrt.bricks.budget import TokenBudget
from hwrt.hardware.records import Survey
from hwrt.runtime.blame import assign_blame
from hwrt.runtime.claims import Claim
from hwrt.runtime.inspection import Inspection, Inspector
from hwrt.runtime.marking import MarkedRun
from hwrt.runtime.options import Options
from hwrt.runtime.plan import Plan
from hwrt.runtime.plans import Plans
from hwrt.runtime.replay import Replay
from hwrt.runtime.result import TokenResult
from hwrt.runtime.scope import Origin
from hwrt.runtime.shortcut import Shortcuts
from hwrt.runtime.signature import Inputs
from hwrt.scheduling.history import FAST_US, KindHistory
from hwrt.scheduling.placement import Wish
from hwrt.stations.health import is_fault
from hwrt.stations.lane import Urgency
from hwrt.stations.station import Station
from hwrt.stations.user_code import Slot
from hwrt.values.errors import (
    AssertionFailedError,
    BrokenReferenceError,
    ComputeError,
    DeviceError,
    DeviceHungError,
    DeviceLostError,
    HwrtError,
    InvalidInputError,
    OutOfMemoryError,
    UnsupportedError,
    UseAfterResetError,
)

logger = logging.getLogger("hwrt")

_arrivals = itertools.count()


_MOST_SECOND_THOUGHTS = 2


class _OutdatedError(HwrtError):
    """What the job was placed by no longer holds. None of it has run."""


class Call(NamedTuple):
    """What is known of a call when it is ready to be placed."""

    inputs: Inputs
    options: Options
    wish: Wish
    plans: Plans
    survey: Survey
    claim: Claim
    marked: MarkedRun | None
    called_at: float


class Execution:
    """Making one places the call, and counts it in its device's queue. `run` must then be awaited."""

    def __init__(self, call: Call, inspector: Inspector, shortcuts: Shortcuts) -> None:
        self._inputs, options, self._wish, self._plans, self._survey, self._claim = call[:6]
        self._marked, called_at = call.marked, call.called_at
        self._options, self._inspector, self._shortcuts = options, inspector, shortcuts
        self._session = session = inspector.session
        self._keep = Origin.of_caller(session.tensors) if options.keep else None
        deadline = math.inf if options.deadline is None else called_at + options.deadline
        self._urgency = Urgency(options.priority, deadline, next(_arrivals))
        self._booked: list[Station] = []
        self._slot: Slot | None = None
        self._is_recorded, self._second_thoughts = True, 0
        self._suspects: list[tuple[Station, HwrtError]] = []
        """Failures that count only if the same call succeeds elsewhere."""
        self._is_bound = (
            bool(self._wish.devices or session.config.device.required) and not self._wish.fallback
        )
        self._place(is_new=True)
        self._placed_at = session.loop.now()

    async def run(self, on_start: Callable[[], None]) -> TokenResult:
        try:
            await self._claim.wait()
            if self._marked:
                await self._marked.claim.wait()
            result = await self._run_somewhere(on_start)
        except Exception as error:
            self._session.scheduler.record_failure(self.placement)
            self._trace(None, error)
            raise
        finally:
            self._release()
            if self._slot and (self._claim.writes or self._marked):
                # A slow reference is out of its device's queue, so only the claims order what it writes.
                self._slot.when_over(self._release_claims)
            else:
                self._release_claims()
        self._trace(result, None)
        return result

    def _release_claims(self) -> None:
        self._claim.release()
        if self._marked:
            self._marked.claim.release()

    def _place(self, is_new: bool) -> None:
        session, survey, priority = self._session, self._survey, self._urgency.priority
        scheduler, wish = session.scheduler, self._wish
        if not self._is_bound and (
            shunned := [id for id, each in session.stations.items() if each.shuns(survey.kind)]
        ):
            others = (
                id
                for id, each in session.stations.items()
                if each.is_online and id not in (*shunned, *wish.failed)
            )
            if any(not survey.refusals[id] for id in others):
                wish = wish._replace(failed=(*wish.failed, *shunned))
        self._release()
        self.placement = placement = (
            scheduler.schedule(lambda: survey, wish, priority)
            if is_new
            else scheduler.place(survey, wish, priority, True)
        )
        self._history = history = scheduler.history_of(survey)
        self._placed_by = session.version, history.version if history else 0, len(session.stations)
        run_us = next((each.run_us for each in placement.candidates if each.run_us is not None), 0.0)
        self._urgency = Urgency(*self._urgency[:3], max(run_us / len(placement.devices), 1.0))
        self._booked = list(map(session.stations.__getitem__, placement.devices))
        self._is_alone = not any(station.lane.jobs for station in self._booked)
        self._has_rivals = not self._is_alone and (
            len(session.named(wish)) > len(self._booked) if self._is_bound else len(placement.candidates) > 1
        )
        for station in self._booked:
            station.lane.book(priority, 1, self._urgency.expected_us)

    async def _place_again(self, is_new: bool) -> None:
        self._survey = await self._plans.variant.survey(self._inputs, self._wish)
        self._place(is_new)

    def _release(self) -> None:
        while self._booked:
            self._booked.pop().lane.book(self._urgency.priority, -1, -self._urgency.expected_us)

    async def _run_somewhere(self, on_start: Callable[[], None]) -> TokenResult:
        is_rebuilt, shortage = False, None
        while True:
            try:
                return await self._attempt(on_start)
            except UseAfterResetError:
                # What the program made for itself can be made again. A caller's stale tensor fails twice.
                await self._plans.forget()
                if is_rebuilt or self._claim.writes:
                    raise
                is_rebuilt = True
            except _OutdatedError:
                await self._place_again(is_new=False)
            except (DeviceError, ComputeError, AssertionFailedError) as error:
                if isinstance(error, OutOfMemoryError):
                    shortage = shortage or self._for_the_whole_run(error)
                if await self._moves_on(error):
                    continue
                if shortage and isinstance(error, OutOfMemoryError | UnsupportedError):
                    raise shortage from None  # The devices that were tried after it do not explain it.
                raise

    def _for_the_whole_run(self, error: OutOfMemoryError) -> OutOfMemoryError:
        """A device knows only of the allocation that failed, and a limit must leave room for the rest too."""
        if (advised := error.needed_limit) and (
            forecast := self._survey.forecasts.get(error.device_id or "")
        ):
            error.needed_limit = advised + forecast.memory
            error.args = (str(error).replace(f"at least {advised}", f"at least {error.needed_limit}"),)
        return error

    async def _moves_on(self, error: HwrtError) -> bool:
        """Place the call elsewhere, if that is allowed and possible."""
        session, wish, failed = self._session, self._wish, self.placement
        if error.device_id is None:
            # A kernel has been quarantined since the job was placed, perhaps by this very run.
            is_quarantine = (
                isinstance(error, UnsupportedError) or getattr(error, "assertion", None) == "equiv_scalar"
            )
            if not is_quarantine or self._placed_by[0] == session.version:
                return False
        elif (
            not await self._count(error, session.stations[error.device_id]) or error.device_id in wish.failed
        ):
            return False
        else:
            self._wish = wish._replace(failed=(*wish.failed, error.device_id))
        has_run = error.device_id is not None or isinstance(error, AssertionFailedError)
        if (self._is_bound and not self._has_peer(error.device_id)) or (self._claim.writes and has_run):
            return False
        session.tensors.require_present(self._claim.uses)
        try:
            await self._place_again(is_new=True)
        except HwrtError:
            return False
        session.scheduler.record_failure(failed)
        logger.info("%s is tried again on %s, after: %s", self._survey.name, self.placement.device_id, error)
        return True

    def _has_peer(self, failed: str | None) -> bool:
        """Whether the names that bind the call cover another device, as a cluster's name does."""
        peers = self._session.named(self._wish)
        return failed is not None and any(each.id not in self._wish.failed for each in peers)

    async def _count(self, error: HwrtError, station: Station) -> bool:
        """Hold the error against the device if it is to blame, and tell whether another could do better."""
        session, kind = self._session, self._survey.kind
        if isinstance(error, DeviceLostError) or not is_fault(error):
            station.note_failure(error, kind)
            stays = isinstance(error, OutOfMemoryError) and session.config.scheduler.mode == "fixed"
            return not (stays or isinstance(error, DeviceHungError | BrokenReferenceError))
        blame = await assign_blame(session, station, self._plans.variant.graph, self._inputs)
        if isinstance(blame.callers_error, InvalidInputError):
            raise blame.callers_error from error
        if blame.is_devices:
            station.note_failure(error, kind)
        else:
            self._suspects.append((station, error))
        return blame.callers_error is None

    def _reconsider(self, plan: Plan) -> None:
        """Raise if the job should be placed again. Called from any thread, as it leaves a queue."""
        if plan.trusted != self._session.quarantines:
            raise _OutdatedError
        has_learned = self._history is not None and self._history.version != self._placed_by[1]
        has_joined = len(self._session.stations) != self._placed_by[2] and not self._is_alone
        if (
            has_joined or (has_learned and self._has_rivals)
        ) and self._second_thoughts < _MOST_SECOND_THOUGHTS:
            self._second_thoughts += 1
            raise _OutdatedError

    async def _attempt(self, on_start: Callable[[], None]) -> TokenResult:
        session, options, inputs, placement = self._session, self._options, self._inputs, self.placement
        plan = await self._plans.get(inputs, placement)
        inspection = Inspection.begin(self._inspector, plan)
        route = await inspection.route()
        history, where = self._history, "+".join(placement.devices)
        timings = history.timings.get(where) if history and session.config.scheduler.inline else None
        is_quick = timings is not None and len(route) == 1 and timings.is_cheaper_than(FAST_US)

        def start() -> None:
            if not ran:
                self._reconsider(plan)
            on_start()

        replay = Replay(
            plan,
            inputs,
            self._claim.writes,
            self._keep,
            self._urgency,
            start,
            is_quick,
            inspection,
            self._marked,
        )
        ran: dict[str, float] = replay.run_us  # Holding the replay would make a cycle around its arrays.
        started_at = session.loop.now()
        try:
            outputs = await replay.run(route)
        except Exception:
            if self._marked:
                self._marked.note_failure()
            raise
        finally:
            self._slot = replay.slot
        now, run_us = session.loop.now(), sum(replay.run_us.values())
        for device_id in replay.run_us:
            session.stations[device_id].note_success(self._survey.kind)
        while self._suspects:
            station, error = self._suspects.pop()
            station.note_failure(error, self._survey.kind)
        tokens = next(iter(inputs.rows.values()), 1) if options.tokens is None else options.tokens
        allowance = plan.budgets.allow(inputs.rows, replay.arrays, tokens, session.version)
        arrange = self._plans.variant.trace.arrange
        result = TokenResult(
            output=arrange(outputs),
            tokens_processed=tokens,
            run_us=run_us,
            queued_us=max(1e6 * (now - self._placed_at) - run_us, 0.0),
            budget=options.budget or TokenBudget(allowance.total_us / max(tokens, 1)),
            device_id=max(replay.run_us, key=replay.run_us.__getitem__, default=placement.device_id),
            devices=tuple(replay.run_us) or (placement.device_id,),
            placement=placement,
            deadline_met=None if options.deadline is None else now <= self._urgency.deadline,
        )
        if history is not None and (len(plan.placed) == 1 or not inspection.sight.subjects):
            self._learn(history, where, replay, run_us, 1e6 * (now - started_at) - run_us)
            session.calibration.save_now_and_then(now)
        await inspection.conclude(result, allowance, replay.node_us, options.budget is not None)
        if replay.ran_inline:
            if history is not None and options == Options(options.device) and not self._wish.failed:
                self._shortcuts.offer(options.device, replay, route[0], arrange, result, history)
            await session.loop.pause()
        return result

    def _learn(self, history: KindHistory, where: str, replay: Replay, run_us: float, rest_us: float) -> None:
        """The rest of the time is the way to the device and back, unless something else was in it."""
        forecast = self._survey.forecasts.get(where)
        is_clean = self._is_alone and not (
            replay.inspection.sight.subjects or (forecast and forecast.moving_us)
        )
        overhead_us = 0.0 if replay.ran_inline else max(rest_us, 0.0) if is_clean and not self._keep else None
        self._is_recorded = history.record(where, run_us, overhead_us, replay.ran_inline)

    def _trace(self, result: TokenResult | None, error: Exception | None) -> None:
        session, pace, now = self._session, self._shortcuts.pace, self._session.loop.now()
        pace.count(1, now)
        if (error or (self._is_recorded and not pace.is_hot)) and session.telemetry.admits(now):
            survey, placement = self._survey, self.placement
            attributes: dict[str, str | float] = {
                "hwrt.operation": survey.name,
                "hwrt.size": max((spec.size for spec in self._inputs.specs), default=0),
                "hwrt.device": result.device_id if result else placement.device_id,
                "hwrt.reason": placement.reasons[0],
            }
            if result is not None:
                attributes |= {
                    "hwrt.tokens": result.tokens_processed,
                    "hwrt.run_us": result.run_us,
                    "hwrt.queued_us": result.queued_us,
                    "hwrt.budget.us_per_token": result.budget.us_per_token,
                    "hwrt.budget.met": result.budget_met,
                }
            session.telemetry.span(f"hwrt {survey.name}", now - self._placed_at, attributes, error)
