"""Recompute some of a live run in the background, and quarantine a kernel that disagrees."""

import logging
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hwrt.bricks.assertions import Assertion, Evidence, equiv_scalar
from hwrt.graph.graph import Node
from hwrt.hardware.worker import Worker
from hwrt.runtime import reproducer
from hwrt.runtime.check_settings import CheckSettings
from hwrt.stations.health import Quarantine
from hwrt.stations.probing import run_alone
from hwrt.stations.station import Owner, Station
from hwrt.values.arrays import convert, widen
from hwrt.values.dtypes import Array
from hwrt.values.errors import AssertionFailedError, BrokenReferenceError, HwrtError

logger = logging.getLogger("hwrt")

_MOST_PENDING = 2
_NEAR_OVERFLOW = 1e30


class Sample(NamedTuple):
    """One node of one run, in arrays that nothing else refers to."""

    station: Station
    node: Node
    evidence: Evidence


def disagreement(assertion: Assertion, run: Evidence) -> AssertionFailedError | None:
    """The failure of a check that the runtime makes unasked, if the kernel is to blame for it.

    It is not if the inputs are ill-conditioned, so that the reference fails too when it computes in float32.
    Nor for an element that is NaN or near to overflow, where the order of the operations decides it.
    """
    try:
        assertion.check(run)
    except BrokenReferenceError:
        return None
    except AssertionFailedError as failure:
        if run.brick.writes or not assertion.needs_inputs:
            return failure
        try:
            with np.errstate(all="ignore"):
                plain = run.brick.evaluate(*(widen(each, np.float32) for each in run.inputs))
                outputs = tuple(convert(a, b.dtype) for a, b in zip(plain, run.outputs, strict=True))
            assertion.check(replace(run, outputs=outputs))
        except HwrtError:
            return None
        try:
            assertion.check(replace(run, outputs=tuple(map(_forgiven, run.outputs, outputs))))
        except AssertionFailedError as remaining:
            return remaining
    return None


def _forgiven(found: Array, plain: Array) -> Array:
    """The output, with the reference's own value wherever that is NaN or near to overflow."""
    if found.dtype.names:
        return found
    with np.errstate(all="ignore"):
        return np.where(np.abs(plain.astype(np.float64)) < _NEAR_OVERFLOW, found, plain)


class Shadows:
    def __init__(self, settings: CheckSettings, cache_dir: Path, host: Worker, owner: Owner) -> None:
        self._rate, self._folder, self._host, self._owner = (
            settings.shadow_rate,
            cache_dir / "reproducers",
            host,
            owner,
        )
        self._random, self._pending = random.Random(0), 0

    def is_due(self, runs: int) -> bool:
        """Whether to sample this run, which stands for `runs`. None is while the checks are behind."""
        return self._random.random() < self._rate * runs and self._pending < _MOST_PENDING

    def check_later(self, samples: Sequence[Sample]) -> None:
        self._pending += 1
        self._owner.spawn(lambda: self._check(samples))

    def convict(self, sample: Sample, failure: AssertionFailedError) -> None:
        """Quarantine the kernel now, and save a reproducer in the background."""
        station, node, _ = sample
        found = Quarantine(node.brick.name, tuple(spec.dtype.name for spec in node.input_specs), str(failure))
        if station.quarantine(node, found):
            self._owner.spawn(lambda: self._report(sample, found))

    async def _check(self, samples: Sequence[Sample]) -> None:
        try:
            for sample in samples:
                if failure := await self._judge(sample.evidence):
                    self.convict(sample, failure)
        finally:
            self._pending -= 1

    async def _judge(self, evidence: Evidence) -> AssertionFailedError | None:
        # A brick that states its own tolerance is held to that one.
        own = (each for each in evidence.brick.assertions if each.name == "equiv_scalar")
        return await self._host.call(partial(disagreement, next(own, equiv_scalar()), evidence))

    async def _report(self, sample: Sample, found: Quarantine) -> None:
        station, node, evidence = sample
        logger.error("%s is quarantined on %s: %s", node, station.id, found.reason)
        try:
            evidence = await self._shrink(station, evidence)
            path = await self._host.call(
                lambda: reproducer.save(self._folder, station.id, evidence, found.reason)
            )
        except HwrtError as error:
            logger.warning("no reproducer of %s is saved: %s", found.brick, error)
        else:
            station.quarantine(node, replace(found, reproducer=path))
            logger.warning("to see the fault of %s again, run: hwrt verify --replay %s", found.brick, path)

    async def _shrink(self, station: Station, evidence: Evidence) -> Evidence:
        """Halve the inputs for as long as the kernel still gets them wrong."""
        while True:
            for inputs in reproducer.halvings(evidence.brick, evidence.inputs):
                try:
                    run = await station.watchdog.wait_for(run_alone(station.device, evidence.brick, inputs))
                except HwrtError:
                    continue
                if run is not None and await self._judge(run):
                    evidence = run
                    break
            else:
                return evidence
