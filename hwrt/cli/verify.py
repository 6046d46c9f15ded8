"""`hwrt verify`."""

import importlib
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

import hwrt
from hwrt.cli.options import ConfigFile, Json, brick_named
from hwrt.cli.output import progress_bar, show, show_json, show_table
from hwrt.cli.running import UNCHECKED, with_runtime
from hwrt.runtime import reproducer
from hwrt.values.errors import describe

if TYPE_CHECKING:
    from hwrt.testing.verifying import Outcome

_SHOWN_FAILURES = 2


def verify(
    device: Annotated[list[str] | None, Option(help="May be repeated. Default: every device.")] = None,
    brick: Annotated[list[str] | None, Option(help="May be repeated. Default: every brick.")] = None,
    cases: Annotated[int, Option(min=1, help="How many for each brick.")] = 24,
    seed: Annotated[int, Option(min=0, help="Another seed draws other cases.")] = 0,
    replay: Annotated[Path | None, Option(metavar="FILE", help="Run a saved reproducer instead.")] = None,
    modules: Annotated[
        list[str] | None, Option("--import", help="The module of a reproducer's brick.")
    ] = None,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Hold every brick on every device to its reference. Exits with 1 if one is wrong."""
    from hwrt.testing import verifying
    from hwrt.testing.cases import CASES, Case

    for module in modules or ():
        try:
            importlib.import_module(module)
        except Exception as error:
            raise hwrt.InvalidInputError(f"cannot import {module}: {describe(error)}") from None
    saved = reproducer.load(replay) if replay else None
    names = list(dict.fromkeys(brick_named(each).__name__ for each in brick)) if brick else list(CASES)

    async def check_all(rt: hwrt.Runtime) -> list[list["Outcome"]]:
        ids = list(dict.fromkeys(rt.device(name).device_id for name in device or rt.health()))
        if saved is None:
            with progress_bar("Verifying", len(ids) * len(names)) as advance:
                return [await verifying.verify(rt, id, names, cases, seed, advance) for id in ids]
        if not (device or saved.device_id in ids):
            raise hwrt.DeviceUnavailableError(
                f"{replay} is about {saved.device_id}, which is not here. Pass --device."
            )
        outcomes = [verifying.Outcome(saved.brick.name, id) for id in ids]
        for outcome in outcomes:
            for way in ("arrays", "constants"):
                await outcome.add(rt, "the reproducer", Case(saved.brick, saved.inputs), way)
        return [[outcome] for outcome in outcomes]

    columns = with_runtime(check_all, config, **UNCHECKED)
    outcomes = [outcome for column in columns for outcome in column]
    failed = [outcome for outcome in outcomes if outcome.failures]
    passed, skipped = sum(each.passed for each in outcomes), sum(each.declined for each in outcomes)
    wrong = sum(len(each.failures) for each in failed)
    if json:
        show_json(
            {"passed": passed, "failed": wrong, "skipped": skipped, "results": list(map(asdict, outcomes))}
        )
    else:
        rows = [(row[0].brick, *map(_cell, row)) for row in zip(*columns, strict=True)]
        show_table(("brick", *(column[0].device_id for column in columns)), rows)
        for outcome in failed:
            for failure in outcome.failures[:_SHOWN_FAILURES]:
                show(f"{outcome.brick} on {outcome.device_id}: {failure}")
        show(f"{passed:,} cases passed, {wrong:,} failed, and {skipped:,} had no kernel.")
    if failed:
        raise Exit(1)


def _cell(outcome: "Outcome") -> str:
    ran = outcome.passed + len(outcome.failures)
    if outcome.failures:
        return f"FAIL {len(outcome.failures)} of {ran}"
    return (
        "no kernel" if not ran else f"ok {ran}" + f" ({outcome.declined} declined)" * bool(outcome.declined)
    )
