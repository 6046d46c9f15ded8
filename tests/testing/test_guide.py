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
    command = [sys.executable, *(command[1:] if command[0] == "python" else ["-m", *command])]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def apply(diff, path):
    old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] == sign) for sign in "-+")
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def blocks_of_chapter(number):
    """Each block's language, the name of its file if it is one, and its text."""
    chapter = (ROOT / "docs/guide.md").read_text().split("\n## Chapter ")[number]
    return re.findall(r"^```(\w+) ?(\S*)\n(.*?)^```", chapter, re.M | re.S)


def follow(blocks, backend, folder, site, fewer):
    """`fewer` is added to each run of the whole kit."""
    for language, name, block in blocks:
        if name:
            (folder / name).write_text(block)
        elif language == "diff":
            apply(block, folder / f"hwrt_{backend}.py")
        for line in block.splitlines() if language == "sh" else ():
            command, promise = shlex.split(line, comments=True), line.partition("# ")[2]
            if command[0] == "pip":  # The install tests have pip do this.
                project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
                write_plugin(site, *project["entry-points"]["hwrt"].popitem())
                continue
            done = run(command + fewer * (command == ["hwrt", "verify", "--device", backend]), folder, site)
            assert done.returncode == (promise == "fails"), f"{line}\n{done.stdout}{done.stderr}"
            shown = {"fails": "found nan", "passes": " passed"}.get(promise, promise.partition(" ")[2])
            assert shown in done.stdout


@pytest.mark.long
@pytest.mark.parametrize(
    "fewer", [["--cases=4"], pytest.param([], marks=pytest.mark.exhaustive)], ids=["shortened", "as written"]
)
def test_the_guide_leads_from_a_copy_to_a_passing_kit(tmp_path, fewer):
    clone, mine, site = tmp_path / "hwrt", tmp_path / "hwrt-mine", tmp_path / "site"
    shutil.copytree(ROOT / "plugins/hwrt-minimal", clone / "plugins/hwrt-minimal")
    (*_, copying), *blocks = blocks_of_chapter(1)
    subprocess.run(["sh", "-ec", copying], cwd=clone, check=True)
    follow(blocks, "mine", mine, site, fewer)


@pytest.mark.parametrize(
    "fewer", [["--cases=1"], pytest.param([], marks=pytest.mark.exhaustive)], ids=["shortened", "as written"]
)
def test_the_guide_leads_from_an_sdk_to_a_passing_kit(tmp_path, fewer):
    (folder := tmp_path / "hwrt-acme").mkdir()
    follow(blocks_of_chapter(2), "acme", folder, tmp_path / "site", fewer)


def test_the_kits_page_has_tests_that_pass(tmp_path):
    files = files_in("docs/conformance.md")
    for name, code in files.items():
        (tmp_path / name).write_text(code)
    done = run(
        ["pytest", "-v", "-p", "no:asyncio", "-k", "twice or kernels.Add or Shift"], tmp_path, tmp_path
    )
    assert done.returncode == 0, done.stdout
    assert all(re.search(f"{name}.* PASSED", done.stdout) for name in files)
