"""Graphs of bricks: tracing, expansion, splitting between devices, and memory planning. All pure."""

from hwrt.graph.graph import Graph, Node, Value
from hwrt.graph.memory_plan import MemoryPlan, plan_memory

__all__ = ["Graph", "MemoryPlan", "Node", "Value", "plan_memory"]
