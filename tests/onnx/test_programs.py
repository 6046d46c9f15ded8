"""A loaded model is a program like any other, with the file's names and dynamic axes."""

import gc
import subprocess
import sys
import threading

import anyio
import numpy as np
import pytest

import hwrt
from hwrt.onnx.model import Model
from support.onnx_files import encoded, encoder, normal, one_node, parse, save

IDS, MASK = np.array([[3, 99, 0], [7, -1, 5]]), np.array([[1, 1, 0], [1, 1, 1]], np.float32)


@pytest.fixture
def path(tmp_path):
    return save(tmp_path, encoder())


@pytest.fixture
async def program(rt, path):
    return await hwrt.onnx.load(rt, path)


async def test_it_lists_its_inputs_and_outputs_as_the_file_does(program):
    assert isinstance(program, hwrt.Program) and program.name == "model.onnx"
    assert [str(port) for port in (*program.inputs, *program.outputs)] == [
        "ids: int64[batch, tokens]",
        "mask: float32[batch, tokens]",
        "pooled: float32[batch, 80]",
        "length: int64[]",
    ]


@pytest.mark.parametrize("device", ["cpu", "simd"])
async def test_it_runs_by_name_or_in_order_at_any_size(rt, program, device):
    for rows, tokens in ((2, 3), (1, 1), (0, 2), (2, 3)):
        ids, mask = IDS[:rows, :tokens], MASK[:rows, :tokens]
        for given in ([{"mask": mask, "ids": ids}], [ids, mask]):
            result = await rt.run(program, *given, device=device)
            assert list(result.output) == ["pooled", "length"] and result.output["length"] == tokens
            np.testing.assert_allclose(result.output["pooled"], encoded(ids, mask), atol=1e-4)


async def test_concurrent_callers_may_each_bring_a_new_shape(rt, program):
    async def call(tokens):
        ids, mask = np.arange(tokens)[None], np.ones((1, tokens))
        found = (await rt.run(program, ids, mask, device="cpu")).output["pooled"]
        np.testing.assert_allclose(found, encoded(ids, mask), atol=1e-4)

    async with anyio.create_task_group() as tasks:
        for tokens in range(1, 41):
            tasks.start_soon(call, tokens)


@pytest.mark.parametrize("kind", ["encoder", "ConvTranspose", "CastLike", "GRU"])
async def test_all_shapes_share_one_copy_of_the_weights(rt, tmp_path, kind):
    model, inputs = {
        "encoder": (encoder(), lambda n: [np.zeros((1, n), int), np.ones((1, n))]),
        "ConvTranspose": (
            one_node("ConvTranspose", [normal(1, 32, 1, 1)], [normal(32, 32, 3, 3)], strides=[2, 2]),
            lambda n: [normal(1, 32, n, n)],
        ),
        "GRU": (
            one_node(
                "GRU",
                [normal(1, 1, 40)],
                [normal(2, 120, 40), -normal(2, 120, 40)],
                direction="bidirectional",
            ),
            lambda n: [normal(n, 1, 40)],
        ),
        "CastLike": (
            parse(
                "g (float[n, 64] x) => (float[n, 64] y) { v = CastLike(w, x) y = MatMul(x, v) }",
                w=normal(64, 64).astype("f2"),
            ),
            lambda n: [normal(n, 64)],
        ),
    }[kind]
    program, held = await hwrt.onnx.load(rt, save(tmp_path, model), device="cpu"), []
    for size in (2, 3, 4):
        await rt.run(program, *inputs(size))
        held.append([each.spec for each in rt.live_tensors() if each.spec.size > 1000])
    assert held[0] and held[0] == held[1] == held[2]


@pytest.mark.slow
async def test_it_holds_no_more_for_the_hundredth_shape_than_for_the_fiftieth(rt, program):
    held = []
    for tokens in (range(1, 50), range(50, 100)):
        for count in tokens:
            await rt.run(program, np.zeros((1, count), int), np.ones((1, count)), device="simd")
        gc.collect()
        held.append(len(rt.live_tensors()))
    assert 0 < held[1] <= held[0]


@pytest.mark.parametrize(("backend", "options"), [("trio", {}), ("asyncio", {"use_uvloop": True})])
def test_it_loads_and_runs_on_other_loops(path, backend, options):
    async def main():
        async with hwrt.Runtime() as rt:
            return await rt.run(await hwrt.onnx.load(rt, path), IDS, MASK, device="cpu")

    result = anyio.run(main, backend=backend, backend_options=options)
    np.testing.assert_allclose(result.output["pooled"], encoded(IDS, MASK), atol=1e-4)


