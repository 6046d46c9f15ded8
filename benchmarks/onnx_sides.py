"""One way to call an ONNX file on each of hwrt, ONNX Runtime and OpenVINO."""

import os
import sys
from collections.abc import Awaitable, Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import onnxruntime
from onnx_workloads import Feed

import hwrt

Call = Callable[[Feed], Awaitable[Mapping[str, hwrt.Array]]]
"""Gives the outputs by name, in the file's order."""

onnxruntime.disable_telemetry_events()


def on_hwrt(rt: hwrt.Runtime, program: hwrt.Program, devices: set[str]) -> Call:
    """`devices` collects those that the calls were placed on."""

    async def call(feed: Feed) -> Mapping[str, hwrt.Array]:
        result = await rt.run(program, feed)
        devices.add(result.device_id)
        return dict(result.output)

    return call


def on_onnx_runtime(path: Path, threads: int) -> Call:
    """It is called on the loop, which spares it the hop to a thread that an async application would pay."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_outputs()]

    async def call(feed: Feed) -> Mapping[str, hwrt.Array]:
        return dict(zip(names, session.run(None, feed), strict=True))

    return call


def import_openvino(avx2: bool) -> Any:
    """Return the module, or None if it is not installed."""
    if find_spec("openvino") is None:
        return None
    if avx2:
        os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
    # Importing its converter would send a usage event.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    import openvino

    return openvino


def on_openvino(openvino: Any, path: Path, threads: int, example: Feed) -> tuple[Call, set[str]]:
    """It is compiled in float32 for the shapes of `example`. Left alone it would take bfloat16.

    Also return the kinds of layer that may use vectors wider than AVX2. Those in MLAS choose their own.
    """
    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in example.items()})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32", "NUM_STREAMS": 1}
    settings |= {"INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": True}
    compiled = core.compile_model(model, "CPU", settings)
    if (used := compiled.get_property("INFERENCE_NUM_THREADS")) != threads:
        sys.exit(f"OpenVINO takes {used} threads, and not {threads}")
    layers = (each.get_rt_info() for each in compiled.get_runtime_model().get_ops())
    kernels = {(each["layerType"].astype(str), each["primitiveType"].astype(str)) for each in layers}
    wide = {layer for layer, kernel in kernels if any(word in kernel for word in ("avx512", "amx", "mlas"))}
    request, names = compiled.create_infer_request(), [each.any_name for each in compiled.outputs]

    async def call(feed: Feed) -> Mapping[str, hwrt.Array]:
        return dict(zip(names, request.infer(feed, share_inputs=True).to_tuple(), strict=True))

    return call, wide
