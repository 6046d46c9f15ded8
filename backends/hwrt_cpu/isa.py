"""Choose the widest vector path that this processor has, and that gives right answers on it."""

import logging
from typing import Any

import numpy as np

from hwrt import Array, Spec, bricks, convert
from hwrt.graph import trace
from hwrt.hardware import BLOCK_FORMATS
from hwrt_cpu import library
from hwrt_cpu.executable import CpuExecutable, Machine

logger = logging.getLogger("hwrt.cpu")

# Narrowest first. `neon` needs the dot-product instructions, and `avx512bw` is AVX-512 without VNNI.
# `avxvnni` is `avx2` with a faster product of 8-bit integers, and gives the same bits.
PATHS = ("scalar", "neon", "avx2", "avxvnni", "avx512bw", "avx512")


def choose(context: int, cap: str | None) -> tuple[str, int]:
    """Return the path's name and its table of kernels."""
    allowed = PATHS if cap is None else PATHS[: PATHS.index(cap) + 1]
    scalar = library.load().hwrt_kernels(b"scalar")
    for name in reversed(allowed[1:]):
        if kernels := library.load().hwrt_kernels(name.encode()):
            pairs = zip(probe(Machine(context, kernels)), probe(Machine(context, scalar)), strict=True)
            if all(np.abs(found - right).max() <= 1e-4 * np.abs(right).max() for found, right in pairs):
                return name, kernels
            logger.warning(
                "cpu's %s kernels disagree with its scalar ones on this processor, so it steps down", name
            )
    return "scalar", scalar


def probe(machine: Machine) -> list[Array]:
    """Return the results of a tiny program that uses every vector primitive."""
    x, weight = (
        np.sin(np.arange(7 * 64.0) ** 2).reshape(7, 64),
        np.cos(np.arange(40 * 64.0) ** 2).reshape(40, 64),
    )
    # These are enough rows for the tiles that share unpacked weights. The paths choose the steps of rounded
    # activations in different ways, and this pattern gives them all a step of 1.
    long_rows = 63 * np.tile(x, (2, 4))
    long_rows[:, ::16], long_rows[:, 1::16] = 127, 0
    arrays = [
        convert(x, "float32"),
        *(convert(weight, dtype) for dtype in ("float16", "bfloat16")),
        np.zeros((1, 1, 64, 16), np.float16),
        np.zeros((1, 1, 16, 64), np.float16),
        np.arange(7, dtype=np.int32),
        np.zeros(7, np.int32),
        np.zeros((1, 1), np.int32),
        convert(long_rows, "float32"),
        *(convert(weight.reshape(10, 256), dtype) for dtype in BLOCK_FORMATS),
        (127 * weight).astype(np.int8),
        np.array(3, np.int8),
        np.full((40, 1), 2.0**-10, np.float32),
        np.zeros(40, np.float32),
    ]

    def program(x: Any, half: Any, brain: Any, *rest: Any) -> Any:
        cache, (long_rows, *in_blocks) = rest[:5], rest[5:-4]
        bricks.StoreKv()(x, x, *cache)
        return (
            *(bricks.Linear()(long_rows, each) for each in in_blocks),
            bricks.MaxPool2d(2)(bricks.Transpose((0, 2, 1))(bricks.Reshape((1, 56, 8))(x))),
            bricks.GatedLinear()(x, half, brain),
            bricks.PagedAttention()(x, *cache),
            *_integer_work(x, *rest[-4:]),
        )

    graph = trace(program, list(map(Spec.of, arrays))).graph
    results = CpuExecutable(machine, graph, {}).loaded().run(arrays, {}, False)
    return [np.asarray(each, np.float32) for each in results]


def _integer_work(x: Any, weight: Any, zero: Any, scales: Any, bias: Any) -> list[Any]:
    rounded, _, x_zero = bricks.DynamicQuantizeLinear()(x)
    taps = weight.reshape((64, 1, 40, 1))[:, :, :3]
    return [
        bricks.QuantizedLinear()(rounded, weight, x_zero, zero, scales.reshape((40,)), bias, zero),
        bricks.QuantizedConv((1,), ((1, 1),), (1,), 64)(rounded.reshape((1, 64, 7)), taps, x_zero, zero),
        bricks.PackedLinear(8, 64)(x, weight, scales, scales, bias),
    ]
