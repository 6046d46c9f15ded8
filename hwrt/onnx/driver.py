"""The base of a backend whose SDK compiles ONNX models."""

import dataclasses
import functools
import weakref
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from hwrt import Array, Brick, HwrtError, InvalidInputError, Spec, UnsupportedError
from hwrt.bricks import Size
from hwrt.graph import Graph, Node, Value, fingerprint, plan_memory
from hwrt.hardware import (
    Driver,
    Executable,
    Feature,
    HardwareCapabilities,
    HardwareConfig,
    describe,
    host_zeros,
    widen,
)
from hwrt.onnx.exported_model import OnnxModel
from hwrt.onnx.exporter import TRANSLATIONS
from hwrt.onnx.exporter.builder import Inexpressible, Rows
from hwrt.onnx.exporter.graphs import Exported, export_for_device, operators_of
from hwrt.onnx.exporter.translations import LATER_FEATURES, why_untranslated
from hwrt.onnx.foreign import ForeignOperator, Opaque, boxed, unboxed
from hwrt.onnx.ports import OPAQUE

Compiled = TypeVar("Compiled")

_FEATURES = frozenset(
    {Feature.COMPILED, Feature.CONCURRENT_LINK, Feature.FUSES, Feature.SUBGRAPHS, Feature.ZERO_COPY}
)


class OnnxDriver(Driver[Array], Generic[Compiled]):
    """A driver that gets each subgraph as an ONNX model. Subclass it, and implement `compile` and `run`.

    Its tensors are arrays on the host. `compile` and `restore` are called on a thread of their own, so that
    `run` goes on meanwhile.
    """

    exported_bricks: ClassVar[Collection[str]] = tuple(x.__name__ for x in TRANSLATIONS if not x.is_foreign)
    """The bricks that become ONNX's operators. An SDK that has all of those sets `operations` to this."""

    onnx_operators: Collection[str] | None = None
    """The standard operators that the SDK has, if it lacks some. A node that needs another is declined."""

    takes_symbolic_sizes: ClassVar[bool] = True
    """Whether the SDK compiles models with dynamic axes. If not, it gets one for each set of shapes."""

    cache_version: str | None = None
    """Set it to keep compiled models in `cache_dir`. It names the SDK, its options and the hardware."""

    def __init__(self, config: HardwareConfig) -> None:
        super().__init__(config)
        self._in_use = weakref.WeakValueDictionary[str, _Shared[Compiled]]()

    @abstractmethod
    def compile(self, model: OnnxModel, save_to: Path | None) -> Compiled:
        """Compile a model. With `save_to`, also write the one file that `restore` takes, if that is possible.

        If it raises, the core finds the nodes at fault and runs those elsewhere.
        """

    def restore(self, path: Path) -> Compiled:
        """Open what `compile` has saved. Implement it together with `cache_version`."""
        raise UnsupportedError(f"{type(self).__name__} sets cache_version, but does not implement `restore`")

    @abstractmethod
    def run(self, compiled: Compiled, inputs: dict[str, Array]) -> Sequence[Array]:
        """Return a new array for each of the model's outputs, in order. Leave the inputs as they are."""

    def takes_foreign(self, domain: str, operator: str, opset: int) -> str | None:
        """Return `None` if the SDK can run this operator as a file has it, else the reason.

        Implement it to get the nodes that hwrt cannot import, and those of `ai.onnx.ml`. Their values may be
        arrays of `str`, lists and dicts. It is pure, and is called from any thread.
        """
        return "it takes no nodes straight from a file"

    def complete_capabilities(self) -> HardwareCapabilities:
        own, takes_foreign = self.capabilities, type(self).takes_foreign is not OnnxDriver.takes_foreign
        sizes = {Feature.RAGGED, Feature.SYMBOLIC_SIZES} if self.takes_symbolic_sizes else set()
        return dataclasses.replace(
            own,
            dtypes=own.dtypes | {OPAQUE} if takes_foreign else own.dtypes,
            features=own.features | _FEATURES | sizes,
            parameters=_parameters(),
        )

    def supports(self, node: Node) -> str | None:
        if isinstance(node.brick, ForeignOperator | Opaque):
            refusals = ((x, self.takes_foreign(*x)) for x in node.brick.source.operators)
            return next((f"{f'{x.domain}.{x.name}'.lstrip('.')}: {why}" for x, why in refusals if why), None)
        if type(node.brick) not in TRANSLATIONS:
            return why_untranslated(node.brick)
        try:
            needed = operators_of(node)
        except Inexpressible as error:
            return str(error)
        lacking = () if self.onnx_operators is None else sorted(needed.difference(self.onnx_operators))
        return f"it lacks ONNX's {', '.join(lacking)}" if lacking else None

    def allocate(self, spec: Spec) -> Array:
        return host_zeros(spec)

    def write(self, buffer: Array, array: Array, at: int) -> None:
        first = at // Spec.of(buffer).dtype.block if array.ndim == 1 else at
        buffer[slice(first, first + len(array)) if array.ndim else ()] = array

    def read(self, buffer: Array) -> Array:
        return buffer.copy()

    def borrow(self, array: Array) -> Array:
        return array

    def take(self, buffer: Array) -> Array:
        return buffer

    def view(self, buffer: Array) -> Array | None:
        return None if Spec.of(buffer).dtype.block > 1 else buffer

    def link(self, graph: Graph, constants: Mapping[Value, Array]) -> Executable[Array]:
        if isinstance(brick := graph.nodes[0].brick if graph.nodes else None, Opaque):
            return self._link_opaque(graph.nodes[0].name, brick)
        baked = {value: array for value, array in constants.items() if value.is_frozen}
        exported = export_for_device(graph, baked, self.onnx_operators)
        key = f"{fingerprint(graph, baked)}-{exported.body.digest()}"
        if is_new := (shared := self._in_use.get(key)) is None:
            shared = self._in_use[key] = _Shared(self._compiled(key, lambda: _model_of(exported)))
        assert shared is not None
        executable = _OnnxExecutable(self.run, shared, graph, constants, exported)
        executable.held_bytes = is_new * sum(map(_compiled_bytes, baked))
        return executable

    def _link_opaque(self, name: str, brick: Opaque) -> Executable[Array]:
        model = brick.source.model_for(brick.dtypes)
        compiled = self._compiled(f"{brick.source.digest}-{brick.dtypes}", lambda: model)
        executable = _OpaqueExecutable(functools.partial(self.run, compiled), name, model.inputs)
        executable.held_bytes = sum(each.nbytes for each in model.weights.values())
        return executable

    def _compiled(self, key: str, model: Callable[[], OnnxModel]) -> Compiled:
        try:
            if self.cache_version is None:
                return self.compile(model(), None)
            cache = self.config.compile_cache
            return cache.get(key, self.cache_version, lambda path: self.compile(model(), path), self.restore)
        except (HwrtError, MemoryError):
            raise
        except Exception as error:
            raise UnsupportedError(describe(error)) from error


