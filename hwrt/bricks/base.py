"""The base of every brick."""

import copy
import inspect
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from hwrt.bricks.accuracy import Accuracy
from hwrt.bricks.assertions import Assertion, equiv_scalar
from hwrt.bricks.budget import Cost, TokenBudget
from hwrt.values.dtypes import Array, DType, float32, float64
from hwrt.values.errors import (
    BrokenReferenceError,
    InvalidInputError,
    TraceError,
    describe,
    require,
)
from hwrt.values.spec import Spec


@dataclass(frozen=True)
class BrickVerification:
    """Whether a brick is fit to run: for each check its name, whether it passed, and a remark."""

    checks: tuple[tuple[str, bool, str], ...]

    @property
    def is_valid(self) -> bool:
        return all(passed for _, passed, _ in self.checks)

    def __str__(self) -> str:
        return "\n".join(f"{'pass' if ok else 'FAIL'} {name}: {remark}" for name, ok, remark in self.checks)


class Portion(NamedTuple):
    """Inputs that are enough to compute `output[index]`."""

    inputs: tuple[Array, ...]
    index: Any = ...


class Brick(ABC):
    """One operation with its parameters.

    Subclass it as a frozen dataclass, with two methods; the rest has defaults.

    - `infer(*specs)` returns the output's `Spec`, or a tuple of them, and refuses inputs that do not fit.
    - `reference(*arrays)` is the specification, in NumPy. It gets floats as float64 when it judges a
      kernel or an input is float64, and otherwise as float32.

    Where an input is float64, so is each output that `infer` gives as float32, the default of `Spec`.

    A fused brick may add `expand(*symbols)`, which builds the same result from simpler bricks, or returns
    `NotImplemented` for inputs that it cannot simplify.
    """

    if TYPE_CHECKING:  # Each brick names its own inputs, so no one signature fits them all.
        infer: Callable[..., Any]
        reference: Callable[..., Any]
    else:

        @abstractmethod
        def infer(self, *inputs): ...

        @abstractmethod
        def reference(self, *inputs): ...

    expand: Any = None

    unrolls: ClassVar[bool] = False
    """Whether its expansion grows with its input's length, and so is made only as a last resort."""

    is_foreign: ClassVar[bool] = False
    """Whether it stands for another runtime's operator. A device with a kernel for it is tried first."""

    writes: ClassVar[tuple[int, ...]] = ()
    """Positions of the inputs that the brick changes in place. Each must be a `Tensor`."""

    may_round_activations: ClassVar[bool] = False
    """Whether its tolerance allows a kernel to round activations to the format of the weights."""

    sets_dtype: ClassVar[bool] = False
    """Whether its parameters decide the output's dtype, whatever the inputs' are."""

    takes_float64: ClassVar[bool] = True
    """Whether it has float64 arithmetic. If not, a trace rounds its float64 inputs to float32."""

    compares: ClassVar[bool] = False
    """Whether it only compares its inputs, so that any two integers need no common dtype."""

    undefined_result: ClassVar[str] = ""
    """The error's text for input values that have no integer result, if the brick has such values."""

    original_parameters: ClassVar[tuple[str, ...] | None] = None
    """Set this when a published brick of your own gains a parameter: list the ones that it had before.

    A backend that does not declare the new one then gets the brick only with that parameter at its default.
    """

    assertions: Sequence[Assertion] = (equiv_scalar(sampled=True),)

    budget: TokenBudget | None = None
    """`None` derives a budget from `cost` and the device."""

    @property
    def name(self) -> str:
        return type(self).__name__

    def __call__(self, *inputs: Any, name: str | None = None) -> Any:
        """Apply the brick inside a traced function. `name` names the node in errors and reports."""
        active = recorder.get()
        if active is None:
            raise TraceError(
                f"{self.name} was called outside a traced function. "
                "Use `await rt.run(brick, *inputs)`, or `await rt.capture(function, *inputs)`"
            )
        return active.record(self, inputs, name)

    def with_assertions(self, *assertions: Assertion) -> Self:
        """Return the same brick, with these assertions in place of its own. It keeps its kernels."""
        require(
            all(isinstance(each, Assertion) for each in assertions), f"{assertions} are not all assertions"
        )
        return self.with_attribute("assertions", assertions)

    def with_budget(self, budget: TokenBudget | None) -> Self:
        """Return the same brick, with this budget in place of the derived one."""
        require(budget is None or isinstance(budget, TokenBudget), f"{budget!r} is not a TokenBudget")
        return self.with_attribute("budget", budget)

    def with_attribute(self, attribute: str, value: object) -> Self:
        """Return a copy with one attribute replaced, which need not be a field of the dataclass."""
        changed = copy.copy(self)
        object.__setattr__(changed, attribute, value)
        return changed

    def promoted_inputs(self, *inputs: Spec) -> Sequence[int]:
        """Return the positions of the inputs that are brought to one precision: by default, the floats."""
        return [] if self.sets_dtype else [at for at, spec in enumerate(inputs) if spec.dtype.is_float]

    def later_features(self, *inputs: Spec) -> Sequence[str]:
        """Name each use of these inputs that the brick gained after it was published, such as a new input.

        A backend gets the node only if it declares each of these names, as it does a new parameter.
        """
        return ()

    def inner_bricks(self) -> Iterator["Brick"]:
        """Yield the bricks among its parameters, such as the activation of a fused product."""
        return _bricks_in(tuple(vars(self).values()))

    def allowing(self, accuracy: Mapping[str, Accuracy]) -> Self:
        """Return the brick as it is checked on a device with this accuracy, if errors pass through steps."""
        return self

    def in_float64(self) -> Self:
        """Return the brick as it is applied to float64 inputs, for one whose reference rounds to float32."""
        return self

    def cost(self, *inputs: Spec) -> Cost:
        """Return the work in one run: by default, the bytes of the inputs and outputs."""
        return Cost(bytes=sum(spec.nbytes for spec in (*inputs, *self.output_specs(*inputs))))

    def cost_given(self, specs: Sequence[Spec], values: Sequence[Array | None]) -> Cost:
        """Like `cost`, for a brick whose work depends on its inputs.

        `values` has those that the host holds.
        """
        return self.cost(*specs)

    def tolerance(self, *inputs: Spec, precision: DType = float32) -> float:
        """Return the relative error allowed to a kernel whose arithmetic has `precision`."""
        rounding = max((spec.dtype.epsilon for spec in self.output_specs(*inputs)), default=0.0)
        return precision.epsilon * (32 + self.reduction_length(*inputs) / 2) + rounding

    def reduction_length(self, *inputs: Spec) -> int:
        """Return how many terms are summed into one output element."""
        return 1

    def term_size(self, *inputs: Array) -> Array | tuple[Array, ...] | None:
        """Return the size of the summed terms, for a brick whose outputs may cancel.

        A tuple has one for each output, and may go on with one for each input in `writes`.
        """
        return None

    def portions(self, inputs: tuple[Array, ...]) -> Iterator[Portion]:
        """Split the check of a run into parts, for a brick whose inputs would be too large in float64."""
        yield Portion(inputs)

    def effects(self, *inputs: Array) -> tuple[Array, ...]:
        """Return what the brick has written in place, given its inputs after a run."""
        return tuple(inputs[position] for position in self.writes)

    def verify(self) -> BrickVerification:
        names = ", ".join(assertion.name for assertion in self.assertions)
        budget = self.budget
        return BrickVerification(
            (
                ("assertions", bool(names), names or "the brick has none"),
                ("budget", True, "derived from the brick's cost")
                if budget is None
                else ("budget", budget.us_per_token > 0, f"{budget.us_per_token:g} µs a token"),
            )
        )

    def can_run(self) -> bool:
        return self.verify().is_valid

    def output_specs(self, *inputs: Spec) -> tuple[Spec, ...]:
        """Return what `infer` gives, always as a tuple, and failing only with an `InvalidInputError`."""
        try:
            outputs = self.infer(*inputs)
        except Exception as error:
            specs = ", ".join(map(str, inputs))
            raise InvalidInputError(
                f"{self.name}({specs}): {self._misfit(inputs) or describe(error)}"
            ) from error
        outputs = tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)
        if not all(isinstance(output, Spec) for output in outputs):
            raise InvalidInputError(f"{self.name}.infer must return a Spec or a tuple of them, not {outputs}")
        if any(inputs[at].dtype is float64 for at in self.promoted_inputs(*inputs)):
            return tuple(replace(x, dtype=float64) if x.dtype is float32 else x for x in outputs)
        return outputs

    def _misfit(self, inputs: Sequence[Spec]) -> str | None:
        """Return what is wrong with the count of inputs, if anything."""
        signature = inspect.signature(self.infer)
        try:
            signature.bind(*inputs)
        except TypeError:
            return f"it takes ({', '.join(signature.parameters)}), but was given {len(inputs)}"
        return None

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        """Return what `reference` gives as a tuple of arrays. Any failure is an `HwrtError`."""
        try:
            outputs = self.reference(*inputs)
            if outputs is None:
                return ()
            return tuple(map(_as_numbers, outputs)) if isinstance(outputs, tuple) else (_as_numbers(outputs),)
        except (InvalidInputError, BrokenReferenceError, MemoryError):
            raise
        except BaseException as error:  # Nothing that it raises may pass for a device's failure.
            if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
                raise
            raise BrokenReferenceError(f"{self.name}.reference raised {describe(error)}") from error


