"""Files that are damaged, need what hwrt lacks, keep their weights elsewhere, or ask too much."""

import os
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper

import hwrt
from hwrt.onnx import limits
from support.onnx_files import encoded, encoder, normal, parse, save

IDS, MASK = np.array([[3, 99, 0]]), np.ones((1, 3), np.float32)
PLAIN = "g (float[n] x) => (float[n] y) { y = Add(x, w) }"


@pytest.fixture
def rt(module_rt):
    return module_rt


async def refusal(rt, path):
    with pytest.raises(hwrt.ModelError) as raised:
        await hwrt.onnx.load(rt, path)
    assert path.name in str(raised.value)
    return str(raised.value)


async def assert_runs(rt, path):
    output = (await rt.run(await hwrt.onnx.load(rt, path), IDS, MASK, device="cpu")).output
    np.testing.assert_allclose(output["pooled"], encoded(IDS, MASK), atol=1e-4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"<!DOCTYPE html><html></html>", "not an ONNX"),
        (b"PK\x03\x04" + bytes(100), "not an ONNX"),
        (b"\xff" * 100, "not an ONNX"),
        (b"\x08\x07", "holds no graph"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    ],
)
async def test_what_is_no_model_is_refused(rt, tmp_path, content, message):
    (tmp_path / "a.onnx").write_bytes(content)
    assert message in await refusal(rt, tmp_path / "a.onnx")


async def test_what_is_no_file_is_refused(rt, tmp_path):
    os.mkfifo(tmp_path / "pipe.onnx")
    assert "no such file" in await refusal(rt, tmp_path / "absent.onnx")
    assert "has no ONNX files" in await refusal(rt, tmp_path)
    assert "not a plain file" in await refusal(rt, tmp_path / "pipe.onnx")
    with pytest.raises(hwrt.InvalidInputError, match=r"not a ModelProto. Pass its SerializeToString"):
        await hwrt.onnx.load(rt, encoder())


async def test_a_file_cut_anywhere_is_refused(rt, tmp_path):
    whole = encoder().SerializeToString()
    for size in (*range(1, len(whole), 997), *range(len(whole) - 12, len(whole))):
        (tmp_path / "cut.onnx").write_bytes(whole[:size])
        assert "cut short" in await refusal(rt, tmp_path / "cut.onnx")


@pytest.mark.slow
async def test_a_changed_byte_gives_a_result_or_an_error_of_hwrt(rt, tmp_path):
    whole, random, outcomes = encoder().SerializeToString(), np.random.default_rng(0), set()
    for at in (*range(0, 480, 2), *range(-140, 0, 2)):  # The weights lie between.
        damaged = bytearray(whole)
        damaged[at] ^= 1 << random.integers(8)
        (tmp_path / "a.onnx").write_bytes(damaged)
        try:
            await rt.run(await hwrt.onnx.load(rt, tmp_path / "a.onnx"), IDS, MASK, device="simd")
            outcomes.add(None)
        except (hwrt.ModelError, hwrt.InvalidInputError) as error:
            outcomes.add(type(error))
    assert outcomes >= {None, hwrt.ModelError}


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Add(x, z)", "nothing before the node 'y' gives the value 'z'"),
        ("z = Neg(y) y = Neg(z)", "nothing before the node 'z' gives the value 'y'"),
        ("z = Neg(x)", "nothing before the graph's outputs gives the value 'y'"),
        ("y = Neg(x) y = Abs(x)", "two values are named 'y'"),
        ("y = Add(x)", "(Add) lacks an input"),
        ("y = Neg(x, x)", "(Neg) has 2 inputs"),
        ("y = Concat(x, x)", "lacks the attribute axis"),
        (
            "i = Constant<value_int = 5>() z = Gather(w, i) y = Add(x, z)",
            "index 5 is out of range for size 3",
        ),
    ],
)
async def test_a_broken_graph_is_refused_at_load(rt, tmp_path, nodes, message):
    model = parse(f"g (float[n] x) => (float[n] y) {{ {nodes} }}", w=normal(3))
    assert message in await refusal(rt, save(tmp_path, model))


@pytest.mark.parametrize(
    ("dims", "message"), [([4], "has 12 bytes"), ([-3], "impossible"), ([2**40] * 2, "impossible")]
)
async def test_a_tensor_must_fill_its_shape(rt, tmp_path, dims, message):
    model = parse(PLAIN, w=normal(3))
    model.graph.initializer[0].dims[:] = dims
    assert "the tensor 'w'" in (found := await refusal(rt, save(tmp_path, model))) and message in found


