"""Symbolic sizes: integers that a trace computes with before their values are known.

A function is traced with a variable in place of each size that changes between calls. Arithmetic on those
gives polynomials. Any other use gets the value from the call that is being traced, the example, and records
a guard: the condition under which another call would get the same answer. The trace serves each call whose
sizes pass all guards.
"""

import math
import operator
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

import numpy as np

Monomial = tuple[int, ...]
"""The numbers of the atoms that are multiplied, in order. An atom is a variable, a quotient or a function."""
Terms = tuple[tuple[Monomial, int], ...]
"""A polynomial: each monomial with its coefficient, from the lowest degree up."""

_CLASSES_IN_AN_OCTAVE = 4
MOST_SIZE_CLASSES = 256
"""How many estimates a trace keeps. Batches of 1 to 8 texts of 5 to 512 tokens have about 220 classes."""


class _Guard(NamedTuple):
    """The values that a polynomial may have."""

    low: float = -math.inf
    high: float = math.inf
    excluded: frozenset[int] = frozenset()


class _Mode(NamedTuple):
    environment: "ShapeEnvironment | None" = None
    records_guards: bool = True
    text_is_guarded: bool = False


_mode: ContextVar[_Mode] = ContextVar("symbolic sizes", default=_Mode())  # noqa: B039


class ShapeEnvironment:
    """The variables of one symbolic trace, and its guards. Guards may be added until it is linked."""

    def __init__(self, examples: Sequence[int]) -> None:
        self.version = 0
        """Rises with each guard, so that sizes which passed before are checked again."""
        self.names = [f"size{at}" for at in range(len(examples))]
        self._examples = list(examples)
        """The value of each atom in the example. The variables come first."""
        self._derived: list[Callable[[Sizes], int]] = []
        self._atoms: dict[Hashable, int] = {}
        self.quotients: dict[int, tuple[Any, Any]] = {}
        """The dividend and the divisor of each atom that is a quotient, rounded down."""
        self._sizes: dict[Terms, Size] = {}
        self._guards: dict[Terms, _Guard] = {}
        self._lock = threading.RLock()
        self.variables = [self.atom(at) for at in range(len(examples))]

    @property
    def example(self) -> "Sizes":
        return Sizes(self, self._examples[: len(self.names)], self._examples[len(self.names) :])

    @contextmanager
    def active(self, records_guards: bool = True) -> Iterator[None]:
        """Make its sizes symbolic within the block. Elsewhere each acts as its value in the example.

        An estimate, which need not be right for all sizes, `records_guards` for none.
        """
        token = _mode.set(_Mode(self, records_guards))
        try:
            yield
        finally:
            _mode.reset(token)

    def size(self, coefficients: dict[Monomial, int]) -> Any:
        """Return the one `Size` for a polynomial, or an int if it is constant."""
        terms = tuple(sorted(((each, n) for each, n in coefficients.items() if n), key=_graded))
        if not terms or not terms[-1][0]:
            return terms[0][1] if terms else 0
        size = self._sizes.get(terms)
        if size is None:
            size = self._sizes.setdefault(terms, Size(self, terms, _evaluate(terms, self._examples)))
        return size

    def atom(self, number: int) -> Any:
        return self.size({(number,): 1})

    def atom_in(self, size: "Size") -> int | None:
        """Return the number of the atom that a size is, if it is no more than that."""
        [(monomial, factor), *others] = size.terms
        return monomial[0] if len(monomial) == factor == 1 and not others else None

    def guards(self) -> list[tuple["Size", _Guard]]:
        """Return each polynomial that has a guard, with the values that it may have."""
        return [(self.size(dict(terms)), guard) for terms, guard in self._guards.copy().items()]

    def derived(self, key: Hashable, function: Callable[["Sizes"], int], example: int) -> Any:
        """Return a size that is no polynomial of the others. Equal keys give the same size."""
        with self._lock:
            if key not in self._atoms:
                self._atoms[key] = len(self._examples)
                self._derived.append(function)
                self._examples.append(example)
        return self.atom(self._atoms[key])

    def guard(self, size: "Size", low: float = -math.inf, high: float = math.inf, zero: bool = True) -> None:
        """Require that `size` is within these bounds, and unless `zero`, that it is not 0."""
        if not _mode.get().records_guards:
            return
        terms, constant = (size.terms, 0) if size.terms[0][0] else (size.terms[1:], size.terms[0][1])
        low, high, excluded = low - constant, high - constant, -constant
        if terms[-1][1] < 0:
            terms, low, high, excluded = tuple((each, -n) for each, n in terms), -high, -low, -excluded
        with self._lock:
            old = self._guards.get(terms, _Guard())
            new = _Guard(
                max(low, old.low), min(high, old.high), old.excluded if zero else old.excluded | {excluded}
            )
            if new != old:
                self._guards[terms] = new
                self.version += 1

    def extend(self, atoms: list[int], sizes: "Sizes") -> None:
        """Append the values of the atoms that a call's list lacks."""
        with self._lock:
            for function in self._derived[len(atoms) - len(sizes) :]:
                atoms.append(function(sizes))

    def admits(self, sizes: "Sizes") -> bool:
        """Whether the trace holds for these values of its variables."""
        if sizes.version != self.version:
            version, guards = self.version, self._guards.copy()
            try:
                atoms = sizes.atoms()
            except Exception:  # Tracing at these sizes reports it, if no guard would have kept it away.
                return False
            for terms, (low, high, excluded) in guards.items():
                if not low <= (value := _evaluate(terms, atoms)) <= high or value in excluded:
                    return False
            sizes.version = version
        return True