class Numeric(Brick):
    """A brick whose integer inputs are numbers to compute with, never indices, so they are promoted too."""

    def promoted_inputs(self, *inputs: Spec) -> Sequence[int]:
        return range(len(inputs))


def _bricks_in(value: object) -> Iterator[Brick]:
    if isinstance(value, Brick):
        yield value
    elif isinstance(value, tuple):
        for each in value:
            yield from _bricks_in(each)


def _as_numbers(output: object) -> Array:
    """Refuse a reference's output unless it is real numbers.

    A later conversion would turn text and `None` into numbers, and drop imaginary parts.
    """
    array = np.asarray(output)
    kind = array.dtype.kind
    if kind in "SUTcMm" or (kind == "O" and not all(isinstance(x, Real | np.bool_) for x in array.flat)):
        raise BrokenReferenceError(f"its reference gave values of the type {array.dtype}, not real numbers")
    return array


class Recorder(Protocol):
    """The tracer that is active, as a brick sees it."""

    def record(self, brick: Brick, inputs: Sequence[Any], name: str | None) -> Any:
        """Add a node to the graph that is being traced, and return its symbol or symbols."""

    def table(self, table: Any, spec: Spec, key: Hashable) -> Any:
        """Return the symbol for a `Table`. Tables with equal keys are one."""


recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


def known_bricks(kind: type[Brick] = Brick) -> Iterator[type[Brick]]:
    """Yield every class of brick that has been imported."""
    for child in kind.__subclasses__():
        yield child
        yield from known_bricks(child)
