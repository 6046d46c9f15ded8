"""The random operators: their distributions, their seeds, and new noise in each run."""

import numpy as np
import pytest

import hwrt
from support.onnx_files import one_node, parse

COUNT = 40_000
TWO_DRAWS = (
    "g (float[n] x) => (float[n] a, float[n] b) { a = RandomNormalLike%s(x)  b = RandomNormalLike%s(x) }"
)
X = np.zeros(50, np.float32)


async def runs(rt, model, *inputs, count=1, device="cpu", seed=None):
    program = await hwrt.onnx.load(rt, model.SerializeToString(), seed=seed)
    results = [await rt.run(program, *inputs, device=device) for _ in range(count)]
    return np.array([list(result.output.values()) for result in results])


def all_differ(x):
    rows = x.reshape(-1, x.shape[-1])
    return len(np.unique(rows, axis=0)) == len(rows)


async def test_without_a_seed_each_node_run_and_load_has_its_own_noise(rt):
    model = parse(TWO_DRAWS % ("", ""))
    assert all_differ(np.array([await runs(rt, model, X, count=3) for _ in range(2)]))


async def test_a_seed_repeats_the_series_of_runs_on_any_device(rt):
    model = parse(TWO_DRAWS % ("", ""))
    first, again, other = [await runs(rt, model, X, count=3, seed=seed) for seed in (7, 7, 8)]
    assert all_differ(np.array([first, other]))
    np.testing.assert_array_equal(again, first)
    np.testing.assert_allclose(await runs(rt, model, X, count=3, seed=7, device="simd"), first, atol=1e-5)


async def test_warming_does_not_change_what_a_seed_gives(rt):
    model = parse(TWO_DRAWS % ("", ""))
    program = await hwrt.onnx.load(rt, model.SerializeToString(), seed=7, device="cpu")
    await program.warm(hwrt.Spec.of(X))
    np.testing.assert_array_equal(
        (await rt.run(program, X)).output["a"], (await runs(rt, model, X, seed=7))[0, 0]
    )


async def test_a_nodes_own_seed_repeats_its_series_whatever_the_programs_is(rt):
    model = parse(TWO_DRAWS % ("<seed = 3.0>", ""))
    first, again = [await runs(rt, model, X, count=3, seed=seed) for seed in (None, 1)]
    np.testing.assert_array_equal(again[:, 0], first[:, 0])
    assert all_differ(np.array([first[:, 0], first[:, 1], again[:, 1]]))


async def test_a_model_with_no_inputs_is_not_folded_to_one_draw(rt):
    assert all_differ(
        await runs(rt, parse("g () => (float[9] y) { y = RandomUniform<shape = [9]>() }"), count=4)
    )


@pytest.mark.parametrize("is_computed", [False, True])
async def test_each_round_of_a_loop_has_its_own_noise(rt, is_computed):
    text = f"""g ({"int64 rounds" * is_computed}) => (float[n, 9] y) {{
        y = Loop(rounds, "") <body = b (int64 at, bool c) => (bool d, float[9] r) {{
            d = Identity(c)  r = RandomNormal<shape = [9]>()
        }}>
    }}"""
    model = parse(text) if is_computed else parse(text, rounds=np.array(3))
    found = await runs(rt, model, *[np.array(3)] * is_computed, count=2)
    assert found.shape == (2, 1, 3, 9) and all_differ(found)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
async def test_normal_and_uniform_draws_have_their_distributions(rt, dtype):
    x = np.zeros(COUNT, dtype)
    [[normal]] = await runs(rt, one_node("RandomNormalLike", [x], mean=1.0, scale=2.0), x, seed=0)
    [[uniform]] = await runs(rt, one_node("RandomUniformLike", [x], low=-1.0, high=3.0), x, seed=0)
    assert normal.dtype == uniform.dtype == dtype and uniform.min() >= -1 and uniform.max() < 3
    shares = [(normal < 1 + 2 * deviations).mean() for deviations in range(-2, 3)]
    np.testing.assert_allclose(shares, [0.0228, 0.1587, 0.5, 0.8413, 0.9772], atol=0.01)
    np.testing.assert_allclose([(uniform < at).mean() for at in range(3)], [0.25, 0.5, 0.75], atol=0.01)


async def test_discrete_draws_have_their_chances(rt):
    chances = np.float32([[0, 0.1, 0.9], [0.5, 0.5, 0]])
    with np.errstate(divide="ignore"):
        logits, many = np.log(chances) + 3, np.tile(np.float32([0, 0.3, 1]), (COUNT, 1))
    model = one_node("Multinomial", [logits], outputs=["int32"], sample_size=COUNT)
    [[classes]] = await runs(rt, model, logits, seed=0)
    shares = np.array([np.bincount(row, minlength=3) for row in classes]) / COUNT
    np.testing.assert_allclose(shares, chances, rtol=0.05)
    [[flips]] = await runs(rt, one_node("Bernoulli", [many]), many, seed=0)
    np.testing.assert_allclose(flips.mean(0, float), many[0], rtol=0.03)


async def test_dropout_drops_only_in_training(rt):
    x = np.ones(COUNT, np.float32)
    model = one_node("Dropout", [x, np.float32(0), np.array(True)])
    [[trained]], [[served]] = [
        await runs(rt, model, x, np.float32(0.2), np.array(t), seed=0) for t in (True, False)
    ]
    assert set(trained.tolist()) == {0, 1.25} and abs((trained == 0).mean() - 0.2) < 0.01
    np.testing.assert_array_equal(served, x)