class Sizes(dict[str, int]):
    """The values of a trace's variables in one call, by name. A run gets them as its `rows`."""

    def __init__(
        self, environment: ShapeEnvironment, values: Sequence[int], derived: Sequence[int] = ()
    ) -> None:
        super().__init__(zip(environment.names, values, strict=True))
        self.environment, self._atoms = environment, [*values, *derived]
        self._values: dict[int, int] = {}
        """By the id of each size that has been asked for. The environment keeps those alive."""
        self.size_class = tuple([round(_CLASSES_IN_AN_OCTAVE * math.log2(abs(n) or 1)) for n in values])
        self.version = -1
        """That of the guards which it has passed."""

    def of(self, size: int) -> int:
        """Return the value of a `Size`. An int is returned as it is."""
        symbolic: Any = size
        if type(symbolic) is not Size:
            return size
        if symbolic.environment is not self.environment:
            return symbolic.example
        if (value := self._values.get(id(size))) is None:
            try:
                value = _evaluate(symbolic.terms, self._atoms)
            except IndexError:
                value = _evaluate(symbolic.terms, self.atoms())
            self._values[id(size)] = value
        return value

    def shape_of(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple([size if type(size) is int else self.of(size) for size in shape])

    def atoms(self) -> list[int]:
        """Return the value of each atom, after working out those that the environment has gained."""
        self.environment.extend(self._atoms, self)
        return self._atoms


def rows_key(rows: dict[str, int]) -> tuple[int, ...]:
    """Return a key for estimates of a run. Symbolic sizes within a fifth of each other may share one."""
    if type(rows) is not Sizes:
        return tuple(rows.values())
    return rows.size_class


def active_environment() -> ShapeEnvironment | None:
    return _mode.get().environment


@contextmanager
def guarding_text(is_guarded: bool) -> Iterator[None]:
    """Say whether turning a size into text fixes it. A user's function may look something up by that text."""
    token = _mode.set(_mode.get()._replace(text_is_guarded=is_guarded))
    try:
        yield
    finally:
        _mode.reset(token)


@contextmanager
def as_examples() -> Iterator[None]:
    """Let each size act as its value in the example, for work that decides nothing about the graph."""
    token = _mode.set(_Mode())
    try:
        yield
    finally:
        _mode.reset(token)


def as_size(value: Any) -> int:
    """Like `operator.index`, but a size of the trace in hand stays symbolic."""
    if type(value) is Size:
        return value if value.environment is _mode.get().environment else value.example  # type: ignore[return-value]
    return operator.index(value)


def surely_equal(a: Any, b: Any) -> bool:
    """Whether two sizes, or nested sequences of sizes, are equal in every call. It adds no guard.

    Use it in place of `==` to look for a shortcut, so that a chance equality does not need its own trace.
    """
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(surely_equal, a, b))
    return a is b or (type(a) is not Size and type(b) is not Size and bool(a == b))


