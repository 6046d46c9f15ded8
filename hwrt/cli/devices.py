"""`hwrt devices`."""

from dataclasses import asdict
from typing import Any

import anyio

import hwrt
from hwrt.cli.options import ConfigFile, Json
from hwrt.cli.output import show_json, show_table


def devices(config: ConfigFile = None, json: Json = False) -> None:
    """List the devices, and each backend that is unusable with the reason."""
    rows = anyio.run(_survey, hwrt.Config.load(config))
    if json:
        show_json(rows)
    else:
        show_table(("device", "available", "details"), map(_cells, rows))


async def _survey(config: hwrt.Config) -> list[dict[str, Any]]:
    # This is the command that explains why a required device is missing, so it must not need one.
    relaxed = config.model_copy(update={"device": config.device.model_copy(update={"required": False})})
    async with hwrt.Runtime(relaxed) as rt:
        rows = [asdict(report) for report in rt.inventory()]
        for row in (row for row in rows if row["available"]):
            device = rt.device(row["id"])
            has = device.capabilities
            row |= {
                "type": device.hardware_type,
                "name": has.name,
                "compute_units": has.compute_units,
                "memory_size": has.memory_size,
                "features": sorted(has.features),
            }
    return rows


def _cells(row: dict[str, Any]) -> tuple[str, str, str]:
    if not row["available"]:
        return row["id"], "no", row["reason"]
    units = f"{row['compute_units']} compute unit{'s' * (row['compute_units'] != 1)}"
    memory = [f"{row['memory_size'] / 2**30:.1f} GiB"] if row["memory_size"] else []
    return row["id"], "yes", ", ".join([row["name"], units, *memory])
