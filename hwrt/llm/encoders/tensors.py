"""The weights of an encoder that are computed from stored tensors while it loads."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from hwrt import Array, DType, convert
from hwrt.llm.architectures.base import EMBEDDING, HEAD
from hwrt.llm.architectures.encoders.base import EncoderArchitecture
from hwrt.llm.architectures.encoders.decoder import TokenLogits
from hwrt.llm.checkpoints.stored import WeightFiles
from hwrt.llm.checkpoints.tensor import Derived, StoredTensor


def with_computed(
    architecture: EncoderArchitecture, stored: dict[str, StoredTensor], files: WeightFiles
) -> dict[str, StoredTensor]:
    """Add the computed weights, and drop the tensors that serve only as their sources."""
    computed, used = dict[str, StoredTensor](), set[str]()
    for name, weight in architecture.computed_weights():
        sources = [_checked(stored, source, shape, files) for source, shape in weight.sources.items()]
        read = partial(_compute, weight.compute, sources)
        computed[name] = Derived(name, files.path, weight.shape, DType.of("float32"), read, None)
        used.update(weight.sources)
    if used:
        used -= {name for name, _ in architecture.weight_shapes()}
    return {name: tensor for name, tensor in stored.items() if name not in used} | computed


def with_token_rows(
    stage: TokenLogits, stored: dict[str, StoredTensor], files: WeightFiles
) -> dict[str, StoredTensor]:
    """Replace a decoder's head by its rows for the stage's tokens."""
    decoder = stage.decoder
    name = EMBEDDING if decoder.tie_word_embeddings and HEAD not in stored else HEAD
    head = _checked(stored, name, (decoder.vocab_size, decoder.hidden_size), files)

    def read(rows: range) -> Array:
        return np.concatenate([head.read(range(id, id + 1)) for id in stage.tokens[rows.start : rows.stop]])

    return stored | {HEAD: Derived.of(head, stage.weight_shapes()[HEAD], read)}


def _checked(
    stored: dict[str, StoredTensor], name: str, shape: tuple[int, ...], files: WeightFiles
) -> StoredTensor:
    if (tensor := stored.get(name)) is None:
        raise files.missing_tensor(name)
    tensor.require_shape(f"{shape}, which {files.described_by} calls for", tensor.shape == shape)
    return tensor


def _compute(function: Callable[..., Array], sources: Sequence[StoredTensor], rows: range) -> Array:
    values = (convert(each.read(range(each.shape[0])), "float32").astype(np.float64) for each in sources)
    with np.errstate(all="ignore"):
        return function(*values)[rows.start : rows.stop].astype(np.float32)
