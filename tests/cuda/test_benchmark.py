import runpy

import pytest

from support import ROOT

pytestmark = pytest.mark.cuda


async def test_the_gpu_benchmark_and_its_peer_compute_the_same_model(rt):
    pytest.importorskip("torch", reason="needs PyTorch: run `make oracles`")
    benchmark = runpy.run_path(str(ROOT / "benchmarks/versus_pytorch.py"))
    shape = benchmark["llama"](hidden=64, inner=96, layers=2, heads=4, kv_heads=2, vocabulary=300, tied=False)
    figures = await benchmark["compare"](rt, shape, "cpu", prompt=20, generate=3, rounds=1)
    assert figures["cosine"] > 0.999
    assert min(figures["prefill"] + figures["decode"] + [figures["timed decode"]]) > 0
