"""What `hwrt run` and `hwrt bench` report of a model's experts."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hwrt.llm import Model

_OF_TRAFFIC = ("hit_rate", "bytes_read_per_token", "bytes_read", "stalled_s")
_OF_CACHE = ("memory", "total_bytes", "slots", "slow_tier", "policy")


def as_json(model: "Model", has_decoded: bool) -> dict[str, Any] | None:
    """Return the figures of decode, and those of `prefill` beside them. A dense model has none."""
    if not model.experts:
        return None
    activity = model.activity()
    if (cache := activity.experts) is None:
        return {
            **_without_misses(has_passed=has_decoded),
            "prefill": _without_misses(has_passed=activity.steps > 0),
            **dict.fromkeys(_OF_CACHE),
        }
    return {
        **_fields(cache.decode, _OF_TRAFFIC),
        "prefill": _fields(cache.prefill, _OF_TRAFFIC),
        **_fields(cache, _OF_CACHE),
    }


def as_text(model: "Model") -> str | None:
    """Return the figures of decode, if the model has an expert cache and has decoded."""
    cache = model.activity().experts
    if cache is None or cache.decode.bytes_read_per_token is None or cache.decode.hit_rate is None:
        return None
    read = f"{cache.decode.bytes_read_per_token / 1e6:,.1f} MB a token from {cache.slow_tier}"
    return f"{cache.decode.hit_rate:.1%} expert hit rate, {read}"


def _fields(source: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}


def _without_misses(has_passed: bool) -> dict[str, Any]:
    rates = (1.0, 0.0) if has_passed else (None, None)
    return dict(zip(_OF_TRAFFIC, (*rates, 0, 0.0), strict=True))
