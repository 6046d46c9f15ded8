"""Match a checkpoint to its architecture, and bring it to a device."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import anyio

import hwrt
from hwrt import Array, InvalidInputError, ModelError, Runtime, Spec, Tensor
from hwrt.llm.checkpoints.stored import WeightFiles, unused_tensor
from hwrt.llm.checkpoints.tensor import StoredTensor

logger = logging.getLogger("hwrt.llm")

FORMATS = ("float32", "float16", "bfloat16", "q8_0", "q4_0")

_CHUNKS_IN_FLIGHT = 3
"""One is read while another is written, and the loop's own work hides behind both."""


@dataclass(frozen=True)
class Weight:
    """A stored tensor, and the spec in which it is to be held."""

    stored: StoredTensor
    spec: Spec

    def chunks(self) -> list[range]:
        """Split the weight into ranges of rows.

        Each takes about the same memory. What is converted passes through float32, so less of it fits.
        """
        is_copied = self.spec == self.stored.spec and not self.stored.foreign_type
        return self.stored.chunks(round(4 * self.spec.size / self.spec.nbytes) if is_copied else 1)

    def read(self, rows: range) -> Array:
        try:
            return hwrt.convert(self.stored.read(rows), self.spec.dtype)
        except InvalidInputError as error:
            raise ModelError(f"{self.stored.path}: {self.stored.name}: {error}") from None


def expected_tensors(checkpoint: WeightFiles) -> dict[str, StoredTensor]:
    """Return each tensor that the architecture names.

    One that is missing, misshapen or left over is an error.
    """
    stored, path, config = checkpoint.tie(checkpoint.list_tensors()), checkpoint.path, checkpoint.described_by
    tensors = {}
    for name, shape in checkpoint.weight_shapes():
        tensor = stored.pop(name, None)
        if tensor is None:
            raise checkpoint.missing_tensor(name)
        if tensor.shape != shape:
            raise ModelError(
                f"{tensor.path}: {tensor.name} has the shape {tensor.shape}, but {config} calls for {shape}"
            )
        tensors[name] = tensor
    if unused := [tensor.name for tensor in stored.values()]:
        raise unused_tensor(path, unused[0], config)
    return tensors


def match(checkpoint: WeightFiles, format: str | None) -> dict[str, Weight]:
    """Return each weight that the architecture names. A tied head is the same `Weight` as the embedding."""

    def is_float32(name: str, shape: tuple[int, ...]) -> bool:
        return len(shape) == 1 or checkpoint.is_delicate(name)

    weights = {
        name: Weight(tensor, _held_as(tensor.spec, "float32" if is_float32(name, tensor.shape) else format))
        for name, tensor in expected_tensors(checkpoint).items()
    }
    kept = [n for n, w in weights.items() if w.spec.dtype != format and not is_float32(n, w.spec.shape)]
    if format and kept:
        logger.warning(
            "%d matrices, such as %s, stay as stored: their rows are not whole %s blocks",
            len(kept),
            kept[0],
            format,
        )
    if not format and (widened := Counter(filter(None, (w.stored.foreign_type for w in weights.values())))):
        logger.warning(
            "%s has %d tensors in %s. hwrt has no kernels for those, and holds them in a wider type",
            checkpoint.path,
            widened.total(),
            ", ".join(widened),
        )
    return weights


def main_format(weights: Mapping[str, Weight]) -> str:
    """Return the dtype in which most of the values are held."""
    values = Counter[str]()
    for weight in dict.fromkeys(weights.values()):
        values[weight.spec.dtype.name] += weight.spec.size
    return values.most_common(1)[0][0]


async def allocate(
    rt: Runtime, weights: Mapping[str, Weight], homes: Mapping[Weight, str]
) -> dict[Weight, Tensor]:
    """Allocate the weights' tensors.

    Allocated together, neighbouring tensors can share the host's huge pages.
    """
    return {
        weight: await rt.zeros(weight.spec.shape, weight.spec.dtype, device=homes[weight])
        for weight in dict.fromkeys(weights.values())
    }


async def upload(rt: Runtime, tensors: Mapping[Weight, Tensor], advance: Callable[[int], None]) -> None:
    """Copy weights in chunks, so the host never holds all of one. `advance` counts values."""
    chunks = ((weight, rows) for weight in tensors for rows in weight.chunks())

    async def copy() -> None:
        for weight, rows in chunks:
            await rt.write(tensors[weight], await rt.to_thread(weight.read, rows), at=rows.start)
            advance(weight.spec.with_rows(len(rows)).size)

    try:
        async with anyio.create_task_group() as tasks:
            for _ in range(_CHUNKS_IN_FLIGHT):
                tasks.start_soon(copy)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


def _held_as(stored: Spec, format: str | None) -> Spec:
    if format is None or stored.shape[-1] % hwrt.DType.of(format).block:
        return stored
    return Spec(stored.shape, format)
