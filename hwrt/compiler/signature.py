"""Check a call's inputs against what a program takes."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hwrt.bricks.base import Brick
from hwrt.bricks.sizing import Static
from hwrt.graph.promotion import Floats
from hwrt.graph.tracing import name_of
from hwrt.memory.tensors import Tensors
from hwrt.values.arrays import as_array, is_weak, short_type
from hwrt.values.dtypes import Array, DType, float32, float64, int32, opaque, uint64
from hwrt.values.errors import InvalidInputError, locate
from hwrt.values.lru import Lru
from hwrt.values.memory import Tensor
from hwrt.values.spec import Spec, spec_with

Operand = Array | Tensor | Spec
DynamicAxes = Mapping[int, Mapping[int, str]]
"""By an input's position and then by axis, the name of each size that is declared to change."""

_MOST_LAYOUTS = 512
_MOST_FAMILIES = 32
_NO_VALUES = np.empty(0, np.uint8)
_LONGEST_IN_FLOAT32 = 1 << 24
"""float32 holds every integer up to this one."""


class Typing(NamedTuple):
    """What decides the dtypes of a trace, beside the specs of its inputs."""

    floats: Floats = Floats.SINGLE
    weak: frozenset[int] = frozenset()
    """The positions of the inputs that are Python numbers or lists, and have been given no dtype."""
    shorts: tuple[tuple[int, type], ...] = ()
    """The position and type of each int16 or uint16 array, whose spec says int32."""
    statics: tuple[tuple[int, Static], ...] = ()
    """The position and value of each static input. An empty array stands for it among the operands."""


