"""Graphs of bricks: tracing, expansion, splitting between devices, and memory planning. All pure."""

from hwrt.graph.expansion import expand, expansions
from hwrt.graph.fingerprints import fingerprint
from hwrt.graph.graph import Graph, Node, Value
from hwrt.graph.memory_plan import MemoryPlan, SymbolicMemoryPlan, plan_memory
from hwrt.graph.reference import run_references
from hwrt.graph.tracing import name_of, trace
from hwrt.values.sizes import Sizes

__all__ = [
    "Graph",
    "MemoryPlan",
    "Node",
    "Sizes",
    "SymbolicMemoryPlan",
    "Value",
    "expand",
    "expansions",
    "fingerprint",
    "name_of",
    "plan_memory",
    "run_references",
    "trace",
]
