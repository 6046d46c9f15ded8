"""What a file needs that hwrt lacks: give that to a backend, or else say what is missing."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import onnx

from hwrt import ModelError
from hwrt.onnx import steps
from hwrt.onnx.foreign import PLUGIN, OperatorName, Takers, refusal_by
from hwrt.onnx.opaque_groups import Group, with_groups
from hwrt.onnx.parsing import Parser
from hwrt.onnx.ports import printable
from hwrt.onnx.steps import Body, Slot, Step
from hwrt.onnx.wire import ModelFile

_MOST_LISTED = 250
_ALSO_IN_PLUGIN = ("com.microsoft", "com.ms.internal")
"""The domains that ONNX Runtime has beside ONNX's own, by their beginnings."""


def parse_runnable(file: ModelFile, takers: Takers) -> Parser:
    """Parse and prune a model. Its nodes that hwrt cannot import become opaque, if a device takes them."""
    parsed = Parser(file.proto, file.external, takers)
    lacks, positions = _lacks_of(parsed)
    if not lacks:
        return parsed
    nodes = with_groups(file.proto, file.external, positions)
    groups = [each.source.operators for each in nodes if isinstance(each, Group)]
    refused = [operators for operators in groups or [()] if not takers.take(operators)]
    if not refused:
        parsed = Parser(file.proto, file.external, takers, nodes)
        if not (lacks := _lacks_of(parsed)[0]):
            return parsed
    more = [f"and {len(lacks) - _MOST_LISTED:,} more"] * (len(lacks) > _MOST_LISTED)
    listed = "\n  ".join(["it needs what hwrt lacks:", *lacks[:_MOST_LISTED], *more])
    advice = _advice([each for group in refused for each in group], takers) if refused else []
    raise ModelError("\n".join([listed, *advice]))


def _lacks_of(parsed: Parser) -> tuple[list[str], set[int]]:
    """Prune a model. Return a line for each thing that it lacks, and the positions of the nodes that do."""
    needed = set[Slot]()
    steps.prune(parsed.body, needed)
    found = [(x, list(steps.lacks_of(Body([x], ()), needed))) for x in parsed.body.steps]
    unreadable = {slot for step, lacks in found if lacks and step.position is None for slot in step.outputs}
    at_fault = (
        x for x, lacks in found if lacks or (unreadable and not unreadable.isdisjoint(steps.all_inputs(x)))
    )
    positions = {step.position for step in at_fault if step.position is not None}
    return [*_grouped(pair for _, lacks in found for pair in lacks), *parsed.lacks], positions


def _grouped(lacks: Iterable[tuple[str, Step]]) -> list[str]:
    labels = defaultdict[str, list[str]](list)
    for lack, step in lacks:
        labels[lack].append(step.label)
    return [
        f"{lack}, at '{first}'" + f" and {len(others):,} more" * bool(others)
        for lack, (first, *others) in sorted(labels.items())
    ]


def _advice(operators: Sequence[OperatorName], takers: Takers) -> list[str]:
    for device in takers.others:
        if refusal_by(device, operators) is None:
            return [f"{device.device_id} can run that. Name it as a device too, or pass fallback=True"]
    if devices := [*takers.usable, *takers.others]:
        return [
            f"{x.device_id} declines it too: {printable(refusal_by(x, operators) or '')}" for x in devices
        ]
    is_known = all(onnx.defs.has(x.name, x.domain) or x.domain.startswith(_ALSO_IN_PLUGIN) for x in operators)
    what = "runs such nodes" if is_known else "runs custom operators, given their library"
    return [f'The plugin {PLUGIN} {what}. In a checkout of hwrt, run: pip install "./plugins/{PLUGIN}[cpu]"']
