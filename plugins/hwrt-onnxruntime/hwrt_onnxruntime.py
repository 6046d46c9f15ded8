"""The backend `ort`: a device for each execution provider of the installed ONNX Runtime."""

import functools
import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import FilePath, PositiveInt, field_validator

from hwrt import Array, ConfigError, DeviceUnavailableError, DType, bricks
from hwrt.graph import Graph, Node
from hwrt.hardware import (
    Accuracy,
    AnyCase,
    DriverBackend,
    Feature,
    HardwareCapabilities,
    HardwareConfig,
    HardwareType,
    Names,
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
    "RoiAlign": Accuracy(relative=1e-4),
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
    library_file: tuple[FilePath, ...] = ()
    """A shared library of custom operators, or a list of them."""
    packages: Names = ("onnxruntime_qnn",)
    """Python packages that each bring a provider as a library of its own. Any that is missing is skipped."""
    providers: dict[str, Provider] = {}  # noqa: RUF012

    @field_validator("library_file", mode="before")
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        return [given] if isinstance(given, str | Path) else given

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


@functools.cache
def _register(package: str) -> Sequence[str]:
    """Load the provider that a package brings, and return its names."""
    if importlib.util.find_spec(package) is None:
        return ()
    library, module = _library(), importlib.import_module(package)
    if not set(module.get_ep_names()) & set(library.get_available_providers()):
        library.register_execution_provider_library(module.get_ep_name(), module.get_library_path())
    return list(module.get_ep_names())


def _providers(options: Options) -> dict[str, bool]:
    """Tell for each provider whether a package has brought it. Azure's, a web service, is left out."""
    brought = [name for package in options.packages for name in _register(package)]
    others = (x for x in _library().get_available_providers() if _short_name(x) not in ("cpu", "azure"))
    return {name: name in brought for name in (_CPU, *others)}


@functools.cache
def _operators(needs_kernel: bool) -> dict[tuple[str, str], int]:
    """Return the first opset of each operator that it knows. Standard ones may be functions of others."""
    state = _library().capi.onnxruntime_pybind11_state
    kernels = {(x.domain, x.op_name) for x in state.get_all_opkernel_def()}
    schemas = sorted(state.get_all_operator_schema(), key=lambda each: -each.since_version)
    return {
        (x.domain, x.name): x.since_version
        for x in schemas
        if not (needs_kernel and x.domain) or (x.domain, x.name) in kernels
    }


class OrtDriver(OnnxDriver[Any]):
    """Runs subgraphs on one execution provider. ONNX Runtime gives what that lacks to its CPU provider."""

    options, operations = Options, OnnxDriver.exported_bricks
    other_types = (HardwareType.GPU, _NPU)

    @classmethod
    def count(cls, options: Options) -> int:
        found = _providers(options)
        known = {_short_name(each) for each in (*found, *_library().get_all_providers())}
        if unknown := options.providers.keys() - known:
            raise ConfigError(f"backends.ort.providers has {min(unknown)!r}, and not one of {sorted(known)}")
        return len(found)

    def __init__(self, config: HardwareConfig) -> None:
        super().__init__(config)
        assert isinstance(config.options, Options)
        self._ort, self._options = _library(), config.options
        self._provider, self._is_from_package = list(_providers(self._options).items())[config.index]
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
        if is_cpu and not self._options.library_file:  # Other providers cannot save what they have compiled.
            self.cache_version = repr((self._ort.get_build_info(), processor_name(), self._settings))

    def supports(self, node: Node) -> str | None:
        if isinstance(node.brick, bricks.RoiAlign) and not node.brick.sampling_ratio:
            return "without a sampling_ratio, its memory would grow with the size of the boxes"
        return super().supports(node)

    def runs_inline(self, graph: Graph) -> bool:
        """Allow it on the CPU, except for an opaque node, whose next inputs may be of any size."""
        return self._provider == _CPU and "opaque" not in graph.dtypes

    def takes_foreign(self, domain: str, operator: str, opset: int) -> str | None:
        if (
            _operators(self._provider == _CPU).get((domain, operator), opset + 1) <= opset
            or self._options.library_file
        ):
            return None
        return "ONNX Runtime has no such operator. `backends.ort.library_file` can add custom ones"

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
        for library in self._options.library_file:
            options.register_custom_ops_library(str(library))
        return options

    def _open(self, model: bytes | str, options: Any) -> Any:
        providers: Any = [(self._provider, self._settings.options), *[_CPU] * (self._provider != _CPU)]
        if self._is_from_package:
            devices, providers = [x for x in self._ort.get_ep_devices() if x.ep_name == self._provider], None
            options.add_provider_for_devices(
                devices[:1], {k: str(x) for k, x in self._settings.options.items()}
            )
        session = self._ort.InferenceSession(model, options, providers, enable_fallback=False)
        if session.get_providers()[0] != self._provider:
            raise DeviceUnavailableError(f"{self._provider} did not start. Check its libraries and options")
        return session


@hookimpl
def hwrt_backends() -> list[DriverBackend]:
    return [DriverBackend("ort", "0.1.0", OrtDriver)]
