"""The stages of a model that is cut: compiled parts, with host steps, branches and loops between them."""

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from hwrt import Array, DType, InvalidInputError, Spec, StagedRun, Static
from hwrt.bricks import Symbol
from hwrt.onnx.limits import MAX_KNOWN_VALUES, MAX_ROUNDS, MAX_VALUE_BYTES
from hwrt.onnx.ports import Output
from hwrt.onnx.scans import HOST_OPERATORS
from hwrt.onnx.steps import Body, Slot, Step, Values, blame, blaming, one_value, stack_without_rounds
from hwrt.onnx.tensors import DTYPES
from hwrt.onnx.values import SMALL, Work, known

_STORAGES = list(dict.fromkeys(dtype.storage for dtype in DTYPES.values()))
_NUMBERS = {storage: at for at, storage in enumerate(_STORAGES)}
_STACKED_ON_LOOP = 1 << 18
"""The most bytes that are stacked on the event loop, with each array counted as `_ARRAY_BYTES` more."""
_ARRAY_BYTES = 256
_RANGE_ON_LOOP = 1 << 14
_JOINED_ON_LOOP = 1 << 16
_TRUE = np.array(True)
_TRUE.flags.writeable = False


class Tracer(Protocol):
    """The model, which traces the steps of its parts."""

    __name__: str

    def trace(self, body: Body, given: Values, ports: Sequence[Output | None]) -> list[Any]: ...


@dataclass
class Call:
    """The state of one run."""

    run: StagedRun
    values: Values
    """Arrays and sequences. An input may still be a tensor, or a `Spec` in a rehearsal."""
    outputs: dict[str, Any] = field(default_factory=dict)
    rounds: int = 0
    sequence_bytes: int = 0

    async def read(self, slot: Slot | None) -> Any:
        """Return a value on the host, or `None` for an input that is left out."""
        if slot is None:
            return None
        if not isinstance(value := self.values[slot], np.ndarray | list):
            value = self.values[slot] = await self.run.read(value)
        return value


class Stage(Protocol):
    """One step of a plan. It takes its `reads` from the call's values, and adds its `writes`."""

    @property
    def reads(self) -> Sequence[Slot]: ...

    @property
    def writes(self) -> Sequence[Slot]: ...

    async def run(self, call: Call) -> None: ...


class Plan:
    """The stages of a body, in their order. Each value is dropped after the last stage that reads it."""

    def __init__(self, stages: Sequence[Stage], outputs: Sequence[Slot]) -> None:
        self.stages, self.outputs = stages, outputs
        written = {slot for stage in stages for slot in stage.writes}
        read = (*(slot for stage in stages for slot in stage.reads), *outputs)
        self.reads = [slot for slot in dict.fromkeys(read) if slot not in written]
        last = {slot: at for at, stage in enumerate(stages) for slot in (*stage.writes, *stage.reads)}
        self._expiring: list[list[Slot]] = [[] for _ in stages]
        for slot in written.difference(outputs):
            self._expiring[last[slot]].append(slot)
        self._own_outputs = written.intersection(outputs)

    async def run(self, call: Call) -> list[Any]:
        values = call.values
        for stage, expiring in zip(self.stages, self._expiring, strict=True):
            await stage.run(call)
            for slot in expiring:
                values.pop(slot, None)
        results = [values[slot] for slot in self.outputs]
        for slot in self._own_outputs:
            del values[slot]
        return results


class Import(enum.IntEnum):
    """How a part takes a value from the host. A later way serves the uses of an earlier one."""

    ARRAY = enum.auto()
    KNOWN_IF_SMALL = enum.auto()
    """It follows from shapes, and a size follows from it. That may be by way of a table, such as a mask."""
    KNOWN = enum.auto()
    """As a static input, which the trace can read."""