async def test_reading_and_tracing_stay_off_the_loop(rt, path, monkeypatch):
    threads = []

    def watch(method):
        def watched(*args, **kwargs):
            threads.append(threading.current_thread())
            return method(*args, **kwargs)

        monkeypatch.setattr(Model, method.__name__, watched)

    watch(Model.__init__), watch(Model.__call__)
    await rt.run(await hwrt.onnx.load(rt, path), IDS, MASK)
    assert len(threads) == 2 and threading.current_thread() not in threads


async def test_it_is_placed_profiled_and_compared_before_any_run(rt, path):
    specs = {"ids": hwrt.Spec((2, 3), "int64"), "mask": hwrt.Spec((2, 3))}
    assert (await rt.place(await hwrt.onnx.load(rt, path, device="simd"), specs)).device_id == "simd:0"
    profile = await hwrt.observe.profile(rt, await hwrt.onnx.load(rt, path), IDS, MASK, device="cpu", runs=2)
    assert "hidden/" in str(profile)
    comparison = await hwrt.observe.parity(
        rt, await hwrt.onnx.load(rt, path), IDS, MASK, devices=["cpu", "simd"]
    )
    assert comparison.is_equivalent() and comparison.steps > 2


async def test_a_device_that_is_not_there_is_an_error_at_load(rt, path):
    with pytest.raises(hwrt.HwrtError, match="tpu"):
        await hwrt.onnx.load(rt, path, device="tpu")


def test_the_blocking_runtime_loads_one(path):
    with hwrt.blocking.Runtime() as rt:
        program = rt.load_onnx(path, device="cpu")
        assert program.inputs[0].name == "ids"
        with pytest.raises(hwrt.InvalidInputError, match="A blocking one has `load_onnx`"):
            anyio.run(hwrt.onnx.load, rt, path)
        np.testing.assert_allclose(rt.run(program, IDS, MASK).output["pooled"], encoded(IDS, MASK), atol=1e-4)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([{"ids": IDS}], "'mask' is missing"),
        ([{"ids": IDS, "masks": MASK}], "'mask' is missing and 'masks' is not one of them"),
        ([{"ids": IDS, "mask": MASK, "types": IDS}], "but 'types' is not one of them"),
        ([IDS], r"takes 2 inputs, not 1: \['ids', 'mask'\]"),
        ([IDS[0], MASK], r"'ids' is int64\[3\], but the model takes ids: int64\[batch, tokens\]"),
        ([IDS, MASK[:1]], "the axis 'batch' is 1 in the input 'mask', but 2 in 'ids'"),
        ([MASK, MASK], r"'ids' is float32\[2, 3\], but the model takes ids: int64"),
        ([{"ids": [["a"]], "mask": MASK}], "'ids'"),
        ([IDS + 1, MASK], r"\[input 'ids'\].*index 100 is out of range"),
        ([IDS - 100, MASK], r"\[input 'ids'\].*index -101 is out of range"),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "simd"])
async def test_a_bad_input_is_named(rt, program, given, message, device):
    with pytest.raises(hwrt.InvalidInputError, match=message):
        await rt.run(program, *given, device=device)


async def test_texts_and_images_may_share_the_name_of_their_batch_axis(rt):
    text = """g (float[batch, 4] texts, float[batch, 1, 4] images) => (float[batch, batch, 4] y) {
        y = Mul(texts, images) }"""
    program, texts, images = (
        await hwrt.onnx.load(rt, parse(text).SerializeToString()),
        normal(3, 4),
        normal(2, 1, 4),
    )
    np.testing.assert_array_equal((await rt.run(program, texts, images)).output["y"], texts * images)


async def test_an_empty_batch_can_be_reshaped_with_one_size_left_open(rt):
    x, shape = np.zeros((0, 5, 12), np.float32), np.array([0, 5, -1, 4])
    program = await hwrt.onnx.load(rt, one_node("Reshape", [x], [shape], allowzero=1).SerializeToString())
    assert (await rt.run(program, x)).output["y"].shape == (0, 5, 3, 4)


async def test_a_size_that_the_graph_cannot_take_names_the_input_and_the_node(rt, tmp_path):
    text = "g (float[n, 4] x) => (float[n, 4] y) { y = Add(x, positions) }"
    program = await hwrt.onnx.load(rt, save(tmp_path, parse(text, positions=normal(8, 4))))
    with pytest.raises(hwrt.InvalidInputError, match=r"'x' of float32\[9, 4\]: the node 'y' \(Add\) cannot"):
        await rt.run(program, normal(9, 4))
    with pytest.raises(
        hwrt.InvalidInputError, match=r"'x' is float32\[8, 5\], but the model takes x: float32\[n, 4\]"
    ):
        await rt.run(program, normal(8, 5))


