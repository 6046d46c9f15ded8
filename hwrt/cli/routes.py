"""`hwrt routes`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import hwrt
from hwrt.bricks import require
from hwrt.cli.options import (
    Adapters,
    ConfigFile,
    Context,
    Device,
    ExpertMemory,
    Json,
    Weights,
    read_text,
    refuse_options,
)
from hwrt.cli.output import SHADES, note, shaded, show, show_json, show_table, size_text
from hwrt.cli.running import plan_generator, with_runtime

if TYPE_CHECKING:
    from hwrt.cli.route_speeds import Prediction
    from hwrt.routes import Residency, RouteWindow


def routes(
    source: Annotated[
        str, Argument(metavar="MODEL", help="A model as `run` takes it. Without FILE, a saved recording.")
    ],
    file: Annotated[Path | None, Argument(help="One UTF-8 text.")] = None,
    save: Annotated[Path | None, Option(metavar="FILE", help="Store the recording.")] = None,
    plot: Annotated[
        Path | None,
        Option(
            metavar="PATH", help="Draw into a .png, .jpg, .svg or .pdf file, or as two PNGs into a folder."
        ),
    ] = None,
    slots: Annotated[
        str | None, Option(help="How many experts a layer may keep, with commas. Default: each eighth.")
    ] = None,
    policy: Annotated[
        list[str] | None,
        Option(help="Also replay this, as module:Class or file.py:Class. May be repeated."),
    ] = None,
    trace: Annotated[int, Option(min=0, help="The most tokens to keep in order, for the replay.")] = 16384,
    disk_rate: Annotated[
        str | None,
        Option(metavar="SIZE", help='What the disk reads in a second, such as "3 GB". Default: measured.'),
    ] = None,
    device: Device = None,
    weights: Weights = None,
    adapter: Adapters = None,
    context: Context = None,
    expert_memory: ExpertMemory = None,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Show which experts a text uses, and how fast it would run with only some of them in memory."""
    from hwrt.cli.route_speeds import parse_disk_rate, predict
    from hwrt.routes import POLICIES, RouteWindow, ZeroExpertsError, replay
    from hwrt.routes.policies import policy_class
    from hwrt.routes.reading import first_tokens

    policies, sizes = list(dict.fromkeys([*POLICIES, *map(policy_class, policy or ())])), _counts(slots)
    rate = parse_disk_rate(disk_rate)
    if save:  # A recording may take minutes, and must not be lost to a slip in its path.
        require(os.path.isdir(save.parent), f"cannot write {save}: {save.parent} is no folder")
        require(not os.path.isdir(save), f"cannot write {save}: it is a folder")
    if plot:
        try:
            from hwrt.cli.route_plots import draw
        except ModuleNotFoundError as error:
            raise hwrt.MissingExtraError("viz", error.name) from error

    async def record(rt: hwrt.Runtime) -> tuple[RouteWindow, list[Path]]:
        """Return the recording, and the files that the model's experts are or would be read from."""
        from hwrt.llm.loading import load_from_plan

        plan = await plan_generator(
            rt, source, device, weights=weights, adapter=adapter, context=context, expert_memory=expert_memory
        )
        model = await load_from_plan(rt, plan, show=True)
        if not model.experts:
            raise ZeroExpertsError(f"{model.name} is a dense model: it has no experts")
        tokens = await model.tokenize(text)
        require(tokens, f"{file} has no tokens")
        async with model.routes(trace=min(trace, len(tokens))) as recorder:
            # Scoring would route the same, but in smaller passes, each of which may read all experts.
            for start in range(0, len(tokens), model.context):
                await model.next_logprobs(tokens[start : start + model.context])
            window = replace(await recorder.window(), tokens=tuple(tokens))
        packed = model.packed_experts if model.activity().experts else model.packed_file
        return window, [packed] if packed else plan.checkpoint.files()

    async def record_and_predict(rt: hwrt.Runtime) -> tuple[RouteWindow, "Prediction | str | None"]:
        window, files = await record(rt) if saved is None else (saved, [])
        if save:
            await rt.to_thread(window.save, save)
        return window, await predict(rt, window, rate, files) if window.trace and trace else None

    if file is None:
        require(
            os.path.isfile(source) and not source.lower().endswith(".gguf"),
            f"{source} is no saved recording. After a model, give a text file",
        )
        refuse_options("a saved recording", adapter=adapter, expert_memory=expert_memory)
        saved = RouteWindow.load(source)
    else:
        saved, text = None, read_text(file)
        require(text, f"{file} is empty")
    window, outcome = with_runtime(record_and_predict, config)
    prediction = None if isinstance(outcome, str) else outcome
    if window.trace:
        window = replace(window, trace=first_tokens(window.trace, trace))
    residency = replay(window, policies, sizes) if window.trace else []
    if json:
        show_json(_as_json(window, residency, prediction))
    else:
        _show_load(window)
        _show_residency(window, residency)
        if prediction:
            _show_speeds(prediction, residency)
    if isinstance(outcome, str):
        note(f"There is no prediction of speed: {outcome}")
    if plot:
        note(f"Wrote {' and '.join(map(str, draw(window, residency, prediction, plot)))}")


