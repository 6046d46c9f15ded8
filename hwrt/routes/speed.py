"""Predict how fast a model decodes on `cpu` when the experts that miss are read from a disk."""

import math
from numbers import Real

from hwrt.bricks import require
from hwrt.routes.residency import Residency
from hwrt.routes.window import RouteWindow

BANDWIDTH_SHARE = 0.6
"""How much of the measured memory bandwidth a mixture of experts reaches in decode.

Its matrices are small and quantised, and between them come steps that read no weights.
"""


def predict_speed(
    window: RouteWindow, residency: Residency | None, *, bandwidth: float, disk_rate: float
) -> float:
    """Return the tokens a second of one sequence, given a result of `replay`, or None for all experts.

    A token takes the time to read its weights from memory, plus that to read its misses from the disk. The
    rates are bytes a second: `bandwidth` from `rt.limits("cpu")`, and `disk_rate` from `measure_disk_rate`.
    A window without `dense_bytes` counts only its experts, and so predicts too much.
    """
    for name, rate in (("bandwidth", bandwidth), ("disk_rate", disk_rate)):
        require(isinstance(rate, Real) and rate > 0, f"{name} must be bytes a second, above 0, not {rate!r}")
    routers = window.routers.values()
    weights = (window.dense_bytes or 0) + sum(each.k * each.expert_bytes for each in routers)
    seconds = weights / (BANDWIDTH_SHARE * bandwidth)
    # A replay starts empty, but a model with room for all its experts loads them before the first token.
    if residency is not None and any(residency.slots < each.experts for each in routers):
        seconds += residency.bytes_per_token / disk_rate
    return 1 / seconds if seconds else math.inf
