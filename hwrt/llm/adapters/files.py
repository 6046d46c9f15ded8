"""An adapter's folder, and the tensors in its safetensors file."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hwrt import Array, ModelError, Spec, convert
from hwrt.llm.adapters.config import ADAPTER_CONFIG
from hwrt.llm.checkpoints.checkpoint import tensors_in_file
from hwrt.llm.checkpoints.tensor import StoredTensor

ADAPTER_WEIGHTS = "adapter_model.safetensors"
PICKLED_WEIGHTS = "adapter_model.bin"

_LONGEST_NAME = 512


def has_adapter(folder: Path) -> bool:
    """Whether a folder holds an adapter, or a part of one."""
    return any(os.path.lexists(folder / name) for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS, PICKLED_WEIGHTS))


def no_adapter_weights(where: object, is_pickled: bool) -> ModelError:
    advice = (
        f". It has {PICKLED_WEIGHTS}, and hwrt reads no pickles: load it in PEFT, and call save_pretrained"
    )
    return ModelError(f"{where} has no {ADAPTER_WEIGHTS}{advice if is_pickled else ''}")


@dataclass(frozen=True)
class AdapterTensor(StoredTensor):
    """A tensor of an adapter. Any part of it can be read, since a chunk of a weight may need some columns."""

    stored: Spec
    offset: int

    @property
    def spec(self) -> Spec:
        return self.stored

    def read(self, rows: range) -> Array:
        return self.part(slice(rows.start, rows.stop))

    def part(self, *index: slice) -> Array:
        """Return some values in float32."""
        try:
            # It is mapped for each read, because pages that stay mapped count as the process's memory.
            mapped = np.memmap(self.path, self.stored.dtype.storage, "r", self.offset, self.shape)
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {self.name} from {self.path}: {error}") from None
        values = convert(np.array(mapped[index]), "float32")
        if not np.isfinite(values).all():
            raise ModelError(
                f"{self.path}: {self.name} has values that are not finite, so its training failed"
            )
        return values


def list_adapter(folder: Path) -> dict[str, AdapterTensor]:
    if not (path := folder / ADAPTER_WEIGHTS).exists():
        raise no_adapter_weights(folder, (folder / PICKLED_WEIGHTS).exists())
    tensors = {}
    for name, tensor in tensors_in_file(path).items():
        if len(name) > _LONGEST_NAME or not name.isprintable():
            raise ModelError(f"{path} has a tensor named {name!r:.80}, which is no name of a weight")
        tensor.require_shape("that of a weight", bool(tensor.shape) and all(tensor.shape))
        spec = Spec(tensor.shape, "float64") if tensor.format == "F64" else tensor.spec
        tensors[name] = AdapterTensor(name, path, tensor.shape, spec, tensor.offset)
    return tensors