async def test_an_opset_that_is_too_old_or_too_new_is_named(rt, tmp_path):
    assert "it has opset 6, but hwrt reads opset 7" in await refusal(
        rt, save(tmp_path, parse(PLAIN, 6, w=normal(3)))
    )
    assert "Add as of opset 999" in await refusal(rt, save(tmp_path, parse(PLAIN, 999, w=normal(3))))


async def test_all_that_is_lacking_is_listed_in_one_error(rt, tmp_path):
    text = """g (float[n] x, int64[1] shape, int16[1] d, bool c) => (float[n] y) {
        a = StringSplit(x)  b = StringSplit(a)  e = com.microsoft.Tokenizer(b)  f = Reshape(e, shape)
        h = Pad<mode = "mirror">(f, w)  i = Cast<to = 8>(h)  j, k = Relu(i)
        m = If(c) <then_branch = p () => (float r) { r = RegexFullMatch(k) },
                   else_branch = q () => (float r) { r = Neg(k) }>
        unused = StringConcat(x, x)  y = Add(m, small)
    }"""
    model = parse(text, imports=', "com.microsoft": 1', w=np.array([1, 1]), small=np.ones(1, np.complex64))
    listed, _, advice = (await refusal(rt, save(tmp_path, model))).rpartition("\n")
    assert advice.startswith("The plugin hwrt-onnxruntime runs such nodes")
    assert listed.split("\n  ")[1:] == [
        "Cast with to=string, at 'i'",
        "Pad with mode='mirror', at 'h'",
        "RegexFullMatch, at 'r'",
        "Relu with more than 1 of its outputs in use, at 'j'",
        "StringSplit, at 'a' and 1 more",
        "com.microsoft.Tokenizer, at 'e'",
        "tensors of type complex64, at 'small'",
        "the type int16, of the input 'd'",
    ]


def external(folder, **entries):
    """The encoder with its weights in `weights.bin`, and these changes to what the table says of that."""
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(encoder(), folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = str(entries.get(entry.key, entry.value))
    return save(folder, model)


async def test_external_data_is_read_from_the_models_folder_wherever_the_process_stands(
    rt, tmp_path, monkeypatch
):
    await assert_runs(rt, external(tmp_path / "a"))
    path = external(tmp_path / "b", location="./deep/link.bin")
    (tmp_path / "b/deep").mkdir()
    (tmp_path / "b/deep/link.bin").symlink_to("../weights.bin")
    (tmp_path / "c").symlink_to("b")
    monkeypatch.chdir(tmp_path)
    await assert_runs(rt, f"c/{path.name}")
    monkeypatch.setenv("HOME", str(tmp_path / "a"))
    await assert_runs(rt, "~/model.onnx")


async def test_a_snapshot_in_the_hubs_cache_reads_its_blobs_and_nothing_else(rt, tmp_path):
    blobs, snapshot = tmp_path / "models--a--b/blobs", tmp_path / "models--a--b/snapshots/0123/onnx"
    external(blobs), snapshot.mkdir(parents=True)
    for at, name in enumerate(("model.onnx", "weights.bin")):
        (blobs / name).rename(blobs / str(at))
        (snapshot / name).symlink_to(f"../../../blobs/{at}")
    await assert_runs(rt, snapshot / "model.onnx")

    (tmp_path / "blobs/ab").mkdir(parents=True)  # Newer clients keep large files where all models share them.
    (blobs / "1").rename(tmp_path / "blobs/ab/abcd")
    (blobs / "1").symlink_to("../../blobs/ab/abcd")
    await assert_runs(rt, snapshot / "model.onnx")

    external(tmp_path / "models--a--other/blobs")
    other = tmp_path / "models--a--other/blobs/weights.bin"
    for link, target in (
        (blobs / "1", other),
        (snapshot / "weights.bin", other),
        (snapshot / "weights.bin", tmp_path / "blobs/ab/abcd"),
    ):
        link.unlink(), link.symlink_to(target)
        assert "outside the model's folder" in await refusal(rt, snapshot / "model.onnx")


@pytest.mark.parametrize(
    "location",
    [
        "../out/weights.bin",
        "..\\out\\weights.bin",
        "{}/out/weights.bin",
        "{}/in/weights.bin",
        "link",
        "door/weights.bin",
    ],
)
async def test_external_data_outside_the_folder_is_not_read(rt, tmp_path, location):
    external(tmp_path / "out")
    path = external(tmp_path / "in", location=location.format(tmp_path))
    (tmp_path / "in/link").symlink_to("../out/weights.bin")
    (tmp_path / "in/door").symlink_to("../out")
    assert "of the tensor 'table' lies outside the model's folder" in await refusal(rt, path)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "absent.bin"}, "'absent.bin' of the tensor 'table' cannot be read: No such file"),
        ({"location": ""}, "names no file"),
        ({"location": "."}, "not a plain file"),
        ({"location": "a\0b"}, "cannot be read"),
        ({"offset": 30000}, "'weights.bin' is cut short"),
        ({"offset": -4}, "the offset '-4'"),
        ({"length": "many"}, "the length 'many'"),
        ({"length": 8}, "a length of 8 bytes, but its shape takes 25,600"),
    ],
)
async def test_external_data_that_does_not_fit_is_named(rt, tmp_path, entries, message):
    assert message in await refusal(rt, external(tmp_path, **entries))


