"""The node cases that ship in the `onnx` package: each passes, or is refused at load by name."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import hwrt
from hwrt.onnx.operators import OLDEST_OPSET, OPERATORS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cases():
    """Each case's name, model, inputs and outputs. Older releases keep them as files."""
    with warnings.catch_warnings(action="ignore"):
        found = load_model_tests(kind="node")
    cases = [
        _from_files(case) if case.model_dir else (case.name, case.model, *case.data_sets[0]) for case in found
    ]
    for _, model, _, _ in cases:
        _bring_forward(model)
    return cases


def _bring_forward(model):
    """A case has the opset in which its operator last changed. `And` is in opset 11 as it was in 7."""
    for opset in model.opset_import:
        if opset.domain == "" and opset.version < OLDEST_OPSET:
            schemas = (onnx.defs.get_schema(node.op_type, OLDEST_OPSET) for node in model.graph.node)
            if all(schema.since_version <= opset.version for schema in schemas):
                opset.version = OLDEST_OPSET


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


def _with_constants(model, inputs, names):
    """Exporters write shapes and axes as constants, where the cases feed them."""
    changed = onnx.ModelProto()
    changed.CopyFrom(model)
    for port, value in zip(model.graph.input, inputs, strict=True):
        if port.name in names and port.type.HasField("tensor_type"):
            changed.graph.initializer.append(numpy_helper.from_array(_array(value), port.name))
    return changed


def _structural(model):
    return {
        name
        for node in model.graph.node
        for at, name in enumerate(node.input)
        if node.op_type == "If"
        or (node.op_type == "Loop" and at < 2)
        or (node.op_type in OPERATORS and at in OPERATORS[node.op_type].known)
    }


async def _load(rt, path, model):
    """The program, or `None` after a refusal that names what the model has."""
    path.write_bytes(model.SerializeToString())
    try:
        return await hwrt.onnx.load(rt, path)
    except hwrt.ModelError as error:
        if not re.search(r"needs what hwrt lacks:\n  \w|it has opset \d+, but|it trains", str(error)):
            raise
        return None


def _compare(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    dtype = hwrt.DType.of(found.dtype)
    if not dtype.is_float:
        return np.testing.assert_array_equal(found, expected)
    # Narrow floats are computed in float32, and the expected values with a rounding at each step.
    return np.testing.assert_allclose(
        found.astype(float),
        expected.astype(float),
        max(1e-3, 4 * dtype.epsilon),
        max(1e-6, 2 * dtype.epsilon),
    )


@pytest.mark.parametrize(
    ("mode", "expansions"),
    [
        pytest.param("run", np.s_[::4], id="run"),
        pytest.param("run", np.s_[:], id="run with every expansion", marks=pytest.mark.exhaustive),
        pytest.param("folded", np.s_[:0], id="folded", marks=pytest.mark.exhaustive),
    ],
)
async def test_each_node_case_passes_or_is_refused_by_name(rt, cases, tmp_path, mode, expansions):
    """An expansion repeats another case, with its operator written in simpler ones."""
    plain = [case for case in cases if "_expanded" not in case[0]]
    expanded = [case for case in cases if "_expanded" in case[0]]
    passed, wrong = set(), []
    for name, model, inputs, outputs in plain + expanded[expansions]:
        if "training_dropout" in name or "bernoulli" in name:
            continue
        names = [port.name for port in model.graph.input]
        try:
            program = await _load(rt, tmp_path / "case.onnx", model) if mode == "run" else None
            if program is None:
                model = _with_constants(model, inputs, _structural(model) if mode == "run" else names)
                program = await _load(rt, tmp_path / "case.onnx", model)
            if program is None:
                continue
            given = [_array(inputs[names.index(port.name)]) for port in program.inputs]
            for device in ("cpu", "simd") if mode == "run" else ("simd",):
                result = await rt.run(program, *given, device=device)
                for found, expected in zip(result.output.values(), outputs, strict=True):
                    _compare(found, _array(expected))
            passed.update(node.op_type for node in model.graph.node)
        except (AssertionError, hwrt.HwrtError) as error:
            wrong.append(f"{name}: {error}")
    assert not wrong, "\n".join(wrong)
    # The cases for sequences have them as inputs or outputs.
    tested = {node.op_type for _, model, _, _ in plain for node in model.graph.node} - {"Bernoulli"}
    assert {name for name in OPERATORS.keys() & tested - passed if "Sequence" not in name} <= set()
