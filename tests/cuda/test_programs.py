import threading

import numpy as np
import pytest

import hwrt
from hwrt import Spec, bricks
from hwrt_cuda import executable, staging
from hwrt_cuda.launches import launches_of
from support import eventually, noise, oracle, stand_in, used
from support.bricks import Cube
from support.checkpoints import IDS, KINDS, write_checkpoint
from support.launches import kernels_of

pytestmark = pytest.mark.cuda


async def test_a_gpu_reports_what_it_is_and_how_it_is(rt):
    device = rt.device("cuda")
    has, status = device.capabilities, device.status()
    assert device.hardware_type == "gpu"
    assert min(has.memory_size, has.compute_units, has.bandwidth, has.throughput) > 0
    assert {"tensor-cores-float16", "tensor-cores-q8_0", "tensor-cores-q4_k"} <= has.features, (
        "it stepped down"
    )
    assert 0 < status.memory_usage.free < has.memory_size
    assert 0 < status.temperature < 120


async def test_each_gpu_is_a_device_with_its_own_sensors(driver):
    with driver.changed({"gpus": 2}):
        async with hwrt.Runtime() as rt:
            first, second = (rt.device(f"cuda:{index}").status() for index in range(2))
            assert (first.temperature, first.power_consumption, first.utilization) == (61, 123.5, 0.4)
            usage = first.memory_usage
            assert (usage.free - usage.pooled, second.power_consumption) == (5 << 30, None)
            assert rt.device("cuda").capabilities.bandwidth == 32e9
            result = await rt.run(bricks.Silu(), await rt.put(noise(3), device="cuda:1"))
            assert result.device_id == "cuda:1"


async def test_free_memory_follows_allocations_between_two_readings(driver, monkeypatch):
    monkeypatch.setattr("hwrt_cuda.sensors.INTERVAL_S", 3600)
    async with hwrt.Runtime() as rt:
        before = rt.device("cuda").status().memory_usage.free
        tensor = await rt.zeros([1 << 20], "uint8", device="cuda")
        assert rt.device("cuda").status().memory_usage.free == before - (1 << 20)
        await rt.free(tensor)
        assert rt.device("cuda").status().memory_usage.free == before


@pytest.mark.parametrize(
    ("kind", "weights", "limit"),
    [
        ("plain", None, 1e-4),
        ("odd widths", None, 1e-4),
        ("own head_dim", None, 1e-4),
        ("float16", None, 3e-3),
        ("bfloat16 shards", None, 0.03),
        ("tied", "q8_0", 0.09),
    ],
)
async def test_a_tiny_model_gives_what_simd_and_transformers_give(rt, tmp_path, kind, weights, limit):
    folder = write_checkpoint(tmp_path, **KINDS[kind])
    model, plain = [
        await hwrt.llm.load(rt, folder, device=name, weights=weights) for name in ("cuda", "simd")
    ]
    assert oracle.distance((await model.score(IDS)).logprobs, oracle.recorded()[kind]) <= limit
    answer = await model.generate(oracle.CHAT, max_tokens=12)
    replayed = (await plain.score(answer.prompt_tokens + answer.tokens)).logprobs[-len(answer.tokens) :]
    assert np.abs(np.subtract(answer.logprobs, replayed)).mean() <= limit
    if limit < 0.01:  # Narrower formats may round a near tie the other way.
        assert answer.tokens == (await plain.generate(oracle.CHAT, max_tokens=12)).tokens
    assert (await rt.device("cpu").metrics()).operations_done == 0


@pytest.mark.parametrize("limit", [900_000, 1_500_000, 1_900_000])
async def test_a_model_beyond_the_memory_limit_is_split_between_cuda_and_cpu(tmp_path, limit):
    stand_in.provide_driver()
    folder = write_checkpoint(tmp_path, num_hidden_layers=6)
    async with hwrt.Runtime(hwrt.Config(device={"memory_limit": {"cuda": limit}})) as rt:
        split = await hwrt.llm.load(rt, folder, device=["cuda", "cpu"])
        assert split.placement.devices == ("cuda:0", "cpu:0")
        assert limit / 4 < used(rt, "cuda") <= limit
        whole = await hwrt.llm.load(rt, folder, device="simd")
        found, expected = [(await model.score(IDS)).logprobs for model in (split, whole)]
        np.testing.assert_allclose(found, expected, atol=1e-4)
        found, expected = [await model.generate(oracle.CHAT, max_tokens=8) for model in (split, whole)]
        assert found.tokens == expected.tokens
        assert min([(await rt.device(name).metrics()).operations_done for name in ("cuda", "cpu")]) > 0


