"""Graphs of bricks: tracing, expansion, splitting between devices, and memory planning. All pure."""

from hwrt.graph.expansion import expand
from hwrt.graph.graph import Graph, Node, Value
from hwrt.graph.memory_plan import MemoryPlan, plan_memory
from hwrt.graph.tracing import name_of, trace

__all__ = [
    "Graph",
    "MemoryPlan",
    "Node",
    "Value",
    "expand",
    "name_of",
    "plan_memory",
    "trace",
]
