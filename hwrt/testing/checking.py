"""Run one case on one device, and hold the result to the brick's reference."""

import contextlib
from typing import Any

from hwrt import AssertionFailedError, InvalidInputError, Runtime, Spec, Tensor, bricks, convert
from hwrt.graph.promotion import Floats, promote_operands
from hwrt.testing.cases import Case
from hwrt.testing.results import expect_same
from hwrt.values.dtypes import float64

WAYS = ("arrays", "constants", "tensors", "ragged")
"""How a case's inputs reach the kernel. A device may lay constants out in its own way."""
OTHER_SIZES = "other sizes"
"""One more way: as arrays, to a program that was linked with symbolic sizes for larger ones."""
_MOST_GROWN_BYTES = 64 << 20


async def check(
    rt: Runtime, device: str, case: Case, way: str = "arrays", guard_inputs: bool = False
) -> None:
    """Raise an `UnsupportedError` if the device declines the case, and a `BrickError` if it gets it wrong.

    With `guard_inputs`, to change an input that the brick does not write is wrong too.
    """
    has = rt.device(device).capabilities
    case = _promoted(case) if has.computes_in(float64) else case
    brick, given = case.brick, tuple(convert(each, Spec.of(each).dtype) for each in case.inputs)
    given = tuple(each.copy() for each in given) if guard_inputs else given
    specs = [Spec.of(each) for each in given]
    inputs: list[Any] = [
        await rt.put(array, device=device) if way in ("constants", "tensors") or at in brick.writes else array
        for at, array in enumerate(case.inputs)
    ]
    if way == "constants":
        result = await rt.run(  # With a name, it is not fused into another brick.
            lambda first: brick(first, *inputs[1:], name=brick.name), inputs[0], device=device, keep=True
        )
    elif way == "ragged" and (roomy := _with_spare_rows(brick, specs)):
        result = await rt.run(await rt.capture(brick, *roomy, device=device), *inputs)
    elif way == OTHER_SIZES and not brick.writes:
        program = await rt.capture(
            lambda *x: brick(*x, name=brick.name), *_grown(brick, specs, 3), device=device
        )
        await program.warm(*_grown(brick, specs, 2))
        result = await rt.run(program, *inputs)
    else:
        result = await rt.run(brick, *inputs, device=device, keep=way == "tensors")

    returned = (
        ()
        if result.output is None
        else result.output
        if isinstance(result.output, tuple)
        else (result.output,)
    )
    outputs = tuple([await rt.get(each) if isinstance(each, Tensor) else each for each in returned])
    expected, found = brick.output_specs(*specs), tuple(map(Spec.of, outputs))
    if found != expected:
        raise AssertionFailedError("equiv_scalar", str(expected), str(found))
    for at in (at for at in range(len(given)) if guard_inputs and at not in brick.writes):
        after = await rt.get(inputs[at]) if isinstance(inputs[at], Tensor) else inputs[at]
        expect_same(convert(after, specs[at].dtype), given[at], f"after the run, input {at}")
    written = tuple([await rt.get(inputs[position]) for position in brick.writes])
    await rt.to_thread(bricks.equiv_scalar().check, has.evidence(brick, given, outputs, written))


def _promoted(case: Case) -> Case:
    """Return the case as a device with float64 gets it, where NumPy would compute it in that."""
    specs = list(map(Spec.of, case.inputs))
    neither = [False] * len(specs)
    dtypes = promote_operands(case.brick, specs, neither, neither, Floats.SINGLE).dtypes
    if float64 not in dtypes.values():
        return case
    inputs = [convert(x, dtypes[at]) if at in dtypes else x for at, x in enumerate(case.inputs)]
    return Case(case.brick.in_float64(), inputs)


def _grown(brick: bricks.Brick, specs: list[Spec], factor: int) -> list[Spec]:
    """Return the specs with each size multiplied, wherever it occurs, if the brick takes that."""
    original, grown = specs, set[int]()
    for size in sorted({size for spec in specs for size in spec.shape if size > 1}):
        tried = [
            Spec([n * factor if n in {*grown, size} else n for n in spec.shape], spec.dtype)
            for spec in original
        ]
        with contextlib.suppress(InvalidInputError):
            if sum(spec.nbytes for spec in (*tried, *brick.output_specs(*tried))) < _MOST_GROWN_BYTES:
                specs, grown = tried, {*grown, size}
    return specs


def _with_spare_rows(brick: bricks.Brick, specs: list[Spec]) -> list[Spec] | None:
    """Return the specs with ragged rows and spare capacity, if the brick maps or reduces rows."""
    first = specs[0]
    if first.ndim < 1 + (first.dtype.block > 1) or isinstance(brick, bricks.Slice) or brick.writes:
        return None
    rows, outputs = first.shape[0], brick.output_specs(*specs)
    alike = [at for at, spec in enumerate(specs) if spec.shape[:1] == (rows,) and spec.dtype.block == 1]
    for ragged in ([0], [0, *alike]):
        try:
            for count in (rows + 3, rows + 4, rows + 5):
                grown = [spec.with_rows(count) if at in ragged else spec for at, spec in enumerate(specs)]
                for before, after in zip(outputs, brick.output_specs(*grown), strict=True):
                    follows = before.shape[:1] == (rows,) and after == before.with_rows(count)
                    bricks.require(follows or after == before, "its rows do not follow")
        except InvalidInputError:
            continue
        return [spec.with_rows(rows + 3, "rows") if at in ragged else spec for at, spec in enumerate(specs)]
    return None
