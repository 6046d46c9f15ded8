"""DeepSeek's multi-head latent attention."""

from typing import Any

from hwrt.bricks.layers.attention import PagedCache, Rotation
from hwrt.bricks.layers.basic import linear, rms_norm
from hwrt.bricks.layers.weights import Weights
from hwrt.bricks.layout import Concatenate
from hwrt.bricks.naming import scope
from hwrt.bricks.paged_attention import PagedAttention
from hwrt.bricks.projections import GroupedLinear


def latent_attention(
    x: Any, w: Weights, cache: PagedCache, rope: Rotation, *, scale: float, eps: float
) -> Any:
    """Attend to one compressed vector for each token, from which every head's key and value follow.

    The keys and values are never formed. `k_b_proj` takes each head's query into the compressed space
    instead, and `v_b_proj` takes each head's result out of it, so the cache has a single KV head.

    The queries come from `x`, or from its compression by `q_a_proj`. `q_proj` gives the part of each that
    meets the compressed vector, and `q_rope_proj` the part that meets the rotated key of `k_rope_proj`.
    """
    heads, rank, _ = w.k_b_proj.weight.shape
    source = (
        rms_norm(linear(x, w.q_a_proj, "q_a"), w.q_a_layernorm, eps, "q_a_norm") if "q_a_proj" in w else x
    )
    q_latent = GroupedLinear()(linear(source, w.q_proj, "q"), w.k_b_proj.weight, name=w.step("q_latent"))
    q_rope = rope.apply(linear(source, w.q_rope_proj, "q_rope"), w.step("rope_q"))
    latent = rms_norm(linear(x, w.kv_a_proj, "kv_a"), w.kv_a_layernorm, eps, "kv_a_norm")
    k_rope = rope.apply(linear(x, w.k_rope_proj, "k_rope"), w.step("rope_k"))
    with scope(w.step("join")):
        size = k_rope.shape[1]
        q = Concatenate(-1)(q_latent.reshape(-1, heads, rank), q_rope.reshape(-1, heads, size))
        q, k = q.reshape(-1, heads * (rank + size)), Concatenate(-1)(latent, k_rope)
    h = cache.attend(q, k, latent, w, PagedAttention(scale))
    return linear(GroupedLinear()(h, w.v_b_proj.weight, name=w.step("v_heads")), w.o_proj, "o_proj")
