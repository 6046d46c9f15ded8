"""Recompute some of a live run in the background, and quarantine a kernel that disagrees."""

import logging
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from hwrt.bricks.assertions import Evidence
from hwrt.checks import reproducer
from hwrt.checks.confirmation import kernel_fault, well_behaved
from hwrt.devices.health import Quarantine
from hwrt.devices.probing import run_alone
from hwrt.devices.sources import source_of
from hwrt.devices.supervisor import DeviceSupervisor
from hwrt.devices.tasks import BackgroundTasks
from hwrt.devices.user_code import UserCode
from hwrt.graph.graph import Node
from hwrt.values.dtypes import Array
from hwrt.values.errors import AssertionFailedError, HwrtError

logger = logging.getLogger("hwrt")

_MOST_PENDING = 2


class Sample(NamedTuple):
    """One node of one run, in arrays that no caller can change."""

    supervisor: DeviceSupervisor
    node: Node
    evidence: Evidence


class ShadowChecks:
    """Judges sampled nodes against their references, and quarantines the kernels that are wrong."""

    def __init__(self, cache_dir: Path, user_code: UserCode, tasks: BackgroundTasks) -> None:
        self._folder, self._user_code, self._tasks = cache_dir / "reproducers", user_code, tasks
        self.random = random.Random(0).random
        """Decides which runs are checked."""
        self._pending = Counter[str]()
        """By the name of a user's brick, whose reference may hang. All of hwrt's own count under ""."""

    @property
    def is_behind(self) -> bool:
        return self._pending[""] >= _MOST_PENDING

    def check_later(self, samples: Sequence[Sample]) -> None:
        groups: dict[str, list[Sample]] = {}
        for sample in samples:
            source = source_of(sample.node.brick)
            groups.setdefault(source.name if source else "", []).append(sample)
        for name, group in groups.items():
            if not name or self._pending[name] < _MOST_PENDING:
                self._pending[name] += 1
                self._tasks.spawn(partial(self._check, name, group))

    async def quarantine_if_wrong(self, sample: Sample) -> AssertionFailedError | None:
        """Quarantine the kernel if the sample shows that it is wrong, and return what shows that.

        Kernels may overflow where their reference does not. So if the inputs have extreme values, the kernel
        must also be wrong with ordinary ones in their place. A reproducer is saved in the background.
        """
        supervisor, node, evidence = sample
        if supervisor.references_in([node]) or not (failure := await self._judge(evidence)):
            return None
        ordinary = await self._user_code.call(partial(well_behaved, evidence), None)
        if ordinary is not None:
            again = await self._run_alone(supervisor, evidence, ordinary)
            if again is None or not await self._judge(again):
                return None
            sample = Sample(supervisor, node, again)
        found = Quarantine(node.brick.name, tuple(spec.dtype.name for spec in node.input_specs), str(failure))
        if supervisor.quarantine(node, found):
            self._tasks.spawn(lambda: self._report(sample, found))
        return failure

    async def _check(self, name: str, samples: Sequence[Sample]) -> None:
        try:
            for sample in samples:
                await self.quarantine_if_wrong(sample)
        finally:
            self._pending[name] -= 1

    async def _judge(self, evidence: Evidence) -> AssertionFailedError | None:
        own = (each.find for each in evidence.brick.assertions if each.name == "equiv_scalar")
        source = source_of(evidence.brick, *own)
        try:
            return await self._user_code.call(partial(kernel_fault, evidence.read_only()), source)
        except HwrtError:  # A reference that hangs says nothing about the kernel.
            return None

    async def _run_alone(
        self, supervisor: DeviceSupervisor, like: Evidence, inputs: Sequence[Array]
    ) -> Evidence | None:
        try:
            return await run_alone(supervisor.device, supervisor.watchdog, like.brick, inputs)
        except HwrtError:
            return None

    async def _report(self, sample: Sample, found: Quarantine) -> None:
        supervisor, node, evidence = sample
        logger.error("%s is quarantined on %s: %s", node, supervisor.id, found.reason)
        try:
            evidence = await self._shrink(supervisor, evidence)
            save = partial(reproducer.save, self._folder, supervisor.id, evidence, found.reason)
            path = await self._user_code.call(save, None)
        except HwrtError as error:
            logger.warning("no reproducer of %s is saved: %s", found.brick, error)
        else:
            supervisor.quarantine(node, replace(found, reproducer=path))
            logger.warning("to see the fault of %s again, run: hwrt verify --replay %s", found.brick, path)

    async def _shrink(self, supervisor: DeviceSupervisor, evidence: Evidence) -> Evidence:
        """Halve the inputs for as long as the kernel still gets them wrong."""
        while True:
            for inputs in reproducer.halvings(evidence.brick, evidence.inputs):
                run = await self._run_alone(supervisor, evidence, inputs)
                if run is not None and await self._judge(run):
                    evidence = run
                    break
            else:
                return evidence