async def test_inputs_of_another_width_are_taken_and_no_index_wraps_around(rt, program, tmp_path):
    found = (await rt.run(program, IDS.astype(np.int32), MASK.astype(np.float16))).output["pooled"]
    np.testing.assert_allclose(found, encoded(IDS, MASK), atol=1e-4)
    narrow = parse("g (int32[n] i) => (float[n] y) { y = Gather(w, i) }", w=normal(4))
    narrow = await hwrt.onnx.load(rt, save(tmp_path, narrow))
    assert (await rt.run(narrow, [2])).output["y"] == normal(4)[2]
    with pytest.raises(hwrt.InvalidInputError, match="4294967298 does not fit int32"):
        await rt.run(narrow, [2**32 + 2])
    with pytest.raises(hwrt.InvalidInputError, match="4294967298 does not fit int32"):
        await rt.run(narrow, await rt.put([2**32 + 2]))
    assert (await rt.run(narrow, await rt.put([2]))).output["y"] == normal(4)[2]


@pytest.mark.parametrize("device", ["cpu", "simd"])
@pytest.mark.parametrize(
    ("kind", "indices"), [("GatherElements", [[3], [0]]), ("GatherND", [[0, 3]]), ("GatherND", [[1, -4]])]
)
async def test_an_index_cannot_reach_into_the_next_row(rt, tmp_path, kind, indices, device):
    inputs = [normal(2, 3), np.array(indices)]
    model = one_node(kind, inputs, **{"axis": 1} if kind == "GatherElements" else {})
    with pytest.raises(hwrt.InvalidInputError, match=r"input 'x1'.*out of range for size 3"):
        await rt.run(await hwrt.onnx.load(rt, save(tmp_path, model)), *inputs, device=device)


@pytest.mark.parametrize("device", ["cpu", "simd"])
async def test_an_output_may_be_an_input_a_constant_or_another_output(rt, tmp_path, device):
    text = """g (float[n] self) => (float[n] self, float[3] w, float[n] a, float[n] b) {
        a = Neg(self) b = Identity(a) }"""
    program = await hwrt.onnx.load(rt, save(tmp_path, parse(text, w=normal(3))))
    for _ in range(3):
        x = normal(5)
        output = (await rt.run(program, {"self": x}, device=device)).output
        for name, expected in {"self": normal(5), "w": normal(3), "a": -x, "b": -x}.items():
            np.testing.assert_array_equal(output[name], expected)
        for name in ("self", "w"):
            output[name][...] = 0
        assert x.all()


async def test_functions_branches_and_sequences_are_resolved_for_each_shape(rt, tmp_path):
    text = """
    g (float[n, 4] x) => (float[n, ?] y) {
        rows = Shape<end = 1>(x)
        two = Constant<value_ints = [2]>()
        is_long = Greater(rows, two)
        y = If(is_long) <
            then_branch = long () => (float[n, 4] a) { a = local.Leak<slope = 0.5>(x) },
            else_branch = short () => (float[n, 4] b) {
                parts = SplitToSequence<axis = 1>(x)
                last = Constant<value_int = -1>()
                column = SequenceAt(parts, last)
                none = SequenceEmpty()
                one = SequenceInsert(none, column)
                leaked = local.Leak(x)
                both = SequenceInsert(one, leaked, last)
                b = ConcatFromSequence<axis = 1>(both)
            }>
    }
    <domain: "local", opset_import: ["": 18]>
    Leak <slope: float = 0.25> (x, top) => (y) {
        t = LeakyRelu<alpha: float = @slope>(x)
        y = Clip(t, "", top)
    }
    """
    program = await hwrt.onnx.load(rt, save(tmp_path, parse(text, imports=', "local": 1')))
    long, short = normal(3, 4), normal(2, 4)
    np.testing.assert_allclose((await rt.run(program, long)).output["y"], np.maximum(long, long / 2))
    expected = np.hstack([np.maximum(short, short / 4), short[:, -1:]])
    np.testing.assert_allclose((await rt.run(program, short)).output["y"], expected)


LOOP = """
g (float[n] x) => (float[n] y, float[n, n] rounds) {{
    count = Size(x)
    yes = Constant<value = bool {{1}}>()
    zero = Constant<value_float = 0.0>()
    y, sum, rounds = Loop({count}, yes, x, zero) <
        body = each (int64 at, bool on, float[n] a, float s)
                => (bool again, float[n] b, float t, float[n] b) {{
            step = Gather(x, at)  b = Add(a, s)  t = Add(s, step)  again = {again}
        }}>
}}"""


