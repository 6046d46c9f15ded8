"""A model's weights as a tree, so that a layer finds its own by name."""

from collections.abc import Mapping
from typing import Any

from hwrt.values.errors import TraceError


class Weights:
    """A part of a model's weights. `w.mlp.up_proj.weight` is the tensor "mlp.up_proj.weight".

    `w[3]` is the part "3", and `"bias" in w` tells whether a part exists. A part also has a label, which
    starts the names of the nodes that the layer functions make with it.
    """

    def __init__(self, tree: Mapping[str, Any], path: str = "", label: str = "") -> None:
        self._tree, self._path, self._label = tree, path, label

    @staticmethod
    def of(tensors: Mapping[str, Any]) -> "Weights":
        """Arrange tensors by the dots in their names."""
        tree: dict[str, Any] = {}
        for name, tensor in tensors.items():
            *parents, last = name.split(".")
            branch = tree
            for parent in parents:
                branch = branch.setdefault(parent, {})
            branch[last] = tensor
        return Weights(tree)

    def labelled(self, label: str) -> "Weights":
        """Return the same weights, for nodes whose names start with `label` and an underscore."""
        return Weights(self._tree, self._path, f"{label}_")

    def step(self, name: str) -> str:
        """Return the name for a node of this part, such as "layer3_qkv" for "qkv"."""
        return self._label + name

    def __getitem__(self, part: str | int) -> Any:
        if (found := self._tree.get(str(part))) is None:
            raise TraceError(f"the model has no weight {self._path}{part}")
        return Weights(found, f"{self._path}{part}.", self._label) if isinstance(found, dict) else found

    def __getattr__(self, part: str) -> Any:
        if part.startswith("_"):
            raise AttributeError(part)
        return self[part]

    def __contains__(self, part: str) -> bool:
        return part in self._tree


def weights_then_biases(*parts: Weights) -> list[Any]:
    """Return the inputs that a projection takes for these parts: each weight, and then any biases."""
    return [*(part.weight for part in parts), *(part.bias for part in parts if "bias" in part)]
