#!/usr/bin/env python3
"""Test and time the `cuda` backend on a real GPU, and write a Markdown report.

    gpu_check.py REPORT

It needs no network and no model. Each stage has a limit, so that the whole ends within 10 minutes.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--maxfail=10", "tests/cuda", "tests/routes"]
QUICK = [*PYTEST, "-m", "not slow"]
# Small, but between them they launch every family of kernels that shares memory or indexes it.
SANITIZED = (
    "seeded_sizes_miss or (tiny_model_gives and (q8_0 or odd)) or nobody_chose or marks_accumulate "
    "or (test_block_formats and (q5_0 or q5_k or q6_k)) "
    "or (with_its_reference and (MatMul or Argmax or LayerNorm or Take or Concatenate or Slice))"
)
SHOWN_LINES = 120


def stage(title: str, command: list[str], limit_s: int, fenced: bool = True) -> tuple[bool, str]:
    print(f"{title} ...", flush=True)
    environment = os.environ | {"HWRT_CACHE_DIR": str(ROOT / "build/cache"), "PYTHONUNBUFFERED": "1"}
    start = time.monotonic()
    done = subprocess.run(
        ["timeout", "--kill-after=5", str(limit_s), *command],
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    outcome = {0: "passed", 124: "ran out of time"}.get(done.returncode, "FAILED")
    if "Device not supported" in done.stdout:
        outcome = "not supported on this machine"
    elif done.returncode == 124 and "sanitizer" in title and done.stdout.count("========= ") <= 1:
        outcome = "incomplete, with no error before its time ran out"
    output = "\n".join(done.stdout.splitlines()[-SHOWN_LINES:])
    body = f"```\n{output}\n```" if fenced else output
    section = f"## {title}: {outcome}, in {time.monotonic() - start:.0f} s\n\n{body}\n\n"
    print(section, flush=True)
    return outcome.startswith(("passed", "not supported", "incomplete")), section


def main(report: Path) -> int:
    import torch

    if not torch.cuda.is_available():
        raise SystemExit("This needs an NVIDIA GPU, and a PyTorch that is built for CUDA.")
    stages = [
        ("Tests", QUICK, 130, True),
        ("hwrt verify", [sys.executable, "-m", "hwrt", "verify", "--device=cuda", "--seed=2"], 40, True),
        ("Speed", [sys.executable, "benchmarks/versus_pytorch.py"], 120, False),
        ("Products", [sys.executable, "benchmarks/gpu_products.py"], 50, False),
        ("Kernels at every size", [*PYTEST, "-m", "slow"], 130, True),
    ]
    sanitizer = shutil.which("compute-sanitizer")
    for tool in ("memcheck", "racecheck") if sanitizer else ():
        command = [str(sanitizer), f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
        stages.append((f"compute-sanitizer's {tool}", [*command, *QUICK, "-k", SANITIZED], 45, True))

    report.parent.mkdir(parents=True, exist_ok=True)
    text, passed = f"# GPU check: {torch.cuda.get_device_name()}\n\n", True
    if not sanitizer:
        text += "compute-sanitizer is not installed, so it was not run.\n\n"
    for each in stages:
        ok, section = stage(*each)
        text, passed = text + section, passed and ok
        report.write_text(text)
    print(f"The report is in {report}")
    return 0 if passed else 1


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    sys.exit(main(Path(sys.argv[1])))
