"""What `hwrt prepare` does with an ONNX model."""

import logging
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

import hwrt
from hwrt.cli.onnx_inputs import given_inputs, guessed_inputs
from hwrt.cli.output import note

Example = tuple[Path | None, list[str] | None]
"""The inputs that a model is run on, as a file or as shapes."""


async def fetch(rt: hwrt.Runtime, name: str) -> Path | None:
    """Check a model's files, and bring those of a hub name under `cache_dir`."""
    from hwrt.onnx.foreign import takers_in
    from hwrt.onnx.reading import read
    from hwrt.onnx.request import request_of

    request = request_of(rt.config, name, progress=True)
    return (await rt.to_thread(read, request, rt.config, takers_in(rt, None, fallback=True), True)).path


async def pack(rt: hwrt.Runtime, name: str, example: Example) -> Path | None:
    """Run a model on `cpu`, and keep the weights that it used. Return their entry, if it could be written."""
    from hwrt.onnx.foreign import takers_in

    devices = ["cpu", *(each.device_id for each in takers_in(rt, None, fallback=True).usable)]
    with _no_fallback_warnings():  # The user has not asked for these devices.
        async with _loaded(rt, name, device=devices) as program:
            await _run(rt, program, name, devices, example)
            entry = await program.pack("cpu")
            # A server first tries foreign operators on a backend that has them.
            if any(node.brick.is_foreign for graph in program.graphs for node in graph.nodes):
                await _run(rt, program, name, [*devices[1:], "cpu"], example)
    return entry


async def compile_for(rt: hwrt.Runtime, name: str, devices: Sequence[str], example: Example) -> None:
    async with _loaded(rt, name, device=devices, fallback=True) as program:
        await _run(rt, program, name, devices, example)


@contextmanager
def _no_fallback_warnings() -> Iterator[None]:
    def is_shown(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("%s falls back")

    (logger := logging.getLogger("hwrt")).addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)


@asynccontextmanager
async def _loaded(rt: hwrt.Runtime, name: str, **options: Any) -> AsyncIterator["hwrt.onnx.Program"]:
    program = await hwrt.onnx.load(rt, name, **options)
    try:
        yield program
    finally:
        await program.close()


async def _run(
    rt: hwrt.Runtime, program: "hwrt.onnx.Program", name: str, devices: Sequence[str] | None, example: Example
) -> None:
    if any(example):
        await rt.run(program, await given_inputs(rt, program, *example), device=devices)
        return
    refusals = []
    for arrays in guessed_inputs(program.inputs):
        try:
            await rt.run(program, arrays, device=devices)
            return
        except (hwrt.InvalidInputError, hwrt.OutOfMemoryError) as error:
            refusals.append(str(error))
    cause = refusals[0] if refusals else "its inputs have no shapes or types that will do"
    note(
        f"warning: {name} does not run on made-up inputs, so not all of it may be prepared. "
        f"Prepare it with --inputs FILE.npz or --shape. The cause: {cause}"
    )
