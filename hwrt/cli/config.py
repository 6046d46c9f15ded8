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


def config(
    schema: Annotated[bool, Option("--schema", help="Print the JSON schema of a config file.")] = False,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Print the settings in force, each with its source."""
    settings = hwrt.Config.load(config)
    options = anyio.run(_backend_options, settings)
    if schema:
        show(dumps(_schema(options), indent=2))
        return
    validated = settings.backends | {name: each.model_dump(mode="json") for name, each in options.items()}
    rows = list(settings.model_copy(update={"backends": validated}).in_force())
    if json:
        show_json({key: {"value": value, "source": source} for key, value, source in rows})
    else:
        show_table(
            ("key", "value", "source"),
            [(key, dumps(value, ensure_ascii=False), source) for key, value, source in rows],
        )


async def _backend_options(settings: hwrt.Config) -> dict[str, BaseModel]:
    """Each backend checks its own table. No device is opened."""
    discovery = Discovery(settings.plugins)
    await discovery.load_plugins(())
    try:
        options = discovery.validate(settings.backends)
    except SettingError as error:
        raise SettingError(error.key, error.problem, settings.source_of(*error.key)) from None
    return {
        name: each
        for name, each in sorted(options.items())
        if isinstance(each, BaseModel) and type(each).model_fields
    }


def _schema(options: dict[str, BaseModel]) -> dict[str, Any]:
    schema = hwrt.Config.model_json_schema()
    tables = {name: type(each).model_json_schema() for name, each in options.items()}
    for table in tables.values():
        schema["$defs"] |= table.pop("$defs", {})
    schema["properties"]["backends"]["properties"] = tables
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
