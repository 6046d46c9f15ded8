"""The pictures of `hwrt routes`."""

from collections.abc import Callable, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure, FigureBase
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

import hwrt
from hwrt.bricks import require
from hwrt.cli.output import inert
from hwrt.cli.route_speeds import Prediction
from hwrt.routes import Residency, RouteWindow

_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".svg", ".pdf")


def draw(
    window: RouteWindow, residency: Sequence[Residency], prediction: Prediction | None, path: Path
) -> list[Path]:
    """Draw the pictures side by side if `path` names an image, or else as separate files in that folder."""
    pictures: dict[str, Callable[[FigureBase], None]] = {}
    if window.counts is not None:
        pictures["heat_map"] = lambda figure: _heat_map(figure, window)
    if residency:
        pictures["residency"] = lambda figure: _residency(figure, residency, prediction)
    require(pictures, "the recording has neither counts nor a trace, so there is nothing to draw")
    is_one = path.suffix.lower() in _SUFFIXES
    files = {path: [*pictures.values()]} if is_one else {path / f"{n}.png": [p] for n, p in pictures.items()}
    try:
        for file, parts in files.items():
            with matplotlib.rc_context({"text.parse_math": False}):
                figure = Figure((6 * len(parts), 6.5 if prediction else 5), layout="constrained")
                figure.suptitle(f"{inert(window.name)}, {window.rows:,} tokens")
                for part, room in zip(parts, figure.subfigures(1, len(parts), squeeze=False)[0], strict=True):
                    part(room)
                file.parent.mkdir(parents=True, exist_ok=True)
                figure.savefig(file, dpi=100)
    except OSError as error:
        raise hwrt.InvalidInputError(f"cannot write {path}: {error.strerror}") from None
    return list(files)


def _heat_map(figure: FigureBase, window: RouteWindow) -> None:
    axes = figure.subplots()
    shares = np.asarray(window.counts) / max(window.rows, 1)
    image = axes.imshow(shares, aspect="auto", cmap="magma", vmin=0, interpolation="nearest")
    axes.set(xlabel="expert", ylabel="layer")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    figure.colorbar(image, label="tokens that use the expert", format=PercentFormatter(1))


def _residency(figure: FigureBase, residency: Sequence[Residency], prediction: Prediction | None) -> None:
    measures: dict[str, Callable[[Residency], float]] = {
        "hit rate": lambda each: each.hit_rate,
        "moved a token": lambda each: each.bytes_per_token,
    }
    if prediction:
        measures["predicted tokens/s"] = prediction.speed
    panels = figure.subplots(len(measures), sharex=True)
    for axes, (label, measure) in zip(panels, measures.items(), strict=True):
        for policy in dict.fromkeys(each.policy for each in residency):
            own = [each for each in residency if each.policy == policy]
            style = "k--" if policy == "Optimum" else ".-"
            axes.plot([each.memory for each in own], list(map(measure, own)), style, label=policy)
        axes.set(ylabel=label)
        axes.grid(alpha=0.3)
    hits, moved, *_ = panels
    hits.yaxis.set_major_formatter(PercentFormatter(1))
    hits.legend(ncols=2)
    panels[-1].set(xlabel="memory for experts")
    for axis in (panels[-1].xaxis, moved.yaxis):
        axis.set_major_formatter(EngFormatter("B"))
