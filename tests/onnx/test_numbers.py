"""Precision, range and optional parts of ONNX files. The oracles are NumPy and the specification."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import hwrt
from support.onnx_files import normal, one_node, parse, save

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture
def rt(module_rt):
    return module_rt


@pytest.fixture
def run(rt, tmp_path):
    async def run(model, *inputs, device="cpu"):
        program = await hwrt.onnx.load(rt, save(tmp_path, model), device=device)
        first, *others = (await rt.run(program, *inputs)).output.values()
        return (first, *others) if others else first

    return run


def doubles(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


@pytest.mark.parametrize("device", ["cpu", "simd"])
async def test_doubles_keep_their_digits_in_inputs_constants_casts_and_outputs(run, device):
    text = """g (double[n] t, int64[n] i) => (double[n] since, int64[n] back, float[n] log) {
        since = Sub(t, start)
        d = Cast<to = 11>(i)  back = Cast<to = 7>(d)
        tiny = Constant<value = double {1e-100}>()
        m = Max(since, tiny)  l = Log(m)  log = Cast<to = 1>(l) }"""
    model, start, ids = parse(text, start=np.array(1798562757.0)), 1798562757.0, np.array([2**53 - 1, -7])
    for times in (start + np.array([5.25, 0]), [start + 5.25, start]):
        since, back, log = await run(model, times, ids, device=device)
        np.testing.assert_array_equal(since, np.array([5.25, 0]), strict=True)
        np.testing.assert_array_equal(back, ids, strict=True)
        np.testing.assert_allclose(log, np.log([5.25, 1e-100]).astype(np.float32), 1e-6, strict=True)


@pytest.mark.parametrize(
    ("kind", "constants", "attributes"),
    [
        ("Atan", [], {}),
        ("Elu", [], {"alpha": 0.5}),
        ("Conv", [doubles(3, 2, 3, 3), doubles(3)], {"pads": [1, 1, 1, 1]}),
        ("ConvTranspose", [doubles(2, 3, 3, 3)], {"strides": [2, 2]}),
        ("AveragePool", [], {"kernel_shape": [3, 3], "pads": [1, 0, 0, 2]}),
        ("Resize", [None, None, [1, 2, 15, 9]], {"mode": "linear"}),
    ],
)
async def test_operators_that_onnx_runtime_lacks_in_float64_are_as_precise(run, kind, constants, attributes):
    x = doubles(1, 2, 5, 6)
    model = one_node(kind, [x], constants, **attributes)
    (expected,) = ReferenceEvaluator(model).run(None, {"x0": x})
    np.testing.assert_allclose(await run(model, x), expected, 1e-13, 1e-13, strict=True)


async def test_a_float32_model_stays_in_float32(rt, tmp_path):
    text = "g (float[n] x, int64[n] i) => (float[n] y) { a = Pow(x, two) b = Pow(a, i) y = Softsign(b) }"
    program = await hwrt.onnx.load(rt, save(tmp_path, parse(text, two=np.array(2))))
    given = np.array([0.5, 3.0]), np.array([1, 2])
    found = (await rt.run(program, *given)).output["y"]
    np.testing.assert_allclose(found, np.float32([0.2, 81 / 82]), 1e-6, strict=True)
    profile = await hwrt.observe.profile(rt, program, *given, runs=1)
    assert [step.brick for step in profile.steps] == ["Cast", "ElementwiseChain"]


@pytest.mark.parametrize(
    ("declared", "fits", "beyond"),
    [
        ("int32", np.int64([-(2**31)]), np.int64([3_000_000_000])),
        ("int32", np.uint32([7]), np.uint32([2**31])),
        ("int64", np.uint64([2**63 - 1]), np.uint64([2**63])),
        ("uint8", np.int64([255]), np.int8([-1])),
        ("uint64", [2**64 - 1], [-1]),
        ("float16", np.float32([-np.inf]), np.float32([1e5])),
        ("float32", np.float64([0.5]), np.float64([1e39])),
    ],
)
async def test_an_input_is_narrowed_only_if_its_values_fit(run, declared, fits, beyond):
    model = one_node("Identity", [np.zeros(1, declared)])
    np.testing.assert_array_equal(await run(model, fits), np.array(fits, declared), strict=True)
    with pytest.raises(hwrt.InvalidInputError, match=f"does not fit {declared}"):
        await run(model, beyond)


@pytest.mark.parametrize(
    ("held", "declared"), [("int64", "int32"), ("float64", "float32"), ("float32", "int64")]
)
async def test_an_output_that_is_declared_narrower_than_it_is_is_refused(run, held, declared):
    x = np.ones(1, held)
    with pytest.raises(hwrt.InvalidInputError, match=f"'y' is {held}, but the file declares y: {declared}"):
        await run(one_node("Neg", [x], outputs=[declared]), x)


async def test_a_cast_that_onnx_leaves_undefined_does_not_stop_a_model(run):
    x = np.float32([-np.inf, np.nan, 3e9, -2.7])
    found = await run(one_node("Cast", [x], to=TensorProto.INT32, outputs=["int32"]), x)
    assert found.tolist() == [-(2**31), 0, 2**31 - 1, -2]


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
async def test_the_mean_of_integers_is_right_where_their_sum_overflows(run, dtype):
    most = np.iinfo(dtype).max
    x = np.array([[most, most - 1, most - 5]], dtype)
    assert (await run(one_node("ReduceMean", [x], [[1]]), x)).item() == most - 2


@pytest.mark.parametrize("opset", [11, 15])
async def test_outputs_with_no_name_do_not_make_a_batch_norm_train(run, opset):
    x, one, zero = normal(2, 1, 3) + 5, np.ones(1, np.float32), np.zeros(1, np.float32)
    model = one_node("BatchNormalization", [x], [one, zero, zero, one], opset=opset)
    model.graph.node[0].output.extend(["", ""])
    np.testing.assert_allclose(await run(model, x), x, 1e-4)


async def test_a_norm_is_computed_in_the_stash_type_that_it_asks_for(run):
    x = np.float32([[1e7, 1e7 + 1, 1e7 + 3]])
    model = one_node("LayerNormalization", [x], [np.ones(3, np.float32)], stash_type=TensorProto.DOUBLE)
    wide = x.astype(float)
    expected = ((wide - wide.mean()) / np.sqrt(wide.var() + 1e-5)).astype(np.float32)
    np.testing.assert_allclose(await run(model, x), expected, 1e-6, strict=True)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (
            one_node("GRU", [normal(1, 1, 2)], [normal(1, 6, 2), normal(1, 6, 2)], hidden_size=3),
            "hidden_size is 3",
        ),
        (
            one_node("Attention", [normal(1, 1, 2)], [*normal(2, 1, 1, 2), None, normal(1, 1, 1, 2)], 23),
            "past_value",
        ),
    ],
    ids=["GRU", "Attention"],
)
async def test_a_part_of_a_node_that_cannot_be_obeyed_is_refused(run, model, message):
    with pytest.raises(hwrt.InvalidInputError, match=message):
        await run(model, normal(1, 1, 2))


@pytest.mark.parametrize("softcap", [0.0, 2.0])
@pytest.mark.parametrize("by", ["mask", "lengths"])
async def test_attention_ignores_the_masked_part_of_a_cache_and_shows_a_nan_that_it_sees(run, by, softcap):
    q, (k, v) = normal(1, 4, 3, 8), normal(2, 1, 2, 6, 8)
    masks = [np.arange(6) < 4] if by == "mask" else [None, None, None, [4]]
    model = one_node("Attention", [q, k, v], masks, 24, softcap=softcap)
    unmasked = one_node("Attention", [q, k, v], opset=24, softcap=softcap)
    (expected,) = ReferenceEvaluator(unmasked).run(None, {"x0": q, "x1": k[:, :, :4], "x2": v[:, :, :4]})
    k[:, :, 4:], v[:, :, 4:] = np.nan, np.inf
    q[0, 0, 0, 0] = expected[0, 0, 0] = np.nan
    np.testing.assert_allclose(await run(model, q, k, v), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "constants", "attributes"),
    [
        ("ConvTranspose", [np.ones((1, 1, 3, 3), np.float32)], {"strides": [2, 2]}),
        ("ConvTranspose", [np.ones((1, 1, 2, 2), np.float32)], {"strides": [3, 1], "dilations": [2, 3]}),
        ("Resize", [None, None, [1, 1, 4, 4]], {"mode": "linear", "antialias": 1}),
        ("GridSample", [np.float32([[[[-1.5, -1.5], [-0.9, -0.9], [0, 0], [-3, 0]]]])], {}),
    ],
)
async def test_a_missing_pixel_reaches_only_the_outputs_that_read_it(run, kind, constants, attributes):
    x = np.zeros((1, 1, 12, 12), np.float32)
    x[..., 0, 0] = x[..., 8, 2] = 1
    model = one_node(kind, [x], constants, 20, **attributes)
    reads_it = ReferenceEvaluator(model).run(None, {"x0": x})[0] != 0
    assert reads_it.any() and not reads_it.all()
    np.testing.assert_array_equal(np.isnan(await run(model, np.where(x, np.float32(np.nan), x))), reads_it)
