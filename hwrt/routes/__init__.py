"""Which experts a model uses, and how many of them must stay in fast memory."""

from hwrt.routes.disk_rate import measure_disk_rate
from hwrt.routes.errors import (
    AlreadyArmedError,
    ArmError,
    CaptureInProgressError,
    DeviceMismatchError,
    EpochExhaustedError,
    RecordAllocationError,
    RouteError,
    StaleCaptureError,
    TopKMismatchError,
    TopKRangeError,
    ZeroExpertsError,
)
from hwrt.routes.live import LivePolicy, live_policy_class, warm_routes
from hwrt.routes.operation import RouteTelemetry
from hwrt.routes.policies import DEFAULT_POLICY, POLICIES, Lfu, Lrfu, Lru, Optimum, Pinned, Policy
from hwrt.routes.recorder import RouteRecorder, labelled, record
from hwrt.routes.residency import Residency, replay
from hwrt.routes.snapshot import HotSet, Reason, RouteSnapshot, WholeBank, consume_and_validate
from hwrt.routes.speed import predict_speed
from hwrt.routes.window import Balance, RouteTrace, RouteWindow
from hwrt.values.route_record import cpu_bitmap

__all__ = [
    "DEFAULT_POLICY",
    "POLICIES",
    "AlreadyArmedError",
    "ArmError",
    "Balance",
    "CaptureInProgressError",
    "DeviceMismatchError",
    "EpochExhaustedError",
    "HotSet",
    "Lfu",
    "LivePolicy",
    "Lrfu",
    "Lru",
    "Optimum",
    "Pinned",
    "Policy",
    "Reason",
    "RecordAllocationError",
    "Residency",
    "RouteError",
    "RouteRecorder",
    "RouteSnapshot",
    "RouteTelemetry",
    "RouteTrace",
    "RouteWindow",
    "StaleCaptureError",
    "TopKMismatchError",
    "TopKRangeError",
    "WholeBank",
    "ZeroExpertsError",
    "consume_and_validate",
    "cpu_bitmap",
    "labelled",
    "live_policy_class",
    "measure_disk_rate",
    "predict_speed",
    "record",
    "replay",
    "warm_routes",
]
