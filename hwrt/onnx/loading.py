"""From a path, a name or bytes to a program."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

import hwrt
from hwrt.onnx.foreign import Takers, takers_in
from hwrt.onnx.metadata import Metadata
from hwrt.onnx.ports import Input, Output, Port
from hwrt.onnx.request import Request, request_of

if TYPE_CHECKING:
    from hwrt.onnx.reading import Loaded


class Program(hwrt.Program):
    """An ONNX model, made by `load`. It takes its inputs by name or in order, and gives a dict of outputs."""

    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    metadata: Metadata
    path: Path | None
    """The file that it was read from, unless it was given as bytes."""


async def load(
    rt: hwrt.Runtime,
    path: str | os.PathLike[str] | bytes | bytearray | memoryview,
    *,
    device: str | Sequence[str] | None = None,
    fallback: bool = False,
    revision: str | None = None,
    outputs: str | Sequence[str] | None = None,
    initializers: Mapping[str, ArrayLike] | None = None,
    as_inputs: str | Sequence[str] | None = None,
    seed: int | None = None,
    progress: bool | None = None,
) -> Program:
    """Read an ONNX model, with its external data, as a program that runs at any size of its dynamic axes.

    `path` is a file, a folder, a model that the config names, a hub name, or the file's bytes. Arguments
    override the config's. On the hub a file is "owner/model", "owner/model:TAG" or "owner/model/FILE.onnx",
    at a `revision`. `progress` shows bars for downloads on stderr, by default if it is a terminal.

    `outputs` names the values to give, which may be inner ones. What only other values need is dropped,
    inputs included. `initializers` has new constants for initializers or inputs, and `as_inputs` names
    initializers that each run gives instead. `seed` makes the random operators repeatable.

    `device` and `fallback` become the defaults of its runs. It is traced and linked at its first run, or by
    `warm`. A file that is damaged, or needs what neither hwrt nor a device has, is a `ModelError`.
    """
    if not isinstance(rt, hwrt.Runtime):
        raise hwrt.InvalidInputError(
            f"the first argument is an async runtime, not {rt!r:.100}. A blocking one has `load_onnx`"
        )
    request = request_of(rt.config, path, device, revision, outputs, initializers, as_inputs, seed, progress)
    device = request.device
    if isinstance(device, str) and not fallback:
        rt.device(device)

    model, metadata, file, data_files = await rt.to_thread(
        _read, request, rt.config, takers_in(rt, device, fallback)
    )
    dtypes = {port.name: port.dtype for port in model.inputs}
    if model.plan is None:
        axes = {port.name: port.dynamic_axes for port in model.inputs if isinstance(port, Port)}
        program = Program.untraced(
            rt,
            model,
            list(dtypes),
            device=device,
            fallback=fallback,
            dtypes=dtypes,
            dynamic_axes=axes,
            starts_symbolic=model.has_foreign_operators,
        )
    else:
        program = Program.staged(
            rt,
            model.conduct,
            list(dtypes),
            name=model.__name__,
            device=device,
            fallback=fallback,
            dtypes=dtypes,
            check=model.check,
        )
    program.inputs, program.outputs = model.inputs, model.outputs
    program.metadata, program.path = metadata, file
    if file is not None:
        await rt.to_thread(program.use_packed, [file, *data_files])  # Its imports would stall the loop.
    specs = [_spec(port) for port in model.inputs]
    if None not in specs:  # Its one set of shapes is known, and so is all that can go wrong with it.
        try:
            await rt.place(program, *specs)
        except hwrt.InvalidInputError as error:
            raise hwrt.ModelError(str(error)) from error.__cause__
    return program


def _spec(port: Input) -> hwrt.Spec | None:
    if not isinstance(port, Port):
        return None
    sizes = [size for size in port.shape or () if isinstance(size, int)]
    return hwrt.Spec(sizes, port.dtype) if tuple(sizes) == port.shape else None


def _read(request: Request, config: hwrt.Config, takers: Takers) -> "Loaded":
    from hwrt.onnx.reading import read  # Importing `onnx` would stall the loop for a quarter of a second.

    return read(request, config, takers)
