#!/usr/bin/env python3
"""Time each family of bricks on `cpu` beside PyTorch, at a small and a large size.

Both sides get the same values and the same number of threads, and each call makes a new output. They take
turns in short bursts, and a figure is the median call of a side's best burst. Their results are compared
before anything is timed. It exits with status 1 if a target is missed.

torch   one eager call under `inference_mode`, from Python. A view is made contiguous, as a brick's output is.
device  `result.run_us` of a captured program: taking in the arrays, allocating the output, and the kernel,
        with the Python around them. Weights are constants of the program. The ratio is torch / device.
await   the whole `await rt.run(...)` with checks off. It adds placement and accounting, and for all but tiny
        runs a hop to the device's thread and back. PyTorch has no such step, since it blocks its caller.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import anyio
import numpy as np
import torch
import torch.nn.functional as F

import hwrt
from hwrt import Array, bricks
from hwrt.hardware import host_cores

BURSTS, BURST_S, FEWEST_CALLS = 3, 0.03, 3
SETTLE_S = 0.012
"""Each side's threads spin for a while after its last call, and would take a core from the other."""

random = np.random.default_rng(0)


class Case(NamedTuple):
    name: str
    brick: hwrt.Brick
    peer: Callable[..., Any]
    inputs: Sequence[Array]
    weights: Sequence[Array] = ()


def noise(*shape: int) -> Array:
    return random.standard_normal(shape, np.float32)


def matrix(large: bool) -> Array:
    return noise(2048, 1024) if large else noise(64, 256)


def arithmetic(large: bool) -> Iterator[Case]:
    a, b = matrix(large), matrix(large)
    whole = [(100 * each).astype(np.int32) for each in (a, b)]
    yield Case("Add", bricks.Add(), torch.add, [a, b])
    yield Case("Add, a row", bricks.Add(), torch.add, [a, b[0]])
    yield Case("Add, int32", bricks.Add(), torch.add, whole)
    yield Case("Multiply, a column", bricks.Multiply(), torch.mul, [a, b[:, :1].copy()])
    yield Case("Divide", bricks.Divide(), torch.div, [a, b])
    yield Case("Maximum", bricks.Maximum(), torch.maximum, [a, b])
    yield Case("Power", bricks.Power(), torch.pow, [np.abs(a) + 0.5, b])
    yield Case("Remainder", bricks.Remainder(), torch.remainder, [a, b])
    yield Case("Less", bricks.Less(), torch.lt, [a, b])
    yield Case("LogicalAnd", bricks.LogicalAnd(), torch.logical_and, [a > 0, b > 0])
    yield Case("Where", bricks.Where(), torch.where, [a > 0, a, b])
    yield Case("Cast, float16", bricks.Cast("float16"), torch.Tensor.half, [a])
    yield Case("Cast, int32", bricks.Cast("int32"), torch.Tensor.int, [a])


def functions(large: bool) -> Iterator[Case]:
    x = matrix(large)
    for name in ("Abs", "Floor", "Exp", "Tanh", "Erf", "Sin", "Cos", "Sigmoid"):
        yield Case(name, getattr(bricks, name)(), getattr(torch, name.lower()), [x])
    for name in ("Log", "Sqrt", "Rsqrt"):
        yield Case(name, getattr(bricks, name)(), getattr(torch, name.lower()), [np.abs(x) + 0.1])
    for name in ("Relu", "Silu", "Gelu", "Elu", "Softplus", "Hardswish"):
        yield Case(name, getattr(bricks, name)(), getattr(F, name.lower()), [x])
    yield Case("Gelu, tanh", bricks.Gelu("tanh"), lambda x: F.gelu(x, approximate="tanh"), [x])


def layout(large: bool) -> Iterator[Case]:
    x, heads = matrix(large), noise(8, 256, 12, 64) if large else noise(1, 32, 8, 64)
    rows, columns = map(random.permutation, x.shape)
    yield Case("Transpose", bricks.Transpose(), lambda x: x.T.contiguous(), [x])
    yield Case(
        "Transpose, heads", bricks.Transpose((0, 2, 1, 3)), lambda x: x.transpose(1, 2).contiguous(), [heads]
    )
    yield Case("Reshape", bricks.Reshape(-1), lambda x: x.reshape(-1).clone(), [x])
    yield Case("Slice", bricks.Slice(np.s_[1:, ::2]), lambda x: x[1:, ::2].contiguous(), [x])
    yield Case("Concatenate", bricks.Concatenate(1), lambda *xs: torch.cat(xs, 1), [x, matrix(large)])
    yield Case("Take, columns", bricks.Take(1), lambda x, at: x.index_select(1, at), [x, columns])
    yield Case("Embedding", bricks.Embedding(), F.embedding, [rows], [x])


