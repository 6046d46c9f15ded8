"""Files with ONNX Runtime's fused operators agree with it, at sizes that their exporter did not see."""

import runpy
import warnings

import numpy as np
import onnx
import pytest

from support import ROOT, oracle
from support.onnx_files import normal, parse
from support.onnx_peer import assert_agrees, assert_close, count_traces, load, session_of

pytestmark = pytest.mark.slow

export = runpy.run_path(str(ROOT / "benchmarks/make_onnx.py"))["export"]


def texts(rows, tokens):
    mask = np.int64(np.arange(tokens) < tokens - np.arange(rows)[:, None])
    return {"input_ids": np.random.default_rng(rows).integers(3, 100, mask.shape), "attention_mask": mask}


@pytest.mark.parametrize(
    ("name", "kind", "fused"),
    [
        ("bert", "bert", {"EmbedLayerNormalization", "Attention", "SkipLayerNormalization", "BiasGelu"}),
        ("gpt2", "gpt2", {"SkipLayerNormalization", "FastGelu"}),
        ("llama", "gpt2", {"SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization"}),
    ],
)
async def test_what_the_transformer_optimiser_writes_agrees(rt, tmp_path, name, kind, fused):
    pytest.importorskip("onnxruntime", reason="needs ONNX Runtime: run `make oracles`")
    oracle.import_transformers()
    import torch

    from support import torch_modules

    path, example = tmp_path / "model.onnx", {key: torch.from_numpy(x) for key, x in texts(2, 7).items()}
    export(torch_modules.make(name, "eager"), path, example, {0: "b", 1: "t"}, "last_hidden_state", False, 17)
    with warnings.catch_warnings(action="ignore"):
        from onnxruntime.transformers.optimizer import optimize_model

        optimize_model(str(path), kind, 4, 32, opt_level=0).save_model_to_file(str(path))
    assert fused <= {node.op_type for node in onnx.load(path).graph.node}
    await assert_agrees(rt, path, [texts(3, 12), texts(2, 5), texts(4, 9), texts(1, 1)], tolerance=1e-4)


DECODER = """
g (int64[b, t] ids, int64[b, total] mask, int64[b, t] places,
   float[b, 2, p, 16] keys, float[b, 2, p, 16] values)
=> (float[b, t, 100] logits, float[b, 2, total, 16] new_keys, float[b, 2, total, 16] new_values) {
    counts = ReduceSum(mask, ones)  lasts = Sub(counts, ones)  seqlens = Cast<to = 6>(lasts)
    shape = Shape(mask)  length = Gather(shape, one)  total = Cast<to = 6>(length)
    x = Gather(words, ids)
    h = SimplifiedLayerNormalization<epsilon = 1e-5>(x, scale)
    q = MatMul(h, wq)  k = MatMul(h, wk)  v = MatMul(h, wv)
    %s
    o = MatMul(attended, wq)
    n, "", "", summed = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 1e-5>(x, o, scale)
    gate = MatMul(n, wq)  opened = Sigmoid(gate)  active = Mul(gate, opened)  down = MatMul(active, wq)
    last = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 1e-5>(summed, down, scale)
    head = Transpose(words)  logits = MatMul(last, head)
}"""
ATTENTION = (
    "attended, new_keys, new_values = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2"
)
ROTATIONS = {
    "inside": f"{ATTENTION}, do_rotary = 1>(q, k, v, keys, values, seqlens, total, cos, sin)",
    "before": f"""
        rq = com.microsoft.RotaryEmbedding(q, places, cos, sin)
        rk = com.microsoft.RotaryEmbedding(k, places, cos, sin)
        {ATTENTION}>(rq, rk, v, keys, values, seqlens, total)""",
}


@pytest.mark.parametrize("rotation", ROTATIONS)
async def test_a_llama_with_grouped_queries_decodes_with_its_own_past(rt, monkeypatch, rotation):
    """The nodes are those that ONNX Runtime's model builder writes for such a model."""
    weights = {"wq": normal(64, 64) / 8, "wk": normal(64, 32) / 8, "wv": normal(64, 32)[::-1] / 8}
    weights |= {"words": normal(100, 64), "scale": normal(64), "ones": np.array([1]), "one": np.array(1)}
    weights |= {"cos": np.cos(normal(40, 8)), "sin": np.sin(normal(40, 8))}
    model = parse(DECODER % ROTATIONS[rotation], 21, ', "com.microsoft": 1', **weights)
    session, program, traces = session_of(model), await load(rt, model), count_traces(monkeypatch)
    ids, keys, values = texts(1, 6)["input_ids"], normal(1, 2, 0, 16), normal(1, 2, 0, 16)
    for _ in range(20):
        places = keys.shape[2] + np.arange(ids.size)[None]
        mask = np.ones((1, places.max() + 1), np.int64)
        call = {"ids": ids, "mask": mask, "places": places, "keys": keys, "values": values}
        output = (await rt.run(program, call, device="cpu")).output
        assert_close(output, session.run(None, call), 1e-4)
        logits, keys, values = output.values()
        ids = logits[:, -1:].argmax(2)
    assert len(traces) <= 3
