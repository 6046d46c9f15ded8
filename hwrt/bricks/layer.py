"""A whole transformer layer."""

from dataclasses import dataclass
from typing import Any, Literal

from hwrt.bricks.arithmetic import Add
from hwrt.bricks.normalization import RmsNorm
from hwrt.bricks.paged_attention import PagedAttention, StoreKv
from hwrt.bricks.products import GatedFeedForward, Linear, QkvProjection
from hwrt.bricks.rotary import Rope


@dataclass(frozen=True)
class TransformerLayer:
    """Llama's layer, as a function of bricks whose steps are named `{name}_attn_norm` and so on.

    Each step stays a node of its own, so that a tracer sees it and `profile.slowest(name)` can name it.
    """

    name: str = "layer0"
    eps: float = 1e-5
    pairs: Literal["halves", "neighbours"] = "halves"

    def __call__(self, x: Any, *inputs: Any) -> Any:
        """After `x` come nine weights, `RopeAngles`' two outputs, and the last five inputs of `StoreKv`."""
        attn_norm, query, key, value, output, ffn_norm, gate, up, down, cos, sin, *cache = inputs
        step, norm, rope = self.name, RmsNorm(self.eps), Rope(self.pairs)

        h = norm(x, attn_norm, name=f"{step}_attn_norm")
        q, k, v = QkvProjection()(h, query, key, value, name=f"{step}_qkv")
        q = rope(q, cos, sin, name=f"{step}_rope_q")
        k = rope(k, cos, sin, name=f"{step}_rope_k")
        StoreKv()(k, v, *cache, name=f"{step}_store_kv")
        h = PagedAttention()(q, *cache, name=f"{step}_attention")
        h = Linear()(h, output, name=f"{step}_o_proj")
        x = Add()(x, h, name=f"{step}_attn_residual")

        h = norm(x, ffn_norm, name=f"{step}_ffn_norm")
        h = GatedFeedForward()(h, gate, up, down, name=f"{step}_ffn")
        return Add()(x, h, name=f"{step}_ffn_residual")
