"""Turn a plain function of bricks into a graph, by calling it on symbols."""

import operator
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, cast

import numpy as np

from hwrt.bricks.base import Brick, recorder
from hwrt.bricks.casts import Cast
from hwrt.bricks.logic import BitwiseXor, Invert
from hwrt.bricks.naming import prefix
from hwrt.bricks.sizing import Table, hides_sizes, map_sizes
from hwrt.bricks.symbol import Symbol
from hwrt.graph.graph import Graph, Node, Value
from hwrt.graph.promotion import Floats, promote_operands
from hwrt.values.arrays import as_array, convert, is_weak, short_type
from hwrt.values.dtypes import Array, DType, float32, float64, int32, uint64
from hwrt.values.errors import BrickError, HwrtError, InvalidInputError, TraceError, describe, require
from hwrt.values.memory import Tensor
from hwrt.values.pacing import give_way
from hwrt.values.sizes import active_environment, as_size, guarding_text
from hwrt.values.spec import Spec

MAX_NODES = 200_000

_PLAIN = frozenset({bool, int, float, str, type(None)})


class Trace(NamedTuple):
    """A graph, and what its function returned, with the index of an output in place of each array."""

    graph: Graph
    returned: Any

    def arrange(self, outputs: Sequence[Any]) -> Any:
        """Return the graph's outputs as the array, tuple, list or dict that the function returned."""
        return _map_leaves(self.returned, outputs.__getitem__)


def trace(
    function: Callable[..., Any],
    specs: Sequence[Spec],
    names: Sequence[str] | None = None,
    floats: Floats | None = None,
    weak: Set[int] = frozenset(),
    shorts: Sequence[tuple[int, type]] = (),
    statics: Mapping[int, Any] | None = None,
) -> Trace:
    """Trace `function`, passing the inputs as keywords if they have `names`.

    `weak` holds the positions of the inputs that are Python numbers or lists. Their dtypes in the graph may
    differ from those of `specs`, as may that of a float64 input when `floats` is `ROUNDED`.
    `shorts` holds the position and type of each int32 input that stands for an int16 or uint16 array.
    `statics` holds, by position, the values that the function gets in place of a symbol.
    """
    tracer = Tracer(floats or Floats.on_a_device(specs))
    inputs = tuple(tracer.input_for(spec, at in weak, dict(shorts).get(at)) for at, spec in enumerate(specs))
    outputs: list[Value] = []

    def add_output(leaf: Any) -> int:
        outputs.append(tracer.value_of(leaf))
        return len(outputs) - 1

    returned = _map_leaves(tracer.call(function, inputs, names, statics), add_output)
    graph = Graph(inputs, _needed(tracer.nodes, outputs), tuple(outputs))
    if floats is Floats.SINGLE and tracer.has_weak_floats and float64 in graph.dtypes:
        # Only now is it known that the floats which were given float32 for lack of a dtype need more.
        return trace(function, specs, names, Floats.DOUBLE, weak, shorts, statics)
    return Trace(graph, returned)


def array_identity(array: Array) -> Hashable:
    """Return a key that is equal for two views of the same elements, for as long as both are alive."""
    return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype


