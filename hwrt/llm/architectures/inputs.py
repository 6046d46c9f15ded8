"""What a forward pass gets beside its weights: the batch, and what each layer keeps between passes."""

from typing import NamedTuple

from hwrt.bricks import Symbol


class Batch(NamedTuple):
    """One forward pass. Prefill, decode and a mixture of both differ only in these values."""

    tokens: Symbol
    positions: Symbol
    sequences: Symbol
    """Each row's line of the page tables."""
    page_table: Symbol
    wanted: Symbol
    """The rows whose logits are computed."""
    window_table: Symbol | None = None
    """The page table of the layers that have a window, if any has."""
    slots: Symbol | None = None
    """Each row's slot of the recurrent state, if any layer has such state."""
    lengths: Symbol | None = None
    """For each row, how long its whole sequence is, if the architecture has a `short_context`."""


class KvCache(NamedTuple):
    """A layer that keeps keys and values, in the two pools of pages that `PagedAttention` reads."""

    heads: int
    key_size: int
    value_size: int
    window: int | None = None
    """How many of the latest positions the layer reads. Its pages are then in `Batch.window_table`."""


class RecurrentState(NamedTuple):
    """A layer that keeps float32 tensors of a fixed size for each sequence.

    It gets one tensor for each of `shapes`, with a first axis of slots before that shape.
    """

    shapes: tuple[tuple[int, ...], ...]
