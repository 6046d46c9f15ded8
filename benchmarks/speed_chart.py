#!/usr/bin/env python3
"""Draw docs/speed.svg from the tables of ratios to llama.cpp in docs/measurements.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(
    r"^\| (.+) \| ((prefill|decode) .+?) \| [\d.]+ \| [\d.]+ \| ([\d.]+) \| \S+ \| ([\d.]+)", re.M
)
COLOURS = {"prefill": "#2b6cb0", "decode": "#dd8a2e"}


def draw(axes: Axes, processor: str, rows: list[tuple[str, ...]]) -> None:
    models, works, kinds, ratios, floors = zip(*rows, strict=True)
    labels = [f"{model}, {work}" for model, work in zip(models, works, strict=True)]
    bars = axes.barh(labels, list(map(float, ratios)), color=[COLOURS[kind] for kind in kinds])
    axes.bar_label(bars, [f"{ratio}×" for ratio in ratios], padding=3)
    axes.scatter(list(map(float, floors)), labels, marker="|", s=160, color="black")
    axes.set_title(processor)
    axes.margins(x=0.15, y=0.01)
    axes.yaxis.set_inverted(True)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    sections = (DOCS / "measurements.md").read_text().split("\n### ")
    tables = {section.splitlines()[0]: rows for section in sections if (rows := ROW.findall(section))}
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "hwrt", "font.size": 9})
    size = 10, 0.3 * max(map(len, tables.values())) + 1
    figure, panels = plt.subplots(
        ncols=len(tables), sharex=True, sharey=True, squeeze=False, figsize=size, layout="constrained"
    )
    for axes, (processor, rows) in zip(panels[0], tables.items(), strict=True):
        draw(axes, processor, rows)
    figure.supxlabel("hwrt's tokens a second, as a multiple of llama.cpp's", fontsize=9)
    keys = [Patch(color=colour, label=kind) for kind, colour in COLOURS.items()]
    floor = Line2D([], [], marker="|", markersize=12, linestyle="", color="black", label="floor")
    figure.legend(handles=[*keys, floor], loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