def _arithmetic(
    plain: Callable[[Any, Any], Any], symbolic: Callable[[ShapeEnvironment, Any, Any], Any]
) -> tuple[Callable[["Size", Any], Any], Callable[["Size", Any], Any]]:
    """Return an operator's method, and the one for a size on the right."""

    def apply(environment: ShapeEnvironment, a: Any, b: Any) -> Any:
        if not (isinstance(a, _NUMBERS) and isinstance(b, _NUMBERS)):
            return NotImplemented
        if environment is _mode.get().environment and type(a) in _WHOLE and type(b) in _WHOLE:
            a, b = as_size(a), as_size(b)
            return symbolic(environment, a, b)
        return plain(_fixed(a), _fixed(b))

    def method(self: "Size", other: Any) -> Any:
        return apply(_mode.get().environment or self.environment, self, other)

    def reflected(self: "Size", other: Any) -> Any:
        return apply(_mode.get().environment or self.environment, other, self)

    return method, reflected


def _sum(environment: ShapeEnvironment, a: Any, b: Any, sign: int = 1) -> Any:
    total = dict(_terms(a))
    for monomial, n in _terms(b):
        total[monomial] = total.get(monomial, 0) + sign * n
    return environment.size(total)


def _difference(environment: ShapeEnvironment, a: Any, b: Any) -> Any:
    return 0 if a is b else _sum(environment, a, b, -1)


def _product(environment: ShapeEnvironment, a: Any, b: Any) -> Any:
    total: dict[Monomial, int] = {}
    for first, m in _terms(a):
        for second, n in _terms(b):
            monomial = tuple(sorted(first + second))
            total[monomial] = total.get(monomial, 0) + m * n
    return environment.size(total)


