"""`hwrt prepare`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import anyio
from typer import Exit, Option

import hwrt
from hwrt.bricks import require
from hwrt.cli import prepare_onnx
from hwrt.cli.onnx_inputs import InputFile, Shapes
from hwrt.cli.options import (
    Adapters,
    ConfigFile,
    ExpertMemory,
    Json,
    ModelNames,
    Weights,
    models_meant,
    refuse_options,
)
from hwrt.cli.output import note, show_json, show_table, size_text
from hwrt.cli.running import blaming, is_onnx, load, several
from hwrt.hardware.device import DriverDevice
from hwrt.scheduling.settings import DeviceSettings, SchedulerSettings

if TYPE_CHECKING:
    from hwrt.cli.packed_forms import Form


@dataclass
class _Prepared:
    model: str
    files: str
    weights: str | None = None
    packed: str | None = None
    bytes: int | None = None
    packed_experts: str | None = None
    expert_bytes: int | None = None
    compiled: list[str] = field(default_factory=list)
    compiled_bytes: int | None = None


@dataclass
class _Devices:
    """Where the server will run its models."""

    option: str | None
    preferred: Sequence[str]

    def that_compile(self, rt: hwrt.Runtime, model: str) -> list[str] | None:
        """Return a model's devices, if the first compiles subgraphs. One that this machine lacks does not."""
        named = rt.config.models.get(model.lower())
        given = several(self.option) or (named and named.device) or self.preferred
        names = [given] if isinstance(given, str) else list(given)
        try:
            compiles = bool(names) and hwrt.Feature.SUBGRAPHS in rt.device(names[0]).capabilities.features
        except hwrt.HwrtError:
            if self.option:
                raise
            return None
        require(
            compiles or names[:1] in ([], ["cpu"]) or not self.option, f"{self.option} compiles nothing ahead"
        )
        return names if compiles else None