async def test_a_token_is_one_graph_launch_with_no_allocation(driver, rt, tmp_path):
    model = await hwrt.llm.load(rt, write_checkpoint(tmp_path, dtype="bfloat16"))
    expected = {
        "cuGraphLaunch": 10,
        "cuMemcpyHtoDAsync": 10,
        "cuMemcpyDtoHAsync": 10,
        "cuEventSynchronize": 10,
        "cuLaunchKernel": 0,
        "cuMemAllocFromPoolAsync": 0,
        "cuMemAlloc": 0,
        "cuMemHostAlloc": 0,
    }
    before = {name: driver[name] for name in expected}
    await model.generate(IDS[:5], max_tokens=10, ignore_eos=True)
    assert {name: driver[name] - before[name] for name in expected} == expected


def feed_forward(x, norm, gate, up, down):
    return bricks.Add()(x, bricks.Linear()(bricks.GatedLinear()(bricks.RmsNorm()(x, norm), gate, up), down))


@pytest.mark.parametrize(
    ("rows", "dtype", "kernels"),
    [
        (1, "bfloat16", ["project_rows_bfloat16"] * 2),
        (1, "q8_0", ["round_rows", "project_rows_q8_0"] * 2),
        (70, "float16", ["round_rows", "narrow_tiles_float16"] * 2),
        (40_000, "float16", ["round_rows", "wide_tiles_float16"] * 2),
    ],
)
def test_norms_activations_and_residuals_are_fused_into_the_products(rows, dtype, kernels):
    specs = [
        Spec((rows, 64)),
        Spec((64,)),
        Spec((96, 64), dtype),
        Spec((96, 64), dtype),
        Spec((64, 96), dtype),
    ]
    assert kernels_of(feed_forward, specs) == kernels


def test_a_bias_costs_no_launch():
    x, weight, bias = Spec((1, 64)), Spec((64, 64), "float16"), Spec((64,))
    for brick, *inputs in (
        (bricks.QkvProjection(), *[weight] * 3, *[bias] * 3),
        (bricks.GatedLinear("gelu_tanh"), weight, weight, bias, bias),
        (bricks.Linear(), weight, bias),
        (bricks.FusedLinear(), weight, bias, x),
    ):
        assert kernels_of(brick, [x, *inputs]) == ["project_rows_float16"]


def test_layers_share_the_work_that_depends_on_their_indices_alone():
    def layers(x, weight, state, indices, stack):
        for _ in range(2):
            x = bricks.CausalConv1d()(x, weight, state, indices, indices)
            x = bricks.GroupedLinear()(bricks.RaggedAttention(2)(x, x, x, indices), stack)
        return x

    specs = Spec((3, 64)), Spec((4, 64)), Spec((5, 3, 64)), Spec((3,), "int32"), Spec((2, 32, 32))
    shared, own = ["sort_by_slot", "find_spans", "choose_all"], ["causal_convolution", "attend_within"]
    assert sorted(kernels_of(layers, specs)) == sorted(shared + 2 * [*own, "project_rows_float32"])


