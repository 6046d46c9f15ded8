"""The path of one call: admit it, place it, run it, and let the hooks see it."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from hwrt.checks.checker import Checker
from hwrt.compiler.function import CompiledFunction
from hwrt.compiler.specialization import Specialization
from hwrt.hardware.queue import Priority
from hwrt.memory.scope import Origin
from hwrt.runs.attachments import ProgramKey
from hwrt.runs.options import Options
from hwrt.runs.result import TokenResult
from hwrt.runs.run import Run, RunHook
from hwrt.runtime.executor import Executor
from hwrt.runtime.failover import Failover
from hwrt.runtime.fast_path import FastPath
from hwrt.runtime.placer import Placer
from hwrt.runtime.session import Session
from hwrt.telemetry.recorder import SpanHook
from hwrt.values.errors import HwrtError

_arrivals = itertools.count()


def new_run(session: Session, name: str, given: Sequence[Any], options: Options) -> Run:
    """Begin a call. Its deadline and its order of arrival count from now."""
    deadline = math.inf if options.deadline is None else session.loop.now() + options.deadline
    priority = Priority(-options.priority, deadline, next(_arrivals))
    keep = Origin.of_caller(session.tensors) if options.keep else None
    return Run(name, given, options, session.devices, priority, keep)


class Dispatcher:
    """Runs the calls of one program. `dispatch` is the whole path, and reads from top to bottom."""

    takes_job_slot = True
    """False for the parts of a staged program, which run in the slot of the whole call."""

    def __init__(
        self, session: Session, function: CompiledFunction, defaults: Options, is_reused: bool
    ) -> None:
        """`is_reused` is false for a program that is made for one call, such as that of a bare function."""
        self.session, self.function, self.key = session, function, ProgramKey(function.work)
        self.checker = Checker(function.name, session.compiler, session.shadows)
        self.placer = Placer(session.compiler, function, self.checker, defaults, is_reused)
        spans = SpanHook(session.telemetry)
        self.fast_path = FastPath(session, self.checker, spans)
        function.derived_caches.append(self.fast_path.calls)
        self._builtin_hooks: tuple[RunHook, ...] = (session.history_hook, self.checker, spans)
        self._executor = Executor(
            session.tensors, session.compiler.user_code, session.config.scheduler.inline
        )

    @property
    def allows_symbolic_sizes(self) -> bool:
        """Whether nothing looks at each run's nodes. Hooks and observers see the sizes of the run in them."""
        attachments = self.session.attachments
        has_hooks = attachments.attached and attachments.hooks_of(self.key)
        return not (has_hooks or self.checker.observers or self.checker.settings.assertions == "always")

    async def dispatch(self, run: Run) -> TokenResult:
        """Take a call from its inputs to its result."""
        if run.placed_at is None:  # `rt.start` admits a call before it makes a job of the rest.
            await self.admit(run)
        failover = None
        try:
            if run.dependency is not None and run.dependency.earlier:
                await run.dependency.wait()
            while True:
                try:
                    run.plan = run.decision.plan or await self.placer.plan(run.decision, run.inputs)
                    for hook in run.hooks:
                        hook.before_run(run)
                    if (result := await self._executor.execute(run)) is not None:
                        break
                    await self.placer.place_again(run)  # It was declined, or its sizes no longer fit.
                except HwrtError as error:
                    failover = failover or Failover(self.session.compiler, self.function, self.placer, run)
                    if not await failover.recover(error):
                        raise
                run.reset_attempt()
            if failover is not None:
                failover.note_success()
            for hook in run.hooks:
                hook.after_run(run, result)
        except Exception as error:
            failover = None  # It holds errors whose tracebacks hold this frame.
            self.session.scheduler.record_failure(run.decision.placement)
            for hook in run.hooks:
                hook.on_error(run, error)
            raise
        finally:
            self._release(run)
        if run.inline is not None:
            # The fast path skips hooks, and one may have been attached since this run was admitted.
            if failover is None and not self.session.attachments.hooks_of(self.key):
                self.fast_path.remember(run, result)
            await self.session.loop.checkpoint()
        return result

    async def admit(self, run: Run) -> None:
        """Wait for room among the runtime's jobs, check the inputs, and place the call.

        The run must then be dispatched, since only that releases what it holds.
        """
        session, function, backlog = self.session, self.function, self.session.backlog
        if self.takes_job_slot and not backlog.jobs.try_acquire():
            await backlog.jobs.acquire()
        backlog.unfinished[run] = run.name
        try:
            run.inputs = inputs = function.signature.bind_known(run.given) or await function.bind(run.given)
            for at in inputs.layout.tensors:
                session.tensors.check(inputs.operands[at])
            if decision := self.placer.reuse(run, self.allows_symbolic_sizes):
                self._enqueue_dependency(run, decision.specialization)
            else:
                # Tracing can be slow, so it queues on the known tensors first, to keep the order of calls.
                self._enqueue_dependency(run, function.latest)
                request = run.options.request(self.placer.defaults)
                specialization, survey = await function.specialize(
                    inputs, request, symbolic=self.allows_symbolic_sizes
                )
                if specialization.template and not self.allows_symbolic_sizes:  # It has just gained a hook.
                    specialization, survey = await function.specialize(inputs, request)
                session.require_usable()
                self._enqueue_dependency(run, specialization)  # The trace may have shown other tensors.
                decision = self.placer.place(run, specialization, survey, request)
            self.placer.reserve(run, decision)
            rows, tokens = inputs.layout.rows, run.options.tokens
            run.tokens = next(iter(rows.values()), 1) if tokens is None else tokens
            run.placed_at = session.loop.now()
        except BaseException:
            self._release(run)
            raise

    def _select_hooks(self, run: Run) -> None:
        attachments = self.session.attachments
        attached = attachments.hooks_of(self.key) if attachments.attached else ()
        run.hooks, run.has_attached_hooks = (*attached, *self._builtin_hooks), bool(attached)

    def _enqueue_dependency(self, run: Run, specialization: Specialization | None) -> None:
        """Order the call among those that share its tensors, which include those of its hooks."""
        self._select_hooks(run)
        has_tensors = run.inputs.layout.tensors or (specialization and specialization.tensors)
        if not (has_tensors or run.has_attached_hooks or run.dependency):
            return
        uses, writes = self.function.tensors_of(run.inputs, specialization)
        if run.has_attached_hooks:
            uses = uses.union(*(hook.tensors for hook in run.hooks))
        if run.dependency is None or not run.dependency.narrow(uses, writes):
            if run.dependency is not None:
                run.dependency.release()
            run.dependency = self.session.tensors.dependencies.enqueue(uses, writes)

    def _release(self, run: Run) -> None:
        backlog, dependency = self.session.backlog, run.dependency
        self.placer.release(run)
        if dependency is not None and run.slot is not None and (dependency.writes or run.has_attached_hooks):
            # A user's slow `reference` may still run on a detached thread. Hold its tensors until it ends.
            run.slot.when_over(dependency.release)
        elif dependency is not None:
            dependency.release()
        del backlog.unfinished[run]
        if self.takes_job_slot:
            backlog.jobs.release()
