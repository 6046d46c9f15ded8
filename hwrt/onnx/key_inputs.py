"""The pass that gives each random node its key, as one more input."""

import itertools
from collections.abc import Iterator

import numpy as np

from hwrt.onnx.operators import Operator
from hwrt.onnx.operators.random import key_of_round
from hwrt.onnx.steps import Body, Slot, Step, Values

_KEY_OF_ROUND = Operator(key_of_round, 1)


def add_key(body: Body, constants: Values, slots: Iterator[Slot]) -> Slot | None:
    """Return the slot of the run's key, or `None` if no node draws. `slots` yields unused ones."""
    key = next(slots)
    return key if _pass_key(body, key, dict(constants), slots, itertools.count()) else None


def _pass_key(body: Body, key: Slot, known: Values, slots: Iterator[Slot], streams: Iterator[int]) -> bool:
    """Give `key` to each node of a body that draws, and return whether any does."""
    draws = False
    for step in body.steps:
        for branch in step.branches:
            inner = next(slots) if step.kind == "Loop" else key
            if _pass_key(branch, inner, known, slots, streams):
                draws = True
                if inner != key:
                    mix = Step(step.label, step.kind + "Key", (key, branch.inputs[0]), (inner,))
                    mix.operator = _KEY_OF_ROUND
                    branch.steps.insert(0, mix)
        if step.kind == "Constant":
            known.update(zip(step.outputs, [step.attributes.get("value")], strict=False))
        if step.operator and step.operator.key is not None and not _is_idle_dropout(step, known):
            step.inputs = (*(step.inputs + (None,) * step.operator.key)[: step.operator.key], key)
            step.attributes["stream"], draws = next(streams), True
    return draws


def _is_idle_dropout(step: Step, known: Values) -> bool:
    if step.kind != "Dropout":
        return False
    ratio, trains = (step.inputs + (None,) * 3)[1:3]
    values = [known.get(slot) for slot in (ratio, trains) if slot is not None]
    return trains is None or any(isinstance(x, np.ndarray) and not x.any() for x in values)
