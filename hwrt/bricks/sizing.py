"""Symbolic sizes inside bricks and other values, and what is computed from such sizes for each run."""

import copy
import gc
import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from hwrt.bricks.base import Brick, recorder
from hwrt.values.dtypes import Array, DType
from hwrt.values.errors import InvalidInputError, TraceError
from hwrt.values.memory import Tensor
from hwrt.values.sizes import Size, Sizes, active_environment, as_examples
from hwrt.values.spec import Spec

_SCALARS = frozenset({bool, int, float, str, type(None), type(...), DType})
_MOST_SEARCHED = 2000
"""An object that refers to more than this many others is assumed to hide a size."""


class Static:
    """An input that the traced function gets as it is: a number, or nested tuples of numbers.

    Each value has a trace of its own, but for Python ints: those that change become symbolic, as sizes do.
    """

    def __init__(self, value: Any) -> None:
        integers: list[int] = []
        self.value, self.skeleton = value, _skeleton(value, integers)
        """All of it but the ints."""
        self.integers = tuple(integers)

    def __repr__(self) -> str:
        return f"Static({self.value!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and (self.skeleton, self.integers) == (
            other.skeleton,
            other.integers,
        )

    def __hash__(self) -> int:
        return hash((self.skeleton, self.integers))

    def with_integers(self, take: Callable[[], int]) -> Any:
        """Return the value, with the next result of `take` in place of each int."""
        return _filled(self.value, take)


def _skeleton(part: Any, integers: list[int]) -> Hashable:
    if type(part) is tuple:
        return tuple(_skeleton(each, integers) for each in part)
    if type(part) is int:
        integers.append(part)
        return None
    if type(part) not in (bool, float):
        raise InvalidInputError(f"a static input holds Python numbers and tuples, not {part!r:.80}")
    return repr(part)


def _filled(part: Any, take: Callable[[], int]) -> Any:
    if type(part) is tuple:
        return tuple(_filled(each, take) for each in part)
    return take() if type(part) is int else part


@dataclass(frozen=True, eq=False)
class Table:
    """An array that the host computes from the sizes of each run."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def at(self, spec: Spec, sizes: Sizes) -> Array:
        return _checked(self.function(*map_sizes(self.arguments, sizes.of)), spec.live(sizes))


def array_from_sizes(function: Callable[..., Any], spec: Spec, *arguments: Any) -> Any:
    """Return `function(*arguments)` as an array of `spec`, without fixing the sizes among the arguments.

    If some are symbolic, the result is a symbol, and the host calls `function` before each run. It must be
    pure and quick, and get every size as an argument.
    """
    if not has_sizes(arguments) or hides_sizes((function, arguments)):
        return _checked(function(*map_sizes(arguments, operator.index)), spec)
    if (active := recorder.get()) is None:
        raise TraceError("array_from_sizes was given a symbolic size outside a traced function")
    return active.table(Table(function, arguments), spec, _key_of((function, spec, *arguments)))


def size_from_sizes(function: Callable[..., int], *arguments: Any) -> int:
    """Like `array_from_sizes`, for one integer that is no polynomial of the sizes. It can be a size."""
    environment = active_environment()
    if environment is None or not has_sizes(arguments) or hides_sizes((function, arguments)):
        return operator.index(function(*map_sizes(arguments, operator.index)))

    def at(sizes: Sizes) -> int:
        return operator.index(function(*map_sizes(arguments, sizes.of)))

    size: int = environment.derived(_key_of((function, *arguments)), at, at(environment.example))
    return size


def map_sizes(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return the value with each `Size` in it changed, or the value itself if that changes nothing.

    It looks into tuples, lists, dicts, slices, specs and the parameters of bricks.
    """
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is Size:
        return change(value)
    if isinstance(value, tuple | list):
        items = [item if type(item) in _SCALARS else map_sizes(item, change) for item in value]
        return value if all(map(operator.is_, items, value)) else getattr(kind, "_make", kind)(items)
    if kind is Spec:
        shape = map_sizes(value.shape, change) if value.is_symbolic else value.shape
        return value if shape is value.shape else Spec(shape, value.dtype)
    if kind is slice:
        changed = map_sizes(parts := (value.start, value.stop, value.step), change)
        return value if changed is parts else slice(*changed)
    if kind is dict:
        changed = map_sizes(entries := list(value.values()), change)
        return value if changed is entries else dict(zip(value, changed, strict=True))
    if isinstance(value, Brick) and (changed := map_sizes(vars(value), change)) is not vars(value):
        value = copy.copy(value)
        vars(value).update(changed)
    return value


def sizes_in(value: Any) -> list[Size]:
    found: list[Size] = []

    def note(size: Size) -> Size:
        found.append(size)
        return size

    map_sizes(value, note)
    return found


def has_sizes(value: Any) -> bool:
    """Whether a brick, a spec, or a tuple of such or of numbers holds a symbolic size of this trace."""
    environment = active_environment()
    return environment is not None and any(size.environment is environment for size in sizes_in(value))


def hides_sizes(value: Any) -> bool:
    """Whether it may refer to a size where `map_sizes` cannot change it, as in a closure."""
    with as_examples():
        waiting, seen = [map_sizes(value, operator.index)], set[int]()
    while waiting and len(seen) < _MOST_SEARCHED:
        each = waiting.pop()
        if type(each) is Size:
            return True
        if type(each) in _SCALARS or id(each) in seen or isinstance(each, ModuleType | Tensor | np.ndarray):
            continue
        seen.add(id(each))
        if isinstance(each, Brick) and each.is_foreign:  # It holds a part of a file, which may be large.
            continue
        if isinstance(each, FunctionType):
            waiting += each.__closure__, each.__defaults__, each.__kwdefaults__
        elif isinstance(each, type):
            waiting += (*vars(each).values(), *each.__bases__) if "<locals>" in each.__qualname__ else ()
        else:
            waiting += gc.get_referents(each)
    return bool(waiting)


def _key_of(value: Any) -> Hashable:
    """Return a key that fixes no size. It holds only while the value is alive."""
    if type(value) is Size:
        return Size, value.terms
    if type(value) is Spec:
        return _key_of(value.shape), value.dtype
    if type(value) in (tuple, list):
        return tuple(map(_key_of, value))
    return repr(value) if type(value) in _SCALARS or isinstance(value, np.generic) else id(value)


def _checked(result: Any, spec: Spec) -> Array:
    array = np.asarray(result, spec.dtype.storage, order="C")
    if array.shape != spec.shape:
        raise InvalidInputError(f"a function of sizes gave the shape {array.shape}, and not that of {spec}")
    return array
