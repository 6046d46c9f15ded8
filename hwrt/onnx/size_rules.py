"""Run nodes whose operands hold symbolic sizes, without fixing those sizes.

Exporters compute shapes with ordinary operators. Those that move items, or do arithmetic on whole numbers,
are applied to the sizes themselves. Any other is traced like a node with data. Its formula is kept too, in
case a later node needs the result as a shape.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hwrt import Array, bricks
from hwrt.bricks import Symbol
from hwrt.onnx.limits import FOLDING_BYTES
from hwrt.onnx.operators import OPERATORS, Operator
from hwrt.onnx.sized import Sized, items_of
from hwrt.onnx.values import SMALL, Work, dtype_of, formulas, holds, known, remembered

_MOST_FORMULA_STEPS = 100
_MOVED: dict[str, slice] = {
    **dict.fromkeys(
        ["Expand", "Flatten", "Gather", "GatherElements", "Identity", "Reshape", "Slice", "Split"], slice(1)
    ),
    **dict.fromkeys(["Squeeze", "Tile", "Transpose", "Unsqueeze"], slice(1)),
    **dict.fromkeys(["ScatterElements", "ScatterND"], slice(0, 3, 2)),
    "Concat": slice(None),
    "Where": slice(1, 3),
}
"""For each operator that only moves items, the operands that it takes them from."""


def _truncated(a: int, b: int) -> int:
    return a // b if (a < 0) == (b < 0) else -(-a // b)


_ON_WHOLE_NUMBERS: dict[str, Callable[..., Any]] = {
    "Abs": abs,
    "Add": operator.add,
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Max": lambda *items: max(items),
    "Min": lambda *items: min(items),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
    "Sum": lambda *items: sum(items),
    **dict.fromkeys(["Ceil", "Floor", "Round"], operator.pos),
}
_ON_INTEGERS: dict[str, Callable[..., Any]] = {"Div": _truncated, "Mod": operator.mod}
_ROUNDINGS: dict[str, Callable[..., Any]] = {"Ceil": lambda a, b: -(-a // b), "Floor": operator.floordiv}
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "ReduceMax": max,
    "ReduceMin": min,
    "ReduceProd": math.prod,
    "ReduceSum": sum,
}


class Formula(NamedTuple):
    """How the host could compute a symbol from the sizes: one output of an operator."""

    function: Callable[..., Any]
    attributes: Mapping[str, Any]
    operands: tuple[Any, ...]
    """Arrays, formulas, and `None` for those that are left out."""
    output: int = 0
    steps: int = 1


def apply_operator(kind: str, node: Operator, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
    """Return what the operator gives. Its `Known` inputs must have gone through `on_host`."""
    if not (formulas() or any(type(x) is Sized for x in inputs)) and not _has_symbolic_shape(inputs):
        return remembered(node.function, *inputs, **attributes)
    to_integers = kind == "Cast" and attributes["to"].kind in "iu"
    if (to_integers or kind in _ROUNDINGS) and (rounded := _rounded_quotient(kind, inputs[0])) is not None:
        inputs = [rounded]
    if (result := _exactly(kind, node, inputs, attributes)) is not None:
        return result
    is_read = [at in node.known or at in node.like for at in range(len(inputs))]
    operands = [
        x.as_symbol() if type(x) is Sized and not read else x for x, read in zip(inputs, is_read, strict=True)
    ]
    result = remembered(node.function, *operands, **attributes)
    for given, operand in zip(inputs, operands, strict=True):
        if operand is not given:
            formulas()[id(operand)] = operand, _formula_of(given)
    _note_formulas(node, inputs, attributes, result)
    # Each new set of sizes evaluates the formulas, so one ends as soon as it gives a whole number.
    return on_host(result) if to_integers and bricks.surely_equal(result.size, 1) else result


def _rounded_quotient(kind: str, x: Any) -> Any:
    """Return `x` rounded as by this operator, if it is a float quotient of sizes and whole constants.

    A division of whole numbers that the type holds never rounds across a whole number.
    """
    formula = _formula_of(x) if isinstance(x, Symbol) else None
    if formula is None or formula.function is not OPERATORS["Div"].function:
        return None
    sizes, divisors = formula.operands
    if not (isinstance(sizes, Formula) and getattr(sizes.function, "func", None) is known):
        return None
    if not (isinstance(divisors, np.ndarray) and divisors.size <= SMALL and divisors.dtype.itemsize >= 4):
        return None
    dividends = sizes.function(*sizes.operands)
    numbers = [*items_of(dividends), *items_of(divisors)]
    if not (divisors.all() and all(type(each) is not float or each.is_integer() for each in numbers)):
        return None
    result = _elementwise(_ROUNDINGS.get(kind, _truncated), [dividends, divisors])
    return known(result.ravel().tolist(), result.shape, dtype_of(x))


def on_host(x: Any) -> Any:
    """Return a symbol's items, if the host can compute them from the sizes. Other values stay as they are."""
    if not isinstance(x, Symbol) or (formula := _formula_of(x)) is None:
        return x
    shape, dtype = tuple(map(int, x.shape)), dtype_of(x)
    if dtype.kind not in "iub" or math.prod(shape) > SMALL:
        return _evaluate(bricks.map_sizes(formula, int))
    items = [bricks.size_from_sizes(_item, formula, at) for at in range(math.prod(shape))]
    return known(list(map(bool, items)) if dtype.kind == "b" else items, shape, dtype)


