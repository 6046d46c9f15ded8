"""The settings of rotary embedding in a GGUF file."""

from typing import Any

from hwrt import ModelError
from hwrt.llm.architectures.rope import yarn_magnitude
from hwrt.llm.gguf.settings import GgufSettings

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
"""The tensors in which Llama 3 and LongRoPE keep their scaling."""

_YARN = {
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}


def read_rope(file: GgufSettings, head_size: int) -> dict[str, Any]:
    """Return the fields of `RopeSettings`."""
    file.require_among("rope.scaling.type", ("none", "linear", "yarn", "longrope"))
    file.require_among("rope.scaling.yarn_ext_factor", (1,))
    kind, size = file.get("rope.scaling.type", "linear"), file.count("rope.dimension_count", head_size)
    if not 0 < size <= head_size or size % 2:
        raise file.unimplemented("rope.dimension_count")
    factor = file.number("rope.scaling.factor", file.number("rope.scale_linear", 1)) or 1
    if not 0 < factor < float("inf"):
        raise ModelError(f"{file.path}: the factor of rope scaling must be above 0, not {factor}")
    factor, magnitude = 1 if kind == "none" else factor, file.number("rope.scaling.attn_factor", 1)
    original = file.count("rope.scaling.original_context_length", 0) or file.count("context_length")
    divisors, short, long = (file.factors(name, size // 2) for name in ROPE_TENSORS)

    rope = file.optional({"rope.freq_base": "rope_theta"}) | {
        "rope_type": "linear",
        "factor": factor,
        "rotary_size": size,
        "divisors": divisors or (1,),
        "original_max_position_embeddings": original,
    }
    if kind == "yarn":
        rope |= {"rope_type": "yarn", **file.optional(_YARN)}
        # yarn_attn_factor is left unread, as in llama.cpp. The converter writes two unlike settings to it.
        mscale = file.number("rope.scaling.yarn_log_multiplier", 0)
        magnitude *= yarn_magnitude(factor) / yarn_magnitude(factor, mscale)
    elif not divisors and (short or long):
        rope |= {"rope_type": "longrope", "short_factor": short, "long_factor": long, "divisors": (factor,)}
    return rope | {"magnitude": magnitude}
