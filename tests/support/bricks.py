"""Bricks as a user would write them."""

import threading
from dataclasses import dataclass, field

import hwrt
from hwrt import bricks


@dataclass(frozen=True)
class Cube(hwrt.Brick):
    def infer(self, x):
        return x

    def reference(self, x):
        return x**3


@dataclass(frozen=True)
class MultiplyAdd(hwrt.Brick):
    """Fused: no backend has a kernel for it, but it expands."""

    def infer(self, a, b, c):
        return a

    def reference(self, a, b, c):
        return a * b + c

    def expand(self, a, b, c):
        return bricks.Add()(bricks.Multiply()(a, b), c)


@dataclass(frozen=True)
class Increment(hwrt.Brick):
    writes = (0,)

    def infer(self, counter):
        return ()

    def reference(self, counter):
        counter += 1


@dataclass(frozen=True)
class Gate(hwrt.Brick):
    """Holds its device until the test opens it, and only then reads its input."""

    __module__ = "hwrt.stand_in"  # It stands for a slow kernel. A user's own reference would step aside.

    entered: threading.Event = field(default_factory=threading.Event)
    opened: threading.Event = field(default_factory=threading.Event)

    def infer(self, x):
        return x

    def reference(self, x):
        self.entered.set()
        assert self.opened.wait(20)
        return x.copy()
