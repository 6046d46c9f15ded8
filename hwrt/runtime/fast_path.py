"""Repeat a tiny inline run without dispatching it, since dispatch would take longer than its kernel."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from hwrt.bricks.sizing import Static
from hwrt.checks.checker import Checker
from hwrt.devices.supervisor import DeviceSupervisor
from hwrt.hardware.linked import InlineRun
from hwrt.runs.options import plain_options
from hwrt.runs.result import TokenResult
from hwrt.runs.run import Run
from hwrt.runtime.session import Session
from hwrt.scheduling import history
from hwrt.telemetry.recorder import SpanHook
from hwrt.values.arrays import convert
from hwrt.values.dtypes import Array, DType
from hwrt.values.lru import Lru
from hwrt.values.sizes import Sizes

_MOST_CALLS = 32


@dataclass(eq=False, slots=True)
class InlineCall:
    """What the executor used for an inline run, kept for the next few calls with the same `cache_key`."""

    execute: InlineRun
    supervisor: DeviceSupervisor
    sources: list[tuple[int | Array, DType]] | None
    """For each of the segment's inputs, the position of the caller's or else a table, with its dtype.

    It is `None` if the segment takes the caller's arrays as they are.
    """
    arrange: Callable[[Sequence[Array]], Any]
    template: TokenResult
    budget_us: float
    history: history.KindHistory
    epoch: int
    hooks_added: int
    repeats_left: int
    repeats: int = 0
    total_us: float = 0.0


class FastPath:
    """Caches a program's inline runs, and repeats them without dispatch.

    After a bounded count of repeats, the next call is dispatched again. The hooks see only that call, and
    are then told how many runs it stands for.
    """

    def __init__(self, session: Session, checker: Checker, spans: SpanHook) -> None:
        self.calls = Lru[Hashable, InlineCall](_MOST_CALLS)
        self._session, self._checker, self._spans = session, checker, spans

    def remember(self, run: Run, result: TokenResult) -> None:
        """Keep a run that went inline, if one launch is all that a repeat of it needs."""
        session, plan, decision, device = self._session, run.plan, run.decision, run.options.device
        if not (device is None or isinstance(device, str)) or run.options is not plain_options(device):
            return
        # The inputs as they were given: a list or a mapping never has a key.
        if (key := cache_key(device, run.given)) is None or not (
            run.inline and run.segments and decision.history
        ):
            return
        [linked] = run.segments
        supervisor, part, outputs = linked.segment.supervisor, linked.segment.graph, plan.graph.outputs
        if (
            not (set(outputs) == set(part.outputs) and len(outputs) == len(part.outputs))
            or part.written
            or linked.replicas
            or session.scheduler.policy is not None
            or not (self._checker.allows_fast_path(plan) and decision.history.is_settled_on(supervisor.id))
        ):
            return
        whole, sources = plan.graph.inputs, list[tuple[int | Array, DType]]()
        converted = {
            value
            for x, value in zip(run.given, whole, strict=True)
            if type(x) is np.ndarray and x.dtype != value.spec.dtype.storage
        }
        if not converted.issubset(part.inputs):
            return  # Converting an unused input checks its values.
        for x in part.inputs:
            table = x.table.at(x.spec, run.rows) if x.table and type(run.rows) is Sizes else None
            sources.append((whole.index(x) if table is None else table, x.spec.dtype))
        is_as_given = part.inputs == whole and not converted
        arrange: Callable[[Sequence[Array]], Any] = decision.specialization.arrange
        if outputs != part.outputs:  # A segment gives them in the order in which it makes them.
            arrange = partial(_reordered, arrange, [part.outputs.index(x) for x in outputs])
        self._forget(key)
        self.calls.put(
            key,
            InlineCall(
                run.inline,
                supervisor,
                None if is_as_given else sources,
                arrange,
                result.repeated(None, 0.0),
                result.budget.us_per_token * max(run.tokens, 1),
                decision.history,
                session.scheduler.epoch,
                session.attachments.added,
                int(min(history.FAST_SAMPLE, 1 / (session.config.checks.shadow_rate or 1e-9))) - 1,
            ),
        )

    def repeat(self, device: object, inputs: Sequence[Any]) -> TokenResult | None:
        """Run the call now, or return `None` if it has to be dispatched."""
        if (call := self.calls.get(key := cache_key(device, inputs))) is None:
            return None
        session, supervisor, done = self._session, call.supervisor, None
        scheduler = session.scheduler
        is_idle = not (supervisor.jobs or session.tensors.dependencies.writers)
        is_current = call.epoch == scheduler.epoch and call.hooks_added == session.attachments.added
        if is_idle and is_current and call.repeats_left > 0:
            try:
                if call.sources is not None:
                    inputs = [convert(inputs[x] if type(x) is int else x, dtype) for x, dtype in call.sources]
                done = call.execute(inputs)
            except Exception:  # It has no side effects, and dispatch gives the error its type and its device.
                done = None
        if done is None:
            self._forget(key)
            return None

        outputs, run_us = done
        call.repeats_left -= 1
        call.repeats += 1
        call.total_us += run_us
        scheduler.placement_counts[supervisor.id] += 1
        result = call.template.repeated(call.arrange(outputs), run_us)
        if run_us >= history.FAST_US:
            call.history.record(supervisor.id, run_us, None)
            call.repeats_left = 0
        if run_us > call.budget_us:
            self._checker.note_miss(self._checker.name, supervisor.id, result.budget, result.us_per_token)
        return result

    def _forget(self, key: Hashable) -> None:
        if call := self.calls.pop(key, None):
            call.history.skip(call.repeats, call.total_us)
            self._checker.note_skipped(call.repeats, call.total_us)
            self._spans.count(call.repeats, self._session.loop.now())


def _reordered(arrange: Callable[[Sequence[Array]], Any], order: list[int], outputs: Sequence[Array]) -> Any:
    return arrange([outputs[at] for at in order])


def cache_key(device: object, inputs: Sequence[Any]) -> Hashable | None:
    """Return what the calls that one `InlineCall` serves have in common, if all inputs are plain arrays."""
    if not (device is None or type(device) is str):
        return None
    key: list[object] = [device]
    for each in inputs:
        if type(each) is np.ndarray and (flags := each.flags).c_contiguous and flags.aligned:
            key += each.shape, each.dtype
        elif type(each) is Static:
            key.append(each)
        else:
            return None
    return tuple(key)
