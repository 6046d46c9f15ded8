"""Find the experts of a safetensors checkpoint, in each layout that transformers has written."""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from hwrt import Array, ModelError, Spec
from hwrt.llm.architectures.base import EXPERTS, ROUTER
from hwrt.llm.checkpoints.stored import StoredTensor

_IN_FEED_FORWARD = re.compile(r"(model\.layers\.\d+)\.(?:mlp|block_sparse_moe)\.(.+)")
_ONE_EXPERT = re.compile(r"experts\.(0|[1-9][0-9]{0,8})\.(\w+)\.weight")
_ROUTERS = ("gate.weight", "router.weight", "router.layer.weight")
_FUSED = ("experts.gate_up_proj", "input_linear.weight")
_DOWN = ("experts.down_proj", "output_linear.weight")


@dataclass(frozen=True)
class _Half(StoredTensor):
    """The gates or the ups of a stack that holds, for each expert, the one and then the other."""

    fused: StoredTensor
    index: int

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.fused.spec.dtype)

    def read(self, rows: range) -> Array:
        return np.split(self.fused.read(rows), 2, axis=1)[self.index]


@dataclass(frozen=True)
class _Stack(StoredTensor):
    experts: tuple[StoredTensor, ...]

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.experts[0].spec.dtype)

    def read(self, rows: range) -> Array:
        return np.stack([self.experts[row].read(range(self.shape[1])) for row in rows])


def with_stacks(stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Return the same tensors, with each layer's router and three stacks under the architectures' names."""
    tensors: dict[str, StoredTensor] = {}
    apart = defaultdict[str, dict[int, StoredTensor]](dict)

    def add(name: str, tensor: StoredTensor) -> None:
        if (first := tensors.setdefault(name, tensor)) is not tensor:
            raise ModelError(f"{tensor.path}: {tensor.name} and {first.name} are the same weight")

    for name, tensor in stored.items():
        names, found = stack_names(name), _IN_FEED_FORWARD.fullmatch(name)
        if found and (one := _ONE_EXPERT.fullmatch(found[2])):
            apart[names[0]][int(one[1])] = tensor
        else:
            for index, ours in enumerate(names):
                add(ours, _half(tensor, index) if names[1:] else tensor)
    for name, experts in apart.items():
        add(name, _stack(name, experts))
    return tensors


def stack_names(name: str) -> list[str]:
    """Return what the architectures call the weights that a stored tensor holds, or is one expert of."""
    layer, part = found.groups() if (found := _IN_FEED_FORWARD.fullmatch(name)) else ("", "")
    if part in _ROUTERS:
        return [f"{layer}.{ROUTER}.weight"]
    if part in _DOWN:
        return [f"{layer}.{EXPERTS}.down_proj.weight"]
    if part in _FUSED:
        return [f"{layer}.{EXPERTS}.{half}.weight" for half in ("gate_proj", "up_proj")]
    if one := _ONE_EXPERT.fullmatch(part):
        return [f"{layer}.{EXPERTS}.{one[2]}.weight"]
    return [name]


def _half(fused: StoredTensor, index: int) -> _Half:
    if len(fused.shape) != 3 or fused.shape[1] % 2:
        raise ModelError(
            f"{fused.path}: {fused.name} has the shape {fused.shape}, not (experts, 2 * outputs, inputs)"
        )
    experts, outputs, inputs = fused.shape
    return _Half(f"half of {fused.name}", fused.path, (experts, outputs // 2, inputs), fused, index)


def _stack(name: str, experts: dict[int, StoredTensor]) -> _Stack:
    first = experts[min(experts)]
    for index in range(len(experts)):
        if (expert := experts.get(index)) is None:
            raise ModelError(f"{first.path.parent} lacks expert {index} of {name}")
        if expert.spec != first.spec:
            raise ModelError(f"{expert.path}: {expert.name} is {expert.spec}, but expert 0 is {first.spec}")
    ordered = tuple(experts[index] for index in sorted(experts))
    return _Stack(name, first.path, (len(experts), *first.shape), ordered)
