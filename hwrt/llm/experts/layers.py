"""Find the layers of experts in a model's forward pass, whatever its architecture calls them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import hwrt
from hwrt import Array, ExpertLayer, ExpertStack, Spec
from hwrt.bricks import ExpertFeedForward, TopKRouter
from hwrt.llm.checkpoints.reading import bypassing_page_cache
from hwrt.llm.checkpoints.weights import Weight


@dataclass(frozen=True)
class ExpertLayers:
    """The weights of a model that can be left in a slower tier."""

    layers: list[ExpertLayer]
    weights: list[tuple[Weight, ...]]
    """Each layer's stacks."""
    routers: list[str]
    """The names of its routing nodes."""
    k: int
    width: int

    @property
    def experts(self) -> int:
        return self.layers[0].experts


def find_expert_layers(graph: hwrt.graph.Graph, stand_ins: Mapping[Weight, Spec]) -> ExpertLayers | None:
    """Return the `ExpertFeedForward` nodes whose stacks are weights that no other node reads.

    A policy sees all layers as one table, so they must agree in their count of experts and in k.
    """
    weight_of = {id(spec): weight for weight, spec in stand_ins.items()}
    uses = Counter(value for node in graph.nodes for value in node.inputs)
    layers, weights, routes = [], [], set()
    for node in graph.nodes:
        stacks = node.inputs[3:]
        is_own = all(id(value.constant) in weight_of and uses[value] == 1 for value in stacks)
        if type(node.brick) is ExpertFeedForward and is_own:
            weights.append(tuple(weight_of[id(value.constant)] for value in stacks))
            layers.append(
                ExpertLayer(node.brick, [ExpertStack(w.spec, partial(_read, w)) for w in weights[-1]])
            )
            routes.add((layers[-1].experts, node.input_specs[1].shape[1], node.input_specs[0].shape[1]))
    if len(routes) != 1:
        return None
    routers = [node.name for node in graph.nodes if isinstance(node.brick, TopKRouter)]
    return ExpertLayers(layers, weights, routers, *routes.pop()[1:])


def _read(weight: Weight, expert: int) -> Array:
    with bypassing_page_cache():
        return weight.read(range(expert, expert + 1))