def reductions(large: bool) -> Iterator[Case]:
    x = matrix(large)
    yield Case("Sum", bricks.Sum(), torch.sum, [x])
    yield Case("Sum, rows", bricks.Sum(1), lambda x: x.sum(1), [x])
    yield Case("Mean, columns", bricks.Mean(0), lambda x: x.mean(0), [x])
    yield Case("Max, rows", bricks.Max(1), lambda x: x.amax(1), [x])
    yield Case("Min, columns", bricks.Min(0), lambda x: x.amin(0), [x])
    yield Case("Argmax, rows", bricks.Argmax(1), lambda x: x.argmax(1), [x])


def normalization(large: bool) -> Iterator[Case]:
    x = matrix(large)
    weight, bias = noise(2, x.shape[1])
    yield Case("Softmax", bricks.Softmax(), lambda x: x.softmax(-1), [x])
    yield Case("Softmax, columns", bricks.Softmax(0), lambda x: x.softmax(0), [x])
    yield Case("LogSoftmax", bricks.LogSoftmax(), lambda x: x.log_softmax(-1), [x])
    yield Case(
        "LayerNorm", bricks.LayerNorm(), lambda x, w, b: F.layer_norm(x, w.shape, w, b), [x], [weight, bias]
    )
    yield Case("RmsNorm", bricks.RmsNorm(), lambda x, w: F.rms_norm(x, w.shape, w, 1e-5), [x], [weight])


