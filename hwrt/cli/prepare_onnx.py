"""What `hwrt prepare` does with an ONNX model."""

from collections.abc import Sequence
from pathlib import Path

import hwrt
from hwrt.cli.onnx_inputs import given_inputs, guessed_inputs
from hwrt.cli.output import note


def fetch(name: str, config: hwrt.Config) -> Path | None:
    """Check a model's files, and bring those of a hub name under `cache_dir`. This blocks."""
    from hwrt.onnx.reading import read
    from hwrt.onnx.request import request_of

    return read(request_of(config, name, progress=True), config, copies=True).path


async def pack(rt: hwrt.Runtime, name: str, file: Path | None, shapes: Sequence[str] | None) -> Path | None:
    """Run a model on `cpu`, and keep the weights that it used. Return their entry, if it could be written."""
    program = await hwrt.onnx.load(rt, name, device="cpu")
    try:
        if file or shapes:
            await rt.run(program, await given_inputs(rt, program, file, shapes))
        else:
            await _run_on_guesses(rt, program, name)
        return await program.pack("cpu")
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
        f"warning: {name} does not run on made-up inputs, so not all of its weights may be packed. "
        f"Prepare it with --inputs FILE.npz or --shape. The cause: {cause}"
    )