def _has_symbolic_shape(inputs: Sequence[Any]) -> bool:
    return any(isinstance(x, Symbol) and x.spec.is_symbolic for x in inputs)


def _exactly(kind: str, node: Operator, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
    """Return the result as sizes, or `None` if there is no rule that gives it."""
    read = [x for at, x in enumerate(inputs) if x is not None and at not in node.like]
    if not any(type(x) is Sized for x in read) or not all(map(_is_small_and_known, read)):
        return None
    if kind in _MOVED and attributes.get("reduction", "none") == "none":
        return _moved(node, inputs, attributes, _MOVED[kind])
    if not all(type(item) is not float or item.is_integer() for x in read for item in items_of(x)):
        return None
    first, dtype = inputs[0], inputs[0].dtype
    if kind in ("Cast", "CastLike"):
        dtype = attributes["to"] if kind == "Cast" else dtype_of(inputs[1])
        result = _objects(first) != 0 if dtype.kind == "b" else _objects(first)
    elif kind in _REDUCTIONS and first.ndim == 1 and not attributes.get("noop_with_empty_axes"):
        result = np.empty((1,) * attributes.get("keepdims", 1), object)
        result.fill(_REDUCTIONS[kind](_objects(first).tolist()))
    elif function := _ON_WHOLE_NUMBERS.get(kind):
        result = _elementwise(function, read)
    elif kind in _ON_INTEGERS and dtype.kind in "iu" and not attributes.get("fmod"):
        result = _elementwise(_ON_INTEGERS[kind], read)
    else:
        return None
    items = np.ravel(result).tolist()
    if all(type(item) is bool for item in items) and kind not in ("Cast", "CastLike"):
        dtype = np.dtype(bool)
    return known(items, np.shape(result), dtype) if holds(dtype, items) else None


def _is_small_and_known(x: Any) -> bool:
    return type(x) is Sized or (isinstance(x, np.ndarray) and x.size <= SMALL)


def _moved(node: Operator, inputs: Sequence[Any], attributes: Mapping[str, Any], moved: slice) -> Any:
    """Let the operator move the positions of the items, and then look the items up."""
    items, operands = list[Any](), list(inputs)
    for at in range(len(inputs))[moved]:
        operands[at] = np.arange(len(items), len(items) + inputs[at].size).reshape(inputs[at].shape)
        items += items_of(inputs[at])
    if any(type(x) is Sized for x in operands):
        return None
    result, dtype = node.function(*operands, **attributes), inputs[moved][0].dtype
    positions = result if isinstance(result, tuple) else (result,)
    if not all(map(_is_small_and_known, positions)):
        return None
    results = tuple(known([items[at] for at in x.ravel().tolist()], x.shape, dtype) for x in positions)
    return results if isinstance(result, tuple) else results[0]


def _objects(x: Array | Sized) -> Array:
    """Return the whole numbers as Python ints and sizes."""
    objects = np.empty(x.size, object)
    for at, item in enumerate(items_of(x)):
        objects[at] = item if type(item) is bricks.Size else int(item)
    return objects.reshape(x.shape)


def _elementwise(function: Callable[..., Any], operands: Sequence[Array | Sized]) -> Array:
    columns = np.broadcast_arrays(*map(_objects, operands))
    result = np.empty(columns[0].size, object)
    for at, items in enumerate(zip(*(column.ravel().tolist() for column in columns), strict=True)):
        result[at] = function(*items)
    return result.reshape(columns[0].shape)


def _note_formulas(node: Operator, inputs: Sequence[Any], attributes: Mapping[str, Any], result: Any) -> None:
    operands: list[Any] = []
    for at, x in enumerate(inputs):
        if at in node.like and isinstance(x, Symbol):
            x = Formula(np.broadcast_to, {}, (np.zeros((), dtype_of(x)), x.shape))
        elif not (x is None or isinstance(x, np.ndarray)) and (x := _formula_of(x)) is None:
            return
        operands.append(x)
    steps = 1 + sum(x.steps for x in operands if isinstance(x, Formula))
    for output, symbol in enumerate(result if isinstance(result, tuple) else (result,)):
        if isinstance(symbol, Symbol) and steps <= _MOST_FORMULA_STEPS:
            formula = Formula(node.function, attributes, tuple(operands), output, steps)
            formulas().setdefault(id(symbol), (symbol, formula))


def _formula_of(x: Any) -> Formula | None:
    if type(x) is Sized:
        return Formula(functools.partial(known, shape=x.shape, dtype=x.dtype), {}, (x.items,))
    formula: Formula | None = formulas().get(id(x), (None, None))[1]
    return formula


def _evaluate(formula: Formula) -> Array:
    """Compute a formula whose sizes are numbers."""
    with (work := Work(False, FOLDING_BYTES)).active():
        return np.asarray(_value_of(formula, work))


def _value_of(x: Any, work: Work) -> Any:
    if not isinstance(x, Formula):
        return x
    operands = [_value_of(each, work) for each in x.operands]
    work.memo = {}
    result = x.function(*operands, **x.attributes)
    return result[x.output] if isinstance(result, tuple) else result


def _item(formula: Formula, at: int) -> int:
    return int(_evaluate(formula).flat[at])
