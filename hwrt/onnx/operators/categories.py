"""`LabelEncoder` and `OneHotEncoder`, which look numbers up among their keys by a binary search."""

from typing import Any

import numpy as np

from hwrt import Array, bricks
from hwrt.bricks import require
from hwrt.onnx.operators.elementwise import is_nan
from hwrt.onnx.operators.registry import Flag, operator
from hwrt.onnx.operators.scores import FLOAT32, INT64, Floats
from hwrt.onnx.values import (
    Ints,
    Value,
    add,
    apply,
    cast,
    equal,
    is_float,
    less,
    remembered,
    reshape,
    take,
    where,
)


@operator("ai.onnx.ml.LabelEncoder")
def encode_labels(
    x: Value,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "",
    default_tensor: Array | None = None,
    keys_floats: Floats = (),
    keys_int64s: Ints = (),
    keys_tensor: Array | None = None,
    values_floats: Floats = (),
    values_int64s: Ints = (),
    values_tensor: Array | None = None,
) -> Value:
    """`default_string` is for values that are strings, so it has no effect here."""
    tables = remembered(
        _mapping,
        keys=(keys_floats, keys_int64s, keys_tensor),
        values=(values_floats, values_int64s, values_tensor),
        defaults=(default_float, default_int64, default_tensor),
    )
    require(is_float(x) == is_float(tables["keys"]), "its input and its keys differ in type")
    return take(tables["values"], _position(x, tables["keys"]), 0)


@operator("ai.onnx.ml.OneHotEncoder")
def encode_one_hot(x: Value, *, cats_int64s: Ints, zeros: Flag = 1) -> Value:
    """Without `zeros`, an unknown category is an index that is out of range, which fails the run."""
    require(len(cats_int64s) > 0, "it has no categories")
    tables = remembered(_columns, categories=cats_int64s, allows_unknown=bool(zeros))
    column = take(tables["columns"], _position(cast(x, INT64), tables["keys"]), 0)
    return cast(equal(reshape(column, (*x.shape, 1)), tables["all"]), FLOAT32)


def _position(x: Value, keys: Array) -> Value:
    """Return where each value is among sorted and distinct keys, or their count if it is not there."""
    has_nan = bool(is_float(keys) and np.isnan(keys[-1]))
    at: Value = np.array(0, np.int64)
    left = len(keys) - has_nan
    while left > 1:
        middle = add(at, left // 2)
        at, left = where(less(x, take(keys, middle, 0)), at, middle), left - left // 2
    found = where(apply(bricks.NotEqual(), x, take(keys, at, 0)), np.array(len(keys), np.int64), at)
    return where(is_nan(x), len(keys) - 1, found) if has_nan else found


def _mapping(
    *, keys: tuple[Any, ...], values: tuple[Any, ...], defaults: tuple[Any, ...]
) -> dict[str, Array]:
    """Return the sorted keys, and their values with the default last. A repeated key has its first value."""
    given, results = _one_of("keys", *keys), _one_of("values", *values)
    require(len(given) == len(results), "it needs a value for each key")
    for_floats, for_integers, tensor = defaults
    default = np.ravel(tensor if tensor is not None else for_floats if is_float(results) else for_integers)
    require(default.size == 1, "its default is not one value")
    distinct, first = np.unique(given, return_index=True)
    return {"keys": distinct, "values": np.append(results[first], default.astype(results.dtype))}


def _one_of(name: str, floats: Floats, integers: Ints, tensor: Array | None) -> Array:
    forms = np.array(floats, np.float32), np.array(integers, np.int64), tensor
    given = [each.ravel() for each in forms if each is not None and each.size]
    require(len(given) == 1, f"it needs exactly one list of {name}")
    return given[0]


def _columns(*, categories: Ints, allows_unknown: bool) -> dict[str, Array]:
    """Return the sorted categories and their columns. A repeated category has its last column."""
    keys, from_end = np.unique(np.array(categories[::-1], np.int64), return_index=True)
    columns = len(categories) - 1 - from_end
    return {
        "keys": keys,
        "columns": np.append(columns, -1) if allows_unknown else columns,
        "all": np.arange(len(categories)),
    }
