"""Collect ONNX nodes as plain objects, with helpers for shapes, loops and branches."""

import hashlib
import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from hwrt import Array, InvalidInputError, Spec
from hwrt.bricks import Size

OPSET = 21
INT64, BOOL = np.dtype(np.int64), np.dtype(bool)
END = 2**63 - 1
"""The end of a slice that takes all the rest."""

_SMALL = 8
_COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual"})
_COUNTING = frozenset({"ArgMax", "ArgMin", "NonZero", "Shape"})


class Inexpressible(Exception):
    """ONNX has no operators for a brick with these parameters or inputs."""


class Rows(NamedTuple):
    """The count of live rows of a ragged axis."""

    name: str


Dim: TypeAlias = "int | Size | Rows | OnnxValue"
"""The size of an axis. An int may be a symbolic `Size`, and a value holds one int64."""


def dims_of(spec: Spec) -> tuple[Dim, ...]:
    return spec.shape if spec.ragged is None else (Rows(spec.ragged), *spec.shape[1:])


def key_of(dim: Dim) -> Hashable:
    """Return a key that does not fix a symbolic size, as its hash would."""
    size: Any = dim
    return size.terms if type(size) is Size else size


def _operator(kind: str, is_reflected: bool = False) -> Callable[["OnnxValue", Any], "OnnxValue"]:
    return lambda self, other: self.builder.op(kind, *((other, self) if is_reflected else (self, other)))


@dataclass(eq=False)
class OnnxValue:
    """An edge of the ONNX graph. Python's operators add ONNX's, so `/` truncates integers."""

    builder: "Builder"
    name: str
    dtype: np.dtype[Any]
    array: Array | None = None
    """Its values, if it is an initializer."""
    dims: tuple[Any, ...] = ()
    """Its shape. Only the inputs and outputs of bricks are sure to have it."""
    is_sequence: bool = False

    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", True)
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __and__, __or__, __matmul__ = _operator("And"), _operator("Or"), _operator("MatMul")

    def __invert__(self) -> "OnnxValue":
        return self.builder.op("Not", self)

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    def cast(self, dtype: DTypeLike) -> "OnnxValue":
        if self.dtype == dtype:
            return self
        result = self.builder.op("Cast", self, dtype=dtype, to=np.dtype(dtype))
        result.dims = self.dims
        return result

    def reshape(self, *dims: Dim) -> "OnnxValue":
        if self.array is not None and all(type(dim) is int for dim in dims):
            return self.builder.constant(np.reshape(self.array, dims))
        infers = any(type(dim) is int and dim == -1 for dim in dims)
        result = self.builder.op("Reshape", self, self.builder.shape(dims), allowzero=int(not infers))
        result.dims = dims
        return result

    def transpose(self, *axes: int) -> "OnnxValue":
        if list(axes) == sorted(axes):
            return self
        if self.array is not None:
            return self.builder.constant(self.array.transpose(axes))
        result = self.builder.op("Transpose", self, perm=axes)
        result.dims = tuple(self.dims[axis] for axis in axes) if self.dims else ()
        return result

    def unsqueeze(self, *axes: int) -> "OnnxValue":
        return self.builder.op("Unsqueeze", self, self.builder.shape(axes)) if axes else self

    def squeeze(self, *axes: int) -> "OnnxValue":
        return self.builder.op("Squeeze", self, self.builder.shape(axes))

    def expand(self, *dims: Dim) -> "OnnxValue":
        return self.builder.op("Expand", self, self.builder.shape(dims))

    def slice(self, axis: int, start: Dim, end: Dim = END) -> "OnnxValue":
        return self.builder.op("Slice", self, *(self.builder.shape([each]) for each in (start, end, axis)))

    def take(self, indices: "OnnxValue | int", axis: int = 0) -> "OnnxValue":
        chosen = indices if isinstance(indices, OnnxValue) else self.builder.scalar(indices)
        return self.builder.op("Gather", self, chosen, axis=axis)

    def reduce(self, kind: str, axes: Sequence[int], keepdims: bool = True) -> "OnnxValue":
        if not axes:
            return self
        return self.builder.op(f"Reduce{kind}", self, self.builder.shape(axes), keepdims=int(keepdims))

    def any(self, axes: Sequence[int], keepdims: bool = True) -> "OnnxValue":
        return self.cast(np.int32).reduce("Max", axes, keepdims) > 0


class OnnxNode(NamedTuple):
    """One operator, applied. An attribute may be a dtype or a `Body`."""

    kind: str
    name: str
    inputs: Sequence[OnnxValue | None]
    outputs: Sequence[OnnxValue]
    attributes: dict[str, Any]


