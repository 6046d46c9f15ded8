"""`hwrt verify`."""

import faulthandler
import importlib
import logging
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

import hwrt
from hwrt.checks import reproducer
from hwrt.cli.options import ConfigFile, Json, brick_named
from hwrt.cli.output import progress_bar, show, show_json, show_table
from hwrt.cli.running import UNCHECKED, with_runtime
from hwrt.testing import capabilities
from hwrt.values.errors import describe
from hwrt.values.settings import suggest

if TYPE_CHECKING:
    from hwrt.testing.contract import Check
    from hwrt.testing.results import CheckResult
    from hwrt.testing.verifying import Outcome

_SHOWN_FAILURES = 2


def verify(
    device: Annotated[list[str] | None, Option(help="May be repeated. Default: every device.")] = None,
    brick: Annotated[list[str] | None, Option(help="Only this brick. May be repeated.")] = None,
    check: Annotated[
        list[str] | None, Option(help="Only this check, or this part of the contract. May be repeated.")
    ] = None,
    cases: Annotated[int, Option(min=1, help="How many for each brick.")] = 24,
    seed: Annotated[int, Option(min=0, help="Another seed draws other cases.")] = 0,
    timeout: Annotated[float, Option(help="Seconds after which a check counts as hanging.")] = 120,
    replay: Annotated[Path | None, Option(metavar="FILE", help="Run a saved reproducer instead.")] = None,
    modules: Annotated[
        list[str] | None, Option("--import", help="The module of a brick that no plugin brings.")
    ] = None,
    verbose: Annotated[
        bool, Option("--verbose", help="Name each check and case as it starts, to find one that crashes.")
    ] = False,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Hold every device to the contract, and every kernel to its reference. Exits with 1 if one fails."""
    from hwrt.testing import Target, running
    from hwrt.testing.contract import CONTRACT

    faulthandler.enable(sys.__stderr__ or 2)  # A driver may crash the process.
    logging.getLogger("hwrt.testing").setLevel(logging.INFO if verbose else logging.NOTSET)
    for module in modules or ():
        try:
            importlib.import_module(module)
        except Exception as error:
            raise hwrt.InvalidInputError(f"cannot import {module}: {describe(error)}") from None
    if replay:
        _report([], with_runtime(lambda rt: _replay(rt, replay, device), config, **UNCHECKED), json)
        return

    async def survey(rt: hwrt.Runtime) -> tuple[list[str], list[type[hwrt.Brick]]]:
        ids = _ids(rt, device)
        if brick or check:
            return ids, list(map(brick_named, brick or ()))
        others = (kind for id in ids for kind in capabilities.other_bricks(rt, rt.device(id)))
        return ids, [*capabilities.catalogue(), *others]

    checks = _checks_named(check) if check else [] if brick else CONTRACT
    ids, kinds = with_runtime(survey, config)
    kinds = list(dict.fromkeys(kinds))
    targets = [Target(id, hwrt.Config.load(config), None, cases, seed, timeout) for id in ids]
    with progress_bar("Verifying", len(ids) * (len(checks) + len(kinds))) as advance:
        check_results = [
            each for target in targets for each in running.check_contract(target, checks, advance)
        ]
        for kind in (kind for kind in kinds if kind not in capabilities.catalogue()):
            check_results += running.check_brick(kind, cases, seed)
        columns = [running.check_kernels(target, kinds, advance) for target in targets if kinds]
    _report(check_results, columns, json)


def _ids(rt: hwrt.Runtime, names: list[str] | None) -> list[str]:
    if not (names or rt.devices):
        raise hwrt.DeviceUnavailableError("there is no device to verify. `hwrt devices` says why")
    return list(dict.fromkeys(rt.device(name).device_id for name in names or rt.health()))


def _checks_named(names: list[str]) -> list["Check"]:
    from hwrt.testing.contract import CONTRACT, PARTS

    wanted = [name.lower() for name in names]
    for name in wanted:
        if not any(name in (each.name, each.part) for each in CONTRACT):
            part = [each.name for each in CONTRACT if each.part == name.partition(".")[0]]
            raise hwrt.InvalidInputError(f"{name!r} is no check. {suggest(name, part or PARTS)}")
    return [each for each in CONTRACT if each.name in wanted or each.part in wanted]


async def _replay(rt: hwrt.Runtime, path: Path, names: list[str] | None) -> list[list["Outcome"]]:
    from hwrt.testing.cases import Case
    from hwrt.testing.verifying import Outcome

    saved, ids = reproducer.load(path), _ids(rt, names)
    if not (names or saved.device_id in ids):
        raise hwrt.DeviceUnavailableError(
            f"{path} is about {saved.device_id}, which is not here. Pass --device."
        )
    outcomes = [Outcome(saved.brick.name, id) for id in ids]
    for outcome in outcomes:
        for way in ("arrays", "constants"):
            await outcome.add(rt, "the reproducer", Case(saved.brick, saved.inputs), way)
    return [[outcome] for outcome in outcomes]


def _report(check_results: list["CheckResult"], columns: list[list["Outcome"]], json: bool) -> None:
    outcomes = [outcome for column in columns for outcome in column]
    counts = Counter[str](each.outcome for each in check_results)
    for each in outcomes:
        counts.update(passed=each.passed, failed=len(each.failures), skipped=each.declined)
    if json:
        totals = {key: counts[key] for key in ("passed", "failed", "skipped")}
        show_json(
            totals | {"checks": list(map(asdict, check_results)), "results": list(map(asdict, outcomes))}
        )
    else:
        _show_checks([each for each in check_results if not each.check.startswith("brick.")])
        _show_checks([each for each in check_results if each.check.startswith("brick.")])
        _show_kernels(columns)
        for verdict in (each for each in check_results if each.outcome == "failed"):
            show(f"{verdict.check} on {verdict.subject}: {verdict.detail}")
        for outcome in outcomes:
            for failure in outcome.failures[:_SHOWN_FAILURES]:
                show(f"{outcome.brick} on {outcome.device_id}: {failure}")
        show("{passed:,} cases passed, {failed:,} failed, and {skipped:,} did not apply.".format_map(counts))
    if counts["failed"]:
        raise Exit(1)


def _show_checks(check_results: list["CheckResult"]) -> None:
    counts = Counter((each.check.partition(".")[0], each.subject, each.outcome) for each in check_results)
    parts, subjects = (list(dict.fromkeys(key[at] for key in counts)) for at in (0, 1))

    def cell(part: str, subject: str) -> str:
        passed, failed, skipped = (counts[part, subject, each] for each in ("passed", "failed", "skipped"))
        return _cell(passed, failed, skipped, "not claimed")

    if check_results:
        show_table(
            ("contract", *subjects), [(part, *(cell(part, each) for each in subjects)) for part in parts]
        )
        show("")


def _show_kernels(columns: list[list["Outcome"]]) -> None:
    """Print the results for each brick.

    A small backend's few bricks are not to be lost among those that no device has.
    """
    rows = [row for row in zip(*columns, strict=True) if any(each.passed or each.failures for each in row)]
    cells = [
        (row[0].brick, *(_cell(each.passed, len(each.failures), each.declined, "no kernel") for each in row))
        for row in rows
    ]
    if cells:
        show_table(("brick", *(column[0].device_id for column in columns)), cells)
    if columns and (absent := len(columns[0]) - len(rows)):
        show(f"{absent} brick{'s' * (absent > 1)} had no kernel.")


def _cell(passed: int, failed: int, skipped: int, nothing: str) -> str:
    if failed:
        return f"FAIL {failed} of {passed + failed}"
    return f"ok {passed}" + f" ({skipped} skipped)" * bool(skipped) if passed else nothing
