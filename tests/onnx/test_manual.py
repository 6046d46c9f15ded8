"""The manual's operators are those of the code. Run this file to write them into it afresh."""

import re
import textwrap
from collections import defaultdict
from pathlib import Path

from hwrt.onnx import limits
from hwrt.onnx.operators import NEWEST_OPSET, OLDEST_OPSET, OPERATORS

PATH = Path(__file__).parents[2] / "docs/onnx.md"
MANUAL = PATH.read_text()


def listed(names):
    return ", ".join(f"`{name}`" for name in names)


def operators():
    names = sorted([*OPERATORS, "If", "Loop", "Scan", "SequenceMap"], key=str.lower)
    return textwrap.fill(f"There are {len(names)}: {listed(names)}.", 120)


def known_inputs():
    users = defaultdict(list, {("condition",): ["If"], ("count", "condition"): ["Loop"]})
    for name, operator in sorted(OPERATORS.items()):
        if operator.known:
            users[tuple(operator.known.values())].append(name)
    rows = sorted(f"| {listed(names)} | {listed(inputs)} |" for inputs, names in users.items())
    return "\n".join(["| operator | inputs |", "|---|---|", *rows])


def test_the_manual_lists_the_operators_and_their_known_inputs():
    assert f"\n\n{operators()}\n\n" in MANUAL
    assert f"\n\n{known_inputs()}\n\n" in MANUAL


def test_the_manual_states_the_limits():
    assert f"opsets {OLDEST_OPSET} to {NEWEST_OPSET}" in MANUAL
    assert f"{limits.MAX_NODES:,} nodes" in MANUAL and f"nest {limits.MAX_NESTING} deep" in MANUAL
    for count in (
        limits.MAX_ROUNDS,
        limits.MAX_SEQUENCE_LENGTH,
        limits.MAX_KNOWN_VALUES,
        limits.MAX_BOX_COMPARISONS,
    ):
        assert f"| {count:,} |" in MANUAL
    assert (
        f"| {limits.MAX_VALUE_BYTES >> 30} GiB each |" in MANUAL
        and f"| {limits.MAX_UNIQUE_VALUES:,} values |" in MANUAL
    )


if __name__ == "__main__":
    text = re.sub(r"There are \d+: `.*?\.(?=\n\n)", lambda _: operators(), MANUAL, count=1, flags=re.S)
    PATH.write_text(re.sub(r"\| operator \| inputs \|(\n\|.*)*", lambda _: known_inputs(), text, count=1))
