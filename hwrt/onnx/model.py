"""An ONNX file as a function of bricks."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from hwrt import InvalidInputError, ModelError
from hwrt.bricks import Symbol, scope
from hwrt.onnx import steps
from hwrt.onnx.limits import FOLDING_BYTES
from hwrt.onnx.parsing import Parser
from hwrt.onnx.ports import Port, UntypedPort, admit, printable
from hwrt.onnx.steps import Slot, Step
from hwrt.onnx.values import Value, Work, cast, dtype_of, is_float, shared
from hwrt.onnx.wire import ModelFile

_MOST_LISTED = 250


class Model:
    """A parsed file, which is traced by calling it.

    What does not depend on shapes is folded once, here, and the rest each time that it is traced.
    """

    def __init__(self, name: str, file: ModelFile, seed: int | None) -> None:
        self.__name__, self._external, self.seed = printable(name), file.external, seed
        parsed = Parser(file.proto, file.external)
        file.external.release_held()
        self.inputs, self.outputs = parsed.inputs, parsed.outputs
        self._slots, self._body = parsed.input_slots, parsed.body
        live = require_supported(parsed)
        steps.label_indices(self._body, live)
        self._folding_bytes = FOLDING_BYTES + 4 * (file.size + self._external.nbytes)
        work = Work(False, self._folding_bytes)
        with work.active():
            steps.fold(self._body, parsed.constants, work)
        needed = set[Slot]()
        steps.prune(self._body, needed)
        self._constants = {slot: value for slot, value in parsed.constants.items() if slot in needed}

    def __call__(self, /, **given: Symbol) -> dict[str, Value]:
        self._external.require_unchanged()
        try:
            values = self._constants | dict(zip(self._slots, admit(self.inputs, given), strict=True))
        except InvalidInputError as error:
            raise InvalidInputError(f"{self.__name__}: {error}") from None
        work, outputs = Work(True, self._folding_bytes), {}
        try:
            with work.active():
                for port, value in zip(self.outputs, steps.run(self._body, values, work), strict=True):
                    with scope(printable(port.name)):
                        outputs[port.name] = shared(_as_declared(port, value))
        except InvalidInputError as error:
            shapes = ", ".join(f"{name!r} of {x.spec}" for name, x in given.items()) or "no inputs"
            raise InvalidInputError(
                f"{self.__name__} does not run with {shapes}: {error}"
            ) from error.__cause__
        return outputs


def require_supported(parsed: Parser) -> steps.Live:
    """Prune a model, and refuse it if it needs what hwrt lacks. No weight's values are read."""
    needed = set[Slot]()
    live: steps.Live = {slot: (name,) for slot, name in parsed.input_slots.items()}
    steps.prune(parsed.body, needed)
    if lacks := [*_grouped(steps.lacks_of(parsed.body, needed, live)), *parsed.lacks]:
        more = [f"and {len(lacks) - _MOST_LISTED:,} more"] * (len(lacks) > _MOST_LISTED)
        raise ModelError("\n  ".join(["it needs what hwrt lacks:", *lacks[:_MOST_LISTED], *more]))
    return live


def _as_declared(port: Port | UntypedPort, value: Value | list[Value]) -> Value:
    """Return an output in the type that the file declares. Narrow floats have been computed in float32."""
    if isinstance(value, list):
        raise InvalidInputError(f"the output {port.name!r} is a sequence, and not a tensor")
    if port.dtype is None:
        return value
    dtype = dtype_of(value)
    is_rounded = port.dtype.is_float and is_float(value) and dtype != np.float64
    if not (is_rounded or np.can_cast(dtype, port.dtype.storage)):
        raise InvalidInputError(
            f"the output {port.name!r} is {dtype}, but the file declares {port}. "
            "Correct its type, or add a Cast"
        )
    return cast(value, port.dtype.storage)


def _grouped(lacks: Iterable[tuple[str, Step]]) -> list[str]:
    labels = defaultdict[str, list[str]](list)
    for lack, step in lacks:
        labels[lack].append(step.label)
    return [
        f"{lack}, at '{first}'" + f" and {len(others):,} more" * bool(others)
        for lack, (first, *others) in sorted(labels.items())
    ]
