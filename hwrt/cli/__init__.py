"""The `hwrt` command."""

import gc
import logging
import sys

import typer

from hwrt import HwrtError
from hwrt.cli import config, devices, explain, models, observing, plugins, prepare, routes, serve, top, verify
from hwrt.cli.output import TerminalFormatter, note

app = typer.Typer(
    help="An async, plugin-based hardware runtime.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    devices.devices,
    plugins.plugins,
    models.run,
    models.score,
    models.bench,
    serve.serve,
    prepare.prepare,
    verify.verify,
    observing.parity,
    observing.profile,
    top.top,
    routes.routes,
    explain.explain,
    config.config,
):
    app.command()(command)


def main() -> None:
    gc.set_threshold(50_000)  # At 700, a tenth of a start goes to scanning modules and graphs that all stay.
    handler = logging.StreamHandler()
    handler.setFormatter(TerminalFormatter())
    logging.getLogger("hwrt").addHandler(handler)
    try:
        app(prog_name="hwrt")
    except HwrtError as error:
        note(f"error: {error}")
        sys.exit(2)