@dataclass(frozen=True, eq=False)
class InputLayout:
    """All that compiling and placing know of a call's inputs. Calls that are alike share one object."""

    specs: tuple[Spec, ...]
    rows: dict[str, int]
    """The live row count of each ragged axis."""
    typing: Typing
    tensors: tuple[int, ...]
    """The positions of the inputs that are tensors."""
    homes: tuple[str, ...]
    """The device of each of those."""
    family: Hashable
    """All that decides a trace, apart from `sizes`."""

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The size of each axis of each input, and then the ints of the static inputs."""
        integers = [n for _, static in self.typing.statics for n in static.integers]
        return *[size for spec in self.specs for size in spec.shape], *integers

    @cached_property
    def rounded(self) -> "InputLayout":
        typing = self.typing._replace(floats=Floats.ROUNDED)
        return replace(self, typing=typing, family=(self.family, Floats.ROUNDED))


class Inputs(NamedTuple):
    """A call's inputs, in the program's order. A `Spec` stands for one that has no values yet."""

    operands: Sequence[Operand]
    layout: InputLayout

    def rounded(self) -> "Inputs":
        """Return the same inputs, for a trace in which every float64 is rounded to float32."""
        return Inputs(self.operands, self.layout.rounded)


class Signature:
    """Binds calls to a function's inputs. An `example` call gives their names, ragged axes and precisions."""

    def __init__(self, work: Callable[..., Any], example: Sequence[Any] | None) -> None:
        self._work = work
        self._dtypes: dict[int, DType] = {}
        """By position, the dtypes that wider arrays, Python numbers and lists are converted to."""
        self.keywords: tuple[str, ...] | None = None
        """The names under which the function gets its inputs, if it was captured with a mapping."""
        self.keyword_set: frozenset[str] | None = None
        self.dynamic_axes: DynamicAxes = {}
        self.starts_symbolic = False
        """Whether those are symbolic from the first call on any device, and not only on one that compiles."""
        self._layouts = Lru[Hashable, InputLayout](_MOST_LAYOUTS)
        self._alike = Lru[Hashable, InputLayout](_MOST_FAMILIES)
        """A layout for each of the latest `_kinds_of`."""
        self._axes: tuple[str | None, ...] | None = None
        if example is not None:
            if _is_mapping(example) and not isinstance(work, Brick):
                self.keywords = tuple(example[0])
                self.keyword_set = frozenset(self.keywords)
            self._axes = tuple(x.ragged if isinstance(x, Spec) else None for x in self._in_order(example))

    def bind_known(self, given: Sequence[Any]) -> Inputs | None:
        """Bind arrays and tensors like earlier ones, with no checks. Only the sizes of arrays may differ."""
        if len(given) == 1 and type(given[0]) is dict:
            given = self._in_order(given)
        if (layout := self._layouts.get(key := _key_of(given))) is None:
            if key is None or (alike := self._alike.get(_kinds_of(given))) is None:
                return None
            layout = self._layouts.put(key, _resized(alike, given))
        if layout.typing.statics:
            given = [_NO_VALUES if type(each) is Static else each for each in given]
        return Inputs(given, layout)

    def bind(self, given: Sequence[Any]) -> Inputs:
        """Check a call's inputs, and work out their specs and ragged rows."""
        given = self._in_order(given)
        operands = tuple(self._operand(at, x) for at, x in enumerate(given))
        axes = (None,) * len(operands) if self._axes is None else self._axes
        if len(operands) != len(axes):
            names = f": {list(self.keywords)}" if self.keywords else ""
            raise InvalidInputError(
                f"{name_of(self._work)} takes {len(axes)} inputs, not {len(operands)}{names}"
            )
        specs, rows = [], dict[str, int]()
        literals = {at: x for at, x in enumerate(operands) if x is not given[at] and is_weak(given[at])}
        weak = dict(literals)
        for at, (operand, axis) in enumerate(zip(operands, axes, strict=True)):
            if self._dtypes.get(at) is opaque:
                specs.append(Spec((), opaque))
                weak.pop(at, None)
                continue
            spec = spec_of(operand)
            if at in self._dtypes and _converts(spec.dtype, self._dtypes[at], at in literals):
                spec = Spec(spec.shape, self._dtypes[at], spec.ragged)
                weak.pop(at, None)
            if spec.ragged != axis:
                spec = spec.with_rows(spec.shape[0], axis) if spec.shape else Spec((), spec.dtype, axis)
            if axis is not None and rows.setdefault(axis, spec.shape[0]) != spec.shape[0]:
                raise InvalidInputError(
                    f"inputs that share the ragged axis {axis!r} have {rows[axis]} and {spec.shape[0]} rows"
                )
            specs.append(spec)
        held = ((at, short_type(x)) for at, x in enumerate(operands) if specs[at].dtype is int32)
        short = tuple((at, kind) for at, kind in held if kind)
        statics = tuple((at, x) for at, x in enumerate(given) if isinstance(x, Static))
        typing = Typing(*_weakness(specs, weak), short, statics)
        homes = {at: x.device_id for at, x in enumerate(operands) if isinstance(x, Tensor)}
        key = _key_of(given) or (tuple(specs), typing, *homes.items())
        family: tuple[Any, ...] = (
            *((spec.ndim, spec.dtype.name) for spec in specs),
            *typing[:3],
            *((at, static.skeleton) for at, static in statics),
        )
        layout = InputLayout(tuple(specs), rows, typing, tuple(homes), tuple(homes.values()), family)
        if not rows and all(x.dtype.block == 1 for x in specs) and (kinds := _kinds_of(given)):
            self._alike.put(kinds, layout)
        return Inputs(operands, self._layouts.touch(key) or self._layouts.put(key, layout))

    def convert_to(self, dtypes: Mapping[int, DType]) -> None:
        """From now on, convert the wider arrays, Python numbers and lists at these positions."""
        self._dtypes = dict(dtypes)
        self._layouts.clear()
        self._alike.clear()

    def keep_precisions(self, example: Inputs) -> None:
        """From now on, convert what is given in place of the floats of `example` to their precision."""
        specs, weak = example.layout.specs, example.layout.typing.weak
        floats = (at for at, spec in enumerate(specs) if spec.dtype.is_float and at not in weak)
        self.convert_to({at: float64 if specs[at].dtype is float64 else float32 for at in floats})

    def _operand(self, at: int, given: Any) -> Operand:
        if isinstance(given, Static):
            return _NO_VALUES
        if self._dtypes.get(at) is opaque:
            return given  # type: ignore[no-any-return]  # Only a staged program's conductor gets it.
        try:
            return given if isinstance(given, Tensor | Spec) else as_array(given)
        except InvalidInputError as error:
            if self.keywords and at < len(self.keywords):
                locate(error, f"the input {self.keywords[at]!r}")
            raise

    def _in_order(self, given: Sequence[Any]) -> Sequence[Any]:
        if not _is_mapping(given):
            return given
        named: Mapping[str, Any] = given[0]
        names = self.keywords
        if names is None:
            function = self._work.infer if isinstance(self._work, Brick) else self._work
            names = tuple(inspect.signature(function).parameters)[: (self._axes and len(self._axes)) or None]
        if set(named) != set(names):
            faults = [f"{name!r} is missing" for name in names if name not in named]
            faults += [f"{name!r} is not one of them" for name in named if name not in names]
            raise InvalidInputError(
                f"{name_of(self._work)} takes the inputs {list(names)}, but {' and '.join(faults)}"
            )
        return [named[name] for name in names]


