"""Exported models are valid ONNX, and ONNX Runtime computes from them what the bricks' references do."""

from typing import NamedTuple

import numpy as np
import onnx
import pytest

import hwrt
from hwrt import Spec, blocking, bricks
from hwrt.hardware import BLOCK_FORMATS, Accuracy, HardwareCapabilities, widen
from hwrt.onnx import export
from hwrt.testing.cases import CASES, case
from hwrt.testing.checking import _promoted
from support import noise
from support.onnx_files import encoded, encoder, parse, save

onnxruntime = pytest.importorskip("onnxruntime", reason="needs ONNX Runtime: run `make oracles`")
onnxruntime.set_default_logger_severity(4)

INEXPRESSIBLE = {"CausalConv1d", "GatedDeltaRule", "Quantize", "RandomNormal", "RandomUniform", "StoreKv"}
PEER = HardwareCapabilities(
    "ONNX Runtime", accuracy=dict.fromkeys(["Elu", "Sigmoid", "Silu"], Accuracy(0, 3e-6))
)
X = noise(5, 64)


def session_of(model):
    data = model.to_bytes()
    onnx.checker.check_model(data, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    return onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])


def run(model, *inputs):
    return session_of(model).run(None, dict(zip(model.inputs, inputs, strict=True)))


def fits_the_peer(drawn):
    """It lacks most kernels for the widest dtypes, takes no bfloat16 from NumPy, and fails on huge boxes."""
    specs = list(map(Spec.of, drawn.inputs))
    outputs = {x.dtype.name for x in drawn.brick.output_specs(*specs)}
    is_wide = not outputs.union(x.dtype.name for x in specs).isdisjoint({"float64", "uint64"})
    is_wide |= _promoted(drawn) is not drawn
    return not (is_wide or "bfloat16" in outputs or getattr(drawn.brick, "sampling_ratio", 1) == 0)


@pytest.mark.parametrize(
    "numbers",
    [
        range(1),
        pytest.param(range(1, 4), marks=pytest.mark.slow),
        pytest.param(range(4, 40), marks=pytest.mark.exhaustive),
    ],
    ids=["first", "more", "many"],
)
@pytest.mark.parametrize("name", sorted(CASES.keys() - INEXPRESSIBLE))
async def test_a_brick_makes_the_round_trip(module_rt, name, numbers):
    fitting = (drawn for number in range(400) if fits_the_peer(drawn := case(name, number, 0)))
    for number, drawn in zip(range(numbers.stop), fitting, strict=False):
        if number not in numbers:
            continue
        given = [hwrt.convert(x, Spec.of(x).dtype) for x in drawn.inputs]
        # Inputs take turns at being weights, as block formats and bfloat16 always are here.
        fed = [
            at
            for at, x in enumerate(given)
            if Spec.of(x).dtype.block == 1 and x.dtype.name != "bfloat16" and not (at and number % 2)
        ]

        def work(*symbols, brick=drawn.brick, given=given, fed=fed):
            return brick(*(dict(enumerate(given)) | dict(zip(fed, symbols, strict=True))).values())

        inputs = [given[at] for at in fed]
        outputs = run(await export(module_rt, work, *inputs), *inputs)
        assert tuple(map(Spec.of, outputs)) == drawn.brick.output_specs(*map(Spec.of, given)), drawn
        bricks.equiv_scalar().check(PEER.evidence(drawn.brick, given, outputs))


@pytest.mark.parametrize("name", sorted(INEXPRESSIBLE))
async def test_what_onnx_cannot_express_is_refused_by_its_node(module_rt, name):
    drawn = case(name, 0, 0)
    inputs = [await module_rt.put(x) for x in drawn.inputs]
    with pytest.raises(hwrt.UnsupportedError, match=f"cannot export .*here: {name}"):
        await export(module_rt, lambda x: (x * 2, drawn.brick(*inputs, name="here")), X)


async def test_the_widest_dtypes_keep_all_their_bits(module_rt):
    def work(x, n):
        return x * x + 1e-12, n + n, n // np.uint64(3), n.max(), n.sum(), bricks.Where()(n > 5, n, n * n)

    x, n = X.astype(np.float64), np.array([2**64 - 1, 2**63 + 1, 3], np.uint64)
    expected = x * x + 1e-12, n + n, n // 3, n.max(), n.sum(), np.where(n > 5, n, n * n)
    for found, right in zip(run(await export(module_rt, work, x, n), x, n), expected, strict=True):
        np.testing.assert_array_equal(found, right, strict=True)


