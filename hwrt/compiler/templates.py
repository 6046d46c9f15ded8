"""Decide which sizes of a function's inputs become variables, and match later calls against them."""

from collections.abc import Hashable, Sequence
from itertools import islice
from typing import Any

from hwrt.compiler.signature import DynamicAxes, InputLayout
from hwrt.values.lru import Lru
from hwrt.values.sizes import ShapeEnvironment, Sizes
from hwrt.values.spec import Spec

_FREE_TRIES = 4
"""After this many symbolic traces in a row that served only one call, they are made ever more rarely."""
_MOST_REMEMBERED = 256


class SizeHistory:
    """The sizes with which a function has been called, for one set of dtypes and ranks."""

    def __init__(self, layout: InputLayout) -> None:
        self._first = layout.sizes
        self._groups = [0] * len(self._first)
        """Positions that have always had equal sizes have one number."""
        self._has_changed = [False] * len(self._first)
        self._latest: Template | None = None
        self._wasted = self._waiting = 0

    def template_for(self, layout: InputLayout) -> "Template | None":
        """Note a call that no trace serves, and return what to trace it with, if that is to be symbolic."""
        sizes, numbers = layout.sizes, dict[Hashable, int]()
        self._groups = [numbers.setdefault(x, len(numbers)) for x in zip(self._groups, sizes, strict=True)]
        self._has_changed = [
            was or a != b for was, a, b in zip(self._has_changed, self._first, sizes, strict=True)
        ]
        # A size of 1 broadcasts and one of 0 is empty, so a trace at those would serve no others.
        groups = [
            group if has_changed and abs(size) > 1 else None
            for group, has_changed, size in zip(self._groups, self._has_changed, sizes, strict=True)
        ]
        if self._latest is not None and self._latest.is_reused:
            self._wasted = self._waiting = 0
        self._waiting -= 1
        if self._waiting >= 0 or all(group is None for group in groups):
            return None
        self._wasted += 1
        self._waiting = 0 if self._wasted < _FREE_TRIES else 1 << min(self._wasted - _FREE_TRIES, 12)
        self._latest = Template(layout, groups)
        return self._latest


class Template:
    """The inputs of a symbolic trace: a variable or a fixed number for each size and each static int."""

    def __init__(self, layout: InputLayout, groups: Sequence[int | None]) -> None:
        """Positions with one number in `groups` share a variable, and those with `None` are fixed."""
        self._family = layout.family
        pairs = list(zip(groups, layout.sizes, strict=True))
        self.pattern = layout.family, tuple(size if group is None else (group,) for group, size in pairs)
        # A size of 0 or 1 is traced as a larger one. The guards then tell whether the trace serves it too.
        examples = {group: size if abs(size) > 1 else 2 for group, size in pairs if group is not None}
        self.environment = ShapeEnvironment(list(examples.values()))
        variables = dict(zip(examples, self.environment.variables, strict=True))
        self._pattern = [size if group is None else variables[group] for group, size in pairs]
        self._firsts = [groups.index(group) for group in examples]
        """The first position of each variable."""
        self._sources = [len(groups) + at if x is None else groups.index(x) for at, x in enumerate(groups)]
        """Where the value that each size must have is, among a call's sizes and then the example's."""
        self._layout, self.is_reused = layout, False
        self._matched = Lru[InputLayout, Sizes](_MOST_REMEMBERED)

    @classmethod
    def for_axes(cls, layout: InputLayout, axes: DynamicAxes) -> "Template | None":
        """Return the template with a variable for each name, or for each size that a name has here."""
        numbers, groups = dict[Hashable, int](), list[int | None]()
        for at, spec in enumerate(layout.specs):
            names = [axes.get(at, {}).get(axis) for axis in range(spec.ndim)]
            pairs = zip(names, spec.shape, strict=True)
            groups += [
                None if x is None else numbers.setdefault((x, size), len(numbers)) for x, size in pairs
            ]
        groups += [None] * (len(layout.sizes) - len(groups))
        return cls(layout, groups) if numbers and not layout.rows else None

    def inputs(self) -> tuple[list[Spec], dict[int, Any]]:
        """Return the specs and the static values to trace with. The environment must be active."""
        layout, sizes = self._layout, iter(self._pattern)
        specs = [Spec(tuple(islice(sizes, spec.ndim)), spec.dtype) for spec in layout.specs]
        return specs, {at: static.with_integers(sizes.__next__) for at, static in layout.typing.statics}

    def sizes_of(self, layout: InputLayout) -> Sizes:
        """Return the variables' values in a call that it has matched, whatever guards have been added."""
        return self._matched.get(layout) or self._matched.put(
            layout, Sizes(self.environment, [layout.sizes[at] for at in self._firsts])
        )

    def matches(self, layout: InputLayout) -> bool:
        if layout not in self._matched:
            both = layout.sizes + self._layout.sizes
            if layout.family != self._family or layout.sizes != tuple(map(both.__getitem__, self._sources)):
                return False
        if not self.environment.admits(self.sizes_of(layout)):
            return False
        self.is_reused |= layout.sizes != self._layout.sizes
        return True