def prepare(
    models: ModelNames = None,
    weights: Weights = None,
    adapter: Adapters = None,
    pack: Annotated[bool, Option(help="Pack the weights for cpu. A GPU has no use for that.")] = True,
    device: Annotated[
        str | None,
        Option(help="Compile for this device, such as ort. Default: the one that the config names."),
    ] = None,
    offline: Annotated[bool, Option("--offline", help="Download nothing.")] = False,
    expert_memory: ExpertMemory = None,
    inputs: InputFile = None,
    shape: Shapes = None,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Download models, and pack or compile them, so that a server can start read-only and offline."""
    # The config describes the machine that will serve, and this one only builds its image.
    server = hwrt.Config.load(config)
    # These change nothing that is packed, and a policy's module may be importable only in the server.
    unused = {"expert_policy": None, "expert_routes": None}
    settings = server.model_copy(
        update={
            "models": {name: each.model_copy(update=unused) for name, each in server.models.items()},
            "offline": offline,
            "processes": 1,
            "cache_compiles_from": 0.0,
            "device": DeviceSettings.parse({}),
            "scheduler": SchedulerSettings.parse({"measure": False, "persist": False}),
        }
    )
    names = models_meant(models, settings, adapter)
    if pack and not settings.packed_cache_size:
        raise hwrt.ConfigError(
            "packed_cache_size is 0, so nothing can be packed. Raise it, or pass --no-pack"
        )
    options, limit = {"weights": weights, "adapter": adapter}, server.for_device("cpu:0").memory_limit
    devices = _Devices(device, server.device.prefer)
    rows = anyio.run(_prepare, settings, names, options, expert_memory, limit, pack, (inputs, shape), devices)
    if json:
        show_json([asdict(row) for row in rows])
    else:
        optional = {"packed experts": "expert_bytes", "compiled": "compiled_bytes"}
        sizes = {"packed": "bytes"} | {k: x for k, x in optional.items() if any(getattr(r, x) for r in rows)}
        cells = [
            (r.model, r.weights or "-", *(size_text(getattr(r, x)) for x in sizes.values())) for r in rows
        ]
        show_table(("model", "weights", *sizes), cells, figures=len(sizes))
        note(f"The cache is {settings.cache_dir}")


async def _prepare(
    config: hwrt.Config,
    names: list[str],
    options: dict[str, Any],
    expert_memory: int | None,
    server_limit: int | None,
    pack: bool,
    example: prepare_onnx.Example,
    devices: "_Devices",
) -> list[_Prepared]:
    async with hwrt.Runtime(config) as rt:
        reports = [each for each in rt.inventory() if each.backend == "cpu"]
        if not any(each.available for each in reports):
            raise _failure(f"cpu is unavailable: {reports[0].reason if reports else 'it is not installed'}")
        onnx = [name for name in dict.fromkeys(names) if await is_onnx(rt, name)]
        others = [name for name in dict.fromkeys(names) if name not in onnx]
        if not others:
            refuse_options("an ONNX file", expert_memory=expert_memory, **options)
        require(len(onnx) == 1 or not any(example), "--inputs and --shape are for one ONNX model")
        files = {}
        for name in dict.fromkeys(names):
            with blaming(name):
                files[name] = str(await _fetch(rt, name, name in onnx, options["adapter"]))
        if not pack:
            return [_Prepared(*each) for each in files.items()]
        rows = []
        for name in files:
            if wanted := devices.that_compile(rt, name):
                with blaming(name):
                    rows.append(
                        await _compile(rt, name, files[name], wanted, example if name in onnx else options)
                    )
            elif name in onnx:
                rows.append(await _pack_onnx(rt, name, files[name], example))
        if others := [name for name in others if not devices.that_compile(rt, name)]:
            from hwrt.cli.packed_forms import forms_for_server

            forms = await forms_for_server(rt, others, options, expert_memory, server_limit)
            rows += [await _pack(rt, form, files[form.model], options, server_limit) for form in forms]
    rows.sort(key=lambda row: names.index(row.model))
    entries = (entry for row in rows for entry in (row.packed, row.packed_experts, *row.compiled) if entry)
    if not all(Path(entry).exists() for entry in entries):
        size = sum(size or 0 for row in rows for size in (row.bytes, row.expert_bytes, row.compiled_bytes))
        raise _failure(f"the models take {size:,} bytes together, which is more than packed_cache_size")
    return rows


async def _fetch(rt: hwrt.Runtime, name: str, is_onnx: bool, adapters: list[str] | None) -> Path | None:
    if is_onnx:
        return await prepare_onnx.fetch(rt, name)
    from hwrt.llm.checkpoints.fetching import fetch

    return await rt.to_thread(fetch, name, rt.config, True, rt.plugins.values(), adapters)


async def _pack_onnx(rt: hwrt.Runtime, name: str, files: str, example: prepare_onnx.Example) -> _Prepared:
    with blaming(name), _noting_compiles(rt, row := _Prepared(name, files)):
        entry = await prepare_onnx.pack(rt, name, example)
    if entry is None:
        raise _failure(f"the weights of {name} were not kept in {rt.config.cache_dir}")
    row.packed, row.bytes = str(entry), entry.stat().st_size
    return row


async def _compile(rt: hwrt.Runtime, name: str, files: str, devices: list[str], given: Any) -> _Prepared:
    """`given` is an ONNX model's example, or the options of another model."""
    with _noting_compiles(rt, row := _Prepared(name, files)):
        if isinstance(given, dict):
            model = await load(rt, name, ",".join(devices), **given)
            row.weights = model.weights
            await model.close()
        else:
            await prepare_onnx.compile_for(rt, name, devices, given)
    if not row.compiled:
        note(f"warning: {devices[0]} has kept nothing of {name}, so it will compile that at each start")
    return row


@contextmanager
def _noting_compiles(rt: hwrt.Runtime, row: _Prepared) -> Iterator[None]:
    """Add to a row the entries that devices open or write within the block."""
    caches = [each.compile_cache for each in rt.devices if isinstance(each, DriverDevice)]
    for cache in caches:
        cache.entries.clear()
    yield
    row.compiled = [str(path) for cache in caches for path in cache.entries if path.exists()]
    row.compiled_bytes = sum(Path(each).stat().st_size for each in row.compiled) or None


async def _pack(
    rt: hwrt.Runtime, form: "Form", files: str, options: dict[str, Any], server_limit: int | None
) -> _Prepared:
    name = form.model
    with blaming(name):
        model = await load(rt, name, "cpu", cache_tokens=1, expert_memory=form.expert_memory, **options)
    is_tiered = model.activity().experts is not None
    await model.close()
    entry, experts = model.packed_file, model.packed_experts
    if entry is None or (is_tiered and experts is None):
        raise _failure(f"the weights of {name} were not kept in {rt.config.cache_dir}")
    if is_tiered and not form.is_tiered:
        cause = f"{name} does not fit this machine's memory, so it is packed only for an expert cache"
        if server_limit is not None:
            raise _failure(
                f"{cause}, but the server's device.memory_limit has room for all of it. Build with more "
                "memory, or set its expert_memory"
            )
        note(
            f"warning: {cause}. A server with room for all of it cannot use that, unless expert_memory is set"
        )
    row = _Prepared(name, files, model.weights, str(entry), entry.stat().st_size)
    if experts is not None:
        row.packed_experts, row.expert_bytes = str(experts), experts.stat().st_size
    return row


def _failure(message: str) -> Exit:
    note(f"error: {message}")
    return Exit(1)
