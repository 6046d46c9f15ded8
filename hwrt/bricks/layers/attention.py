"""Self-attention, with a paged KV cache or over whole sequences."""

from typing import Any, Literal, NamedTuple

from hwrt.bricks.activations import Sigmoid
from hwrt.bricks.functions import Clip
from hwrt.bricks.layers.basic import linear, norm_heads
from hwrt.bricks.layers.weights import Weights, weights_then_biases
from hwrt.bricks.naming import scope
from hwrt.bricks.paged_attention import PagedAttention, StoreKv
from hwrt.bricks.projections import QkvProjection
from hwrt.bricks.ragged import RaggedAttention
from hwrt.bricks.rotary import Rope
from hwrt.values.errors import require


class Rotation(NamedTuple):
    """The angles of a pass's rows, and how `Rope` applies them."""

    cos: Any
    sin: Any
    pairs: Literal["halves", "neighbours"] = "halves"
    head_dim: int | None = None

    def apply(self, x: Any, name: str) -> Any:
        return Rope(self.pairs, self.head_dim)(x, self.cos, self.sin, name=name)


class PagedCache(NamedTuple):
    """A layer's keys and values, and where the rows of a pass belong in them."""

    keys: Any
    values: Any
    positions: Any
    sequences: Any
    page_table: Any

    def attend(self, q: Any, k: Any, v: Any, w: Weights, brick: PagedAttention) -> Any:
        """Store the rows' keys and values, and attend to all that their sequences have stored."""
        StoreKv()(k, v, *self, name=w.step("store_kv"))
        return brick(q, *self, *([w.sinks] if "sinks" in w else []), name=w.step("attention"))


class NoCache(NamedTuple):
    """Takes the place of a cache when each sequence is whole in the pass, as in an encoder."""

    sequences: Any
    heads: int
    is_causal: bool

    def attend(self, q: Any, k: Any, v: Any, w: Weights, brick: PagedAttention) -> Any:
        require(brick.softcap is None and "sinks" not in w, "soft caps and sinks need a KV cache")
        within = RaggedAttention(self.heads, brick.scale, self.is_causal, brick.window)
        return within(q, k, v, self.sequences, name=w.step("attention"))


def attention(
    x: Any,
    w: Weights,
    cache: PagedCache | NoCache,
    rope: Rotation | None,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    eps: float = 1e-6,
    clip: float | None = None,
) -> Any:
    """Apply grouped-query attention by `w.q_proj`, `w.k_proj`, `w.v_proj` and `w.o_proj`.

    Each further weight that `w` has adds a step. `q_norm` and `k_norm` normalise the queries and the keys,
    with `eps`. `sinks` go to `PagedAttention`. The sigmoid of `gate_proj` multiplies the result before
    `o_proj`. `clip` bounds the queries, keys and values before they are rotated.
    """
    q, k, v = QkvProjection()(x, *weights_then_biases(w.q_proj, w.k_proj, w.v_proj), name=w.step("qkv"))
    if "q_norm" in w:
        q, k = norm_heads(q, w.q_norm, eps, "q"), norm_heads(k, w.k_norm, eps, "k")
    if clip is not None:
        q, k, v = (
            Clip(-clip, clip)(each, name=w.step(f"clip_{n}"))
            for each, n in zip((q, k, v), "qkv", strict=True)
        )
    if rope is not None:
        q, k = rope.apply(q, w.step("rope_q")), rope.apply(k, w.step("rope_k"))
    h = cache.attend(q, k, v, w, PagedAttention(scale, window, softcap))
    if "gate_proj" in w:
        gate = linear(x, w.gate_proj, "attn_gate")
        with scope(w.step("attn_gated")):
            h = h * Sigmoid()(gate)
    return linear(h, w.o_proj, "o_proj")
