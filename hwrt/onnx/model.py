"""An ONNX file as a function of bricks, or as the conductor of the parts that it is cut into."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hwrt import InvalidInputError, ModelError, Spec, StagedRun, convert
from hwrt.bricks import Symbol, scope
from hwrt.onnx import noise, steps
from hwrt.onnx.cutting import Cutter
from hwrt.onnx.dependence import Dependence
from hwrt.onnx.foreign import Takers
from hwrt.onnx.lacks import parse_runnable
from hwrt.onnx.limits import FOLDING_BYTES
from hwrt.onnx.ports import OpaquePort, Output, Port, disagreement, printable, require_fit
from hwrt.onnx.shape_sources import read_shapes_early
from hwrt.onnx.stages import Call, Plan
from hwrt.onnx.steps import Body, Slot, Values
from hwrt.onnx.values import Value, Work, cast, dtype_of, is_float, shared
from hwrt.onnx.wire import ModelFile

_WIDENED_ON_LOOP, _CHECKED_ON_LOOP = 1 << 16, 1 << 12


class Model:
    """A parsed file. It is traced by calling it, unless it has a `plan`, which `conduct` runs.

    What does not depend on shapes is folded once, here, and the rest each time that it is traced.
    """

    def __init__(self, name: str, file: ModelFile, seed: int | None, takers: Takers) -> None:
        self.__name__, self._external, self._keys = printable(name), file.external, noise.keys(seed)
        self._seed = seed
        parsed = parse_runnable(file, takers)
        file.external.release_held()
        self.inputs, self.outputs = parsed.inputs, parsed.outputs
        self._slots, self._body = parsed.input_slots, parsed.body
        self._folding_bytes = FOLDING_BYTES + 4 * (file.size + self._external.nbytes)
        work = Work(False, self._folding_bytes)
        with work.active():
            steps.fold(self._body, parsed.constants, work)
        read_shapes_early(self._body)
        needed = set[Slot]()
        steps.prune(self._body, needed)
        self._constants = {slot: value for slot, value in parsed.constants.items() if slot in needed}
        self._key_slot = parsed.key_slot if parsed.key_slot in needed else None
        read = {slot for step in self._body.steps for slot in step.inputs}
        self._batched = [at for at, slot in enumerate(self._slots) if slot in read]
        """The inputs that must agree on the batch. One that only a branch reads may be a placeholder."""
        self._opaque_outputs = [port.name for port in self.outputs if isinstance(port, OpaquePort)]
        self.has_foreign_operators = any(step.foreign for step in self._body.steps)
        self.plan = self._cut()

    def __call__(self, /, **given: Symbol) -> dict[str, Value]:
        symbols = [given[port.name] for port in self.inputs]
        self.check(*(specs := [x.spec for x in symbols]))
        widened = (
            x if x.dtype == p.dtype else x.astype(p.dtype) for p, x in zip(self.inputs, symbols, strict=True)
        )
        try:
            results = self.trace(self._body, dict(zip(self._slots, widened, strict=True)), self.outputs)
        except InvalidInputError as error:
            raise self._failure(specs, error) from error.__cause__
        return {port.name: result for port, result in zip(self.outputs, results, strict=True)}

    async def conduct(self, run: StagedRun, *inputs: Any) -> dict[str, Any]:
        assert self.plan is not None
        call = Call(run, self._host_constants.copy())
        for slot, port, x in zip(self._slots, self.inputs, inputs, strict=True):
            if isinstance(port, OpaquePort):
                call.values[slot] = await _as_port_takes(run, x, port)
                continue
            is_as_declared = (
                x.dtype == port.dtype.storage if isinstance(x, np.ndarray) else x.dtype is port.dtype
            )
            call.values[slot] = x if is_as_declared else await _widened(run, x, port)
        if self._key_slot is not None:
            is_fixed = run.is_rehearsal or run.is_compared  # Neither advances a seed's series.
            call.values[self._key_slot] = next(noise.keys(self._seed or 0) if is_fixed else self._keys)
        try:
            opaque = await self.plan.run(call)
        except InvalidInputError as error:
            specs = [
                Spec((), port.dtype) if isinstance(port, OpaquePort) else Spec(x.shape, x.dtype)
                for port, x in zip(self.inputs, inputs, strict=True)
            ]
            raise self._failure(specs, error) from error.__cause__
        call.outputs.update(zip(self._opaque_outputs, opaque, strict=True))
        return {port.name: call.outputs[port.name] for port in self.outputs}

    def check(self, *specs: Spec) -> None:
        """Refuse inputs that are not what the file declares.

        Published files give one name to axes of different sizes, such as CLIP's texts and images.
        So only the batch axis of inputs of one rank has to agree.
        """
        try:
            require_fit(self.inputs, specs)
        except InvalidInputError as error:
            raise InvalidInputError(f"{self.__name__}: {error}") from None
        for rank in {specs[at].ndim for at in self._batched}:
            alike = [at for at in self._batched if specs[at].ndim == rank]
            if fault := disagreement([self.inputs[at] for at in alike], [specs[at] for at in alike], "batch"):
                raise InvalidInputError(f"{self.__name__}: {fault}")

    def trace(self, body: Body, given: Values, ports: Sequence[Output | None]) -> list[Any]:
        """Trace some steps. Each of their outputs that has a port gets the type that it declares."""
        self._external.require_unchanged()
        work, results = Work(True, self._folding_bytes), list[Any]()
        with work.active():
            for port, value in zip(ports, steps.run(body, self._constants | given, work), strict=True):
                if port is None:
                    results.append(list(map(shared, value)) if isinstance(value, list) else shared(value))
                    continue
                with scope(printable(port.name)):
                    results.append(shared(_as_declared(port, value)))
        return results

    def _cut(self) -> Plan | None:
        names: dict[Slot, str | None] = {**self._slots}
        if self._key_slot is not None:
            names[self._key_slot] = None
        dependence = Dependence(self._body, names, self._constants)
        dependence.label_indices(self._body)
        for port, slot in zip(self.outputs, self._body.outputs, strict=True):
            if slot in dependence.sequences:
                raise ModelError(f"the output {port.name!r} is a sequence, and not a tensor")
        has_opaque_ports = any(isinstance(port, OpaquePort) for port in (*self.inputs, *self.outputs))
        if not (dependence.needs_values or has_opaque_ports) and self._key_slot is None:
            return None
        ports = dict(zip(self._slots, self.inputs, strict=True))
        plan = Cutter(self._body, ports, self._constants, dependence, self).cut(self.outputs)
        self._host_constants = {slot: self._constants[slot] for slot in plan.reads if slot in self._constants}
        return plan

    def _failure(self, specs: Sequence[Spec], error: InvalidInputError) -> InvalidInputError:
        pairs = zip(self.inputs, specs, strict=True)
        shapes = ", ".join(f"{p.name!r} of {p.type if isinstance(p, OpaquePort) else x}" for p, x in pairs)
        fault = disagreement(self.inputs, specs)
        return InvalidInputError(
            f"{self.__name__} does not run with {shapes or 'no inputs'}: {error}"
            + f". Note that {fault}" * bool(fault)
        )


async def _as_port_takes(run: StagedRun, x: Any, port: OpaquePort) -> Any:
    if port.storage is None or isinstance(x, Spec):
        return x
    given = await run.read(x)
    is_small = isinstance(given, np.ndarray) and given.size <= _CHECKED_ON_LOOP
    return port.array_of(given) if is_small else await run.to_thread(port.array_of, given)


async def _widened(run: StagedRun, x: Any, port: Port) -> Any:
    if isinstance(x, Spec):
        return Spec(x.shape, port.dtype)
    array = await run.read(x)
    return (
        convert(array, port.dtype)
        if array.size <= _WIDENED_ON_LOOP
        else await run.to_thread(convert, array, port.dtype)
    )


def _as_declared(port: Output, value: Value) -> Value:
    """Return an output in the type that the file declares. Narrow floats have been computed in float32."""
    if port.dtype is None:
        return value
    dtype = dtype_of(value := shared(value))
    is_rounded = port.dtype.is_float and is_float(value) and dtype != np.float64
    if not (is_rounded or np.can_cast(dtype, port.dtype.storage)):
        raise InvalidInputError(
            f"the output {port.name!r} is {dtype}, but the file declares {port}. "
            "Correct its type, or add a Cast"
        )
    return cast(value, port.dtype.storage)
