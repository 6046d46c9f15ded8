"""A device with memory of its own whose experts' kernel and writes a test can hold, and a small mixture."""

import contextlib
import threading
from dataclasses import dataclass, replace

import numpy as np

import hwrt
from hwrt import Spec, bricks, hardware
from hwrt.hardware.experts.offloading import OffloadingExpertCache
from hwrt_simd.driver import SimdDriver
from support import eventually, noise

WIDTH, K, ROUTES = 32, 2, 24
BRICK = bricks.ExpertFeedForward()
EXPERT_BYTES = 3 * WIDTH * WIDTH * 4


class Gate:
    """A place that threads pass freely until the test holds it."""

    def __init__(self):
        self.waiting, self.threads, self.error, self._open = 0, [], None, threading.Event()
        self._open.set()

    def pass_through(self):
        self.threads.append(threading.current_thread().name)
        self.waiting += 1
        assert self._open.wait(20)
        self.waiting -= 1
        if self.error:
            raise self.error

    @contextlib.contextmanager
    def held(self):
        self._open.clear()
        try:
            yield
        finally:
            self._open.set()

    async def reached(self):
        await eventually(lambda: self.waiting)


def card_backend(kernel, write, in_background=False):
    """The backend `card`, which runs the references. Its experts and its writes pass the two gates."""

    class Card(SimdDriver):
        hardware_type, memory_type = hardware.HardwareType.GPU, hardware.MemoryType.LOCAL

        def __init__(self, config):
            super().__init__(config)
            self.capabilities = replace(self.capabilities, features=frozenset({"ragged", "routes"}))

        def write(self, buffer, array, at):
            write.pass_through()
            super().write(buffer, array, at)

        def view(self, buffer):
            return None

        def runs_inline(self, graph):
            return False

        def lower(self, node):
            compute = super().lower(node)

            def gated(*buffers):
                kernel.pass_through()
                compute(*buffers)

            return gated if type(node.brick) is bricks.ExpertFeedForward else compute

    class BackgroundCard(Card, hardware.BackgroundDriver):
        write_in_background = Card.write

    return hardware.DriverBackend("card", "1", BackgroundCard if in_background else Card)


@dataclass
class Mixture:
    """Layers of experts in an expert cache. Their routes are an input."""

    rt: hwrt.Runtime
    cache: hwrt.ExpertCache
    program: hwrt.Program
    weights: list
    reads: list
    """The layer and number of each expert that was read from the "files"."""

    @classmethod
    async def open(cls, rt, device, share, formats=("float32", "float32"), width=WIDTH, biases=False):
        """Each of the `formats` is a layer of 8 experts, of which the device holds a `share`."""
        shapes = [(width, width)] * 3 + [(width,)] * 3 * biases
        held = [
            [
                hwrt.convert(noise(8, *shape, seed=6 * n + at) / width**0.5, dtype if at < 3 else "float32")
                for at, shape in enumerate(shapes)
            ]
            for n, dtype in enumerate(formats)
        ]
        weights, reads = [[hwrt.convert(each, "float32") for each in layer] for layer in held], []

        def stack(layer, at):
            def read(expert):
                reads.extend([(layer, expert)] * (at == 0))
                return held[layer][at][expert : expert + 1]

            return hwrt.ExpertStack(Spec.of(held[layer][at]), read)

        layers = [hwrt.ExpertLayer(BRICK, [stack(n, at) for at in range(len(x))]) for n, x in enumerate(held)]
        memory = int(share * rt.expert_needs(layers, device=device).most)
        cache = await rt.expert_cache(
            layers, memory=memory, device=device, sources=[], title="mixture", routes=ROUTES
        )

        def forward(x, gates, *routes):
            for chosen, stacks in zip(routes, cache.tensors, strict=True):
                x = bricks.Add()(x, BRICK(x, chosen, gates, *stacks))
            return x

        columns = [(width, "float32"), (K, "float32"), *[(K, "int32")] * len(formats)]
        specs = [Spec((32, size), dtype, "rows") for size, dtype in columns]
        await cache.preload()
        return cls(rt, cache, await rt.capture(forward, *specs, device=device), weights, reads)

    async def run(self, routes, learned_rows=None, tolerance=1e-5):
        """Run (rows, layers, k) routes, or one row's for all layers. Check the output. Return the report."""
        routes = np.asarray(routes, np.int32)
        routes = np.tile(routes, (1, len(self.weights), 1)) if routes.ndim == 1 else routes
        x, gates = noise(len(routes), self.weights[0][0].shape[-1]), noise(len(routes), K) / 2
        by_layer = list(routes.swapaxes(0, 1))
        report = self.cache.next_pass(learned_rows)
        found = (await self.rt.run(self.program, x, gates, *by_layer)).output
        for chosen, stacks in zip(by_layer, self.weights, strict=True):
            x = x + BRICK.reference(x.astype(np.float64), chosen, gates, *stacks)
        assert (np.linalg.norm(found - x, axis=1) <= tolerance * np.linalg.norm(x, axis=1)).all()
        return report


async def admissions_ended(rt, cache):
    """Wait until an `ExpertCache` has taken in its latest worth, and has no expert on its way."""
    fast = cache._tier.cache
    assert isinstance(fast, OffloadingExpertCache)

    def is_idle():
        admissions = fast._admissions
        return not (admissions.has_new_misses or admissions._started or fast._is_idle_call_queued)

    await eventually(is_idle)
    await rt.device(cache.device_id).synchronize()


def expert_threads():
    names = (thread.name for thread in threading.enumerate())
    return [name for name in names if name.startswith(("hwrt experts", "hwrt admissions"))]
