"""Run one model on hwrt and on ONNX Runtime, and count what hwrt traces."""

import numpy as np
import pytest

import hwrt
from hwrt.onnx.model import Model


def session_of(model):
    """`model` is a path, or a `ModelProto`."""
    onnxruntime = pytest.importorskip("onnxruntime", reason="needs ONNX Runtime: run `make oracles`")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(_source(model), options)


async def load(rt, model, **options):
    return await hwrt.onnx.load(rt, _source(model), **options)


async def assert_agrees(rt, model, calls, devices=("cpu", "simd"), tolerance=1e-5):
    """Compare each output of each call, and return the program. The tolerance is of the largest value."""
    session, program = session_of(model), await load(rt, model)
    for call in calls:
        if not isinstance(call, dict):
            call = {
                port.name: np.asarray(x, port.dtype.storage)
                for port, x in zip(program.inputs, call, strict=True)
            }
        expected = session.run(None, call)
        for device in devices:
            assert_close((await rt.run(program, call, device=device)).output, expected, tolerance)
    return program


def assert_close(output, expected, tolerance):
    for (name, found), wanted in zip(output.items(), expected, strict=True):
        allowed = tolerance * np.abs(wanted).max(initial=0) if wanted.dtype.kind == "f" else 0
        np.testing.assert_allclose(found, wanted, 0, allowed, err_msg=name, strict=True)


def count_traces(monkeypatch):
    """Return a list that gains an item whenever a model or one of its parts is traced."""
    traces, trace = [], Model.trace
    monkeypatch.setattr(Model, "trace", lambda *given: traces.append(None) or trace(*given))
    return traces


def _source(model):
    return model.SerializeToString() if hasattr(model, "SerializeToString") else model
