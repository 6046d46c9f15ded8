"""`hwrt prepare`."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

import anyio
from typer import Exit, Option

import hwrt
from hwrt.cli.options import Adapters, ConfigFile, Json, ModelNames, Weights, models_meant
from hwrt.cli.output import note, show_json, show_table, size_text
from hwrt.cli.running import blaming
from hwrt.scheduling.settings import DeviceSettings, SchedulerSettings


@dataclass
class _Prepared:
    model: str
    files: str
    weights: str | None = None
    packed: str | None = None
    bytes: int | None = None


def prepare(
    models: ModelNames = None,
    weights: Weights = None,
    adapter: Adapters = None,
    pack: Annotated[bool, Option(help="Pack the weights for cpu. A GPU has no use for that.")] = True,
    offline: Annotated[bool, Option("--offline", help="Download nothing.")] = False,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Download models and pack their weights, so that a server can start read-only and offline."""
    # The config describes the machine that will serve, and this one only builds its image.
    settings = hwrt.Config.load(config).model_copy(
        update={
            "offline": offline,
            "processes": 1,
            "device": DeviceSettings.parse({}),
            "scheduler": SchedulerSettings.parse({"measure": False, "persist": False}),
        }
    )
    names = models_meant(models, settings, adapter)
    if pack and not settings.packed_cache_size:
        raise hwrt.ConfigError(
            "packed_cache_size is 0, so nothing can be packed. Raise it, or pass --no-pack"
        )
    rows = anyio.run(_prepare, settings, names, weights, adapter, pack)
    if json:
        show_json([asdict(row) for row in rows])
    else:
        cells = [(row.model, row.weights or "-", size_text(row.bytes)) for row in rows]
        show_table(("model", "weights", "packed"), cells, figures=1)
        note(f"The cache is {settings.cache_dir}")


async def _prepare(
    config: hwrt.Config, names: list[str], weights: str | None, adapter: list[str] | None, pack: bool
) -> list[_Prepared]:
    from hwrt import llm
    from hwrt.llm.checkpoints.fetching import fetch

    async with hwrt.Runtime(config) as rt:
        reports = [each for each in rt.inventory() if each.backend == "cpu"]
        if not any(each.available for each in reports):
            raise _failure(f"cpu is unavailable: {reports[0].reason if reports else 'it is not installed'}")
        plugins, rows = rt.plugins.values(), []
        for name in names:
            with blaming(name):
                path = await rt.to_thread(fetch, name, config, True, plugins, adapter)
            rows.append(_Prepared(name, str(path)))
        for row in rows if pack else ():
            with blaming(row.model):
                model = await llm.load(
                    rt,
                    row.model,
                    weights=weights,
                    adapter=adapter,
                    device="cpu",
                    cache_tokens=1,
                    progress=True,
                )
            await model.close()
            if (entry := model.packed_file) is None:
                raise _failure(f"the weights of {row.model} were not kept in {config.cache_dir}")
            row.weights, row.packed, row.bytes = model.weights, str(entry), entry.stat().st_size
    if not all(Path(row.packed).exists() for row in rows if row.packed):
        size = sum(row.bytes or 0 for row in rows)
        raise _failure(f"the models take {size:,} bytes together, which is more than packed_cache_size")
    return rows


def _failure(message: str) -> Exit:
    note(f"error: {message}")
    return Exit(1)
