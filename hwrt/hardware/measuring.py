"""Measure a driver's limits, with a few small programs of whichever common bricks it runs."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from hwrt.bricks import Add, Brick, Linear, MatMul
from hwrt.graph.graph import Node
from hwrt.graph.tracing import trace
from hwrt.hardware.driver import Driver
from hwrt.hardware.limits import Limits
from hwrt.hardware.types import Feature
from hwrt.values.arrays import convert
from hwrt.values.memory import MemoryType
from hwrt.values.spec import Spec

_LONG_ENOUGH_S = 1e-3
"""A probe grows until it takes this long, so that the cost of a launch does not show."""
_MOST_BYTES = {True: 64 << 20, False: 1 << 30}
"""Of a probe in host memory, and in a device's own. Both are beyond the usual caches."""
_REPEATS, _CHAIN, _WIDTH = 4, 32, 2048
_NARROW = ("float16", "bfloat16", "q8_0", "q4_0")


class LimitsBenchmark:
    """Measures one driver's limits.

    Use it on the driver's thread. What a driver cannot run keeps its declared or nominal figure.
    """

    def __init__(
        self,
        driver: Driver[Any],
        supports: Callable[[Node], str | None],
        room: int | None,
        on_progress: Callable[[], None],
    ) -> None:
        self._driver, self._supports, self._on_progress = driver, supports, on_progress
        self._on_host = driver.memory_type is MemoryType.HOST
        self._most_bytes = min(_MOST_BYTES[self._on_host], math.inf if room is None else room // 4)

    def measure(self) -> Limits:
        kinds: tuple[tuple[Brick, str], ...] = (
            (Linear(), "float32"),
            (MatMul(), "float32"),
            (MatMul(), "float16"),
        )
        product = next((kind for kind in kinds if self._product(*kind, 8, 32, 32)), None)
        figures: dict[str, Any] = {"transfer": self._transfer(), "fill": self._grow(self._fill, 4 << 20)}
        one, chain = (self._sums(64, count) for count in (1, 1 + _CHAIN))
        if one and chain:
            figures |= {"launch_us": 1e6 * one, "node_us": 1e6 * max(chain - one, one / 4) / _CHAIN}
        if product:
            figures["throughput"] = self._grow(partial(self._square, *product), 64 << 10)
            figures["bandwidth"] = self._grow(partial(self._row, *product), 4 << 20, 2)
            rates = {
                dtype: self._grow(partial(self._square, Linear(), dtype), 64 << 10)
                for dtype in _NARROW
                if Feature.REFERENCE not in self._driver.capabilities.features
            }
            figures["narrow"] = {dtype: rate for dtype, rate in rates.items() if rate}
        elif figures["fill"]:
            figures["bandwidth"] = 3 * figures["fill"]
        found = {name: value for name, value in figures.items() if value}
        declared = Limits.declared(self._driver.capabilities)
        source = "measured" if product or one else declared.source
        return replace(declared, **found, borrows=self._on_host, source=source)

    def _grow(
        self, probe: Callable[[int], tuple[int, float | None]], size: int, longer: int = 1
    ) -> float | None:
        """Return the rate of a probe that gives its amount of work and its seconds, for a size in bytes."""
        rate, size = None, int(min(size, self._most_bytes))
        while 4096 <= size <= self._most_bytes:
            amount, seconds = probe(size)
            if seconds is None:
                break
            rate = amount / seconds
            if seconds >= longer * _LONG_ENOUGH_S:
                break
            size *= 4
        return rate

    def _square(self, brick: Brick, dtype: str, size: int) -> tuple[int, float | None]:
        side = math.isqrt(size // 4) // 32 * 32
        return 2 * side**3, self._product(brick, dtype, side, side, side)

    def _row(self, brick: Brick, dtype: str, size: int) -> tuple[int, float | None]:
        rows = max(size // 4 // _WIDTH // 8 * 8, 8)
        return Spec((rows, _WIDTH), dtype).nbytes, self._product(brick, dtype, 1, rows, _WIDTH)

    def _fill(self, size: int) -> tuple[int, float | None]:
        return size // 4 * 4, self._sums(size // 4, 1)

    def _sums(self, size: int, count: int) -> float | None:
        return self._time(lambda x: reduce(Add(), [x] * (count + 1)), Spec((size,)))

    def _product(self, brick: Brick, dtype: str, rows: int, *shape: int) -> float | None:
        is_linear, weight = type(brick) is Linear, Spec(shape, dtype)
        x = Spec((rows, shape[is_linear]), "float32" if is_linear else dtype)
        return self._time(lambda x: brick(x, weight), x)

    def _transfer(self) -> float | None:
        spec = Spec((int(min(1 << 20, self._most_bytes // 4)),))
        if spec.dtype not in self._driver.capabilities.dtypes:
            return None
        with ExitStack() as cleanup:
            buffer, array = self._filled(spec, cleanup), np.ones(spec.shape, np.float32)
            seconds = _fastest(lambda: (self._driver.write(buffer, array, 0), self._driver.read(buffer)))
        return 2 * spec.nbytes / seconds

    def _time(self, function: Callable[..., Any], spec: Spec) -> float | None:
        driver, graph = self._driver, trace(function, [spec]).graph
        if any(map(self._supports, graph.nodes)):
            return None
        self._on_progress()
        with ExitStack() as cleanup:
            constants = {value: self._filled(value.spec, cleanup) for value in graph.constants}
            inputs, executable = [self._filled(spec, cleanup)], driver.link(graph, constants)
            cleanup.callback(executable.close)
            executable.loaded()
            return _fastest(lambda: list(map(driver.free, executable.run(inputs, {}, True))))

    def _filled(self, spec: Spec, cleanup: ExitStack) -> Any:
        """Written in full, since pages of zeros that were never written are all one page."""
        buffer, rows = self._driver.allocate(spec), spec.shape[0]
        cleanup.callback(self._driver.free, buffer)
        row = convert(np.full((1, *spec.shape[1:]), 0.5, np.float32), spec.dtype)
        piece = np.repeat(row, max(1, min(rows, (1 << 20) // row.nbytes)), axis=0)
        for at in range(0, rows, len(piece)):
            self._driver.write(buffer, piece[: rows - at], at)
        return buffer


def _fastest(work: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 2 or (len(times) < _REPEATS and sum(times) < 0.05):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return max(min(times), 1e-7)