def _counts(text: str | None) -> list[int] | None:
    if text is None:
        return None
    words = text.replace(",", " ").split()
    require(
        words and all(word.isdecimal() and len(word) < 10 for word in words),
        f"--slots takes counts, such as 8,16, not {text!r}",
    )
    return sorted(set(map(int, words)))


def _as_json(
    window: "RouteWindow", residency: Sequence["Residency"], prediction: "Prediction | None"
) -> dict[str, Any]:
    counts = window.counts
    return {
        "model": window.name,
        "tokens": window.tokens,
        "layers": {layer: router._asdict() for layer, router in window.routers.items()},
        "decision": window.decision,
        "doubts": window.doubts,
        "counts": None if counts is None else counts.tolist(),
        "balance": None if counts is None else [each._asdict() for each in window.balance()],
        "dropped": None if window.trace is None else window.trace.dropped,
        "residency": list(map(asdict, residency)),
        "prediction": prediction and _prediction_as_json(prediction, residency),
    }


def _prediction_as_json(prediction: "Prediction", residency: Sequence["Residency"]) -> dict[str, Any]:
    return {
        "bandwidth": prediction.bandwidth,
        "disk_rate": prediction.disk_rate,
        "dense_bytes": prediction.window.dense_bytes,
        "resident_tokens_per_second": prediction.speed(None),
        "speeds": [
            {
                "policy": x.policy,
                "slots": x.slots,
                "memory": x.memory,
                "tokens_per_second": prediction.speed(x),
            }
            for x in residency
        ],
    }


def _show_load(window: "RouteWindow") -> None:
    router = max(window.routers.values())
    show(f"{window.name}: {window.rows:,} tokens, each routed to {router.k} of {router.experts} experts")
    for layer, reason in window.doubts.items():
        show(f"{layer} may have needed any expert: {reason}")
    if (counts := window.counts) is None:
        used = [getattr(each, "experts", ()) for each in window.decisions.values()]
        rows = [
            (layer, " ".join(map(str, sorted(ids)))) for layer, ids in zip(window.layers, used, strict=True)
        ]
        show_table(("layer", "experts used"), rows)
        return
    most = max(int(counts.max()), 1)
    ruler = "".join(f"{first:<8}" for first in range(0, router.experts, 8))[: router.experts]
    show_table(
        ("layer", f" {ruler}", "used", "effective", "peak"),
        [
            (layer, f"|{shaded(row, most)}|", str(used), f"{effective:.1f}", f"{peak:.2f}×")
            for layer, row, (used, effective, peak) in zip(
                window.layers, counts, window.balance(), strict=True
            )
        ],
        figures=3,
    )
    show(
        f"The shades '{SHADES}' go from no token to {most:,}. The load is as even as that of 'effective' "
        "equally used experts, and 'peak' is the busiest one's over the mean."
    )


def _show_residency(window: "RouteWindow", residency: Sequence["Residency"]) -> None:
    if not residency:
        show("\nThere is no trace to replay.")
        return
    dropped = window.trace.dropped if window.trace else 0
    cut = f" The trace had no room for the last {dropped // len(window.layers):,} tokens." * bool(dropped)
    show(f"\nHit rate, and bytes moved a token, if each layer keeps so many experts.{cut}")
    _show_by_size(residency, lambda each: f"{each.hit_rate:.1%} {size_text(round(each.bytes_per_token)):>10}")


def _show_speeds(prediction: "Prediction", residency: Sequence["Residency"]) -> None:
    bandwidth = (
        f"{prediction.bandwidth / 1e9:.1f} GB/s{'' if prediction.is_bandwidth_measured else ', assumed'}"
    )
    show(
        f"\nPredicted tokens a second on cpu, reading from memory ({bandwidth}) and misses from the disk "
        f"({prediction.disk_rate / 1e9:.3g} GB/s)."
    )
    _show_by_size(residency, lambda each: f"{prediction.speed(each):,.1f}")
    if prediction.window.dense_bytes is None:
        show("The recording lacks the dense weights' size, so this leaves them out and is too high.")


def _show_by_size(residency: Sequence["Residency"], cell: Callable[["Residency"], str]) -> None:
    by_size = sorted(residency, key=lambda each: each.slots)
    lines = [list(line) for _, line in groupby(by_size, lambda each: each.slots)]
    show_table(
        ("experts", "memory", *(each.policy for each in lines[0])),
        [(str(line[0].slots), size_text(line[0].memory), *map(cell, line)) for line in lines],
        figures=2 + len(lines[0]),
    )
