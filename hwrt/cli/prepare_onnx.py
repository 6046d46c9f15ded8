"""What `hwrt prepare` does with an ONNX model."""

from collections.abc import Sequence
from pathlib import Path

import hwrt
from hwrt.cli.onnx_inputs import given_inputs, guessed_inputs
from hwrt.cli.output import note


async def fetch(rt: hwrt.Runtime, name: str) -> Path | None:
    """Check a model's files, and bring those of a hub name under `cache_dir`."""
    from hwrt.onnx.foreign import takers_in
    from hwrt.onnx.reading import read
    from hwrt.onnx.request import request_of

    request = request_of(rt.config, name, progress=True)
    return (await rt.to_thread(read, request, rt.config, takers_in(rt, None, fallback=True), True)).path


async def run_once(
    rt: hwrt.Runtime, name: str, devices: Sequence[str], file: Path | None, shapes: Sequence[str] | None
) -> Path | None:
    """Run a model, and keep the weights that it used on `cpu`. Return their entry, if one was written."""
    program = await hwrt.onnx.load(rt, name, device=devices, fallback=True)
    try:
        if file or shapes:
            await rt.run(program, await given_inputs(rt, program, file, shapes))
        else:
            await _run_on_guesses(rt, program, name)
        return await program.pack("cpu") if devices == ["cpu"] else None
    finally:
        await program.close()


async def _run_on_guesses(rt: hwrt.Runtime, program: "hwrt.onnx.Program", name: str) -> None:
    refusals = []
    for arrays in guessed_inputs(program.inputs):
        try:
            await rt.run(program, arrays)
            return
        except (hwrt.InvalidInputError, hwrt.OutOfMemoryError) as error:
            refusals.append(str(error))
    cause = refusals[0] if refusals else "it declares no shapes that will do"
    note(
        f"warning: {name} does not run on made-up inputs, so not all of it may be prepared. "
        f"Prepare it with --inputs FILE.npz or --shape. The cause: {cause}"
    )
