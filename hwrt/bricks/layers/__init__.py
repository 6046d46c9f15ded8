"""The layers of language models, as plain functions of bricks over weights that are found by name."""

from hwrt.bricks.layers.attention import NoCache, PagedCache, Rotation, attention
from hwrt.bricks.layers.basic import linear, norm_heads, residual, rms_norm
from hwrt.bricks.layers.feed_forward import experts, gated_mlp, route, route_by_scores
from hwrt.bricks.layers.latent_attention import latent_attention
from hwrt.bricks.layers.recurrent import RecurrentCache, gated_delta_net, short_convolution
from hwrt.bricks.layers.weights import Weights

__all__ = [
    "NoCache",
    "PagedCache",
    "RecurrentCache",
    "Rotation",
    "Weights",
    "attention",
    "experts",
    "gated_delta_net",
    "gated_mlp",
    "latent_attention",
    "linear",
    "norm_heads",
    "residual",
    "rms_norm",
    "route",
    "route_by_scores",
    "short_convolution",
]
