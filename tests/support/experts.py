"""Tiny mixtures of experts in an expert cache, and what they must give: the bits of the resident model."""

import os
import re
import threading
from collections import Counter
from pathlib import Path

import pytest

import hwrt
from support.checkpoints import GRANITE, IDS, write_checkpoint
from support.generations import alone

LAYERS, EXPERTS, K = 3, 8, GRANITE["num_experts_per_tok"]
EXPERT_BYTES = 3 * 64 * 96 * 4
"""One expert of `write_mixture`."""


def write_mixture(folder, **settings):
    return write_checkpoint(folder, **GRANITE | {"num_hidden_layers": LAYERS} | settings)


def limited(size, **settings):
    return hwrt.Runtime(hwrt.Config.load(device={"memory_limit": {"cpu": size}}, **settings))


async def load_tiered(rt, path, slots=2 * LAYERS, **options):
    """Load what `write_mixture` wrote, with room for so many experts."""
    model = await hwrt.llm.load(
        rt, path, **{"device": "cpu", "expert_memory": slots * EXPERT_BYTES} | options
    )
    assert model.activity().experts.slots == slots
    return model


async def least_expert_memory(rt, path, **options):
    with pytest.raises(hwrt.OutOfMemoryError) as caught:
        await hwrt.llm.place(rt, path, expert_memory=1, **options)
    return figure(r"Set it to (\d+)", caught.value)


def figure(pattern, error):
    return int(re.search(pattern, str(error))[1].replace(",", ""))


async def answer(model):
    return await alone(model, IDS[:40], 6)


def watch_reads(monkeypatch):
    """A counter of the reads of each layer's experts into slots."""
    from hwrt.memory.expert_source import FileSource

    reads, fill, lock = Counter(), FileSource.fill, threading.Lock()

    def watched(source, layer, expert, slots):
        with lock:
            reads[layer, expert] += 1
        return fill(source, layer, expert, slots)

    monkeypatch.setattr(FileSource, "fill", watched)
    return reads


def leftovers(folder):
    """The threads that read or pack experts, and this process's open files in a folder."""
    threads = [each.name for each in threading.enumerate() if each.name.startswith(("hwrt exp", "hwrt pack"))]
    links = (os.path.realpath(each) for each in Path("/proc/self/fd").iterdir())
    return threads + [link for link in links if link.startswith(str(folder))]


def is_healthy(rt):
    return rt.health()["cpu:0"].state == "healthy"