class Part:
    """Steps that run as one compiled function. Calling it traces them."""

    def __init__(
        self,
        tracer: Tracer,
        steps: list[Step],
        imports: Mapping[Slot, Import],
        exports: Sequence[Slot],
        ports: Sequence[tuple[Output, Slot]],
        is_last: bool,
    ) -> None:
        self.__name__, self.reads, self.writes = tracer.__name__, sorted(imports), exports
        self._tracer, self._is_last = tracer, is_last
        self._static = [(at, imports[x]) for at, x in enumerate(self.reads) if imports[x] is not Import.ARRAY]
        self._body = Body(steps, (*exports, *(slot for _, slot in ports)))
        self._ports = [port for port, _ in ports]
        # A backend is likely to compile a foreign operator, and should do so once for all counts of rows.
        rows = {at: {0: "rows"} for at, x in enumerate(self.reads) if imports[x] is Import.ARRAY}
        self._dynamic_axes = rows if any(step.foreign for step in steps) else None

    def __call__(self, *inputs: Any) -> list[Any]:
        given = {
            slot: x if isinstance(x, Symbol) else known(x[0], x[1], _STORAGES[x[2]])
            for slot, x in zip(self.reads, inputs, strict=True)
        }
        return self._tracer.trace(self._body, given, [*[None] * len(self.writes), *self._ports])

    async def run(self, call: Call) -> None:
        values = call.values
        inputs = [values[slot] for slot in self.reads]
        for at, how in self._static:
            if how is Import.KNOWN or math.prod(inputs[at].shape) <= SMALL:
                inputs[at] = _static(await call.read(self.reads[at]))
        results = await call.run.part(self, *inputs, is_last=self._is_last, dynamic_axes=self._dynamic_axes)
        values.update(zip(self.writes, results, strict=False))
        for port, result in zip(self._ports, results[len(self.writes) :], strict=True):
            call.outputs[port.name] = result


def _static(x: Array) -> Static:
    if type(x) is np.ndarray and x.size <= SMALL:
        return _small_static(x.tobytes(), x.dtype, x.shape)
    return _new_static(x)


