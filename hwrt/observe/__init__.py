"""Find the step that is wrong, or slow."""

from hwrt.checks.observer import Observer, Step, Timing
from hwrt.observe.benchmarking import BrickBenchmark, benchmark
from hwrt.observe.comparison import TraceComparison, TraceDiff
from hwrt.observe.events import TraceEvent
from hwrt.observe.flips import RouteFlip
from hwrt.observe.parity import parity, trace_model
from hwrt.observe.profiling import BrickTime, Profile, profile
from hwrt.observe.tracer import BrickTracer

__all__ = [
    "BrickBenchmark",
    "BrickTime",
    "BrickTracer",
    "Observer",
    "Profile",
    "RouteFlip",
    "Step",
    "Timing",
    "TraceComparison",
    "TraceDiff",
    "TraceEvent",
    "benchmark",
    "parity",
    "profile",
    "trace_model",
]