async def test_a_dense_layer_decodes_in_nine_launches(rt, tmp_path, monkeypatch):
    linked = []
    monkeypatch.setattr(
        executable, "launches_of", lambda *each: linked.append(launches_of(*each)) or linked[-1]
    )
    await hwrt.llm.load(rt, write_checkpoint(tmp_path))
    steps = (
        "qkv",
        "rope_q",
        "rope_k",
        "store_kv",
        "attention",
        "attention",
        "o_proj",
        "ffn/GatedLinear",
        "ffn",
    )
    layers = [[node.name for node, _ in launches if node.name.startswith("layer1_")] for launches in linked]
    assert [f"layer1_{step}" for step in steps] in layers


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "q8_0", "q4_0"])
@pytest.mark.parametrize("capacity", [1, 4, 130])
async def test_fused_ragged_programs_agree_with_simd(rt, dtype, capacity):
    shapes = [(160, 288), (160, 288), (288, 160)]
    weights = [
        noise(288) + 1,
        *(hwrt.convert(noise(*shape, seed=i) / 16, dtype) for i, shape in enumerate(shapes)),
    ]

    def function(x):
        normed = bricks.RmsNorm()(x, weights[0])  # It is needed twice, so it cannot be fused away.
        product = bricks.Linear()(normed, weights[1])
        return feed_forward(x, *weights), normed, bricks.Add()(product, product)

    program = await rt.capture(function, Spec((capacity, 288), ragged="rows"))
    rounding = hwrt.DType.of("q8_0" if dtype == "q4_0" else dtype).epsilon  # of the activations
    for rows in {0, 1, capacity // 2, capacity}:
        x = noise(rows, 288) * 3
        found, expected = [(await rt.run(program, x, device=name)).output for name in ("cuda", "simd")]
        for ours, theirs in zip(found, expected, strict=True):
            assert ours.shape == theirs.shape
            np.testing.assert_allclose(ours, theirs, atol=1e-4 + 16 * rounding)


async def test_activations_beyond_float16_do_not_overflow_its_tensor_cores(rt):
    x, weight = noise(20, 64) * 1e7, noise(8, 64).astype(np.float16)
    expected = x @ weight.astype(np.float32).T
    np.testing.assert_allclose(
        (await rt.run(bricks.Linear(), x, weight)).output, expected, atol=2e-3 * abs(expected).max()
    )


async def test_float32_products_are_never_rounded(rt):
    x = np.full((70, 64), 1 + 2**-20, np.float32)
    assert ((await rt.run(bricks.Linear(), x, np.eye(64))).output == x).all()


async def test_what_is_larger_than_the_staging_memory_goes_in_pieces(monkeypatch):
    for module in ("staging", "executable"):
        monkeypatch.setattr(f"hwrt_cuda.{module}.HALF", 4096)
    stand_in.provide_driver()
    x = noise(5 * staging.HALF // 4 + 3)
    async with hwrt.Runtime() as rt:
        assert (await rt.get(await rt.put(x, device="cuda")) == x).all()
        assert ((await rt.run(bricks.Multiply(), x, 2.0, device="cuda")).output == 2 * x).all()


async def test_a_users_brick_runs_between_two_segments_on_the_gpu(rt):
    x = noise(5, 7)
    result = await rt.run(lambda x: bricks.Add()(Cube()(bricks.Add()(x, x)), x), x, fallback=True)
    assert result.devices == ("cuda:0", "simd:0")
    np.testing.assert_allclose(result.output, (2 * x) ** 3 + x, rtol=1e-5)


async def test_dropped_programs_and_tensors_give_their_memory_back(rt):
    program = await rt.capture(lambda x: bricks.Silu()(bricks.MatMul()(x, noise(8, 8))), noise(2, 8))
    kept = await rt.run(program, noise(2, 8), keep=True)
    assert used(rt, "cuda") > 0
    del program, kept
    await eventually(lambda: used(rt, "cuda") == 0)


async def test_a_large_free_gives_the_memory_back_to_the_driver(driver, rt, monkeypatch):
    monkeypatch.setattr("hwrt_cuda.pool.KEPT_BYTES", 1 << 20)
    for size, kept in ((1 << 21, 0), (1 << 10, 1 << 10)):
        await rt.free(await rt.zeros((size,), "uint8"))
        await rt.run(bricks.Silu(), noise(3))
        assert driver["pooled"] == kept


async def test_freed_memory_counts_as_pooled_until_the_limit_needs_it():
    stand_in.provide_driver()
    size = 128 << 20  # A real pool maps memory in chunks of up to 32 MiB.
    async with hwrt.Runtime(hwrt.Config(device={"memory_limit": {"cuda": 2 * size}})) as rt:
        first, second = [await rt.zeros((size,), "uint8", device="cuda") for _ in range(2)]
        await rt.free(first)
        await rt.free(second)
        usage = rt.device("cuda").status().memory_usage
        assert (usage.used, usage.pooled >= 2 * size) == (0, True)
        third = await rt.zeros((size,), "uint8", device="cuda")
        assert rt.device(third.device_id).status().memory_usage.pooled < size


async def test_a_gpu_without_pools_keeps_no_freed_memory(driver):
    with driver.changed({"pools": 0}):
        async with hwrt.Runtime() as rt:
            await rt.free(await rt.zeros((1000,), device="cuda"))
            assert rt.device("cuda").status().memory_usage.pooled == 0


@pytest.mark.parametrize("pools", [1, 0])
async def test_closing_releases_every_handle_and_thread(driver, pools):
    before = driver["live"], driver["contexts"], threading.active_count()
    with driver.changed({"pools": pools}):
        async with hwrt.Runtime() as rt:
            weight = await rt.put(noise(8, 8))
            kept = await rt.run(lambda x: bricks.Silu()(bricks.MatMul()(x, weight)), noise(2, 8), keep=True)
            assert kept.device_id == "cuda:0"
            assert driver["live"] > before[0]
    assert (driver["live"], driver["contexts"], threading.active_count()) == before
