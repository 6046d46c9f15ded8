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
from hwrt.routes import Residency, RouteWindow

_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".svg", ".pdf")


def draw(window: RouteWindow, residency: Sequence[Residency], path: Path) -> list[Path]:
    """Draw the pictures side by side if `path` names an image, or else as separate files in that folder."""
    pictures: dict[str, Callable[[FigureBase], None]] = {}
    if window.counts is not None:
        pictures["heat_map"] = lambda figure: _heat_map(figure, window)
    if residency:
        pictures["residency"] = lambda figure: _residency(figure, residency)
    require(pictures, "the recording has neither counts nor a trace, so there is nothing to draw")
    is_one = path.suffix.lower() in _SUFFIXES
    files = {path: [*pictures.values()]} if is_one else {path / f"{n}.png": [p] for n, p in pictures.items()}
    try:
        for file, parts in files.items():
            with matplotlib.rc_context({"text.parse_math": False}):
                figure = Figure((6 * len(parts), 5), layout="constrained")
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


def _residency(figure: FigureBase, residency: Sequence[Residency]) -> None:
    hits, moved = figure.subplots(2, sharex=True)
    for policy in dict.fromkeys(each.policy for each in residency):
        own = [each for each in residency if each.policy == policy]
        memory, style = [each.memory for each in own], "k--" if policy == "Optimum" else ".-"
        hits.plot(memory, [each.hit_rate for each in own], style, label=policy)
        moved.plot(memory, [each.bytes_per_token for each in own], style)
    hits.set(ylabel="hit rate")
    hits.yaxis.set_major_formatter(PercentFormatter(1))
    hits.legend()
    moved.set(xlabel="memory for experts", ylabel="moved a token")
    for axis in (moved.xaxis, moved.yaxis):
        axis.set_major_formatter(EngFormatter("B"))
    for axes in (hits, moved):
        axes.grid(alpha=0.3)
