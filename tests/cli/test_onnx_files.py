"""`hwrt profile`, `parity` and `explain` on ONNX files, and the inputs that they are given."""

import json
import re
import shlex
import zipfile
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper, save

from hwrt import DType
from hwrt.cli import onnx_inputs
from hwrt.onnx import Port
from support import noise

IDS, MASK = np.arange(12).reshape(2, 6), np.ones((2, 6), np.int64)
ODD_NAME = "[red]\x1b[2J\nAll steps match\u202e"


def write(path, nodes, inputs, **weights):
    graph = helper.make_graph(
        nodes,
        "graph",
        [helper.make_tensor_value_info(*each) for each in inputs],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path, format="protobuf")


def write_softmaxes(path, names):
    values = ["x", *(f"v{at}" for at in range(1, len(names))), "y"]
    nodes = [
        helper.make_node("Softmax", [values[at]], [values[at + 1]], name) for at, name in enumerate(names)
    ]
    write(path, nodes, [("x", TensorProto.FLOAT, (4, 8))])


@pytest.fixture(autouse=True)
def _text_model(hwrt):
    nodes = [
        helper.make_node("Gather", ["table", "input_ids"], ["rows"], "embed"),
        helper.make_node("Cast", ["attention_mask"], ["mask"], "cast", to=TensorProto.FLOAT),
        helper.make_node("Unsqueeze", ["mask", "last"], ["column"], "column"),
        helper.make_node("Mul", ["rows", "column"], ["kept"], "keep"),
        helper.make_node("Softmax", ["kept"], ["y"], "weigh"),
    ]
    inputs = [(name, TensorProto.INT64, ("batch", "tokens")) for name in ("input_ids", "attention_mask")]
    write("text.ONNX", nodes, inputs, table=noise(100, 8), last=np.array([2]))
    np.savez("good.npz", attention_mask=MASK, input_ids=IDS)


def test_each_command_takes_arrays_from_a_file_or_the_flags_that_its_error_shows(hwrt):
    status, _, error = hwrt("profile", "text.ONNX")
    flags = shlex.split(error.rpartition(": ")[2])
    assert (status, flags) == (2, ["--shape", "batch=1", "--shape", "tokens=128"])
    for given in (flags, ["--inputs", "good.npz"]):
        report = json.loads(
            hwrt("profile", "text.ONNX", *given, "--runs", "3", "--device", "cpu", "--json")[1]
        )
        assert (report["runs"], report["steps"][-1]["name"].startswith("weigh")) == (3, True)
        status, out, _ = hwrt("parity", "text.ONNX", *given, "--device", "cpu", "--json")
        assert (status, *map(json.loads(out).get, ("equivalent", "against"))) == (0, True, "simd:0")
        assert "text.ONNX would run on simd:0" in hwrt("explain", "text.ONNX", *given, "--device", "simd")[1]
    report = json.loads(hwrt("explain", "text.ONNX", "2x6", "--runs", "20", "--json")[1])
    assert "history" in report["candidates"][0]["source"]


def test_a_stored_trace_holds_for_the_same_inputs_however_their_shapes_are_spelled(hwrt):
    parity = "parity", "text.ONNX", "--device", "cpu"
    assert hwrt(*parity, "--shape", "batch=2", "--shape", "tokens=6", "--save", "a.trace")[0] == 0
    for spelling in (
        "batch=2,tokens=6",
        "batch = 2 tokens = 6",
        "attention_mask=2X6",
        "input_ids=(2, 6)",
        "2,6",
    ):
        assert hwrt(*parity, "--shape", spelling, "--against", "a.trace")[0] == 0, spelling
    status, _, error = hwrt(*parity, "--inputs", "good.npz", "--against", "a.trace")
    assert (status, "different work" in error) == (2, True)


def test_made_up_values_suit_the_names_of_their_inputs():
    names = "input_ids", "attention_mask", "token_type_ids", "position_ids"
    ports = [Port(name, DType.of("int64"), ("b", "t")) for name in names]
    ports += [Port("pixels", DType.of("float32"), ("b", 3, 20, 20)), Port("flag", DType.of("bool"), ())]
    ids, mask, types, positions, pixels, flag = onnx_inputs._made_up(ports, ["b=2", "t=50"]).values()
    assert (ids.shape, ids.min() >= 0, ids.max() < 100, len(np.unique(ids)) > 20) == (
        (2, 50),
        True,
        True,
        True,
    )
    assert (mask.all(), types.any(), positions[1].tolist()) == (True, False, list(range(50)))
    assert (pixels.dtype, pixels.std(), flag.shape) == (np.float32, pytest.approx(1, abs=0.1), ())


