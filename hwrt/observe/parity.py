"""Run the same work on two devices, and name the first step at which they diverge."""

import math
import zlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from hwrt.hardware import Feature
from hwrt.observe.comparison import TraceComparison
from hwrt.observe.events import numbers_of, relative_distance, summarize
from hwrt.observe.tracer import BrickTracer
from hwrt.runtime.program import Program
from hwrt.runtime.runtime import Runtime
from hwrt.runtime.staged import comparing
from hwrt.values.errors import require

if TYPE_CHECKING:
    from hwrt.llm import Model
    from hwrt.llm.model import Prompt

DRIFT = 0.14
"""The distance at which the cosine falls to 0.99. A fault is found by recomputing, however small it is."""
WHOLE = "(the whole program)"
_SAME_DEVICE, _FUSED = 0.001, 0.05
"""How far the output may move when the steps run apart. A device that fuses them then rounds differently."""


async def parity(
    rt: Runtime,
    work: Callable[..., Any] | Program,
    *inputs: Any,
    devices: Sequence[str],
    tolerance: float = DRIFT,
    fallback: bool = False,
) -> TraceComparison:
    """Compare a brick, a function or a program on two devices. It runs twice on each.

    With `fallback`, the steps that a device cannot run go elsewhere. It must run at least one.
    """
    require(
        isinstance(devices, list | tuple) and len(devices) == 2, f"parity takes two devices, not {devices!r}"
    )
    program = (
        work
        if isinstance(work, Program)
        else await rt.capture(work, *inputs, device=devices[0], fallback=fallback)
    )

    require(
        not program.writes_in_place,
        f"{program.name} writes in place, so it cannot run again on the same inputs",
    )

    first, second = [await trace_program(rt, program, inputs, [device], fallback) for device in devices]
    return await rt.to_thread(BrickTracer.compare, first, second, tolerance)


async def trace_program(
    rt: Runtime, program: Program, inputs: Sequence[Any], devices: Sequence[str], fallback: bool = False
) -> BrickTracer:
    async def run() -> Any:
        return (await rt.run(program, *inputs, device=devices, fallback=fallback)).output

    tracer = await _trace(rt, program, run, first := rt.device(devices[0]).device_id)
    used = {event.device_id for event in tracer.events if event.name != WHOLE}
    require(not fallback or first in used, f"{first} runs no step of {program.name} that can be compared")
    return tracer


async def trace_model(rt: Runtime, model: "Model", prompt: "Prompt", decoded: int = 2) -> BrickTracer:
    """Return a checked trace of a prompt. Its last `decoded` tokens pass one at a time, as in decoding.

    An encoder takes all of them in one pass.
    """
    tokens, generates = await model.tokenize(prompt), model.kind == "generation"
    decoded = decoded if generates else 0

    async def run() -> Any:
        return (
            await model.next_logprobs(tokens, decoded=decoded)
            if generates
            else (await model.encode([tokens])).output
        )

    tracer = await _trace(rt, model.program, run, model.device_id)
    digest = zlib.crc32(repr(tokens).encode())
    tracer.subject = f"{len(tokens)} tokens ({digest:08x}), {decoded} decoded, with {model.weights} weights"
    return tracer


async def _trace(
    rt: Runtime, program: Program, run: Callable[[], Awaitable[Any]], device_id: str
) -> BrickTracer:
    """Trace work on one device.

    A traced run is cut into steps, which hides a fault in fusing them or in reusing their memory. So the work
    runs once more as it usually does, and must give the same.
    """
    tracer = BrickTracer(check=True)
    with comparing():
        with program.attach(tracer):
            stepwise = await run()
        whole = await run()
    limit = _FUSED if Feature.FUSES in rt.device(device_id).capabilities.features else _SAME_DEVICE

    def conclude() -> None:
        for pair in zip(_leaves(stepwise), _leaves(whole), strict=True):
            apart, together = (summarize(WHOLE, tracer.position - 1, numbers_of(each), True) for each in pair)
            # Against the spread of the values: log-probabilities share an offset that would hide a fault.
            spread = math.sqrt(max(1 - apart.length * (apart.mean / (apart.l2_norm or 1)) ** 2, 1e-6))
            distance, fault = relative_distance(apart, together) / spread, None
            if distance > limit or (apart.nans, apart.infinities) != (
                together.nans,
                together.infinities,
            ):
                fault = (
                    f"its output is a relative distance of {distance:.2g} from that of its steps, run apart"
                )
            tracer.events.append(
                replace(together, device_id=device_id, is_checked=True, fault=fault, values=None)
            )

    await rt.to_thread(conclude)
    return tracer


def _leaves(tree: Any) -> list[Any]:
    if isinstance(tree, Mapping | tuple | list):
        return [
            leaf for each in (tree.values() if isinstance(tree, Mapping) else tree) for leaf in _leaves(each)
        ]
    is_opaque = type(tree) is float or (isinstance(tree, np.ndarray) and tree.dtype.hasobject)
    return [] if tree is None or is_opaque else [tree]
