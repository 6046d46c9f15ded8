#!/usr/bin/env python3
"""Compile every family of CUDA kernels for the first GPU into `cache_dir`, on all cores."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from itertools import repeat

import hwrt
from hwrt_cuda import api, compiler
from hwrt_cuda.gpu import Gpu


def main() -> None:
    with ExitStack() as cleanup:
        api.count_gpus()
        gpu = Gpu(0, None, cleanup)
    print(f"{gpu.name}, sm_{gpu.architecture}, {gpu.multiprocessors} multiprocessors")
    families, start = sorted(path.stem for path in compiler.KERNELS.glob("*.cu")), time.monotonic()
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as processes:
        cache_dir = hwrt.Config.load().cache_dir
        images = list(processes.map(compiler.cubin, families, repeat(gpu.architecture), repeat(cache_dir)))
    print(f"{len(images)} families, {sum(map(len, images)):,} bytes, in {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    try:
        main()
    except hwrt.HwrtError as error:
        raise SystemExit(f"error: {error}") from None