@dataclass
class Body:
    """The graph of a model, a loop or a branch."""

    inputs: Sequence[OnnxValue] = ()
    nodes: list[OnnxNode] = field(default_factory=list)
    outputs: Sequence[OnnxValue] = ()

    def all_nodes(self) -> Iterator[OnnxNode]:
        for node in self.nodes:
            yield node
            for inner in node.attributes.values():
                if isinstance(inner, Body):
                    yield from inner.all_nodes()

    def digest(self) -> str:
        """Return a digest of its nodes and its small constants. The values of larger ones do not count."""

        def plain(x: Any) -> Any:
            if isinstance(x, OnnxValue):
                return x.name if x.array is None or x.array.size > _SMALL else x.array.tobytes()
            return None if isinstance(x, Body) else x

        nodes = [(x.kind, [*map(plain, (*x.inputs, *x.attributes.values()))]) for x in self.all_nodes()]
        return hashlib.sha256(ascii(nodes).encode()).hexdigest()[:32]


class RangeCheck(NamedTuple):
    """Integers that a run must find in range, since the brick has no result for others."""

    node: str
    values: Sequence[OnnxValue]
    """The least of them, the greatest, and the size that they index."""
    from_the_end: bool
    message: str | None

    def require(self, least: int, greatest: int, size: int) -> None:
        if (least, greatest) == (END, -END - 1):  # These are the extremes of no values.
            return
        for index in (least, greatest):
            if not -size * self.from_the_end <= index < size:
                fault = self.message or f"index {index} is out of range for size {size}"
                raise InvalidInputError(f"{self.node}: {fault}")


