"""Find the formats for which this GPU's tensor cores give what its ordinary cores give."""

import logging

import numpy as np

from hwrt import Array, Spec, bricks, convert
from hwrt.graph import trace
from hwrt_cuda.executable import Buffer, CudaExecutable, Machine
from hwrt_cuda.projections import UNPACKED
from hwrt_cuda.steps import Target

logger = logging.getLogger("hwrt.cuda")

# More than one tile each way, and more stages than are in flight.
_ROWS, _OUTPUTS, _DEPTH = 67, 136, 288


def working_tile_formats(machine: Machine) -> frozenset[str]:
    gpu, working = machine.gpu, set()
    gpu.load(gpu.compile(["matmul", "rounding", "narrow_tiles", "wide_tiles"]))
    x = convert(np.sin(np.arange(_ROWS * _DEPTH) ** 1.5).reshape(_ROWS, _DEPTH), "float32")
    values = np.cos(np.arange(_OUTPUTS * _DEPTH) ** 1.5).reshape(_OUTPUTS, _DEPTH)
    for dtype in ("float16", "q8_0", "q4_0", *(["bfloat16"] if gpu.architecture >= 80 else [])):
        values = -2 * values  # Else a kernel that writes nothing would pass on the last result.
        weight = convert(values, dtype)
        # One multiprocessor gets wide tiles, and many get narrow ones. Each run has another result.
        wide, narrow = (
            _linear(machine, Target(count, frozenset([dtype])), sign * x, weight)
            for count, sign in ((1, 1), (99, -1))
        )
        right = _linear(machine, Target(gpu.multiprocessors, frozenset()), x, weight)
        if np.abs([wide - right, narrow + right]).max() <= 0.02 * np.abs(right).max():
            working.add(dtype)
        else:
            logger.warning(
                "the tensor cores of cuda:%d disagree with its plain kernel on %s, so it steps down to that",
                gpu.ordinal,
                dtype,
            )
    # These use the instructions of q8_0 and no others, so their kernels need not be compiled to be trusted.
    return frozenset(working | UNPACKED if "q8_0" in working else working)


def _linear(machine: Machine, target: Target, *arrays: Array) -> Array:
    inputs = [Buffer(Spec.of(array), array=array) for array in arrays]
    graph = trace(bricks.Linear(), [buffer.spec for buffer in inputs]).graph
    executable = CudaExecutable(machine, target, graph, {}).loaded()
    try:
        return machine.values_of(executable.run(inputs, {}, keep=False)[0])
    finally:
        executable.close()