def products(large: bool) -> Iterator[Case]:
    size, wide, rows = (1024, 2048, 256) if large else (64, 256, 16)
    stack = (24, 256, 64) if large else (4, 32, 32)
    square, vector, long = noise(wide, wide), noise(wide), noise(2, wide * wide // 4)
    yield Case("MatMul", bricks.MatMul(), torch.matmul, [noise(size, size), noise(size, size)])
    yield Case(
        "MatMul, stacks", bricks.MatMul(), torch.matmul, [noise(*stack), noise(stack[0], stack[2], stack[1])]
    )
    yield Case("MatMul, by a vector", bricks.MatMul(), torch.matmul, [square, vector])
    yield Case("MatMul, of a vector", bricks.MatMul(), torch.matmul, [vector, square])
    yield Case("Dot", bricks.Dot(), torch.dot, list(long))
    yield Case("Linear", bricks.Linear(), F.linear, [noise(rows, wide)], [square, vector])
    yield Case("Linear, one row", bricks.Linear(), F.linear, [noise(1, wide)], [square, vector])


def attention(large: bool) -> Iterator[Case]:
    q, k, v = noise(3, 1, 12, 512, 64) if large else noise(3, 1, 4, 32, 32)
    plain, peer = bricks.ScaledDotProductAttention(), F.scaled_dot_product_attention
    causal = bricks.ScaledDotProductAttention(is_causal=True)
    yield Case("Attention", plain, peer, [q, k, v])
    yield Case("Attention, causal", causal, lambda *qkv: peer(*qkv, is_causal=True), [q, k, v])
    yield Case("Attention, masked", plain, peer, [q, k, v, noise(1, 1, 1, k.shape[2]) > -1])
    yield Case("Attention, one query", plain, peer, [q[:, :, :1].copy(), k, v])


def windows(large: bool) -> Iterator[Case]:
    def conv(name: str, x: Array, outputs: int, taps: int, **options: int) -> Case:
        weights = [noise(outputs, x.shape[1] // options.get("groups", 1), taps, taps), noise(outputs)]
        return Case(name, bricks.Conv2d(**options), lambda *given: F.conv2d(*given, **options), [x], weights)

    x, deep = (
        (noise(4, 64, 56, 56), noise(4, 256, 14, 14)) if large else (noise(1, 16, 16, 16), noise(1, 32, 7, 7))
    )
    picture, channels = noise(4, 3, 224, 224) if large else noise(1, 3, 32, 32), x.shape[1]
    yield conv("Conv2d, 3×3", x, channels, 3, padding=1)
    yield conv("Conv2d, 3×3 deep", deep, deep.shape[1], 3, padding=1)
    yield conv("Conv2d, 1×1", x, 2 * channels, 1)
    yield conv("Conv2d, 7×7 by 2", picture, channels, 7, stride=2, padding=3)
    yield conv("Conv2d, depthwise", x, channels, 3, padding=1, groups=channels)
    yield Case("MaxPool2d", bricks.MaxPool2d(3, 2, 1), lambda x: F.max_pool2d(x, 3, 2, 1), [x])
    yield Case("AvgPool2d", bricks.AvgPool2d(2), lambda x: F.avg_pool2d(x, 2), [x])
    yield Case(
        "AvgPool2d, global", bricks.AvgPool2d(deep.shape[2]), lambda x: F.avg_pool2d(x, x.shape[2]), [deep]
    )


FAMILIES = (arithmetic, functions, layout, reductions, normalization, products, attention, windows)


def burst() -> Iterator[float]:
    """The moment at which each call starts."""
    time.sleep(SETTLE_S)
    calls, end = 0, time.perf_counter() + BURST_S
    while (now := time.perf_counter()) < end or calls < FEWEST_CALLS:
        calls += 1
        yield now


async def measure(rt: hwrt.Runtime, case: Case) -> list[float]:
    """The microseconds of torch, device and await."""
    tensors = [torch.from_numpy(each) for each in (*case.inputs, *case.weights)]
    program = await rt.capture(lambda *inputs: case.brick(*inputs, *case.weights), *case.inputs, device="cpu")
    found, expected = (await rt.run(program, *case.inputs)).output, case.peer(*tensors).numpy()
    np.testing.assert_allclose(found, expected, 1e-3, 1e-4 * float(np.abs(expected).max()), err_msg=case.name)

    medians = []
    for _ in range(BURSTS):
        theirs, device, whole = [], [], []
        for start in burst():
            case.peer(*tensors)
            theirs.append(1e6 * (time.perf_counter() - start))
        for start in burst():
            device.append((await rt.run(program, *case.inputs)).run_us)
            whole.append(1e6 * (time.perf_counter() - start))
        medians.append(list(map(statistics.median, (theirs, device, whole))))
    return list(map(min, *medians))


async def compare(threads: int, only: list[str]) -> bool:
    torch.set_num_threads(threads)
    checks = {"assertions": "off", "shadow_rate": 0, "on_budget_miss": "record"}
    ratios, awaited = dict[str, float](), []
    async with hwrt.Runtime(hwrt.Config(backends={"cpu": {"threads": threads}}, checks=checks)) as rt:
        print(f"{rt.device('cpu').capabilities.name}, {threads} threads, PyTorch {torch.__version__}\n")
        print(f"{'µs':30}{'torch':>10}{'device':>10}{'await':>10}{'ratio':>7}  first input")
        for family in FAMILIES:
            for size in ("small", "large"):
                for case in family(size == "large"):
                    if only and not any(word == family.__name__ or word in case.name for word in only):
                        continue
                    theirs, device, whole = await measure(rt, case)
                    label = f"{case.name}, {size}"
                    ratios[label] = theirs / device
                    awaited.append(theirs / whole)
                    times = f"{theirs:10.1f}{device:10.1f}{whole:10.1f}{ratios[label]:7.2f}"
                    print(f"{label:30}{times}  {hwrt.Spec.of(case.inputs[0])}", flush=True)
    if not ratios:
        sys.exit(f"No family or case matches {' or '.join(only)}.")
    mean, slowest = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
    print(f"\nGeometric mean of {len(ratios)} ratios: {mean:.2f} (target 1)")
    print(f"Lowest: {ratios[slowest]:.2f} for {slowest} (target 0.5)")
    print(f"Geometric mean of torch / await: {statistics.geometric_mean(awaited):.2f}")
    return mean >= 1 and ratios[slowest] >= 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("only", nargs="*", help="families, or parts of the names of cases")
    parser.add_argument("--threads", type=int, default=host_cores())
    arguments = parser.parse_args()
    print(__doc__.split("\n\n")[-1])
    with torch.inference_mode():
        sys.exit(0 if anyio.run(compare, arguments.threads, arguments.only) else 1)


if __name__ == "__main__":
    main()