def _quotient(environment: ShapeEnvironment, a: Any, b: Any) -> Any:
    """Divide as polynomials as far as that goes. The quotient of what remains is a new atom."""
    if not b:
        raise ZeroDivisionError("integer division or modulo by zero")
    (leading, factor), whole = _terms(b)[-1], 0
    while terms := _terms(a):
        monomial, n = terms[-1]
        if n % factor or any(monomial.count(atom) < leading.count(atom) for atom in leading):
            break
        rest = list(monomial)
        for atom in leading:
            rest.remove(atom)
        step = environment.size({tuple(rest): n // factor})
        whole, a = whole + step, a - step * b
    if type(a) is int and (type(b) is int or not a):
        return whole + (a and a // b)
    example = _example(a) // _example(b)
    rest = environment.derived((_terms(a), _terms(b)), lambda at: at.of(a) // at.of(b), example)
    environment.quotients[rest.terms[0][0][0]] = a, b
    return whole + rest


def _remainder(environment: ShapeEnvironment, a: Any, b: Any) -> Any:
    return a - _quotient(environment, a, b) * b


def _power(environment: ShapeEnvironment, a: Any, b: Any) -> Any:
    return math.prod([a] * b) if type(b) is int and 0 <= b <= 8 else _fixed(a) ** _fixed(b)


def _is_equal(environment: ShapeEnvironment, a: Any, b: Any) -> bool:
    return not _difference(environment, a, b)


def _is_less(environment: ShapeEnvironment, a: Any, b: Any) -> bool:
    difference = _difference(environment, a, b)
    is_less = _example(difference) < 0
    if type(difference) is Size:
        environment.guard(difference, *((-math.inf, -1) if is_less else (0, math.inf)))
    return is_less


def _fixing(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    """Return a method that fixes the size, and then does what an int's does."""

    def method(self: "Size", *others: Any) -> Any:
        if others and not isinstance(others[0], _NUMBERS):
            return NotImplemented
        operands = [_fixed(self), *map(_fixed, others)]
        return function(*(operands[::-1] if is_reflected else operands))

    return method


class Size:
    """A size that changes between calls, as a traced function sees it in a shape.

    It acts as an int. `+`, `-`, `*`, `//` and `%` give other sizes, and a comparison limits the trace to the
    sizes that give the same answer. Any other use, such as `range`, `hash`, `/` or a NumPy call, limits the
    trace to the one value that it has in this call.
    """

    __slots__ = ("environment", "example", "terms")

    def __init__(self, environment: ShapeEnvironment, terms: Terms, example: int) -> None:
        self.environment, self.terms, self.example = environment, terms, example

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """With this, `isinstance(size, int)` holds. A subclass of int could be read with no guard."""
        return int

    __add__, __radd__ = _arithmetic(operator.add, _sum)
    __sub__, __rsub__ = _arithmetic(operator.sub, _difference)
    __mul__, __rmul__ = _arithmetic(operator.mul, _product)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, _quotient)
    __mod__, __rmod__ = _arithmetic(operator.mod, _remainder)
    __pow__, __rpow__ = _arithmetic(operator.pow, _power)
    __divmod__, __rdivmod__ = _arithmetic(divmod, lambda environment, a, b: (a // b, a % b))
    __lt__, __gt__ = _arithmetic(operator.lt, _is_less)
    __ge__, __le__ = _arithmetic(operator.ge, lambda *operands: not _is_less(*operands))
    __eq__ = _arithmetic(operator.eq, _is_equal)[0]
    __ne__ = _arithmetic(operator.ne, lambda *operands: not _is_equal(*operands))[0]

    __index__ = __int__ = _fixing(int)
    __float__, __complex__, __hash__ = _fixing(float), _fixing(complex), _fixing(hash)
    __invert__, __round__ = _fixing(operator.invert), _fixing(round)
    __truediv__, __rtruediv__ = _fixing(operator.truediv), _fixing(operator.truediv, True)
    __lshift__, __rlshift__ = _fixing(operator.lshift), _fixing(operator.lshift, True)
    __rshift__, __rrshift__ = _fixing(operator.rshift), _fixing(operator.rshift, True)
    __and__ = __rand__ = _fixing(operator.and_)
    __or__ = __ror__ = _fixing(operator.or_)
    __xor__ = __rxor__ = _fixing(operator.xor)

    def __bool__(self) -> bool:
        if self.environment is _mode.get().environment:
            if self.example:
                self.environment.guard(self, zero=False)
            else:
                self.environment.guard(self, 0, 0)
        return bool(self.example)

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else +self

    def __pos__(self) -> Any:
        return as_size(self)

    __floor__ = __ceil__ = __trunc__ = __pos__

    def __format__(self, spec: str) -> str:
        return format(_fixed(self) if _mode.get().text_is_guarded else self.example, spec)

    def __repr__(self) -> str:
        return format(self, "")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(int, name):
            raise AttributeError(f"'int' object has no attribute {name!r}")
        return getattr(_fixed(self), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(_fixed(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """Pass NumPy a Python int, which takes the dtype of the other operands. An array of it would not."""
        return getattr(ufunc, method)(*map(_fixed, inputs), **options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return function(*_fixed(args), **{name: _fixed(value) for name, value in kwargs.items()})

    def __deepcopy__(self, memo: object = None) -> Self:
        return self

    __copy__ = __deepcopy__

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return int, (_fixed(self),)


_WHOLE = (Size, int, bool)
_NUMBERS = (int, float, complex, np.generic, np.ndarray)


def _fixed(value: Any) -> Any:
    """Return a size as an int, under the guard that it keeps that value. Tuples and lists are searched."""
    if type(value) is not Size:
        return type(value)(map(_fixed, value)) if type(value) in (tuple, list) else value
    if value.environment is _mode.get().environment:
        value.environment.guard(value, value.example, value.example)
    return value.example


def _example(size: Any) -> int:
    return size.example if type(size) is Size else int(size)


def _terms(size: Any) -> Terms:
    return size.terms if type(size) is Size else (((), size),) if size else ()


def _graded(term: tuple[Monomial, int]) -> tuple[int, Monomial]:
    """An order of monomials that multiplication keeps, which long division needs."""
    return len(term[0]), term[0][::-1]


def _evaluate(terms: Terms, atoms: Sequence[int]) -> int:
    total = 0
    for monomial, product in terms:
        for atom in monomial:
            product *= atoms[atom]
        total += product
    return total
