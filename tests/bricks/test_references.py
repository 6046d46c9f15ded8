"""Each reference against PyTorch. The kernels are then held to the references."""

import numpy as np
import pytest

import hwrt
from hwrt import bricks
from support import noise


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch", reason="needs PyTorch: run `make oracles`")


ORACLES = [
    (bricks.Add(), [(3, 1, 5), (4, 1)], lambda t, a, b: t.add(a, b)),
    (bricks.Multiply(), [(3, 5), ()], lambda t, a, b: t.mul(a, b)),
    (bricks.MatMul(), [(2, 1, 3, 5), (4, 5, 6)], lambda t, a, b: t.matmul(a, b)),
    (bricks.MatMul(), [(5,), (4, 5, 6)], lambda t, a, b: t.matmul(a, b)),
    (bricks.Silu(), [(3, 5)], lambda t, x: t.nn.functional.silu(x)),
    (bricks.Softmax(1), [(3, 4, 5)], lambda t, x: t.softmax(x, 1)),
    (bricks.LogSoftmax(), [(3, 5)], lambda t, x: t.log_softmax(x, -1)),
    (bricks.RmsNorm(0.1), [(3, 5), (5,)], lambda t, x, w: t.nn.functional.rms_norm(x, (5,), w, 0.1)),
    (bricks.Linear(), [(2, 3, 5), (4, 5)], lambda t, x, w: t.nn.functional.linear(x, w)),
    (
        bricks.GatedFeedForward(),
        [(3, 5), (7, 5), (7, 5), (4, 7)],
        lambda t, x, g, u, d: (t.nn.functional.silu(x @ g.T) * (x @ u.T)) @ d.T,
    ),
]


@pytest.mark.parametrize(("brick", "shapes", "oracle"), ORACLES, ids=[repr(case[0]) for case in ORACLES])
def test_a_reference_agrees_with_pytorch(torch, brick, shapes, oracle):
    inputs = [np.asarray(noise(*shape, seed=seed), np.float64) for seed, shape in enumerate(shapes)]
    expected = oracle(torch, *map(torch.from_numpy, inputs)).numpy()
    np.testing.assert_allclose(brick.reference(*inputs), expected, rtol=1e-10, atol=1e-12)
    assert brick.infer(*map(hwrt.Spec.of, inputs)).shape == expected.shape


def test_paged_attention_agrees_with_pytorch(torch):
    q, k, v = (noise(40, heads * 8, seed=seed).astype(np.float64) for seed, heads in enumerate((6, 2, 2)))
    cache = (
        np.zeros((4, 2, 8, 16)),
        np.zeros((4, 2, 16, 8)),
        np.arange(40),
        np.ones(40, int),
        np.array([[0] * 3, [3, 0, 2]]),
    )
    bricks.StoreKv().reference(k, v, *cache)
    by_head = [torch.from_numpy(x).reshape(1, 40, -1, 8).transpose(1, 2) for x in (q, k, v)]
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
    np.testing.assert_allclose(
        bricks.PagedAttention().reference(q, *cache), expected.transpose(1, 2).reshape(40, -1), atol=1e-12
    )


@pytest.mark.parametrize(
    ("pairs", "real", "imaginary"),
    [("halves", np.s_[:4], np.s_[4:]), ("neighbours", np.s_[::2], np.s_[1::2])],
)
def test_rope_multiplies_each_pair_as_a_complex_number(pairs, real, imaginary):
    x, positions, frequencies = noise(5, 3, 8).astype(np.float64), np.arange(5) * 1000, np.logspace(0, -3, 4)
    found = (
        bricks.Rope(pairs)
        .reference(x.reshape(5, 24), *bricks.RopeAngles().reference(positions, frequencies))
        .reshape(x.shape)
    )
    expected = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * positions[:, None, None] * frequencies)
    np.testing.assert_allclose(found[..., real] + 1j * found[..., imaginary], expected)