async def test_a_loop_runs_as_many_rounds_as_the_shapes_say(rt, tmp_path):
    program = await hwrt.onnx.load(
        rt, save(tmp_path, parse(LOOP.format(count="count", again="Identity(on)")))
    )
    for x in (normal(1), normal(5)):
        output = (await rt.run(program, x, device="cpu")).output
        expected = x + (x.cumsum() - x).cumsum()[:, None]
        np.testing.assert_allclose(output["rounds"], expected, atol=1e-5)
        np.testing.assert_allclose(output["y"], expected[-1], atol=1e-5)
    output = (await rt.run(program, normal(0))).output
    assert (output["y"].shape, output["rounds"].shape) == ((0,), (0, 0))


async def test_a_loop_without_end_is_stopped(rt, tmp_path):
    text = """g (float[1] x) => (float[1] y) {
        y = Loop("", "", x) <body = each (int64 at, bool on, float[1] a) => (bool on, float[1] a) {}> }"""
    with pytest.raises(hwrt.ModelError, match="limit of 100,000 rounds"):
        await hwrt.onnx.load(rt, save(tmp_path, parse(text)))


async def test_softmax_before_opset_13_spans_the_axes_from_its_own_on(rt, tmp_path):
    x = normal(2, 3, 4)
    program = await hwrt.onnx.load(rt, save(tmp_path, one_node("Softmax", [x], opset=11)))
    expected = np.exp(x) / np.exp(x).sum((1, 2), keepdims=True)
    np.testing.assert_allclose((await rt.run(program, x)).output["y"], expected, rtol=1e-5)


async def test_names_from_the_file_reach_a_terminal_as_text(rt, tmp_path):
    model = parse("g (float[n] x) => (float[n] y) { y = Add(x, w) }", w=normal(3))
    model.graph.node[0].name = model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "\x1b[2J"
    program = await hwrt.onnx.load(rt, save(tmp_path, model))
    with pytest.raises(hwrt.InvalidInputError) as raised:
        await rt.run(program, normal(2))
    profile = await hwrt.observe.profile(rt, program, normal(3), runs=1)
    for text in map(str, (raised.value, program.inputs[0], profile)):
        assert "\\x1b[2J" in text and "\x1b" not in text


@pytest.mark.slow
def test_without_the_extra_it_says_what_to_install():
    code = "import sys, hwrt; sys.modules['onnx'] = None; hwrt.onnx"
    assert (
        'pip install ".[onnx]"'
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


@pytest.mark.parametrize("device", ["cpu", "simd"])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
async def test_the_mean_of_large_integers_is_exact_and_cut_towards_zero(rt, tmp_path, dtype, device):
    x = np.array([[2**24 + 1, 2**24 + 2], [-(2**31) + 2, -(2**31) + 3], [-3, 0]], dtype)
    program = await hwrt.onnx.load(rt, save(tmp_path, one_node("ReduceMean", [x], [[1]], keepdims=0)))
    found = (await rt.run(program, x, device=device)).output["y"]
    np.testing.assert_array_equal(found, np.array([2**24 + 1, -(2**31) + 3, -1], dtype), strict=True)


@pytest.mark.parametrize("device", ["cpu", "simd"])
@pytest.mark.parametrize(
    ("kind", "x", "constant", "expected"),
    [
        ("Pow", np.int64([4097, -4099]), np.float32(2), [4097**2, 4099**2]),
        ("Pow", np.int64([4, 1]), np.float32([0.5, -1]), [2, 1]),
        ("ReduceL2", np.int32([[3 << 16, 4 << 16]]), [1], [[5 << 16]]),
    ],
)
async def test_powers_of_integers_are_exact(rt, tmp_path, kind, x, constant, expected, device):
    program = await hwrt.onnx.load(rt, save(tmp_path, one_node(kind, [x], [constant])))
    found = (await rt.run(program, x, device=device)).output["y"]
    np.testing.assert_array_equal(found, np.array(expected, x.dtype), strict=True)


@pytest.mark.parametrize("device", ["cpu", "simd"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint32, np.int64])
async def test_an_int32_input_is_signed_whatever_array_fills_it(rt, tmp_path, dtype, device):
    model = parse("g (int32[n] a, int32[n] b) => (float[n] y) { d = Sub(a, b) y = Cast<to = 1>(d) }")
    program = await hwrt.onnx.load(rt, save(tmp_path, model))
    result = await rt.run(program, np.array([1, 5], dtype), np.array([3, 2], dtype), device=device)
    assert result.output["y"].tolist() == [-2, 3]
