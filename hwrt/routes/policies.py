"""Policies that decide which experts stay in fast memory, in a replay and in a running model."""

import inspect
import pkgutil
import runpy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar, Self

import numpy as np

from hwrt import Array, HwrtError, InvalidInputError
from hwrt.bricks import require
from hwrt.values.errors import describe

_MOST_TOKENS = 2**27
"""No trace is longer: it has at most 1 GiB, and a token takes at least 8 bytes."""


class Policy(ABC):
    """Decides which experts stay in fast memory.

    `routes` holds (tokens, layers, k) ids, best first. In a replay it is the whole trace. In a running model
    it holds the tokens so far, and a new policy takes over every few thousand tokens: see `LivePolicy`.
    """

    sees_future: ClassVar[bool] = False
    """Whether it reads the routes of later tokens, which only a replay has."""

    def __init__(self, routes: Array, experts: int, slots: int) -> None:
        self.routes, self.slots = routes, slots
        self.layers = np.arange(routes.shape[1])[:, None]
        """`self.table[self.layers, self.routes[token]]` are the entries of the experts that a token uses."""
        self.table = np.zeros((routes.shape[1], experts))
        """Zeros at first, and the policy's to keep."""

    @abstractmethod
    def worth(self, token: int) -> Array:
        """Return the worth of each layer's experts after this token.

        One that is worth -inf does not stay even if there is room.
        """

    def take_over(self, previous: Self) -> None:
        """Keep what must outlast a running model's previous policy. It is called before token 0."""


class Pinned(Policy):
    """The hottest experts of the whole trace, or of a running model's first batch, and no others."""

    _counts: Array | None = None

    def take_over(self, previous: Self) -> None:
        self._counts = previous._counts

    def worth(self, token: int) -> Array:
        if token == 0:
            if self._counts is None:
                self._counts = np.zeros(self.table.shape)
                np.add.at(self._counts, (self.layers, self.routes), 1)
            self.table[:] = self._counts
            self.table[self.layers, np.argsort(-self.table, kind="stable")[:, self.slots :]] = -np.inf
        return self.table


class Lru(Policy):
    """The most recently used. Of one token's experts, those with the higher gate weights."""

    def worth(self, token: int) -> Array:
        k = self.routes.shape[2]
        self.table[self.layers, self.routes[token, :, ::-1]] = token * k + np.arange(1, k + 1)
        return self.table


class Lfu(Policy):
    """The most often used so far, and among equals the most recently used."""

    def worth(self, token: int) -> Array:
        used = self.layers, self.routes[token]
        self.table[used] = np.floor(self.table[used]) + 1 + token / _MOST_TOKENS
        return self.table


class Lrfu(Policy):
    """The most often used of late, with a bonus for the latest token's experts.

    A use counts half as much every `half_life` tokens, so the worth follows a change of topic.
    """

    half_life = 40.0
    bonus = 0.25
    """Of the latest token's best expert. It falls to a quarter of this for the last of the k."""

    def __init__(self, routes: Array, experts: int, slots: int) -> None:
        super().__init__(routes, experts, slots)
        self._decay = 0.5 ** (1 / self.half_life)
        self._bonuses = self.bonus * np.linspace(1, 0.25, routes.shape[2])

    def worth(self, token: int) -> Array:
        used = self.layers, self.routes[token]
        self.table *= self._decay
        self.table[used] += 1 - self._decay  # The table is the share of recent tokens that used each expert.
        worth = self.table.copy()
        worth[used] += self._bonuses
        return worth


class Optimum(Policy):
    """Those that are needed soonest. It sees the future, and so bounds what any policy can do."""

    sees_future = True

    def __init__(self, routes: Array, experts: int, slots: int) -> None:
        super().__init__(routes, experts, slots)
        self._next = np.empty(routes.shape, np.int32)
        upcoming = np.full(self.table.shape, len(routes), np.int32)
        for token in reversed(range(len(routes))):
            self._next[token] = upcoming[self.layers, routes[token]]
            upcoming[self.layers, routes[token]] = token

    def worth(self, token: int) -> Array:
        self.table[self.layers, self.routes[token]] = -self._next[token]
        return self.table


POLICIES: tuple[type[Policy], ...] = (Pinned, Lru, Lfu, Lrfu, Optimum)

DEFAULT_POLICY: type[Policy] = Lrfu
"""What a running model uses unless it is given another."""


def policy_class(given: type[Policy] | str) -> type[Policy]:
    """Return a policy's class, given that, a built-in's name, `module:Class` or `file.py:Class`."""
    found = _named(given) if isinstance(given, str) else given
    if not (isinstance(found, type) and issubclass(found, Policy)):
        raise InvalidInputError(f"{given!r} is no subclass of hwrt.routes.Policy")
    require(not inspect.isabstract(found), f"the policy {found.__name__} does not define worth(token)")
    return found


def _named(name: str) -> object:
    built_in = {kind.__name__.lower(): kind for kind in POLICIES}
    if name.lower() in built_in:
        return built_in[name.lower()]
    where, _, kind = name.rpartition(":")
    require(
        where and kind,
        f"there is no policy {name!r}. Give one of {', '.join(built_in)}, or module:Class or file.py:Class",
    )
    try:
        return runpy.run_path(where)[kind] if where.endswith(".py") else pkgutil.resolve_name(name)
    except Exception as error:
        raise InvalidInputError(f"cannot load the policy {name}: {describe(error)}") from None


@contextmanager
def naming_failures(kind: type[Policy]) -> Iterator[None]:
    """Turn what a policy raises into an `InvalidInputError` that names the policy."""
    try:
        yield
    except HwrtError:
        raise
    except Exception as error:
        raise InvalidInputError(f"the policy {kind.__name__} failed: {describe(error)}") from error
