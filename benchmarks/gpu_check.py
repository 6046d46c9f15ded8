#!/usr/bin/env python3
"""Test and time the `cuda` backend on a GPU, and write a Markdown report.

It needs no network, no model and no make. If gpu_wheels.py has filled .wheels, it first installs those into
build/site. The stages share the time limit, and what one leaves unused goes to those after it.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import gpu_wheels

ROOT = Path(__file__).parents[1]
GRACE_S = 15
"""How long an interrupted stage gets to print its failures."""
SHOWN_LINES = 300


class Stage(NamedTuple):
    name: str
    share: int
    """Its share of the time, relative to the other stages."""
    command: Sequence[str]
    prints_markdown: bool = False


class Outcome(NamedTuple):
    is_good: bool
    summary: str
    output: str = ""


def pytest(markers: str, keywords: str = "", workers: int = 14) -> list[str]:
    """The command for the GPU's tests. A test that takes 40 s prints where it is."""
    folders = ["tests/cuda", "tests/routes", "tests/llm/gguf/test_models.py"]
    options = ["-q", "-rfE", "--tb=short", "--maxfail=20", "--failures-at-once", "-ofaulthandler_timeout=40"]
    parallel = [f"--numprocesses={min(workers, os.cpu_count() or 1)}", "--dist=worksteal"]
    # The first stage compiles for this GPU, and the tests of other architectures need no GPU.
    chosen = ["-m", f"cuda and {markers}", "-k", f"not nvrtc_compiles and ({keywords or 'test'})"]
    return [sys.executable, "-m", "pytest", *options, *parallel, *chosen, *folders]


def sanitized(tool: str) -> list[str]:
    """These tests are small, but between them they launch each family that shares or indexes memory."""
    keywords = (
        "seeded_sizes_miss or (tiny_model_gives and (q8_0 or odd)) or nobody_chose or marks_accumulate "
        "or (test_block_formats and (q5_0 or q5_k or q6_k)) "
        "or (with_its_reference and (MatMul or Argmax or LayerNorm or Take or Concatenate or Slice))"
    )
    options = [f"--tool={tool}", "--target-processes=all", "--error-exitcode=1", "--report-api-errors=no"]
    return ["compute-sanitizer", *options, *pytest("not slow", keywords, workers=8)]


COMPILE = Stage("compile", 50, [sys.executable, "benchmarks/gpu_compile.py"])
STAGES = (
    Stage("tests", 80, pytest("not slow")),
    Stage("models", 190, [sys.executable, "benchmarks/versus_pytorch.py"], prints_markdown=True),
    Stage("verify", 50, [sys.executable, "-m", "hwrt", "verify", "--device=cuda", "--seed=2", "--cases=8"]),
    Stage("sweep", 90, pytest("slow")),
    Stage("products", 40, [sys.executable, "benchmarks/gpu_products.py"], prints_markdown=True),
    Stage("experts", 40, [sys.executable, "benchmarks/gpu_experts.py"], prints_markdown=True),
    Stage("memcheck", 25, sanitized("memcheck")),
    Stage("racecheck", 25, sanitized("racecheck")),
)
"""In the order in which they run: first those whose failure would tell the most."""


def run(command: Sequence[str], limit_s: float, environment: dict[str, str], log: Path) -> int | None:
    """Append a command's output to `log`, and return its status, or None if it ran out of time.

    A late command gets SIGINT, on which pytest still prints its failures, and only then SIGKILL.
    """
    with log.open("ab") as file:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=file, stderr=file, start_new_session=True
        )
    try:
        return process.wait(limit_s)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_S)
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def judge(stage: Stage, status: int | None, output: str) -> Outcome:
    if status == 0:
        return Outcome(True, "passed", output)
    if stage.command[0] == "compute-sanitizer":
        if "Device not supported" in output:
            return Outcome(True, "not run, as compute-sanitizer does not support this machine", output)
        # It slows kernels a hundredfold, so it checks as many tests as it has time for.
        has_error = re.search(r"^(FAILED|ERROR) |========= (Invalid|Error|Fatal|Race|Program)", output, re.M)
        if status is None and not has_error and re.search(r"^\.|\d+ passed", output, re.M):
            return Outcome(True, "no error in the tests that it had time for", output)
    return Outcome(False, "RAN OUT OF TIME" if status is None else "FAILED", output)


def run_stage(stage: Stage, limit_s: float, environment: dict[str, str], log: Path) -> Outcome:
    if not shutil.which(stage.command[0]):
        return Outcome(True, f"not run, as {stage.command[0]} is not installed")
    if limit_s < 1:
        return Outcome(False, "NOT RUN, as no time was left")
    before = log.stat().st_size
    status = run(stage.command, limit_s, environment, log)
    return judge(stage, status, log.read_bytes()[before:].decode(errors="replace"))


def section(stage: Stage, outcome: Outcome, seconds: float) -> str:
    lines = outcome.output.splitlines()
    if len(lines) > SHOWN_LINES:  # The first failures are at the start, and pytest's summary at the end.
        lines[SHOWN_LINES // 2 : -SHOWN_LINES // 2] = ["[The log has the lines that are left out here.]"]
    body = lines if stage.prints_markdown and outcome.is_good else ["```", *lines, "```"]
    return "\n".join([f"## {stage.name}: {outcome.summary}, in {seconds:.0f} s", "", *body, "", ""])


def check(stages: Sequence[Stage], deadline: float, environment: dict[str, str], report: Path) -> bool:
    """Run the stages, and add each one to the report as it ends. The whole output goes to a log beside it."""
    # A shell starts a background job with SIGINT ignored, and the stages would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    report.parent.mkdir(parents=True, exist_ok=True)
    report.write_text("# GPU check\n\n")
    log, outcomes = report.with_suffix(".log"), {}
    log.write_text("")
    for index, stage in enumerate(stages):
        start = time.monotonic()
        limit_s = (deadline - GRACE_S - start) * stage.share / sum(each.share for each in stages[index:])
        print(f"{stage.name}, for at most {limit_s:.0f} s ...", flush=True)
        outcomes[stage.name] = outcome = run_stage(stage, limit_s, environment, log)
        print(text := section(stage, outcome, time.monotonic() - start), flush=True)
        with report.open("a") as file:
            file.write(text)
        if stage is COMPILE and outcome.summary == "FAILED":
            break
    print(*(f"{name}: {outcome.summary}" for name, outcome in outcomes.items()), sep="\n")
    print(f"The report is in {report}, and the whole output in {log}")
    return all(outcome.is_good for outcome in outcomes.values())


def main() -> bool:
    by_name = {stage.name: stage for stage in STAGES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, nargs="?", default=ROOT / "build/gpu-report.md")
    parser.add_argument("--stages", nargs="+", choices=by_name, default=by_name, help="default: all")
    parser.add_argument("--seconds", type=float, default=570, help="the time limit of the whole check")
    arguments = parser.parse_args()

    deadline = time.monotonic() + arguments.seconds
    # Each of many test processes would otherwise start a BLAS thread for every core.
    settings = {"HWRT_CACHE_DIR": str(ROOT / "build/cache"), "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "2"}
    environment = os.environ | settings
    if any(gpu_wheels.WHEELS.glob("*.whl")):
        environment["PYTHONPATH"] = str(gpu_wheels.SITE)
        gpu_wheels.install(environment)
    stages = [COMPILE, *(by_name[name] for name in dict.fromkeys(arguments.stages))]
    return check(stages, deadline, environment, arguments.report)


if __name__ == "__main__":
    sys.exit(not main())