@dataclasses.dataclass
class _Shared(Generic[Compiled]):
    """What the SDK has compiled. Graphs that differ only in the capacity of their rows share it."""

    compiled: Compiled


class _OnnxExecutable(Executable[Array]):
    def __init__(
        self,
        run: Callable[[Any, dict[str, Array]], Sequence[Array]],
        shared: _Shared[Any],
        graph: Graph,
        constants: Mapping[Value, Array],
        exported: Exported,
    ) -> None:
        self._run, self._shared, self._graph = run, shared, graph
        fed = {x.name: source for x, source in zip(exported.body.inputs, exported.fed, strict=True)}
        self._inputs = list(fed)[: len(graph.inputs)]
        self._constants = {
            name: constants[x] for name, x in fed.items() if type(x) is Value and x.is_constant
        }
        self._narrow = [name for name, x in fed.items() if type(x) is Value and x.spec.dtype.is_narrow_float]
        self._sizes = {name: x for name, x in fed.items() if type(x) is not Value}
        self._checks = [check._replace(values=()) for check in exported.checks]
        self._input_checks = [(x.name, size, check) for x, size, check in exported.input_checks]
        self.transient_bytes = plan_memory(graph).size

    def run(self, inputs: Sequence[Array], rows: dict[str, int], keep: bool) -> Sequence[Array]:
        specs = [value.spec.live(rows) for value in self._graph.outputs]
        if not any(spec.size for spec in specs):
            return list(map(host_zeros, specs))
        given = dict(zip(self._inputs, inputs, strict=True), **self._constants)
        for name in self._narrow:
            given[name] = widen(given[name], np.float32)
        for name, size in self._sizes.items():
            given[name] = np.array([_size(size, rows)], np.int64)
        for name, limit, check in self._input_checks:
            if (indices := given[name]).size:
                check.require(int(indices.min()), int(indices.max()), _size(limit, rows))
        outputs = list(self._run(self._shared.compiled, given))
        if self._checks:
            for check, found in zip(self._checks, outputs.pop().reshape(-1, 3).tolist(), strict=True):
                check.require(*found)
        return list(map(_as_stored, outputs, specs))

    def close(self) -> None:
        vars(self).pop("_shared", None)


class _OpaqueExecutable(Executable[Array]):
    def __init__(
        self, run: Callable[[dict[str, Any]], Sequence[Any]], name: str, inputs: Sequence[str]
    ) -> None:
        self._run, self._name, self._inputs = run, name, inputs

    def run(self, inputs: Sequence[Array], rows: dict[str, int], keep: bool) -> Sequence[Array]:
        try:
            return list(map(boxed, self._run(dict(zip(self._inputs, map(unboxed, inputs), strict=True)))))
        except (HwrtError, MemoryError):
            raise
        except Exception as error:  # Only the SDK has checked these inputs, so they are the likely cause.
            raise InvalidInputError(f"{self._name}: {describe(error):.1000}") from error


def _size(size: Any, rows: Any) -> int:
    return int(rows[size.name] if type(size) is Rows else rows.of(size) if type(size) is Size else size)


def _as_stored(array: Array, spec: Spec) -> Array:
    if array.shape != spec.shape:
        raise ValueError(f"the compiled model gave the shape {array.shape} for an output of {spec}")
    if array.dtype == spec.dtype.storage and array.flags.c_contiguous:
        return array
    with np.errstate(over="ignore"):
        return np.asarray(array, spec.dtype.storage, order="C")


def _model_of(exported: Exported) -> OnnxModel:
    from hwrt.onnx.serializing import serialized  # A device that compiles nothing need not import `onnx`.

    return OnnxModel(*serialized(exported, "subgraph"))


def _compiled_bytes(value: Value) -> int:
    """An SDK keeps its own copy of each weight, which is assumed to be in float32."""
    return 4 * value.spec.size if value.spec.dtype.is_narrow_float else value.spec.nbytes


@functools.cache
def _parameters() -> dict[str, frozenset[str]]:
    def of(kind: type[Brick]) -> frozenset[str]:
        fields: Any = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        return LATER_FEATURES.union(field.name for field in fields)

    return {kind.__name__: of(kind) for kind in TRANSLATIONS}