class Tracer:
    """Records the bricks that a function calls."""

    def __init__(self, floats: Floats) -> None:
        self.nodes: list[Node] = []
        self._floats = floats
        self._weak: set[Value] = set()
        """The weakly typed inputs and results."""
        self._shorts: dict[Value, type] = {}
        """The int32 inputs and results that NumPy would hold as int16 or uint16."""
        self._values: dict[Hashable, Value] = {}
        self._names: Counter[str] = Counter()

    @property
    def has_weak_floats(self) -> bool:
        return any(value.spec.dtype.is_float for value in self._weak)

    def input_for(self, spec: Spec, is_weak: bool, short: type | None) -> Value:
        value = Value(self._typed(spec, is_weak))
        if is_weak:
            self._weak.add(value)
        if short:
            self._shorts[value] = short
        return value

    def call(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Value],
        names: Sequence[str] | None = None,
        statics: Mapping[int, Any] | None = None,
    ) -> Any:
        symbols = [(statics or {}).get(at, self._symbol_for(value)) for at, value in enumerate(inputs)]
        token = recorder.set(self)
        try:
            with guarding_text(True):
                if names is None:
                    return function(*symbols)
                return function(**dict(zip(names, symbols, strict=True)))
        except HwrtError:
            raise
        except Exception as error:
            raise TraceError(f"tracing {name_of(function)} failed: {describe(error)}") from error
        finally:
            recorder.reset(token)

    def record(self, brick: Brick, inputs: Sequence[Any], name: str | None) -> Any:
        give_way()
        brick = map_sizes(brick, as_size)  # A cache may have kept it from another trace.
        if (environment := active_environment()) is None:
            return self._record(brick, inputs, name)
        if hides_sizes(brick):  # No run could change such a size, so none may differ from the example.
            for variable in environment.variables:
                operator.index(variable)
        with guarding_text(False):
            return self._record(brick, inputs, name)

    def _record(self, brick: Brick, inputs: Sequence[Any], name: str | None) -> Any:
        if not brick.can_run():
            raise BrickError(f"{brick.name} fails its verification, so it cannot run:\n{brick.verify()}")
        if len(self.nodes) >= MAX_NODES:
            raise TraceError(f"a graph may have at most {MAX_NODES:,} nodes")
        unique = self._unique(f"{prefix.get()}{name or brick.name}")
        values, has_weak_results = self._operands(brick, inputs, unique)
        short = self._short_result(brick, values)
        if short is np.uint16 and type(brick) is Invert:  # Only the 16 bits that were given are inverted.
            brick = BitwiseXor().with_assertions(*brick.assertions).with_budget(brick.budget)
            values = (*values, self.value_of(np.int32(0xFFFF)))
        elif self._floats is Floats.ROUNDED and isinstance(brick, Cast) and brick.dtype is float64:
            brick = brick.with_attribute("dtype", float32)
        elif any(value.spec.dtype is float64 for value in values):
            brick = brick.in_float64()
        specs = outputs_of(brick, tuple(value.spec for value in values))
        outputs = tuple(Value(self._typed(spec)) for spec in specs)
        self.nodes.append(Node(unique, brick, values, outputs, is_named=bool(name)))
        if short:
            self._shorts.update((value, short) for value in outputs if value.spec.dtype is int32)
        if has_weak_results:
            self._weak.update(outputs)
        symbols = tuple(map(self._symbol_for, outputs))
        return symbols[0] if len(symbols) == 1 else symbols or None

    def table(self, table: Table, spec: Spec, key: Hashable) -> Symbol:
        return self._symbol_for(self._values.setdefault((Table, key), Value(self._typed(spec), table=table)))

    def value_of(self, operand: Any) -> Value:
        """Return the value behind a symbol, or a constant for anything else."""
        if isinstance(operand, Symbol):
            if operand not in self._values:
                raise TraceError(f"a traced {operand.spec} was kept from another trace, and used in this one")
            return self._values[operand]
        if isinstance(operand, Spec):
            return self._values.setdefault(id(operand), Value(self._typed(operand), operand))
        if isinstance(operand, Tensor):
            return self._values.setdefault(operand, Value(self._typed(operand.spec), operand))
        array = as_array(operand)
        spec = self._typed(Spec.of(array), is_weak(operand))
        return self._values.setdefault(array_identity(array), Value(spec, array))

    def _operands(self, brick: Brick, inputs: Sequence[Any], name: str) -> tuple[tuple[Value, ...], bool]:
        """Return the inputs in the dtypes that the brick gets, and whether its results are weak."""
        values = list(map(self.value_of, inputs))
        literal = [value.is_constant and is_weak(x) for x, value in zip(inputs, values, strict=True)]
        weak = [is_literal or value in self._weak for is_literal, value in zip(literal, values, strict=True)]
        dtypes = {value.spec.dtype for value in values}
        if dtypes and not any(weak) and all(each.is_float and each is not float64 for each in dtypes):
            return tuple(values), False  # Most of a model's nodes are like this, and need no promotion.
        specs, shorts = [value.spec for value in values], list(map(self._short_type, values))
        if uint64 in dtypes:  # uint16 fits it, though int32 does not.
            weak = [was or short is np.uint16 for was, short in zip(weak, shorts, strict=True)]
        promoted = promote_operands(brick, specs, weak, list(map(bool, shorts)), self._floats)
        for at, dtype in promoted.dtypes.items():
            value = values[at]
            if value.spec.dtype is dtype or at in brick.writes:
                continue
            if literal[at]:
                array = convert(value.constant, float64 if dtype.is_float else dtype)
                values[at] = Value(Spec(array.shape, dtype), array)
            elif dtype is float64 and isinstance(value.constant, np.ndarray) and value.spec.dtype.block == 1:
                widened = Value(replace(value.spec, dtype=dtype), value.constant)
                values[at] = self._values.setdefault((value, dtype), widened)
            elif value.spec.dtype.is_float or dtype is not float32:  # Kernels read integers as float32.
                values[at] = self._cast(value, dtype, f"{name}/input{at}")
        return tuple(values), promoted.is_weak

    def _short_type(self, value: Value) -> type | None:
        return self._shorts.get(value) or short_type(value.constant)

    def _short_result(self, brick: Brick, values: Sequence[Value]) -> type | None:
        """Return the 16-bit type that all the int32 inputs stand for, apart from numbers, if there is one."""
        arrays = (v for v in values if v.spec.dtype is int32 and not (v.is_constant and not v.spec.shape))
        kinds = set(map(self._short_type, arrays))
        return kinds.pop() if len(kinds) == 1 and not brick.sets_dtype else None

    def _cast(self, value: Value, dtype: DType, name: str) -> Value:
        cast = Value(replace(value.spec, dtype=dtype))
        self.nodes.append(Node(name, Cast(dtype), (value,), (cast,)))
        return cast

    def _typed(self, spec: Spec, is_weak: bool = False) -> Spec:
        """Return the spec, in this trace's default precision if it has none or may not keep its own."""
        spec = cast(Spec, map_sizes(spec, as_size))
        if (is_weak and spec.dtype.is_float) or (spec.dtype is float64 and self._floats is Floats.ROUNDED):
            return replace(spec, dtype=self._floats.default)
        return spec

    def _symbol_for(self, value: Value) -> Symbol:
        symbol = Symbol(value.spec)
        self._values[symbol] = value
        return symbol

    def _unique(self, name: str) -> str:
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}#{self._names[name]}"


