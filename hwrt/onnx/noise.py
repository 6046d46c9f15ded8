"""The key that a model's random nodes draw from. It is an extra input, which is new in each run."""

import itertools
import os
from collections.abc import Iterator
from numbers import Integral

import numpy as np

from hwrt import Array, InvalidInputError


def keys(seed: int | None) -> Iterator[Array]:
    """Return the key of each run in turn. Threads may share the iterator.

    Without a `seed`, each run has its own from the system, so that forked processes differ too.
    """
    if not (seed is None or (isinstance(seed, Integral) and 0 <= seed < 2**64)):
        raise InvalidInputError(f"seed must be None or an integer from 0 to 2**64 - 1, not {seed!r:.100}")

    def key(run: int) -> Array:
        first = int.from_bytes(os.urandom(8)) if seed is None else int(seed)
        return np.array([first, run], np.uint64).view(np.int64)

    return map(key, itertools.count())
