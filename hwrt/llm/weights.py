"""Match a checkpoint to its architecture, and bring it to a device."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import hwrt
from hwrt import Array, InvalidInputError, ModelError, Runtime, Spec, Tensor
from hwrt.llm.architectures.base import EMBEDDING, HEAD, Architecture
from hwrt.llm.checkpoint import StoredTensor, list_tensors

logger = logging.getLogger("hwrt.llm")

FORMATS = ("float32", "float16", "bfloat16", "q8_0", "q4_0")


@dataclass(frozen=True)
class Weight:
    """A stored tensor, and the spec in which it is to be held."""

    stored: StoredTensor
    spec: Spec

    def read(self, rows: range) -> Array:
        try:
            return hwrt.convert(self.stored.read(rows), self.spec.dtype)
        except InvalidInputError as error:
            raise ModelError(f"{self.stored.path}: {self.stored.name}: {error}") from None


def match(folder: Path, architecture: Architecture, format: str | None) -> dict[str, Weight]:
    """Each weight that the architecture names. A tied head is the same `Weight` as the embedding."""
    stored = list_tensors(folder)
    if architecture.tie_word_embeddings and (shared := stored.get(EMBEDDING) or stored.get(HEAD)):
        stored[EMBEDDING] = shared
        # As in transformers, a head that is stored with values of its own is not tied after all.
        if HEAD not in stored or (shared.spec.size and shared.shape and shared.equals(stored[HEAD])):
            stored[HEAD] = shared

    weights = {}
    for name, shape in architecture.weight_shapes():
        tensor = stored.pop(name, None)
        if tensor is None:
            raise ModelError(f"{folder} lacks the tensor {name}, which its config.json calls for")
        if tensor.shape != shape:
            raise ModelError(
                f"{tensor.path}: {name} has the shape {tensor.shape}, but config.json calls for {shape}"
            )
        weights[name] = Weight(tensor, _held_as(tensor.spec, format))
    if unused := [name for name in stored if not name.endswith("rotary_emb.inv_freq")]:
        raise ModelError(f"{folder} has {unused[0]}, which its config.json does not account for")
    if format and (
        kept := [name for name, w in weights.items() if w.spec.ndim > 1 and w.spec.dtype != format]
    ):
        logger.warning(
            "%d matrices, such as %s, stay as stored: their rows are not whole %s blocks",
            len(kept),
            kept[0],
            format,
        )
    return weights


async def upload(
    rt: Runtime, weights: Mapping[str, Weight], homes: Mapping[Weight, str], advance: Callable[[int], None]
) -> dict[str, Tensor]:
    """Copy the weights in chunks, so the host never holds a whole one. `advance` counts values."""
    # Allocated together, neighbouring tensors can share the host's huge pages.
    tensors = {
        weight: await rt.zeros(weight.spec.shape, weight.spec.dtype, device=homes[weight])
        for weight in dict.fromkeys(weights.values())
    }
    for weight, tensor in tensors.items():
        for rows in weight.stored.chunks():
            await rt.write(tensor, await rt.to_thread(weight.read, rows), at=rows.start)
            advance(weight.spec.with_rows(len(rows)).size)
    return {name: tensors[weight] for name, weight in weights.items()}


def _held_as(stored: Spec, format: str | None) -> Spec:
    if stored.ndim == 1:
        return Spec(stored.shape, "float32")
    if format is None or stored.shape[-1] % hwrt.DType.of(format).block:
        return stored
    return Spec(stored.shape, format)
