"""Decide what follows a failed attempt: whether the device is to blame, and whether to try another."""

import logging
from functools import partial
from typing import NamedTuple

import numpy as np

from hwrt.compiler.context import CompilerContext
from hwrt.compiler.function import CompiledFunction
from hwrt.compiler.plan import CompileError
from hwrt.devices.health import is_fault
from hwrt.devices.probing import probe
from hwrt.devices.supervisor import DeviceSupervisor
from hwrt.graph.reference import run_references
from hwrt.graph.sizing import graph_at
from hwrt.runs.run import Run
from hwrt.runtime.placer import Placer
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
    UserCodeTimeoutError,
)
from hwrt.values.memory import Tensor
from hwrt.values.sizes import Sizes

logger = logging.getLogger("hwrt")


class Cause(NamedTuple):
    """Whether the device or the input caused a failure. Both fields are unset if that is undetermined."""

    is_device: bool = False
    input_error: HwrtError | None = None


class Failover:
    """Handles one call's failures: finds the cause, updates the circuit breaker, and retries elsewhere."""

    def __init__(
        self, context: CompilerContext, function: CompiledFunction, placer: Placer, run: Run
    ) -> None:
        self._context, self._function, self._placer, self._run = context, function, placer, run
        self._has_rebuilt = False
        self._first_shortage: OutOfMemoryError | None = None
        self._unexplained: list[tuple[DeviceSupervisor, HwrtError]] = []
        """Failures that count against their device only if the same call succeeds elsewhere."""

    async def recover(self, error: HwrtError) -> bool:
        """Prepare the run for another attempt, and return whether there is to be one.

        It raises if another error explains the failure better than this one.
        """
        run = self._run
        if isinstance(error, UseAfterResetError):
            # What the program made for itself can be made again. A caller's stale tensor fails twice.
            run.decision.plan = None
            await self._function.forget_plans(run.decision.specialization)
            is_first, self._has_rebuilt = not self._has_rebuilt, True
            return is_first and not run.writes
        if isinstance(error, CompileError):  # Nothing has run, and the nodes at fault are declined by now.
            try:
                await self._placer.place_again(run)
            except UnsupportedError as refusal:
                if error.device_id is None:
                    raise refusal from None
                error.args = (
                    f"{error}\nName a second device too, or pass fallback=True, to run that elsewhere.",
                )
                return False
            return True
        if isinstance(error, OutOfMemoryError):
            self._first_shortage = self._first_shortage or self._widen_limit_advice(error)
        if isinstance(error, DeviceError | ComputeError | AssertionFailedError) and await self._move(error):
            return True
        shortage = self._first_shortage
        if shortage and shortage is not error and isinstance(error, OutOfMemoryError | UnsupportedError):
            raise shortage from None  # The devices that were tried after it do not explain the failure.
        return False

    def note_success(self) -> None:
        for supervisor, error in self._unexplained:
            supervisor.note_failure(error, self._run.decision.survey.kind)

    def _widen_limit_advice(self, error: OutOfMemoryError) -> OutOfMemoryError:
        """Raise the advised memory limit to cover the whole run, not only the allocation that failed."""
        forecast = self._run.decision.survey.forecasts.get(error.device_id or "")
        if (advised := error.needed_limit) and forecast:
            error.needed_limit = advised + forecast.memory
            error.args = (str(error).replace(f"at least {advised}", f"at least {error.needed_limit}"),)
        return error

    async def _move(self, error: HwrtError) -> bool:
        """Place the call elsewhere, and return whether that was allowed and possible."""
        context, run, failed = self._context, self._run, self._run.decision
        request = failed.request
        if error.device_id is None:
            # A kernel may have been quarantined since the job was placed, perhaps by this very run.
            is_quarantine = (
                isinstance(error, UnsupportedError) or getattr(error, "assertion", "") == "equiv_scalar"
            )
            if not is_quarantine or failed.devices_version == context.devices.version:
                return False
        elif (
            not await self._count(error, context.devices[error.device_id])
            or error.device_id in request.failed
        ):
            return False
        else:
            request = request._replace(failed=(*request.failed, error.device_id))
        # A name may cover several devices, as a cluster's does.
        has_peer = error.device_id and any(each.id not in request.failed for each in context.named(request))
        has_run = error.device_id is not None or isinstance(error, AssertionFailedError)
        if (context.is_strict(request) and not has_peer) or (run.writes and has_run):
            return False
        context.tensors.require_present(run.dependency.uses if run.dependency else ())
        try:
            await self._placer.place_again(run, request)
        except HwrtError:
            return False
        context.scheduler.record_failure(failed.placement)
        logger.info("%s is tried again on %s, after: %s", run.name, run.decision.placement.device_id, error)
        return True

    async def _count(self, error: HwrtError, supervisor: DeviceSupervisor) -> bool:
        """Count the error against the device if it is the cause. Return whether another could do better."""
        kind = self._run.decision.survey.kind
        if isinstance(error, DeviceLostError) or not is_fault(error):
            supervisor.note_failure(error, kind)
            stays = isinstance(error, OutOfMemoryError) and self._context.config.scheduler.mode == "fixed"
            return not (stays or isinstance(error, DeviceHungError | BrokenReferenceError))
        cause = await self._find_cause(supervisor)
        if isinstance(cause.input_error, InvalidInputError):
            raise cause.input_error from error
        if cause.is_device:
            supervisor.note_failure(error, kind)
        else:
            self._unexplained.append((supervisor, error))
        return cause.input_error is None

    async def _find_cause(self, supervisor: DeviceSupervisor) -> Cause:
        """Try the references on the same inputs. If those are too large to fetch, probe the device."""
        context, specialization = self._context, self._run.decision.specialization
        graph, rows = specialization.graph, self._run.rows
        if isinstance(rows, Sizes):
            graph = await context.user_code.call(partial(graph_at, graph, rows), None)
        operands = {value: value.constant for value in graph.constants}
        operands |= zip(graph.inputs, self._run.inputs.operands, strict=True)
        size = sum(each.spec.nbytes for each in operands.values() if isinstance(each, Tensor))
        try:
            if size > context.config.checks.max_bytes:
                await probe(supervisor.device, supervisor.watchdog)
                return Cause()
            read = context.tensors.read
            arrays = {
                v: await read(x) if isinstance(x, Tensor) else np.asarray(x) for v, x in operands.items()
            }
        except Exception:
            return Cause(is_device=True)
        try:
            await context.user_code.call(lambda: run_references(graph, arrays), specialization.source)
        except (UserCodeTimeoutError, MemoryError):
            return Cause()
        except HwrtError as error:
            return Cause(input_error=error)
        return Cause(is_device=True)
