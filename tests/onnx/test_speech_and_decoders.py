"""Published voices, a voice detector and decoders with a past agree with ONNX Runtime, with noise off."""

import runpy
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download

from support import ROOT, oracle
from support.onnx_files import normal, one_node
from support.onnx_peer import assert_agrees, assert_close, count_traces, load, session_of

pytestmark = pytest.mark.slow

PHASES = "/decoder/decoder/generator/Where_1_output_0"


def published(repository, file):
    try:
        return hf_hub_download(repository, file)
    except OSError as error:
        pytest.skip(f"needs a model from the hub: {error}")


@pytest.mark.parametrize(
    "voice",
    [
        "en_US-ljspeech-medium",
        pytest.param("en_US-john-medium", marks=pytest.mark.exhaustive),
        pytest.param("en_GB-cori-high", marks=pytest.mark.exhaustive),
    ],
)
async def test_a_piper_voice_agrees_and_is_not_traced_for_each_length(rt, monkeypatch, voice):
    def sentence(length):
        ids = np.random.default_rng(length).integers(3, 130, (1, length))
        return {"input": ids, "input_lengths": np.array([length]), "scales": np.float32([0, 1.1, 0])}

    path = published("rhasspy/piper-voices", f"en/{voice.replace('-', '/')}/{voice}.onnx")
    session, program = session_of(path), await load(rt, path, device="cpu")
    traces = count_traces(monkeypatch)
    for at, inputs in enumerate(map(sentence, (20, 31, 25, 44, 13))):
        assert_close((await rt.run(program, inputs)).output, session.run(None, inputs), 2e-3)
        assert len(traces) == 5 * min(at + 1, 2)  # Each of its five parts, with numbers and with symbols.


def kokoro(file):
    return onnx.load(published("onnx-community/Kokoro-82M-v1.0-ONNX", f"onnx/{file}.onnx"))


def phrase(length):
    ids = [0, *[50, 157, 43, 135, 16, 53, 135, 46, 16, 43, 102, 16, 56, 156, 57][:length], 4, 0]
    return {"input_ids": np.array([ids]), "style": normal(1, 256) / 20, "speed": np.float32([1.2])}


def add_outputs(model, names):
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))


@pytest.mark.exhaustive
@pytest.mark.parametrize("file", ["model", "model_quantized"])
async def test_kokoro_agrees_between_the_steps_that_amplify_rounding(rt, file):
    """Those steps get ONNX Runtime's operands, and hwrt's own are compared with them.

    They are the roundings to integers, and the phases of bins that hold only rounding noise.
    """
    model, kinds = kokoro(file), ("DynamicQuantizeLinear", "DynamicQuantizeLSTM", "Round")
    readers = [node for node in model.graph.node if node.op_type in kinds or PHASES in node.input]
    operands = [PHASES if PHASES in node.input else node.input[0] for node in readers]
    add_outputs(model, names := [name for name in dict.fromkeys(operands) if name != "style"])
    session = session_of(model)
    for node in readers:
        node.input[:] = [f"{name}/given" if name in names else name for name in node.input]
    model.graph.input.extend(onnx.helper.make_tensor_value_info(f"{x}/given", 1, None) for x in names)
    program = await load(rt, model, device="cpu")
    for inputs in map(phrase, (6, 9)):
        expected = dict(zip(["waveform", *names], session.run(None, inputs), strict=True))
        output = (await rt.run(program, inputs | {f"{x}/given": expected[x] for x in names})).output
        assert np.mean(np.abs(output[PHASES] - expected[PHASES]) < 0.5) > 0.9
        errors = {x: np.linalg.norm(output[x] - y) / np.linalg.norm(y) for x, y in expected.items()}
        assert {x: error for x, error in errors.items() if x != PHASES and not error < 3e-2} == {}


@pytest.mark.exhaustive
@pytest.mark.parametrize("file", ["model", "model_quantized"])
async def test_kokoro_is_not_traced_for_each_length(rt, monkeypatch, file):
    program, traces = await load(rt, kokoro(file), device="cpu"), count_traces(monkeypatch)
    for at, inputs in enumerate(map(phrase, (6, 9, 7, 12))):
        assert np.isfinite((await rt.run(program, inputs)).output["waveform"]).all()
        assert len(traces) == 3 * min(at + 1, 2)


@pytest.mark.exhaustive
async def test_each_layer_of_the_quantised_kokoro_agrees_given_the_integers_of_onnx_runtime(rt):
    """One integer that rounds the other way changes all later ones, so each layer gets ONNX Runtime's."""
    model, inputs = kokoro("model_quantized"), phrase(9)
    roundings = [node for node in model.graph.node if node.op_type == "DynamicQuantizeLinear"]
    floats = [node.input[0] for node in roundings]
    integers = [name for node in roundings for name in node.output]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, floats + integers))
    results = session_of(model).run(None, inputs)
    expected, given = results[: -len(integers)], dict(zip(integers, results[-len(integers) :], strict=True))
    assert (await rt.run(await load(rt, kokoro("model_quantized")), inputs)).output["waveform"].std() > 0.01

    del model.graph.output[-len(integers) :]
    for node in roundings:
        model.graph.node.remove(node)
    for name, x in given.items():
        dtype = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, x.shape))
    found = (await rt.run(await load(rt, model, device="cpu"), inputs | given)).output
    pairs = zip(found.items(), expected, strict=True)
    errors = {name: np.linalg.norm(a - b) / np.linalg.norm(b) for (name, a), b in pairs}
    assert errors["waveform"] < 1e-4 and np.quantile(list(errors.values()), 0.9) < 1e-4
    assert sum(error > 0.02 for error in errors.values()) <= 1  # That one holds the phases.