@pytest.mark.parametrize("name", ["Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"])
async def test_uint64_compares_exactly_with_signed_integers(module_rt, name):
    brick, a, b = getattr(bricks, name)(), np.array([[0], [3], [2**64 - 1]], np.uint64), np.array([-1, 0, 3])
    found = run(await export(module_rt, lambda a, b: (brick(a, b), brick(b, a)), a, b), a, b)
    np.testing.assert_array_equal(found, [brick.ufunc(a, b), brick.ufunc(b, a)])


async def test_symbolic_sizes_are_computed_in_the_model(module_rt):
    def work(x, y):
        rows, width = x.shape
        halves = x[:, : width // 2].reshape(rows * (width // 2))
        return {"joined": bricks.Concatenate()(halves, y) / rows, "mean": x.mean(1)}

    axes = {"x": {0: "rows", -1: "width"}, "y": {0: "extra"}}
    model = await export(module_rt, work, {"x": Spec((4, 6)), "y": Spec((3,))}, dynamic_axes=axes)
    session = session_of(model)
    assert [each.shape for each in session.get_inputs()] == [["rows", "width"], ["extra"]]
    assert model.outputs == ("joined", "mean")
    for rows, width, extra in [(1, 2, 1), (4, 6, 3), (7, 11, 9)]:
        x, y = noise(rows, width), noise(extra)
        joined, mean = session.run(None, {"x": x, "y": y})
        np.testing.assert_allclose(joined, np.concatenate([x[:, : width // 2].ravel(), y]) / rows, 1e-6)
        np.testing.assert_allclose(mean, x.mean(1), atol=1e-6)


async def test_a_size_for_which_the_trace_does_not_hold_fails_the_run(module_rt):
    model = await export(
        module_rt, lambda x: x * 2 if x.shape[0] < 8 else -x, X, dynamic_axes={0: {0: "batch"}}
    )
    np.testing.assert_array_equal(run(model, noise(7, 64))[0], noise(7, 64) * 2)
    with pytest.raises(Exception, match="not exported for this size of batch"):
        run(model, noise(8, 64))
    with pytest.raises(hwrt.UnsupportedError, match="the axis 'batch' cannot be dynamic"):
        await export(
            module_rt, lambda x: sum(x[at] for at in range(len(x))), X, dynamic_axes={0: {0: "batch"}}
        )


@pytest.mark.parametrize(
    "key", [np.s_[-5::-1], np.s_[-5:-9:-2], np.s_[2::-1], np.s_[:-9:-1], np.s_[-5:], np.s_[9:]], ids=str
)
async def test_a_slice_is_right_at_every_size_or_fails(module_rt, key):
    session = session_of(await export(module_rt, lambda x: x[key], Spec((7, 2)), dynamic_axes={0: {0: "n"}}))
    assert session.run(None, {"input_0": noise(7, 2)})
    for x in (noise(rows, 2) for rows in range(12)):
        try:
            found = session.run(None, {"input_0": x})[0]
        except Exception as error:
            assert "not exported for this size" in str(error)
        else:
            np.testing.assert_array_equal(found, x[key], strict=True)


async def test_sizes_of_0_and_1_take_no_other_sizes_branch(module_rt):
    axes = {0: {0: "n"}}
    model = await export(module_rt, lambda x: x.sum() + (1.0 if x.shape[0] else 2.0), X, dynamic_axes=axes)
    with pytest.raises(Exception, match="not exported for this size of n"):
        run(model, X[:0])
    with pytest.raises(hwrt.InvalidInputError, match="'n' is dynamic, so it was traced at a size of 2"):
        await export(module_rt, lambda x: -x if x.shape[0] == 1 else x * 2, X[:1], dynamic_axes=axes)


@pytest.mark.parametrize("axes", [None, {0: {0: "height", 1: "width"}}], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("shape", [(512, 512, 3), (300_000, 2, 3)], ids=str)
async def test_a_long_sum_does_not_stall(module_rt, shape, axes):
    white = np.full(shape, 255.1, np.float32)
    model = await export(module_rt, lambda x: x.mean(axis=(0, 1)), white, dynamic_axes=axes)
    np.testing.assert_allclose(run(model, white)[0], white[0, 0], 2e-5)


async def test_ragged_rows_are_dynamic(module_rt):
    model = await export(module_rt, lambda x: (x.mean(0), x[-1], x * 2), Spec((8, 64), ragged="rows"))
    for found, right in zip(run(model, X[:3]), (X[:3].mean(0), X[2], X[:3] * 2), strict=True):
        np.testing.assert_allclose(found, right, atol=1e-6)


@pytest.mark.parametrize("dtype", BLOCK_FORMATS, ids=str)
async def test_a_block_format_keeps_its_integers_and_scales(module_rt, dtype):
    weight = await module_rt.put(noise(24, 512), dtype=dtype)
    model = await export(module_rt, lambda ids: bricks.Embedding()(ids, weight), np.arange(24))
    assert [x.size for x in model.weights.values() if x.dtype == np.int8] == [24 * 512]
    assert sum(x.nbytes for x in model.weights.values()) <= 24 * 512 * 1.25
    np.testing.assert_array_equal(
        run(model, np.arange(24))[0], widen(await module_rt.get(weight), np.float32)
    )


async def test_a_loaded_file_keeps_its_names_and_axes_and_loads_again(module_rt, tmp_path):
    ids, mask = np.array([[3, 99, 0], [1, 2, 3]]), np.ones((2, 3), np.float32)
    first = await hwrt.onnx.load(module_rt, save(tmp_path, encoder()))
    model = await export(module_rt, first, ids, mask, path=tmp_path / "again.onnx")
    second = await hwrt.onnx.load(module_rt, tmp_path / "again.onnx")
    assert (second.inputs, second.outputs) == (first.inputs, first.outputs)
    ids, mask = ids[:1, :2], mask[:1, :2]
    for pooled in (run(model, ids, mask)[0], (await module_rt.run(second, ids, mask)).output["pooled"]):
        np.testing.assert_allclose(pooled, encoded(ids, mask), atol=1e-4)


class Pair(NamedTuple):
    x: object
    more: object


async def test_outputs_are_named_once_each_even_if_they_are_inputs_or_constants(module_rt):
    model = await export(module_rt, lambda x: Pair(x, [y := -x, y, X]), {"x": X})
    assert model.outputs == ("x_output", "more_0", "more_1", "more_2")
    np.testing.assert_array_equal(run(model, X), [X, -X, -X, X])


async def test_a_graph_is_exported_as_it_is(module_rt):
    model = await export(module_rt, await module_rt.trace(lambda x: bricks.Relu()(x @ X.T), X))
    np.testing.assert_allclose(run(model, X)[0], np.maximum(X @ X.T, 0), atol=1e-4)


def test_a_model_beyond_the_limit_of_a_file_has_its_weights_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr("hwrt.onnx.exported_model.MAX_FILE_BYTES", 10_000)
    first, second, path = noise(64, 64), noise(64, 33), tmp_path / "large.onnx"
    with blocking.Runtime() as rt:
        model = rt.export_onnx(lambda x: x @ first @ second, X, path=path)
    with pytest.raises(hwrt.UnsupportedError, match="must be saved to a path"):
        model.to_bytes()
    assert path.stat().st_size < 2000 < path.with_suffix(".onnx.data").stat().st_size
    found = onnxruntime.InferenceSession(path).run(None, {"input_0": X})[0]
    np.testing.assert_allclose(found, X @ first @ second, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dynamic_axes": {"y": {0: "n"}}}, "names the input 'y', but the work has 0, 1"),
        ({"dynamic_axes": {0: {2: "n"}}}, "has no axis 2"),
        ({"dynamic_axes": {0: [0]}}, "dynamic_axes is a dict such as"),
        ({"dynamic_axes": {0: {0: "n"}, 1: {1: "n"}}}, "the axis 'n' is both 5 and 64"),
        ({"path": "/no/such/folder/model.onnx"}, "cannot write /no/such/folder/model.onnx"),
    ],
)
async def test_bad_arguments(module_rt, options, message):
    with pytest.raises(hwrt.InvalidInputError, match=message):
        await export(module_rt, bricks.Add(), X, X, **options)


async def test_a_staged_program_is_refused(module_rt):
    model = parse("g (float[n] x) => (int64[1, m] y) { y = NonZero(x) }")
    with pytest.raises(hwrt.UnsupportedError, match="runs in parts"):
        await export(module_rt, await hwrt.onnx.load(module_rt, model.SerializeToString()), X[0])
