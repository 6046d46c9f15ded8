"""A small routed layer, and what it must record, worked out without hwrt."""

import numpy as np

import hwrt
from hwrt import bricks
from support import noise

EXPERTS, K, WIDTH = 40, 3, 32
ROWS = hwrt.Spec((64, EXPERTS), ragged="rows"), hwrt.Spec((64, WIDTH), ragged="rows")
STACKS = [noise(EXPERTS, WIDTH, WIDTH, seed=seed) / 6 for seed in range(3)]


def layer(logits, x):
    experts, gates = bricks.TopKRouter(K)(logits)
    return bricks.ExpertFeedForward()(x, experts, gates, *STACKS)


def batch(rows, seed=0):
    """Inputs for `layer`."""
    return noise(rows, EXPERTS, seed=seed), noise(rows, WIDTH, seed=seed)


def routes_of(*batches):
    return np.argsort(-np.vstack([logits for logits, _ in batches]), kind="stable")[:, :K]


def counts_of(*batches):
    return np.bincount(routes_of(*batches).ravel(), minlength=EXPERTS) if batches else np.zeros(EXPERTS, int)


def record_of(window):
    """The one record of a window with one layer on one device."""
    ((snapshot,),) = (by_device.values() for by_device in window.records.values())
    return snapshot
