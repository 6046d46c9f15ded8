"""A whole transformer layer, for callers that hold its weights in a list."""

from dataclasses import dataclass
from typing import Any, Literal

from hwrt.bricks.layers import (
    PagedCache,
    Rotation,
    Weights,
    attention,
    experts,
    gated_mlp,
    residual,
    rms_norm,
    route,
)
from hwrt.bricks.routing import TopKRouter
from hwrt.values.errors import require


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
        names = self._weight_names()
        require(len(inputs) == len(names) + 7, f"it takes {len(names) + 8} inputs, not {len(inputs) + 1}")
        w = Weights.of({f"{name}.weight": each for name, each in zip(names, inputs, strict=False)})
        w, (cos, sin), cache = w.labelled(self.name), inputs[-7:-5], PagedCache(*inputs[-5:])

        h = rms_norm(x, w.attn_norm, self.eps, "attn_norm")
        h = attention(h, w, cache, Rotation(cos, sin, self.pairs), scale=self.scale, eps=self.eps)
        x = residual(x, h, w, "attn_residual")

        h = rms_norm(x, w.ffn_norm, self.eps, "ffn_norm")
        h = experts(h, w.mlp, route(h, w.mlp, self.router)) if self.router else gated_mlp(h, w.mlp)
        return residual(x, h, w, "ffn_residual")

    def _weight_names(self) -> list[str]:
        head_norms = ["q_norm", "k_norm"] if self.norms_heads else []
        router, mlp = (["mlp.router"], "mlp.experts") if self.router else ([], "mlp")
        gated = [f"{mlp}.{part}_proj" for part in ("gate", "up", "down")]
        return ["attn_norm", "q_proj", "k_proj", "v_proj", *head_norms, "o_proj", "ffn_norm", *router, *gated]
