"""`hwrt explain`."""

import ast
import contextlib
import os
from dataclasses import asdict
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

import hwrt
from hwrt.bricks import require
from hwrt.cli.onnx_inputs import InputFile, Shapes, load_with_inputs
from hwrt.cli.options import (
    Adapters,
    ConfigFile,
    Context,
    Device,
    ExpertMemory,
    Fallback,
    Json,
    Weights,
    brick_named,
    refuse_options,
    sizes_in,
)
from hwrt.cli.output import show, show_json, show_table
from hwrt.cli.running import is_onnx, several, with_runtime
from hwrt.values.errors import describe

_MOST_BYTES = 1 << 30


def explain(
    work: Annotated[
        str,
        Argument(metavar="BRICK|MODEL", help="A brick's name, an ONNX file, or a model as `run` takes it."),
    ],
    shapes: Annotated[
        list[str] | None, Argument(help="A brick's inputs, such as 512x64 or 512x64:float16.")
    ] = None,
    options: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help="A brick's parameter.")
    ] = None,
    runs: Annotated[
        int, Option(min=0, help="First run a brick or an ONNX file this often, for a history.")
    ] = 0,
    inputs: InputFile = None,
    shape: Shapes = None,
    device: Device = None,
    fallback: Fallback = False,
    weights: Weights = None,
    adapter: Adapters = None,
    context: Context = None,
    expert_memory: ExpertMemory = None,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Say where a brick or a model would run, with each candidate's estimate and why it won or lost."""
    require(
        shapes or work.lower() not in map(str.lower, hwrt.bricks.__all__) or os.path.exists(work),
        f"{work} needs the shapes of its inputs, such as 512x64",
    )

    async def place_file(rt: hwrt.Runtime) -> hwrt.Placement:
        refuse_options(
            "an ONNX file",
            set=options,
            weights=weights,
            adapter=adapter,
            context=context,
            expert_memory=expert_memory,
        )
        program, arrays = await load_with_inputs(
            rt, work, device, fallback, inputs, [*(shapes or ()), *(shape or ())]
        )
        for _ in range(runs):
            await rt.run(program, arrays, device=several(device))
        return await rt.place(program, arrays, device=several(device))

    async def place_model(rt: hwrt.Runtime) -> hwrt.Placement:
        refuse_options(
            "a language model",
            fallback=fallback or None,
            set=options,
            runs=runs or None,
            inputs=inputs,
            shape=shape,
        )
        placement: hwrt.Placement = await hwrt.llm.place(
            rt,
            work,
            weights=weights,
            adapter=adapter,
            device=several(device),
            context=context,
            expert_memory=expert_memory,
        )
        return placement

    async def place_brick(rt: hwrt.Runtime) -> hwrt.Placement:
        refuse_options(
            "a brick",
            weights=weights,
            adapter=adapter,
            context=context,
            expert_memory=expert_memory,
            inputs=inputs,
            shape=shape,
        )
        brick, specs = _brick(work, options or []), list(map(_spec, shapes or ()))
        require(
            not runs or sum(spec.nbytes for spec in specs) <= _MOST_BYTES,
            f"--runs takes inputs of up to {_MOST_BYTES:,} bytes",
        )
        arrays = [hwrt.convert(np.zeros(spec.shape, np.float32), spec.dtype) for spec in specs if runs]
        for _ in range(runs):
            await rt.run(brick, *arrays, device=several(device))
        return await rt.place(brick, *specs, device=several(device))

    async def place(rt: hwrt.Runtime) -> hwrt.Placement:
        return await (place_file if await is_onnx(rt, work) else place_brick if shapes else place_model)(rt)

    placement = with_runtime(place, config)
    if json:
        candidates = [asdict(each) | {"finish_us": each.finish_us} for each in placement.candidates]
        show_json({"devices": placement.devices, "reasons": placement.reasons, "candidates": candidates})
        return
    show(f"{work} would run on {' and '.join(placement.devices)}.")
    rows = [
        (
            each.device_id,
            each.source or "-",
            *(
                f"{us:,.0f}" if each.run_us is not None and us is not None else "-"
                for us in (each.queue_us, each.transfer_us, each.run_us, each.finish_us)
            ),
        )
        for each in placement.candidates
    ]
    show_table(
        ("candidate", "estimate from", "queue µs", "transfer µs", "run µs", "finish µs"), rows, figures=4
    )
    show(str(placement))


def _spec(text: str) -> hwrt.Spec:
    shape, _, dtype = text.lower().partition(":")
    if (sizes := sizes_in(shape)) is None:
        raise hwrt.InvalidInputError(f"{text!r} is not a shape such as 512x64:float16")
    return hwrt.Spec(sizes, dtype or "float32")


def _brick(name: str, options: list[str]) -> hwrt.Brick:
    parameters: dict[str, Any] = {}
    for key, _, text in (option.partition("=") for option in options):
        parameters[key] = text
        with contextlib.suppress(ValueError, SyntaxError, RecursionError):
            parameters[key] = ast.literal_eval(text.capitalize() if text.isalpha() else text)
    try:
        return brick_named(name)(**parameters)
    except TypeError as error:
        raise hwrt.InvalidInputError(f"{describe(error)}. Give parameters with --set NAME=VALUE") from None
