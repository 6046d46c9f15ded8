#!/usr/bin/env python3
"""Draw docs/speed.svg from the table of ratios to llama.cpp in docs/measurements.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.patches import Patch

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(
    r"^\| (.+) \| ((prefill|decode) .+?) \| [\d.]+ \| [\d.]+ \| ([\d.]+) \| \S+ \| ([\d.]+)", re.M
)
COLOURS = {"prefill": "#2b6cb0", "decode": "#dd8a2e"}


def main() -> None:
    models, works, kinds, ratios, floors = zip(
        *ROW.findall((DOCS / "measurements.md").read_text()), strict=True
    )
    labels = [f"{model}, {work}" for model, work in zip(models, works, strict=True)]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "hwrt", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8, 0.3 * len(labels) + 1), layout="constrained")
    bars = axes.barh(labels, list(map(float, ratios)), color=[COLOURS[kind] for kind in kinds])
    axes.bar_label(bars, [f"{ratio}×" for ratio in ratios], padding=3)
    marks = axes.scatter(list(map(float, floors)), labels, marker="|", s=160, color="black", label="floor")
    axes.set_xlabel("hwrt's tokens a second, as a multiple of llama.cpp's")
    axes.margins(x=0.08, y=0.01)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    keys = [Patch(color=colour, label=kind) for kind, colour in COLOURS.items()]
    figure.legend(handles=[*keys, marks], loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
