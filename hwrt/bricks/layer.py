"""A whole transformer layer."""

from dataclasses import dataclass
from typing import Any, Literal

from hwrt.bricks.arithmetic import Add
from hwrt.bricks.experts import ExpertFeedForward
from hwrt.bricks.gated import GatedFeedForward
from hwrt.bricks.layout import Reshape
from hwrt.bricks.normalization import RmsNorm
from hwrt.bricks.paged_attention import PagedAttention, StoreKv
from hwrt.bricks.projections import Linear, QkvProjection
from hwrt.bricks.rotary import Rope
from hwrt.bricks.routing import TopKRouter


@dataclass(frozen=True)
class TransformerLayer:
    """Llama's layer, as a function of bricks whose steps are named `{name}_attn_norm` and so on.

    Each step stays a node of its own, so that a tracer sees it and `profile.slowest(name)` can name it.
    """

    name: str = "layer0"
    eps: float = 1e-5
    pairs: Literal["halves", "neighbours"] = "halves"
    scale: float | None = None
    """As `PagedAttention` takes it."""
    norms_heads: bool = False
    """Normalise each head of the queries and the keys. Their two weights follow that of the values."""
    router: TopKRouter | None = None
    """Feed forward through experts. The router's weight comes before the last three, which are stacks."""

    def __call__(self, x: Any, *inputs: Any) -> Any:
        """Apply the layer.

        After `x` come nine weights, `RopeAngles`' two outputs, and the last five inputs of `StoreKv`.
        """
        attn_norm, query, key, value, *rest = inputs
        step, norm, rope = self.name, RmsNorm(self.eps), Rope(self.pairs)

        h = norm(x, attn_norm, name=f"{step}_attn_norm")
        q, k, v = QkvProjection()(h, query, key, value, name=f"{step}_qkv")
        if self.norms_heads:
            q_norm, k_norm, *rest = rest
            q, k = self._norm_heads(q, q_norm, f"{step}_q"), self._norm_heads(k, k_norm, f"{step}_k")
        (output, ffn_norm, *ffn, cos, sin), cache = rest[:-5], rest[-5:]
        q = rope(q, cos, sin, name=f"{step}_rope_q")
        k = rope(k, cos, sin, name=f"{step}_rope_k")
        StoreKv()(k, v, *cache, name=f"{step}_store_kv")
        h = PagedAttention(self.scale)(q, *cache, name=f"{step}_attention")
        h = Linear()(h, output, name=f"{step}_o_proj")
        x = Add()(x, h, name=f"{step}_attn_residual")

        h = norm(x, ffn_norm, name=f"{step}_ffn_norm")
        return Add()(x, self._feed_forward(h, *ffn), name=f"{step}_ffn_residual")

    def _norm_heads(self, x: Any, weight: Any, step: str) -> Any:
        width, size = x.shape[1], weight.shape[0]
        heads = Reshape((-1, width // size, size))(x, name=f"{step}_heads")
        heads = RmsNorm(self.eps)(heads, weight, name=f"{step}_norm")
        return Reshape((-1, width))(heads, name=f"{step}_rows")

    def _feed_forward(self, x: Any, *weights: Any) -> Any:
        if self.router is None:
            return GatedFeedForward()(x, *weights, name=f"{self.name}_ffn")
        logits = Linear()(x, weights[0], name=f"{self.name}_router")
        experts, gates = self.router(logits, name=f"{self.name}_route")
        return ExpertFeedForward()(x, experts, gates, *weights[1:], name=f"{self.name}_ffn")