class Builder:
    """Builds one model.

    `size_of` gives the value of a symbolic size or a count of rows. If it `checks_values`, a value that hwrt
    refuses is replaced by a harmless one, and `checks` lists what the caller must test after each run.
    """

    def __init__(self, size_of: Callable[["Builder", Any], OnnxValue], checks_values: bool) -> None:
        self.root = self._body = Body()
        self.checks: list[RangeCheck] = []
        self.known_to_host: Collection[OnnxValue] = ()
        """The inputs that the caller checks itself before each run, as `input_checks` lists."""
        self.input_checks: list[tuple[OnnxValue, Dim, RangeCheck]] = []
        self.scope = ""
        """The name of the brick's node that is being translated."""
        self._size_of, self._checks_values, self._numbers = size_of, checks_values, itertools.count()
        self._constants: dict[Hashable, OnnxValue] = {}
        self._shapes: dict[Hashable, OnnxValue] = {}

    def value(self, dtype: DTypeLike, dims: Sequence[Dim] = ()) -> OnnxValue:
        return OnnxValue(self, f"v{next(self._numbers)}", np.dtype(dtype), dims=tuple(dims))

    def constant(self, values: Any, dtype: DTypeLike | None = None) -> OnnxValue:
        with np.errstate(over="ignore"):
            array = np.asarray(values, dtype)
        made = self.value(array.dtype, array.shape)
        made.array = array
        if array.size > _SMALL:
            return made
        return self._constants.setdefault((array.tobytes(), array.dtype, array.shape), made)

    def op(self, kind: str, *inputs: Any, dtype: DTypeLike | None = None, **attributes: Any) -> OnnxValue:
        """Add a node with one output. A Python number takes the dtype of the first value among the inputs."""
        if dtype is None:
            first = next(x for x in inputs if isinstance(x, OnnxValue))
            dtype = BOOL if kind in _COMPARISONS else INT64 if kind in _COUNTING else first.dtype
        return self.ops(kind, inputs, [dtype], **attributes)[0]

    def ops(
        self, kind: str, inputs: Sequence[Any], dtypes: Sequence[DTypeLike], **attributes: Any
    ) -> list[OnnxValue]:
        like = next((x.dtype for x in inputs if isinstance(x, OnnxValue)), INT64)
        operands = [x if x is None else self._operand(x, like) for x in inputs]
        outputs = [self.value(dtype) for dtype in dtypes]
        name = f"{self.scope}/{kind}_{next(self._numbers)}".lstrip("/")
        self._body.nodes.append(OnnxNode(kind, name, operands, outputs, attributes))
        return outputs

    def _operand(self, x: Any, dtype: np.dtype[Any]) -> OnnxValue:
        if type(x) in (Size, Rows):
            return self.scalar(x).cast(dtype)
        return x if isinstance(x, OnnxValue) else self.constant(x, dtype)

    def where(self, condition: OnnxValue, a: Any, b: Any) -> OnnxValue:
        dtype = (a if isinstance(a, OnnxValue) else b).dtype
        return self.op("Where", condition, self._operand(a, dtype), self._operand(b, dtype), dtype=dtype)

    def equal(self, a: OnnxValue, b: Any) -> OnnxValue:
        return self.op("Equal", a, b)

    def concat(self, axis: int, *parts: OnnxValue) -> OnnxValue:
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=axis)

    def full(self, dims: Sequence[Dim], fill: float, dtype: DTypeLike) -> OnnxValue:
        return self.op("ConstantOfShape", self.shape(dims), dtype=dtype, value=np.full(1, fill, dtype))

    def shape(self, dims: Sequence[Dim]) -> OnnxValue:
        """Return a vector of int64."""
        if not any(type(dim) in (Size, Rows, OnnxValue) for dim in dims):
            return self.constant(list(dims), INT64)
        if any(isinstance(dim, OnnxValue) for dim in dims):
            return self.concat(0, *(x if isinstance(x, OnnxValue) else self.shape([x]) for x in dims))
        if (key := tuple(map(key_of, dims))) not in self._shapes:
            with self._within(self.root):  # Every loop and branch can then use it.
                parts = [self.shape([dim]) for dim in dims] if dims[1:] else [self._size_of(self, dims[0])]
                self._shapes[key] = self.concat(0, *parts)
        return self._shapes[key]

    def scalar(self, dim: Dim) -> OnnxValue:
        return self.shape([dim]).reshape()

    def length(self, x: OnnxValue, axis: int = 0) -> OnnxValue:
        return self.op("Shape", x, start=axis, end=axis + 1)

    def counting(self, count: Dim) -> OnnxValue:
        return self.op("Range", self.scalar(0), self.scalar(count), self.scalar(1))

    def indices(self, x: OnnxValue, size: Dim, from_the_end: bool = False) -> OnnxValue:
        """Return indices as int64, which a run must find in range. It cannot be used in a loop."""
        given, x = x, x.cast(INT64)
        if not self._checks_values:
            return x
        if given in self.known_to_host and not isinstance(size, OnnxValue):
            self.input_checks.append((given, size, RangeCheck(self.scope, (), from_the_end, None)))
            return x
        if x.array is not None and type(size) is int:
            low = -size * from_the_end
            if low <= x.array.min(initial=low) and x.array.max(initial=low - 1) < size:
                return x
        self._check(x, size, from_the_end, None)
        end: Any = size if type(size) is int else self.scalar(size)
        clamped = self.op("Clip", x, 0 - end if from_the_end else 0, end - 1)
        clamped.dims = x.dims
        return clamped

    def unless(
        self, is_refused: Callable[[], OnnxValue], message: str, x: OnnxValue, harmless: int
    ) -> OnnxValue:
        """Return `x`, where a run must fail with `message` if any element is refused."""
        if not self._checks_values:
            return x
        self._check((refused := is_refused()).cast(INT64), 1, False, message)
        return self.where(refused, harmless, x)

    def _check(self, x: OnnxValue, size: Dim, from_the_end: bool, message: str | None) -> None:
        flat = x.reshape(-1)
        values = self.op("ReduceMin", flat), self.op("ReduceMax", flat), self.shape([size])
        self.checks.append(RangeCheck(self.scope, values, from_the_end, message))

    def branch(
        self, condition: OnnxValue, if_true: Callable[[], OnnxValue], if_false: Callable[[], OnnxValue]
    ) -> OnnxValue:
        bodies = {"then_branch": Body(), "else_branch": Body()}
        for body, build in zip(bodies.values(), (if_true, if_false), strict=True):
            with self._within(body):
                body.outputs = [result := self.op("Identity", build())]
        return self.ops("If", [condition], [result.dtype], **bodies)[0]

    def loop(
        self,
        count: Dim,
        build: Callable[..., Sequence[OnnxValue]],
        collected: Sequence[OnnxValue],
        carried: Sequence[OnnxValue] = (),
    ) -> list[OnnxValue]:
        """Repeat `build(round, *carried)`, which gives a piece of each result, and the next `carried`.

        `round` holds one int64. Each of `collected` is the first piece of a result, and usually has no rows.
        Return the pieces of each, joined along the first axis, and then the last carried values.
        """
        firsts = [*(self.op("SequenceConstruct", x) for x in collected), *carried]
        own = [self.value(x.dtype) for x in firsts]
        lists = own[: len(collected)]
        body = Body([number := self.value(INT64), goes_on := self.value(BOOL), *own])
        with self._within(body):
            results = build(number.reshape(1), *own[len(lists) :])
            longer = [self.op("SequenceInsert", *pair) for pair in zip(lists, results, strict=False)]
            again, *nexts = (self.op("Identity", x) for x in (goes_on, *results[len(lists) :]))
            body.outputs = [again, *longer, *nexts]
        for each in (*lists, *longer):
            each.is_sequence = True
        inputs = [self.scalar(count), self.constant(True), *firsts]
        lasts = self.ops("Loop", inputs, [x.dtype for x in firsts], body=body)
        return [
            *(self.op("ConcatFromSequence", x, axis=0) for x in lasts[: len(lists)]),
            *lasts[len(lists) :],
        ]

    @contextmanager
    def _within(self, body: Body) -> Iterator[None]:
        outer, self._body = self._body, body
        try:
            yield
        finally:
            self._body = outer
