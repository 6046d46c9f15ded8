"""Follow the manual as a plugin's author would."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib

import pytest

from support import ROOT, files_in, write_plugin

pytestmark = pytest.mark.slow


def run(command, folder, site):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (site, folder)))}
    environment.pop("PYTEST_ADDOPTS", None)  # An author's pytest lacks our options.
    command = [sys.executable, "-m", *command]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def apply(diff, path):
    old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] == sign) for sign in "-+")
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.long
@pytest.mark.parametrize(
    "fewer", [["--cases=4"], pytest.param([], marks=pytest.mark.exhaustive)], ids=["shortened", "as written"]
)
def test_the_guide_leads_from_a_copy_to_a_passing_kit(tmp_path, fewer):
    clone, mine, site = tmp_path / "hwrt", tmp_path / "hwrt-mine", tmp_path / "site"
    shutil.copytree(ROOT / "plugins/hwrt-minimal", clone / "plugins/hwrt-minimal")
    (_, copying), *blocks = re.findall(
        r"^```(\w+)\n(.*?)^```", (ROOT / "docs/guide.md").read_text(), re.M | re.S
    )
    subprocess.run(["sh", "-ec", copying], cwd=clone, check=True)
    for language, block in blocks:
        if language == "diff":
            apply(block, mine / "hwrt_mine.py")
            continue
        for line in block.splitlines():
            command, promise = shlex.split(line, comments=True), line.partition("# ")[2]
            if command[0] == "pip":  # The install tests have pip do this.
                project = tomllib.loads((mine / "pyproject.toml").read_text())["project"]
                write_plugin(site, *project["entry-points"]["hwrt"].popitem())
                continue
            if command == ["hwrt", "verify", "--device", "mine"]:  # The guide's last step runs every case.
                command += fewer
            done = run(command, mine, site)
            assert done.returncode == (promise == "fails"), f"{line}\n{done.stdout}{done.stderr}"
            shown = {"fails": "found nan", "passes": " passed"}.get(promise, promise.removeprefix("lists "))
            assert shown in done.stdout


def test_the_kits_page_has_tests_that_pass(tmp_path):
    files = files_in("docs/conformance.md")
    for name, code in files.items():
        (tmp_path / name).write_text(code)
    done = run(
        ["pytest", "-v", "-p", "no:asyncio", "-k", "twice or kernels.Add or Shift"], tmp_path, tmp_path
    )
    assert done.returncode == 0, done.stdout
    assert all(re.search(f"{name}.* PASSED", done.stdout) for name in files)
