"""The node cases that ship in the `onnx` package.

Each passes, unless an input or an output has a type that hwrt does not hold. Then it is refused by that type.
"""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import hwrt
from hwrt.onnx.operators import NEWEST_OPSET

pytestmark = pytest.mark.slow

HELD = {
    getattr(onnx.TensorProto, name)
    for name in "DOUBLE FLOAT FLOAT16 BFLOAT16 INT64 INT32 UINT64 UINT32 INT8 UINT8 BOOL".split()  # noqa: SIM905
}


@pytest.fixture(scope="module")
def cases():
    """Each case's name, model, inputs, outputs and tolerances. Older releases keep them as files."""
    with warnings.catch_warnings(action="ignore"):
        found = load_model_tests(kind="node")
    cases = [
        (*(_from_files(x) if x.model_dir else (x.name, x.model, *x.data_sets[0])), (x.rtol, x.atol))
        for x in found
    ]
    return [case for case in cases if all(each.version <= NEWEST_OPSET for each in case[1].opset_import)]


def _from_files(case):
    folder = Path(case.model_dir)
    model = onnx.load(folder / "model.onnx")
    inputs, outputs = (
        [
            onnx.load_tensor(folder / "test_data_set_0" / f"{role}_{at}.pb")
            if port.type.HasField("tensor_type")
            else None
            for at, port in enumerate(ports)
        ]
        for role, ports in (("input", model.graph.input), ("output", model.graph.output))
    )
    return case.name, model, inputs, outputs


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def _is_held(model):
    return all(port.type.tensor_type.elem_type in HELD for port in (*model.graph.input, *model.graph.output))


def _with_constants(model, inputs):
    changed = onnx.ModelProto()
    changed.CopyFrom(model)
    for port, value in zip(model.graph.input, inputs, strict=True):
        changed.graph.initializer.append(numpy_helper.from_array(_array(value), port.name))
    return changed


def _compare(found, expected, rtol, atol):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    dtype = hwrt.DType.of(found.dtype)
    if not dtype.is_float:
        return np.testing.assert_array_equal(found, expected)
    if (
        dtype.is_narrow_float
    ):  # They are computed in float32, and the expected values with a rounding at each step.
        rtol, atol = max(rtol, 4 * dtype.epsilon), atol and max(atol, 2 * dtype.epsilon)
    return np.testing.assert_allclose(found.astype(float), expected.astype(float), rtol, atol)


def _expected(name, inputs, outputs, found):
    """The standard names no generator, so a case that draws is judged by the draws that were made."""
    if "bernoulli" in name:
        return [(found[0] != 0).astype(outputs[0].dtype)]
    if "training_dropout" in name and inputs[1] > 0:
        kept = found[0] != 0
        assert 0 < kept.sum() < kept.size
        return [inputs[0] * kept / (1 - inputs[1]), kept][: len(outputs)]
    return outputs


@pytest.mark.parametrize(
    ("mode", "expansions"),
    [
        pytest.param("run", np.s_[::8], id="run"),
        pytest.param("run", np.s_[:], id="run with every expansion", marks=pytest.mark.exhaustive),
        pytest.param("folded", np.s_[:0], id="folded", marks=pytest.mark.exhaustive),
    ],
)
async def test_each_node_case_on_types_that_are_held_passes(rt, cases, mode, expansions):
    """An expansion repeats another case, with its operator written in simpler ones."""
    held = [case for case in cases if _is_held(case[1])]
    plain = [case for case in held if "_expanded" not in case[0]]
    expanded = [case for case in held if "_expanded" in case[0]]
    assert len(plain) > 1000
    wrong = []
    for name, model, inputs, outputs, tolerances in plain + expanded[expansions]:
        inputs, outputs = list(map(_array, inputs)), list(map(_array, outputs))
        try:
            model = model if mode == "run" else _with_constants(model, inputs)
            program = await hwrt.onnx.load(rt, model.SerializeToString(), seed=0)
            for device in ("cpu", "simd") if mode == "run" else ("simd",):
                result = await rt.run(program, *inputs if mode == "run" else (), device=device)
                found = list(result.output.values())
                for own, expected in zip(found, _expected(name, inputs, outputs, found), strict=True):
                    _compare(own, expected, *tolerances)
        except (AssertionError, hwrt.HwrtError) as error:
            wrong.append(f"{name}: {error}")
    assert not wrong, "\n".join(wrong)


async def test_each_other_node_case_is_refused_by_its_type(rt, cases):
    for _, model, *_ in cases:
        if not _is_held(model):
            with pytest.raises(hwrt.ModelError, match=re.compile(r"lacks:.*\n  the type \w+, of the", re.S)):
                await hwrt.onnx.load(rt, model.SerializeToString())


def _value(value):
    return value if value is None or isinstance(value, list) else _array(value)


async def test_with_ort_each_other_case_gives_what_onnx_runtime_gives(ort, cases):
    ort.set_default_logger_severity(4)
    compared = 0
    async with hwrt.Runtime() as rt:
        for name, model, inputs, *_ in (case for case in cases if not _is_held(case[1])):
            feed = {port.name: _value(x) for port, x in zip(model.graph.input, inputs, strict=True)}
            try:
                expected = ort.InferenceSession(model.SerializeToString()).run(None, feed)
            except Exception:  # It lacks the type or the opset, or cannot take the type from NumPy.
                continue
            result = await rt.run(await hwrt.onnx.load(rt, model.SerializeToString()), feed)
            np.testing.assert_equal(list(result.output.values()), expected, name)
            compared += 1
    assert compared > 50


@pytest.mark.exhaustive
async def test_each_node_case_passes_after_its_export_to_ort(ort, cases):
    """A named device without float64 rounds it, so those cases are left out."""
    wrong = []
    async with hwrt.Runtime() as rt:
        for name, model, inputs, outputs, (rtol, atol) in (case for case in cases if _is_held(case[1])):
            inputs, outputs = list(map(_array, inputs)), list(map(_array, outputs))
            if any(x.dtype == np.float64 for x in (*inputs, *outputs)):
                continue
            try:
                program = await hwrt.onnx.load(rt, model.SerializeToString(), device="ort", fallback=True)
                found = list((await rt.run(program, *inputs)).output.values())
                for own, expected in zip(found, _expected(name, inputs, outputs, found), strict=True):
                    _compare(own, expected, rtol, max(atol, 1e-6))
            except (AssertionError, hwrt.HwrtError) as error:
                wrong.append(f"{name}: {error}")
    assert not wrong, "\n".join(wrong)