@pytest.mark.parametrize(("is_external", "most"), [(False, 1.2), (True, 0.2)])
async def test_loading_holds_the_weights_once_or_maps_them(rt, tmp_path, is_external, most):
    weight = normal(1 << 20)
    onnx.save(
        parse(PLAIN, w=weight), tmp_path / "a.onnx", save_as_external_data=is_external, location="a.bin"
    )
    tracemalloc.start()
    try:
        program = await hwrt.onnx.load(rt, tmp_path / "a.onnx")
        assert tracemalloc.get_traced_memory()[1] < most * weight.nbytes
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal((await rt.run(program, [1.0])).output["y"], weight + 1)


async def test_mapped_data_that_was_overwritten_is_not_used(rt, tmp_path):
    onnx.save(
        parse(PLAIN, w=normal(1 << 18)), tmp_path / "a.onnx", save_as_external_data=True, location="a.bin"
    )
    program = await hwrt.onnx.load(rt, tmp_path / "a.onnx")
    (tmp_path / "a.bin").write_bytes(b"shorter")
    with pytest.raises(hwrt.ModelError, match=r"'a\.bin' was overwritten"):
        await rt.run(program, [1.0])


def calling(*bodies):
    """A model that calls F0, where each function's nodes call the ones that its body lists."""
    model = parse("g (float[n] x) => (float[n] y) { y = local.F0(x) }", imports=', "local": 1')
    for at, called in enumerate(bodies):
        nodes = [helper.make_node(f"F{to}", ["x"], [f"t{n}"], domain="local") for n, to in enumerate(called)]
        nodes.append(helper.make_node("Neg", ["x"], ["y"]))
        model.functions.append(
            helper.make_function("local", f"F{at}", ["x"], ["y"], nodes, model.opset_import)
        )
    return model


async def test_functions_cannot_recur_or_multiply_without_end(rt, tmp_path, monkeypatch):
    monkeypatch.setattr("hwrt.onnx.parsing.MAX_NODES", 1000)
    assert f"nest more than {limits.MAX_NESTING} deep" in await refusal(rt, save(tmp_path, calling([0])))
    doubling = calling(*([at + 1] * 9 for at in range(20)), [])
    assert "more than 1,000 nodes" in await refusal(rt, save(tmp_path, doubling))


@pytest.mark.parametrize(
    "nodes",
    [
        "z = ConstantOfShape(huge)",
        "n = Squeeze(huge) i = Squeeze(one) r = Range(i, n, i) z = Cast<to = 1>(r)",
        "z = Tile(w, huge)",
        'p = Concat<axis = 0>(huge, huge) z = Pad<mode = "wrap">(w, p)',
        'z = Resize(w, "", "", huge)',
        "t0 = Identity(w) "
        + " ".join(f"t{n + 1} = Concat<axis = 0>(t{n}, t{n})" for n in range(40))
        + " z = Abs(t40)",
    ],
    ids=["ConstantOfShape", "Range", "Tile", "Pad", "Resize", "doubling"],
)
async def test_a_tiny_file_cannot_make_a_huge_constant(rt, tmp_path, monkeypatch, nodes):
    monkeypatch.setattr("hwrt.onnx.model.FOLDING_BYTES", 1 << 24)
    text = f"g (float[1] x) => (float[1] y) {{ {nodes} s = ReduceSum(z) y = Add(x, s) }}"
    path = save(tmp_path, parse(text, w=normal(3), huge=np.array([1 << 40]), one=np.array([1])))
    with pytest.raises((hwrt.ModelError, hwrt.OutOfMemoryError), match=r"limit|memory|bytes"):
        await rt.run(await hwrt.onnx.load(rt, path), [1.0], device="cpu")


async def test_a_large_constant_is_left_to_the_device(rt, tmp_path):
    text = """g (float[n] x) => (float[n] y) {
        ones = ConstantOfShape<value = float[1] {1}>(shape)
        total = ReduceSum<keepdims = 0>(ones) y = Add(x, total) }"""
    program = await hwrt.onnx.load(rt, save(tmp_path, parse(text, shape=np.array([2048, 1024]))))
    assert (await rt.run(program, [1.0], device="cpu")).output["y"] == 2048 * 1024 + 1