@lru_cache(1024)
def _small_static(data: bytes, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Static:
    return _new_static(np.frombuffer(data, dtype).reshape(shape))


def _new_static(x: Array) -> Static:
    """Whole floats are passed as ints, since only those become symbolic."""
    if isinstance(x, list) or x.size > MAX_KNOWN_VALUES:
        shown = "a sequence" if isinstance(x, list) else Spec.of(x)
        raise InvalidInputError(f"sizes and axes are at most {MAX_KNOWN_VALUES:,} numbers, and not {shown}")
    items = x.ravel().tolist()
    if x.dtype.kind not in "iub":
        items = [
            int(each) if each.is_integer() and 0 < abs(each) < 2**53 else each for each in map(float, items)
        ]
    return Static((tuple(items), x.shape, _NUMBERS[DType.of(x.dtype).storage]))


class Alias:
    """An `Identity` of a value that is on the host."""

    def __init__(self, step: Step) -> None:
        self.reads, self.writes = [step.inputs[0] or 0], step.outputs

    async def run(self, call: Call) -> None:
        call.values[self.writes[0]] = call.values[self.reads[0]]


class HostStep:
    """A node that NumPy computes, on the event loop if it is tiny and on a thread otherwise."""

    def __init__(self, step: Step) -> None:
        assert step.operator is not None
        self._step, self._function = step, step.operator.function
        self.reads, self.writes = [slot for slot in step.inputs if slot is not None], step.outputs
        self._only_picks = step.operator in HOST_OPERATORS
        limit = step.operator.on_host
        self._most_on_loop = (
            _JOINED_ON_LOOP if step.kind == "Concat" else math.inf if limit is None else limit
        )

    async def run(self, call: Call) -> None:
        step = self._step
        inputs = [await call.read(slot) for slot in step.inputs]
        if step.kind == "SequenceInsert" and isinstance(inputs[1], np.ndarray):
            call.sequence_bytes += inputs[1].nbytes
            if call.sequence_bytes > MAX_VALUE_BYTES:
                raise InvalidInputError(
                    f"{step} makes the sequences pass the limit of {MAX_VALUE_BYTES:,} bytes"
                )
        if self._is_tiny(inputs):
            result = self._compute(inputs)
        else:
            result = await call.run.to_thread(self._compute, inputs)
        call.values.update(
            zip(step.outputs, result if isinstance(result, tuple) else (result,), strict=False)
        )

    def _is_tiny(self, inputs: Sequence[Any]) -> bool:
        if self._step.kind == "Range":
            if not all(isinstance(x, np.ndarray) and x.size == 1 for x in inputs):
                return False
            start, limit, delta = (float(x.item()) for x in inputs)
            return abs(limit - start) <= _RANGE_ON_LOOP * abs(delta)
        return self._most_on_loop == math.inf or sum(map(_effort, inputs)) <= self._most_on_loop

    def _compute(self, inputs: Sequence[Any]) -> Any:
        try:
            if self._only_picks:
                return self._function(*inputs, **self._step.attributes)
            with Work(False, 4 * MAX_VALUE_BYTES).active():
                return self._function(*inputs, **self._step.attributes)
        except Exception as error:
            raise blame(self._step, inputs, error) from error


def _effort(x: Any) -> float:
    if isinstance(x, list):
        return math.inf if len(x) > _ARRAY_BYTES else sum(each.size + _ARRAY_BYTES for each in x)
    return 0 if x is None else x.size


class Branch:
    """An `If` that runs the plan of one of its branches."""

    def __init__(self, step: Step, plans: Sequence[Plan]) -> None:
        self._step, self._plans = step, plans
        self.reads = [*dict.fromkeys([step.inputs[0] or 0, *(x for plan in plans for x in plan.reads)])]
        self.writes = step.outputs

    async def run(self, call: Call) -> None:
        condition = one_value(self._step, await call.read(self.reads[0]))
        call.values.update(zip(self.writes, await self._plans[bool(condition)].run(call), strict=True))


class Loop:
    """A `Loop` that runs the plan of its body once for each round."""

    def __init__(self, step: Step, plan: Plan, constants: Values) -> None:
        [body] = step.branches
        self._step, self._plan, self._inputs = step, plan, body.inputs
        reads = (*step.inputs, *(slot for slot in plan.reads if slot not in body.inputs))
        self.reads, self.writes = [slot for slot in dict.fromkeys(reads) if slot is not None], step.outputs
        again = body.outputs[0]
        self._runs_every_round = (
            again == body.inputs[1]
            or any(
                x.kind == "Identity" and (x.inputs, x.outputs) == (body.inputs[1:2], (again,))
                for x in body.steps
            )
            or (isinstance(constants.get(again), np.ndarray) and bool(constants[again].all()))
        )

    async def run(self, call: Call) -> None:
        step, values = self._step, call.values
        most, condition = [await call.read(slot) for slot in step.inputs[:2]]
        count = math.inf if most is None else one_value(step, most)
        goes_on = condition is None or one_value(step, condition)
        if goes_on and self._runs_every_round and call.rounds + count > MAX_ROUNDS:
            raise self._too_many_rounds()
        carried = [values[slot or 0] for slot in step.inputs[2:]]
        stacks: list[list[Array]] = [[] for _ in step.outputs[len(carried) :]]
        done = stacked_bytes = 0
        while goes_on and done < count:
            call.rounds += 1
            if call.rounds > MAX_ROUNDS:
                raise self._too_many_rounds()
            values.update(zip(self._inputs, (np.array(done), _TRUE, *carried), strict=True))
            again, *results = await self._plan.run(call)
            carried, done = results[: len(carried)], done + 1
            if not self._runs_every_round:
                goes_on = one_value(step, await call.run.read(again))
            for stack, result in zip(stacks, results[len(carried) :], strict=True):
                stack.append(row := self._row(stack, await call.run.read(result)))
                stacked_bytes += row.nbytes
            if stacked_bytes * (count / done if self._runs_every_round else 1) > MAX_VALUE_BYTES:
                raise InvalidInputError(f"{step} stacks more than the limit of {MAX_VALUE_BYTES:,} bytes")
            await call.run.checkpoint()
        for slot in self._inputs:
            values.pop(slot, None)
        is_small = stacked_bytes + done * len(stacks) * _ARRAY_BYTES <= _STACKED_ON_LOOP
        stacked = self._stacked(stacks) if is_small else await call.run.to_thread(self._stacked, stacks)
        values.update(zip(step.outputs, (*carried, *stacked), strict=True))

    def _row(self, stack: Sequence[Array], row: Any) -> Array:
        if not isinstance(row, np.ndarray):
            raise InvalidInputError(f"{self._step} can stack only tensors")
        if stack and row.shape != stack[0].shape:
            raise InvalidInputError(f"{self._step} cannot stack {Spec.of(row)} on {Spec.of(stack[0])}")
        return row

    def _stacked(self, stacks: Sequence[Sequence[Array]]) -> list[Array]:
        with blaming(self._step, ()):
            return [np.stack(x) if x else stack_without_rounds(self._step, at) for at, x in enumerate(stacks)]

    def _too_many_rounds(self) -> InvalidInputError:
        return InvalidInputError(f"{self._step} takes the run past the limit of {MAX_ROUNDS:,} rounds")
