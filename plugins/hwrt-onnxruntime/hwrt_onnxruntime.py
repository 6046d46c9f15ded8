"""The backend `ort`: a device for each execution provider of the installed ONNX Runtime."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import PositiveInt, field_validator

from hwrt import Array, DeviceUnavailableError, DType, bricks
from hwrt.graph import Graph, Node
from hwrt.hardware import (
    Accuracy,
    AnyCase,
    DriverBackend,
    Feature,
    HardwareCapabilities,
    HardwareConfig,
    HardwareType,
    Section,
    hookimpl,
    host_cores,
    host_memory,
    processor_name,
)
from hwrt.onnx import OnnxDriver, OnnxModel

HWRT_API_VERSION = 1

_CPU = "CPUExecutionProvider"
_NPU = HardwareType("npu")
_TYPES = {
    **dict.fromkeys(["acl", "cpu", "dnnl", "openvino", "xnnpack"], HardwareType.CPU),
    **dict.fromkeys(["cann", "qnn", "vitisai"], _NPU),
}
"""Any other provider counts as a GPU."""
_SETTINGS = {
    "session.force_spinning_stop": "1",  # Its idle threads would take the cores from other devices.
    "session.disable_quant_qdq": "1",  # It would round activations to go with quantised weights.
}
_ACCURACY = {
    "Elu": Accuracy(absolute=2e-7),
    "Sigmoid": Accuracy(absolute=2e-7),
    "Silu": Accuracy(absolute=3e-6),
}
"""What the CPU provider's approximations need beyond the bricks' own tolerances."""


def _short_name(provider: str) -> str:
    return provider.strip().lower().removesuffix("executionprovider")


class Provider(Section):
    """The settings of one execution provider."""

    precision: Annotated[Literal["float32", "float16"] | None, AnyCase] = None
    """The least precise floats that it may compute in. The default is float16, except for the CPU's."""
    options: dict[str, str | int | float | bool] = {}  # noqa: RUF012
    """Passed to ONNX Runtime as they are."""


class Options(Section):
    """The section `[backends.ort]`."""

    threads: PositiveInt | None = None
    libraries: tuple[Path, ...] = ()
    """Shared libraries of custom operators."""
    providers: dict[str, Provider] = {}  # noqa: RUF012

    @field_validator("providers")
    @classmethod
    def _by_short_name(cls, given: dict[str, Provider]) -> dict[str, Provider]:
        return {_short_name(name): each for name, each in given.items()}


@functools.cache
def _library() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It reads this as it is imported.
    try:
        import onnxruntime
    except ImportError as error:
        advice = "Install one build of it, such as with `pip install onnxruntime`"
        raise DeviceUnavailableError(f"ONNX Runtime cannot be imported ({error}). {advice}") from error
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def _providers() -> list[str]:
    """Azure's provider sends its inputs to a web service, and is no device."""
    return [
        _CPU,
        *(x for x in _library().get_available_providers() if _short_name(x) not in ("cpu", "azure")),
    ]


@functools.cache
def _operators() -> dict[tuple[str, str], int]:
    """Return the first opset of each operator that the library knows."""
    schemas = sorted(_library().capi.onnxruntime_pybind11_state.get_all_operator_schema(), key=_newest_first)
    return {(each.domain, each.name): each.since_version for each in schemas}


def _newest_first(schema: Any) -> int:
    return -int(schema.since_version)


class OrtDriver(OnnxDriver[Any]):
    """Runs subgraphs on one execution provider. ONNX Runtime gives what that lacks to its CPU provider."""

    options, operations = Options, OnnxDriver.exported_bricks
    other_types = (HardwareType.GPU, _NPU)

    @classmethod
    def count(cls, options: Options) -> int:
        return len(_providers())

    def __init__(self, config: HardwareConfig) -> None:
        super().__init__(config)
        assert isinstance(config.options, Options)
        self._ort, self._options, self._provider = _library(), config.options, _providers()[config.index]
        self._settings = self._options.providers.get(name := _short_name(self._provider), Provider())
        self._threads = self._options.threads or max(host_cores() // config.processes, 1)
        self.hardware_type, is_cpu = _TYPES.get(name, HardwareType.GPU), self._provider == _CPU
        self.capabilities = HardwareCapabilities(
            f"ONNX Runtime {self._ort.__version__}, {self._provider}",
            precision=DType.of(self._settings.precision or ("float32" if is_cpu else "float16")),
            memory_size=host_memory(),
            compute_units=self._threads,
            features=frozenset({Feature.VECTOR}),
            accuracy=_ACCURACY,
        )
        if is_cpu and not self._options.libraries:  # Other providers cannot save what they have compiled.
            self.cache_version = repr((self._ort.get_build_info(), processor_name(), self._settings))

    def supports(self, node: Node) -> str | None:
        if isinstance(node.brick, bricks.RoiAlign) and not node.brick.sampling_ratio:
            return "without a sampling_ratio, its memory would grow with the size of the boxes"
        return super().supports(node)

    def runs_inline(self, graph: Graph) -> bool:
        """An opaque node's time says nothing of its next run, whose inputs may be of any size."""
        return self._provider == _CPU and "opaque" not in graph.dtypes

    def takes_foreign(self, domain: str, operator: str, opset: int) -> str | None:
        if _operators().get((domain, operator), opset + 1) <= opset or self._options.libraries:
            return None
        return "ONNX Runtime has no such operator. `backends.ort.libraries` can add custom ones"

    def compile(self, model: OnnxModel, save_to: Path | None) -> Any:
        options = self._session_options()
        weights = [self._ort.OrtValue.ortvalue_from_numpy(each) for each in model.weights.values()]
        if weights:  # Parsing them from bytes would hold the GIL, and so stall the event loop.
            options.add_external_initializers(list(model.weights), weights)
        if save_to is not None and model.fits_one_file:
            options.optimized_model_filepath = str(save_to)
        return self._open(model.without_weights(), options)

    def restore(self, path: Path) -> Any:
        options = self._session_options()
        options.graph_optimization_level = self._ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        return self._open(str(path), options)

    def run(self, compiled: Any, inputs: dict[str, Array]) -> Sequence[Array]:
        outputs: Sequence[Array] = compiled.run(None, inputs)
        return outputs

    def _session_options(self) -> Any:
        options = self._ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self._threads, 4  # Errors are raised.
        options.enable_mem_pattern = _short_name(self._provider) != "dml"  # DirectML refuses it.
        for key, value in _SETTINGS.items():
            options.add_session_config_entry(key, value)
        for library in self._options.libraries:
            options.register_custom_ops_library(str(library.expanduser()))
        return options

    def _open(self, model: bytes | str, options: Any) -> Any:
        providers = [(self._provider, self._settings.options), *[_CPU] * (self._provider != _CPU)]
        session = self._ort.InferenceSession(model, options, providers, enable_fallback=False)
        if session.get_providers()[0] != self._provider:
            raise DeviceUnavailableError(f"{self._provider} did not start. Check its libraries and options")
        return session


@hookimpl
def hwrt_backends() -> list[DriverBackend]:
    return [DriverBackend("ort", "0.1.0", OrtDriver)]
