"""Tensors that other libraries hold on the same GPU."""

from typing import Any

from hwrt import InvalidInputError, Spec
from hwrt.bricks import require
from hwrt.hardware import MAX_RANK, WIDE_DTYPES, describe, dlpack
from hwrt_cuda import steps
from hwrt_cuda.executable import Buffer, Machine
from hwrt_cuda.pool import ALIGNMENT, Block
from hwrt_cuda.steps import KernelLaunch, Place, Target
from hwrt_cuda.walks import Walk, merged


def adopt(machine: Machine, target: Target, capsule: Any, copy: bool) -> Buffer:
    """Return the capsule's own memory, if kernels can take it as it is. Else a copy, made on the GPU."""
    try:
        layout = dlpack.Foreign(capsule)
    except (BufferError, RuntimeError, ValueError) as error:
        raise InvalidInputError(f"cannot share this tensor: {describe(error)}") from None
    gpu, spec, address = machine.gpu, Spec(layout.shape, layout.dtype), layout.address
    if not copy and layout.is_contiguous and layout.dtype == spec.dtype.storage and address % ALIGNMENT == 0:
        gpu.wait()  # The producer has put its own work ahead of this stream's.
        return Buffer(spec, Block(address, spec.nbytes, layout))

    moved = "int64" if spec.dtype in WIDE_DTYPES else layout.dtype.name  # Only its bits are copied.
    require(moved in steps.DTYPES, f"{layout.dtype} is not supported on the GPU; convert it there")
    require(spec.ndim <= MAX_RANK, f"a tensor that is not contiguous may have at most {MAX_RANK} axes")
    buffer = Buffer(spec, machine.pool.allocate(spec.nbytes))
    walk = Walk(merged(spec.shape, layout.strides))
    launch = KernelLaunch("indexing", "gather", target.blocks_for(spec.size), 256, (), walk=walk)
    ends = [steps.operand(Spec(spec.shape, moved), Place(at)) for at in (address, buffer.address)]
    step = steps.pack(launch, machine.mailbox, 0, ends)
    gpu.load(gpu.compile([launch.family]))
    steps.enqueue(gpu.stream, gpu.function(launch.family, launch.kernel), launch, step)
    gpu.wait()
    return buffer