def _key_of(given: Sequence[Any]) -> tuple[object, ...] | None:
    """Return what decides the layout of inputs that are all plain arrays or tensors."""
    key: list[object] = []
    for each in given:
        if type(each) is np.ndarray:
            key += each.shape, each.dtype
        elif type(each) is Tensor:
            key += each.spec, each.memory.device_id
        elif type(each) is Static:
            key.append(each)
        else:
            return None
    return tuple(key)


def _kinds_of(given: Sequence[Any]) -> tuple[object, ...] | None:
    """Like `_key_of`, without the sizes of arrays and the ints of static inputs."""
    kinds: list[object] = []
    for each in given:
        if type(each) is np.ndarray:
            kinds += each.ndim, each.dtype
        elif type(each) is Tensor:
            kinds += each.spec, each.memory.device_id
        elif type(each) is Static:
            kinds.append((each.skeleton,))
        else:
            return None
    return tuple(kinds)


def _resized(layout: InputLayout, given: Sequence[Any]) -> InputLayout:
    """Return the layout of inputs that are of the same kinds as those which had `layout`."""
    specs = [
        spec_with(x.shape, spec.dtype) if type(x) is np.ndarray else spec
        for x, spec in zip(given, layout.specs, strict=True)
    ]
    typing = layout.typing
    if typing.statics:
        typing = typing._replace(statics=tuple([(at, given[at]) for at, _ in typing.statics]))
    return InputLayout(tuple(specs), layout.rows, typing, layout.tensors, layout.homes, layout.family)


def _converts(given: DType, declared: DType, is_literal: bool) -> bool:
    """Whether an input is converted before the run, which refuses a value that `declared` cannot hold."""
    if is_literal:
        return given.is_integer or (given.is_float and declared.is_float)
    is_alike = (given.is_integer and declared.is_integer) or (given.is_float and declared.is_float)
    return is_alike and given.block == 1 and not np.can_cast(given.storage, declared.storage)


def _weakness(specs: Sequence[Spec], weak: Mapping[int, Any]) -> tuple[Floats, frozenset[int]]:
    strong = {spec.dtype for at, spec in enumerate(specs) if at not in weak}
    needs_float64, positions = float64 in strong, set(weak)
    for at, array in weak.items():
        if specs[at].dtype.is_integer:
            least, most = int(array.min(initial=0)), int(array.max(initial=0))
            needs_float64 |= max(-least, most) > _LONGEST_IN_FLOAT32
            if least < 0 and uint64 in strong:  # It cannot take that dtype, so it keeps its own.
                positions.remove(at)
    return Floats.DOUBLE if needs_float64 else Floats.SINGLE, frozenset(positions)


async def share_inputs(given: Sequence[Any], tensors: Tensors) -> Sequence[Any]:
    """Return the inputs, with a tensor in place of each that another library holds on a device."""
    if _is_mapping(given):
        return [{name: await tensors.shared(value) for name, value in given[0].items()}]
    return [value if type(value) is np.ndarray else await tensors.shared(value) for value in given]


def spec_of(operand: Operand) -> Spec:
    if isinstance(operand, Spec):
        return operand
    return operand.spec if isinstance(operand, Tensor) else Spec.of(operand)


def _is_mapping(inputs: Sequence[Any]) -> bool:
    return len(inputs) == 1 and isinstance(inputs[0], Mapping)
