"""Find the experts of a safetensors checkpoint, in each layout that transformers has written."""

import re
from collections import defaultdict

import numpy as np

from hwrt import ModelError
from hwrt.llm.checkpoints.arrangement import Arrangement
from hwrt.llm.checkpoints.tensor import Derived, StoredTensor

ROUTER = "mlp.router"
EXPERTS = "mlp.experts"

_ONE_EXPERT = re.compile(
    r"(model\.layers\.\d+)\.(?:mlp|block_sparse_moe)\.experts\.(0|[1-9][0-9]{0,8})\.(\w+)\.weight"
)
_MIXTRAL = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_NAMES = {
    "gate.weight": f"{ROUTER}.weight",
    "router.layer.weight": f"{ROUTER}.weight",
    "router.weight": f"{ROUTER}.weight",
    "input_linear.weight": f"{EXPERTS}.gate_up_proj.weight",
    "output_linear.weight": f"{EXPERTS}.down_proj.weight",
    "experts.gate_up_proj": f"{EXPERTS}.gate_up_proj.weight",
    "experts.down_proj": f"{EXPERTS}.down_proj.weight",
}
_IN_FEED_FORWARD = re.compile(r"(model\.layers\.\d+)\.(?:mlp|block_sparse_moe)\.(.+)")


def stack_experts(tensors: Arrangement) -> None:
    """Give each layer's router and three stacks of experts the names that the architectures read."""
    tensors.rename_each(_stack_name)
    split_gates_from_ups(tensors)
    apart = defaultdict[str, dict[int, str]](dict)
    for name in tensors.stored_names():
        if one := _ONE_EXPERT.fullmatch(name):
            apart[f"{one[1]}.{EXPERTS}.{_MIXTRAL.get(one[3], one[3])}.weight"].setdefault(int(one[2]), name)
    for name, experts in apart.items():
        if (
            absent := next((index for index in range(len(experts)) if index not in experts), None)
        ) is not None:
            raise ModelError(f"{tensors.path} lacks expert {absent} of {name}")
        tensors.join(name, [experts[index] for index in range(len(experts))], _stack)


def split_gates_from_ups(tensors: Arrangement) -> None:
    """Split the stacks that hold, for each expert, its gate and then its up projection."""
    tensors.halve(f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.gate_proj", f"{EXPERTS}.up_proj", axis=1)


def _stack_name(name: str) -> str:
    found = _IN_FEED_FORWARD.fullmatch(name)
    return f"{found[1]}.{_NAMES[found[2]]}" if found and found[2] in _NAMES else name


def _stack(first: StoredTensor, *others: StoredTensor) -> StoredTensor:
    for expert in others:
        if expert.spec != first.spec:
            raise ModelError(f"{expert.path}: {expert.name} is {expert.spec}, but expert 0 is {first.spec}")
    experts, whole = (first, *others), range(first.shape[0] if first.shape else 0)
    shape = (len(experts), *first.shape)
    return Derived.of(first, shape, lambda rows: np.stack([experts[row].read(whole) for row in rows]))