async def test_a_short_frame_has_the_signs_that_onnx_runtime_gives_its_first_and_last_bins(rt):
    signal = np.float32(np.sin(np.arange(2000) / 30))[None, :, None]
    node = one_node("STFT", [signal], [np.array(5), np.hanning(21)[:20].astype(np.float32), np.array(20)])
    program = await assert_agrees(rt, node, [[signal]], tolerance=1e-6)
    [found], [expected] = (
        (await rt.run(program, signal)).output.values(),
        session_of(node).run(None, {"x0": signal}),
    )
    assert np.mean(np.sign(found[0, :, ::10, 1]) == np.sign(expected[0, :, ::10, 1])) > 0.95


@pytest.mark.parametrize(("rate", "samples"), [(16000, 576), (8000, 288)])
async def test_silero_follows_a_stream(rt, monkeypatch, rate, samples):
    if (package := find_spec("silero_vad")) is None:
        pytest.skip("needs silero-vad: run `make oracles`")
    path = Path(package.origin).parent / "data/silero_vad.onnx"
    session, program, traces = session_of(path), await load(rt, path), count_traces(monkeypatch)
    ours = theirs = np.zeros((2, 2, 128), np.float32)
    hum = np.float32(np.sin(np.arange(60 * samples) ** 1.3 / 400)).reshape(30, 2, samples)
    for chunk in hum / 3 + normal(*hum.shape) / 50:
        probability, theirs = session.run(None, {"input": chunk, "state": theirs, "sr": np.array(rate)})
        found, ours = (await rt.run(program, chunk, ours, np.array(rate))).output.values()
        np.testing.assert_allclose(found, probability, atol=1e-4, strict=True)
    np.testing.assert_allclose(ours, theirs, atol=1e-3)
    assert len(traces) == 1


async def decode(rt, path, monkeypatch, inputs, advance):
    """Take greedy steps on both sides, each with its own past, and return the traces after each."""
    session, program = session_of(path), await load(rt, path, device="cpu")
    traces, counts, ours = count_traces(monkeypatch), [], inputs
    for _ in range(7):
        expected, output = session.run(None, inputs), (await rt.run(program, ours)).output
        assert_close(output, expected, 1e-4)
        inputs, ours = advance(inputs, dict(zip(output, expected, strict=True))), advance(ours, output)
        counts.append(len(traces))
    return counts


def next_step(output):
    past = {name.replace("present", "past_key_values"): x for name, x in output.items() if "present" in name}
    return {"input_ids": output["logits"][:, -1:].argmax(2)} | past


async def test_whispers_merged_decoder_takes_both_branches(rt, monkeypatch):
    def advance(
        inputs, output
    ):  # With a past, it gives empty placeholders for the encoder's keys and values.
        fresh = {name: x for name, x in next_step(output).items() if x.size}
        return inputs | fresh | {"use_cache_branch": np.array([True])}

    kinds = [f"{side}.{kind}" for side in ("decoder", "encoder") for kind in ("key", "value")]
    inputs = {f"past_key_values.{layer}.{kind}": normal(1, 6, 0, 64) for layer in range(4) for kind in kinds}
    inputs |= {"input_ids": np.array([[50258, 50259, 50359]]), "encoder_hidden_states": normal(1, 1500, 384)}
    path = published("Xenova/whisper-tiny", "onnx/decoder_model_merged.onnx")
    counts = await decode(rt, path, monkeypatch, inputs | {"use_cache_branch": np.array([False])}, advance)
    assert counts[2] == counts[-1] <= 3


@pytest.mark.exhaustive
async def test_distilgpt2_decodes_with_a_past(rt, monkeypatch):
    def advance(inputs, output):
        mask = np.pad(inputs["attention_mask"], ((0, 0), (0, 1)), constant_values=1)
        return next_step(output) | {
            "attention_mask": mask,
            "position_ids": inputs["position_ids"][:, -1:] + 1,
        }

    oracle.import_transformers()
    make_onnx = runpy.run_path(str(ROOT / "benchmarks/make_onnx.py"))
    try:
        path = make_onnx["make"](ROOT / "build/onnx", "distilgpt2")
    except OSError as error:
        pytest.skip(f"needs a model from the hub: {error}")
    inputs = {f"past_key_values.{name}": normal(2, 12, 0, 64) for name in make_onnx["PAST"]}
    inputs["input_ids"] = np.array([[464, 3139, 286, 4881], [0, 15496, 11, 616]])
    inputs["attention_mask"] = np.array([[1, 1, 1, 1], [0, 1, 1, 1]])
    inputs["position_ids"] = np.array([[0, 1, 2, 3], [0, 0, 1, 2]])
    counts = await decode(rt, path, monkeypatch, inputs, advance)
    assert counts[2] == counts[-1] <= 3
