"""Draw a model's decode speed against its expert memory, measured beside predicted."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt


class Point(NamedTuple):
    memory: int
    measured: float
    predicted: float


def draw(path: Path, title: str, points: Sequence[Point], all_experts: Point) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "hwrt", "font.size": 9})
    figure, axes = plt.subplots(figsize=(6.4, 3.4), layout="constrained")
    memory, measured, predicted = zip(*points, all_experts, strict=True)
    megabytes = [size / 1e6 for size in memory]
    axes.plot(megabytes, measured, "o-", color="#2b6cb0", label="measured", zorder=3)
    axes.plot(megabytes, predicted, "s--", color="#dd8a2e", markersize=4, label="predicted by hwrt routes")
    axes.axhline(all_experts.measured, color="black", linewidth=0.8, linestyle=":")
    axes.annotate(
        f"full speed, with all experts in memory: {all_experts.measured:.0f}",
        (0, all_experts.measured),
        xytext=(6, 3),
        textcoords="offset points",
    )
    axes.set(title=title, xlabel="expert memory, MB", ylabel="decode, tokens a second")
    axes.set(xlim=(0, 1.04 * megabytes[-1]), ylim=(0, 1.12 * max(*measured, *predicted)))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="center left", frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)
