"""`hwrt config`."""

from json import dumps
from typing import Annotated, Any

import anyio
from pydantic import BaseModel
from typer import Option

import hwrt
from hwrt.cli.options import ConfigFile, Json
from hwrt.cli.output import show, show_json, show_table
from hwrt.hardware.discovery import Discovery
from hwrt.values.settings import SettingError

Tables = dict[str, BaseModel]


def config(
    schema: Annotated[bool, Option("--schema", help="Print the JSON schema of a config file.")] = False,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Print the settings in force, each with its source."""
    settings = hwrt.Config.load(config)
    options, plugins = anyio.run(_tables, settings)
    if schema:
        show(dumps(_schema(options, plugins), indent=2))
        return
    validated = {
        "backends": settings.backends | _as_json(options),
        "plugins": settings.plugins.model_copy(update=_as_json(plugins)),
    }
    rows = list(settings.model_copy(update=validated).in_force())
    if json:
        show_json({key: {"value": value, "source": source} for key, value, source in rows})
    else:
        show_table(
            ("key", "value", "source"),
            [(key, dumps(value, ensure_ascii=False), source) for key, value, source in rows],
        )


def _as_json(tables: Tables) -> dict[str, Any]:
    return {name: each.model_dump(mode="json") for name, each in tables.items()}


async def _tables(settings: hwrt.Config) -> tuple[Tables, Tables]:
    """Validate the tables of backends and plugins.

    Each backend and each plugin checks its own. No device is opened.
    """
    discovery = Discovery(settings.plugins)
    await discovery.load_plugins(())
    try:
        options = discovery.validate(settings.backends)
    except SettingError as error:
        raise SettingError(error.key, error.problem, settings.source_of(*error.key)) from None
    return _filled(options), _filled({name: each.settings for name, each in discovery.plugins.items()})


def _filled(tables: dict[str, Any]) -> Tables:
    return {
        name: each
        for name, each in sorted(tables.items())
        if isinstance(each, BaseModel) and type(each).model_fields
    }


def _schema(backends: Tables, plugins: Tables) -> dict[str, Any]:
    schema = hwrt.Config.model_json_schema()
    for parent, models in (
        (schema["properties"]["backends"], backends),
        (schema["$defs"]["PluginSettings"], plugins),
    ):
        for name, model in models.items():
            table = parent.setdefault("properties", {})[name] = type(model).model_json_schema()
            schema["$defs"] |= table.pop("$defs", {})
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