def name_of(work: Callable[..., Any]) -> str:
    return work.name if isinstance(work, Brick) else getattr(work, "__name__", type(work).__name__)


def outputs_of(brick: Brick, inputs: tuple[Spec, ...]) -> Sequence[Spec]:
    """Return a brick's output specs, from a cache.

    A model asks the same in each layer, and again for each device that has to expand its nodes.
    """
    parameters = None if any(spec.is_symbolic for spec in inputs) else _plain_parameters(brick)
    return _infer(brick, inputs) if parameters is None else _remembered(brick, parameters, inputs)


def _plain_parameters(brick: Brick) -> Hashable | None:
    """Return a brick's parameters with their types, if all are plain values or bricks that have only such."""
    parameters = vars(brick)
    kinds: list[Any] = [type(each) for each in parameters.values()]
    if not _PLAIN.issuperset(kinds):
        kinds = [_plain_parameters(x) if isinstance(x, Brick) else type(x) for x in parameters.values()]
        if not all(kind in _PLAIN or type(kind) is tuple for kind in kinds):
            return None
    return None if type(brick).__hash__ is None else (*parameters.items(), *kinds)


@lru_cache(1024)
def _remembered(brick: Brick, parameters: Hashable, inputs: tuple[Spec, ...]) -> Sequence[Spec]:
    """Cache `_infer`. `parameters` tells apart bricks that are equal only as 1 and 1.0 are."""
    return _infer(brick, inputs)


def _infer(brick: Brick, inputs: Sequence[Spec]) -> list[Spec]:
    """Return the brick's output specs, each marked with the ragged axis that its rows follow.

    Bricks know nothing of ragged rows. So each axis is given more rows, to see what moves. It takes two
    tries, since one count may happen to broadcast with a fixed size.
    """
    plain = [spec if spec.ragged is None else replace(spec, ragged=None) for spec in inputs]
    outputs = list(brick.output_specs(*plain))
    for axis in dict.fromkeys(spec.ragged for spec in inputs if spec.ragged is not None):
        rows = next(spec.shape[0] for spec in inputs if spec.ragged == axis)
        try:
            tries = [
                brick.output_specs(
                    *(
                        p.with_rows(count) if s.ragged == axis else p
                        for s, p in zip(inputs, plain, strict=True)
                    )
                )
                for count in (rows + 1, rows + 2)
            ]
            for index, (before, *after) in enumerate(zip(outputs, *tries, strict=True)):
                if any(each.shape != before.shape for each in after):
                    follows = [before, *after] == [before.with_rows(rows + more) for more in range(3)]
                    require(follows, "only the first axis of its output can be ragged")
                    outputs[index] = before.with_rows(rows, axis)
        except InvalidInputError as error:
            specs = ", ".join(map(str, inputs))
            raise InvalidInputError(
                f"{brick.name}({specs}) does not work for every count of {axis!r}: {error}"
            ) from None
    return outputs


def _needed(nodes: Sequence[Node], outputs: Sequence[Value]) -> tuple[Node, ...]:
    """Return the nodes that an output, a write in place or an assertion depends on."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        is_checked = not all(assertion.sampled for assertion in node.brick.assertions)
        if node.brick.writes or is_checked or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return tuple(reversed(kept))


def _map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    if type(tree) is int:
        return change(tree)
    if tree is None:
        return None
    if isinstance(tree, tuple | list):
        items = (_map_leaves(item, change) for item in tree)
        return getattr(type(tree), "_make", type(tree))(items)  # a named tuple keeps its names
    if isinstance(tree, Mapping):
        return {key: _map_leaves(item, change) for key, item in tree.items()}
    return change(tree)
