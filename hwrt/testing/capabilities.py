"""The bricks that a device claims, and the cases that test those claims."""

import inspect
from collections.abc import Iterator

import numpy as np

from hwrt import Array, Brick, DType, HardwareDevice, InvalidInputError, Runtime, Spec, bricks
from hwrt.bricks.base import known_bricks
from hwrt.graph import Node, Value
from hwrt.hardware.discovery import backend_of
from hwrt.testing.cases import CASES, Case, case
from hwrt.testing.generators import FLOATS, Draw
from hwrt.testing.results import ConformanceError, expect
from hwrt.values.errors import describe

ANY = "*"


def claimed_names(rt: Runtime, device: HardwareDevice) -> frozenset[str]:
    """Return the names of the bricks that a device claims.

    A device may have a list of its own, in place of its backend's. Other plugins' kernels count too.
    """
    name = backend_of(device.device_id)
    own = getattr(device, "supported_operations", rt.backends[name].supported_operations)
    return frozenset(own).union(getattr(device, "extra_operations", ()))


def catalogue() -> list[type[Brick]]:
    return [getattr(bricks, name) for name in CASES]


def other_bricks(rt: Runtime, device: HardwareDevice) -> list[type[Brick]]:
    """Return the bricks outside the catalogue that a plugin brings, or that the device claims."""
    brought = [
        kind for each in rt.plugins.values() for kind in (*each.bricks, *(k.brick for k in each.kernels))
    ]
    names = claimed_names(rt, device).difference(kind.__name__ for kind in brought)
    claimed = [kind for kind in known_bricks() if kind.__name__ in names]
    return [kind for kind in dict.fromkeys([*brought, *claimed]) if kind.__name__ not in CASES]


def case_of(kind: type[Brick], number: int, seed: int = 0) -> Case:
    """Return a case of any brick: from the catalogue, from the brick's `example`, or by guessing."""
    if kind.__name__ in CASES and getattr(bricks, kind.__name__) is kind:
        return case(kind.__name__, number, seed)
    draw = Draw(kind.__name__, number, seed)
    if example := getattr(kind, "example", None):
        try:
            brick, inputs = example(draw)
            return Case(brick, list(map(np.asarray, inputs)))
        except Exception as error:
            raise InvalidInputError(
                f"{kind.__name__}.example must return a brick and a list of inputs: {describe(error)}"
            ) from error
    return _guessed(kind, draw)


def _guessed(kind: type[Brick], draw: Draw) -> Case:
    """Return the default parameters, and inputs of one shape and dtype."""
    advice = f"Give {kind.__name__} a classmethod `example(draw)` that returns a brick and its inputs"
    try:
        brick = kind()
    except TypeError as error:
        raise InvalidInputError(
            f"{kind.__name__} cannot be made without arguments ({error}). {advice}"
        ) from None
    count = sum(each.default is each.empty for each in inspect.signature(brick.infer).parameters.values())
    size, refusals = draw.size(1), []
    for dtype in (draw.one(FLOATS), "float32", "int32"):
        for shape in (draw.shape(least=1), (draw.size(1), size), (size, size), (size,)):
            try:
                brick.output_specs(*[Spec(shape, dtype)] * count)
            except InvalidInputError as error:
                refusals.append(error)
            else:
                return Case(brick, [draw.array(shape, dtype) for _ in range(count)])
    raise InvalidInputError(f"no inputs were found for {kind.__name__} ({refusals[-1]}). {advice}")


def has_kernel(device: HardwareDevice, drawn: Case, constants: bool) -> bool:
    """Whether it runs the brick as it is, unexpanded. With `constants`, all inputs but the first are."""
    specs = list(map(Spec.of, drawn.inputs))
    inputs = tuple(Value(spec, spec if constants and at else None) for at, spec in enumerate(specs))
    outputs = tuple(map(Value, drawn.brick.output_specs(*specs)))
    return says_yes(device, Node(drawn.brick.name, drawn.brick, inputs, outputs))


def says_yes(device: HardwareDevice, node: Node) -> bool:
    """Ask a device whether it supports a node.

    The runtime takes a `supports` that raises for a no, which would hide the fault.
    """
    try:
        answer = device.supports(node)
    except Exception as error:
        raise ConformanceError(f"`supports` raised {describe(error)} for {node}") from error
    expect(
        answer is None or (isinstance(answer, str) and answer),
        f"`supports` gave {answer!r} for {node}. It must give None for a yes, and else the reason",
    )
    return answer is None


def cases_with_kernels(
    device: HardwareDevice, kind: type[Brick], numbers: range, seed: int
) -> Iterator[tuple[int, Case, str]]:
    """Yield the cases that suit a choosy device, with their numbers and the ways that it takes them."""
    for number in numbers:
        if Draw(kind.__name__, number).wide:  # Such a case is costly to draw, and a search draws many.
            continue
        drawn = case_of(kind, number, seed)
        narrowed = Case(drawn.brick, [_as(device.capabilities.precision, each) for each in drawn.inputs])
        for each, way in ((each, way) for each in (drawn, narrowed) for way in ("arrays", "constants")):
            try:
                if has_kernel(device, each, way == "constants"):
                    yield number, each, way
                    break
            except InvalidInputError:  # The brick itself does not take that dtype.
                break


def _as(dtype: DType, array: Array) -> Array:
    own = DType.of(array.dtype)
    with np.errstate(all="ignore"):
        return array.astype(dtype.storage) if own.is_float and own.block == 1 else array
