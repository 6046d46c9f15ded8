"""How the models of one runtime share its devices' memory.

A KV cache whose size nobody named is a default cache. It takes part of the memory that its model leaves, and
gives some of that back when a later model cannot load otherwise.
"""

import math
import sys
import weakref
from bisect import bisect_right
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple

import anyio

from hwrt import Feature, Runtime
from hwrt.llm.encoders.network import Encoder
from hwrt.llm.engine.decoder import Decoder
from hwrt.llm.engine.pages import PAGE_SIZE
from hwrt.llm.experts.decoder import TieredDecoder

USEFUL_TOKENS = 4096
"""A default cache gets this many before it leaves memory for others, and takes them from larger ones."""
FEWEST_TOKENS = 256
"""Layers go to another device before a default cache falls below this, and no other model pushes it lower."""
UNLIMITED = sys.maxsize

_SHARE_WHEN_WHOLE, _SHARE_WHEN_SHRUNK, _LARGEST_SHARE = 0.75, 0.5, 0.9


class CacheSize(NamedTuple):
    """A default cache, as far as it is on the devices in question."""

    tokens: int
    size_of: Callable[[int], int]
    """Gives the bytes for a count of tokens. They never fall as it grows, but are not in proportion to it."""
    fewest: int = 0

    def bytes_at(self, limit: int = UNLIMITED) -> int:
        return self.size_of(min(self.tokens, max(limit, self.fewest)))


def token_limit(spare: float, caches: Sequence[CacheSize]) -> int:
    """Return the size to which default caches are cut if they have `spare` bytes between them.

    Zero if none fits.
    """
    if sum(cache.bytes_at() for cache in caches) <= _SHARE_WHEN_WHOLE * spare:
        return UNLIMITED
    return max(_fitting(_SHARE_WHEN_SHRUNK * spare, caches), min(largest_limit(spare, caches), USEFUL_TOKENS))


def largest_limit(spare: float, caches: Sequence[CacheSize]) -> int:
    """Like `token_limit`, but it leaves only a margin for what the estimates miss."""
    return _fitting(_LARGEST_SHARE * spare, caches)


def _fitting(room: float, caches: Sequence[CacheSize]) -> int:
    if sum(cache.bytes_at() for cache in caches) <= room:
        return UNLIMITED
    limits = range(PAGE_SIZE, max((cache.tokens for cache in caches), default=0), PAGE_SIZE)
    return PAGE_SIZE * bisect_right(limits, room, key=lambda n: sum(cache.bytes_at(n) for cache in caches))


class Borrower:
    """A model that is being loaded, to which the experts of others may lend memory."""

    def __init__(self) -> None:
        self.is_loading = True
        self._model: Callable[[], Decoder | Encoder | None] = lambda: None

    def hold_until_closed(self, model: Decoder | Encoder) -> None:
        self._model = weakref.ref(model)

    def is_gone(self) -> bool:
        return not self.is_loading and ((model := self._model()) is None or model.is_closed)


class MemoryBudget:
    """The decoders of one open runtime, and the lock that makes its loads take turns."""

    def __init__(self) -> None:
        self._loading = anyio.Lock()
        self._decoders = weakref.WeakKeyDictionary[Decoder, bool]()

    @staticmethod
    def of(rt: Runtime) -> "MemoryBudget":
        # A runtime has a new scheduler each time that it is opened.
        return _budgets.setdefault(rt.scheduler, MemoryBudget())

    @asynccontextmanager
    async def loading_model(self) -> AsyncIterator[Borrower]:
        """Enclose a load from its sizing on, so that two do not count on the same memory."""
        borrower = Borrower()
        async with self._loading:
            try:
                yield borrower
            finally:
                borrower.is_loading = False

    def add(self, decoder: Decoder, has_default_cache: bool) -> None:
        self._decoders[decoder] = has_default_cache

    def default_caches(self, devices: Collection[str]) -> dict[Decoder, CacheSize]:
        return {
            decoder: CacheSize(
                decoder.layout.cache_tokens, partial(decoder.cache_bytes_on, devices), FEWEST_TOKENS
            )
            for decoder, is_default in list(self._decoders.items())
            if is_default and decoder.has_cache_on(devices)
        }

    def spare_expert_bytes(self, device: str) -> dict[TieredDecoder, int]:
        """Return the expert caches on a device whose size nobody named, with what each can lend."""
        tiered = (each for each in list(self._decoders) if isinstance(each, TieredDecoder))
        return {
            each: size for each in tiered if each.has_cache_on([device]) and (size := each.spare_expert_bytes)
        }

    def pass_bytes(self, devices: Collection[str]) -> int:
        """Return what must stay free for the loaded models to run.

        A pass that lacks room waits for the others.
        """
        present = (each for each in list(self._decoders) if each.has_cache_on(devices))
        return max((decoder.pass_bytes for decoder in present), default=0)

    def unallocated_bytes(self, devices: Collection[str]) -> int:
        """Return what is meant for the caches that are allocated as they are used."""
        return sum(each.unallocated_bytes for each in list(self._decoders) if each.has_cache_on(devices))


_budgets = weakref.WeakKeyDictionary[object, MemoryBudget]()


def free_bytes(rt: Runtime, devices: Collection[str]) -> float:
    """Return what some devices have free together, beside what the loaded models' caches may grow into.

    Those in host memory cannot have more than the host.
    """
    own, on_host, host_free = 0.0, 0.0, 0
    for device in map(rt.device, devices):
        usage = device.status().memory_usage
        if usage is None or usage.free is None:
            return math.inf
        if usage.host_free is None or Feature.REMOTE in device.capabilities.features:
            own += usage.free
        else:
            on_host, host_free = on_host + usage.free, max(host_free, usage.host_free)
    return max(own + min(on_host, host_free) - MemoryBudget.of(rt).unallocated_bytes(devices), 0)
