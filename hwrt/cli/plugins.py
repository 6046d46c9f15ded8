"""`hwrt plugins`."""

from importlib.metadata import EntryPoint
from typing import Any

import anyio

import hwrt
from hwrt.cli.options import ConfigFile, Json
from hwrt.cli.output import show_json, show_table
from hwrt.hardware.discovery import Discovery
from hwrt.values.errors import describe

_KINDS = ("backends", "bricks", "kernels", "architectures")


def plugins(config: ConfigFile = None, json: Json = False) -> None:
    """List the installed plugins with what each brings, or why it is left out. No device is opened."""
    discovery = Discovery(hwrt.Config.load(config).plugins)
    anyio.run(discovery.load_plugins, ())
    rows = [_row(entry, discovery) for entry in discovery.entries]
    if json:
        show_json(rows)
    else:
        show_table(("plugin", "from", "loaded", "details"), map(_cells, rows))


def _row(entry: EntryPoint, discovery: Discovery) -> dict[str, Any]:
    name, reason = entry.name.lower(), discovery.left_out.get(entry)
    row: dict[str, Any] = {
        "name": name,
        "distribution": entry.dist and entry.dist.name,
        "version": entry.dist and entry.dist.version,
        "loaded": reason is None,
        "reason": reason,
        "scheduler": False,
    } | {kind: [] for kind in _KINDS}
    if reason is None:
        plugin = discovery.plugins[name]
        row |= {
            "backends": [each.name for each in plugin.backends],
            "bricks": [each.__name__ for each in plugin.bricks],
            "kernels": [f"{each.brick.__name__} on {each.backend}" for each in plugin.kernels],
            "scheduler": plugin.scheduler is not None,
        }
        try:
            row["architectures"] = list(plugin.architectures())
        except Exception as error:
            row["reason"] = f"its architectures are left out: {describe(error)}"
    return row


def _cells(row: dict[str, Any]) -> tuple[str, str, str, str]:
    details = [f"{kind}: {', '.join(row[kind])}" for kind in _KINDS if row[kind]]
    details += ["a scheduler"] * row["scheduler"] + [row["reason"]] * bool(row["reason"])
    return (
        row["name"],
        f"{row['distribution']} {row['version']}",
        "yes" if row["loaded"] else "no",
        "; ".join(details),
    )