@pytest.mark.slow
def test_bad_arrays_shapes_and_options_are_named(hwrt):
    np.savez("misnamed.npz", ids=IDS, attention_mask=MASK)
    np.savez("flat.npz", input_ids=IDS[0], attention_mask=MASK)
    np.savez("far.npz", input_ids=IDS + 1000, attention_mask=MASK)
    np.savez("words.npz", input_ids=IDS.astype(str), attention_mask=MASK)
    np.savez("pickled.npz", input_ids=IDS.astype(object), attention_mask=MASK)
    np.save("single.npy", IDS)
    Path("cut.npz").write_bytes(Path("good.npz").read_bytes()[:-40])
    Path("flipped.npz").write_bytes(Path("good.npz").read_bytes().replace(IDS.tobytes(), (IDS + 1).tobytes()))
    with zipfile.ZipFile("boastful.npz", "w") as archive:
        for name in ("input_ids", "attention_mask"):
            with archive.open(f"{name}.npy", "w") as member:
                header = {"descr": "<i8", "fortran_order": False, "shape": (10**9, 10**9)}
                np.lib.format.write_array_header_1_0(member, header)
    Path("cut.onnx").write_bytes(Path("text.ONNX").read_bytes()[:1000])
    for command, cause in (
        ("profile text.ONNX --inputs misnamed.npz", r"lacks \['input_ids'\], and has the unknown \['ids'\]"),
        ("profile text.ONNX --inputs flat.npz", "flat.npz: .*input_ids"),
        ("profile text.ONNX --inputs far.npz", "1000 is out of range"),
        ("profile text.ONNX --inputs words.npz", "words.npz.*input_ids|input_ids.*words.npz"),
        ("profile text.ONNX --inputs pickled.npz", "'input_ids' of pickled.npz: it holds Python objects"),
        ("profile text.ONNX --inputs flipped.npz", "'input_ids' of flipped.npz"),
        ("profile text.ONNX --inputs boastful.npz", "'input_ids' of boastful.npz"),
        ("profile text.ONNX --inputs cut.npz", "cut.npz is damaged"),
        ("profile text.ONNX --inputs single.npy", r"savez\(FILE, input_ids=..., attention_mask=...\)"),
        ("profile text.ONNX --inputs gone.npz", "cannot read gone.npz"),
        ("profile text.ONNX --inputs good.npz --shape batch=2", "not both"),
        ("profile text.ONNX --shape batch=2", "such as: --shape tokens=128$"),
        ("profile text.ONNX --shape bacth=2", "The nearest is 'batch'"),
        ("profile text.ONNX --shape batch=two", "'batch=two' is not a size"),
        ("profile text.ONNX --shape batch=0", "empty"),
        ("profile text.ONNX --shape batch=2x3", "one number"),
        ("profile text.ONNX --shape batch=2,batch=3", "given twice"),
        ("profile text.ONNX --shape input_ids=6", "cannot have the shape 6"),
        ("profile text.ONNX --shape batch=3 --shape input_ids=2x6", "as 'batch' is 3"),
        ("profile text.ONNX --shape 999999x999999", "the limit is"),
        ("explain text.ONNX 2x6 2x6 2x6", "more shapes than inputs"),
        ("profile cut.onnx", "cut.onnx"),
        ("profile gone.onnx", "gone.onnx"),
        ("profile text.ONNX --generate 0 --weights q8_0", "--generate and --weights cannot be used"),
        ("parity text.ONNX Hello", "PROMPT cannot be used"),
        ("explain text.ONNX --context 8", "--context cannot be used"),
        ("profile tiny --shape batch=1", "--shape cannot be used"),
        ("profile tiny --runs 3", "--runs cannot be used"),
        ("parity tiny --inputs good.npz", "--inputs cannot be used"),
        ("explain Softmax 2x2 --inputs good.npz", "--inputs cannot be used"),
        ("run text.ONNX Hello", "hwrt.onnx.load"),
        ("serve text.ONNX --port 0", "hwrt.onnx.load"),
    ):
        status, _, error = hwrt(*command.split())
        assert (status, bool(re.search(cause, error))) == (2, True), (command, error)


def test_a_long_profile_keeps_its_slowest_rows_and_names_stay_text(hwrt):
    write_softmaxes("long.onnx", [a + b for a in "abcdefgh" for b in "abcdefgh"])
    lines = hwrt("profile", "long.onnx", "--runs", "1")[1].splitlines()
    assert (len(lines), lines[-2].startswith("The other 39 rows take")) == (28, True)
    assert len(hwrt("profile", "long.onnx", "--runs", "1", "--all")[1].splitlines()) == 66

    write_softmaxes("alike.onnx", ["pool2d", *(f"pool2d_{number}" for number in range(1, 40))])
    _, row, _ = hwrt("profile", "alike.onnx", "--runs", "1")[1].splitlines()
    assert row.startswith("pool2d_*/")

    write_softmaxes("odd.onnx", [ODD_NAME])
    _, row, verdict = hwrt("profile", "odd.onnx", "--runs", "1")[1].splitlines()
    assert all(r"[red]\x1b[2J\nAll steps match\u202e" in line for line in (row, verdict))
