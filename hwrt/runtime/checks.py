"""Evaluate a brick's assertions on a run of that brick."""

from collections.abc import Sequence
from functools import partial

from hwrt.bricks.assertions import Evidence
from hwrt.bricks.base import Brick
from hwrt.runtime.result import TokenResult
from hwrt.runtime.session import Session
from hwrt.values.dtypes import Array
from hwrt.values.memory import Tensor

SAMPLE_EVERY = 128


async def check_run(
    session: Session,
    brick: Brick,
    count: int,
    inputs: Sequence[Array | Tensor],
    outputs: Sequence[Array | Tensor],
    result: TokenResult,
) -> None:
    """Raise if the brick's `count`th run breaks an assertion that is due.

    A brick that writes in place is not sampled, as its inputs are no longer what it was given. Nor is a
    run of the reference itself: no kernel took part, and only float32's rounding could show.
    """
    sampling = (
        count % SAMPLE_EVERY == 0
        and not brick.writes
        and "reference" not in session.devices[result.device_id].capabilities.features
    )
    due = [assertion for assertion in brick.assertions if sampling or not assertion.sampled]
    if not due:
        return

    async def on_host(operands: Sequence[Array | Tensor]) -> tuple[Array, ...]:
        tensors = session.tensors
        return tuple(
            [await (tensors.read(x) if isinstance(x, Tensor) else tensors.plain(x)) for x in operands]
        )

    precision = max(
        (session.devices[id].capabilities.precision for id in result.devices), key=lambda p: p.epsilon
    )
    evidence = Evidence(
        brick, await on_host(inputs), await on_host(outputs), precision, result.us_per_token, result.budget
    )
    for assertion in due:
        await session.host.call(partial(assertion.check, evidence))
