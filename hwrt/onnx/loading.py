"""From a path to a program."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import hwrt
from hwrt.onnx.ports import Port

if TYPE_CHECKING:
    from hwrt.onnx.model import Model


class Program(hwrt.Program):
    """An ONNX model, made by `load`. It takes its inputs by name or in order, and gives a dict of outputs."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]


async def load(
    rt: hwrt.Runtime,
    path: str | os.PathLike[str],
    *,
    device: str | Sequence[str] | None = None,
    fallback: bool = False,
) -> Program:
    """Read an ONNX file, with its external data, as a program that runs at any size of its dynamic axes.

    `device` and `fallback` become the defaults of its runs. It is traced and linked at the first run of each
    set of shapes, or by `warm`. A file that is damaged, or needs what hwrt lacks, is a `ModelError`.
    """
    if not isinstance(rt, hwrt.Runtime):
        raise hwrt.InvalidInputError(
            f"the first argument is an async runtime, not {rt!r:.100}. A blocking one has `load_onnx`"
        )
    if not isinstance(path, str | os.PathLike):
        raise hwrt.InvalidInputError(f"load takes the path of an ONNX file, not a {type(path).__name__}")
    if isinstance(device, str) and not fallback:
        rt.device(device)

    def read() -> "Model":
        from hwrt.onnx.model import Model  # Importing `onnx` would stall the loop for a quarter of a second.

        return Model(Path(os.path.expanduser(path)))

    model = await rt.to_thread(read)
    dtypes = {port.name: port.dtype for port in model.inputs}
    program = Program.untraced(rt, model, list(dtypes), device=device, fallback=fallback, dtypes=dtypes)
    program.inputs, program.outputs = model.inputs, model.outputs
    specs = [_spec(port) for port in model.inputs]
    if None not in specs:  # Its one set of shapes is known, and so is all that can go wrong with it.
        try:
            await rt.place(program, *specs)
        except hwrt.InvalidInputError as error:
            raise hwrt.ModelError(str(error)) from error.__cause__
    return program


def _spec(port: Port) -> hwrt.Spec | None:
    sizes = [size for size in port.shape or () if isinstance(size, int)]
    return hwrt.Spec(sizes, port.dtype) if tuple(sizes) == port.shape else None
