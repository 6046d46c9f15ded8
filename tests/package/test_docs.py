import os
import re
import subprocess
import sys

import pytest

import hwrt
from hwrt import bricks
from support import ROOT, oracle

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return [
        pytest.param(code, id=f"{page.name}-{index}")
        for page in PAGES
        for index, code in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S))
    ]


@pytest.mark.slow
@pytest.mark.parametrize("code", blocks("python"))
def test_an_example_runs_and_prints_what_it_says(code, tmp_path):
    if oracle.SMALL in code:
        oracle.folder_of(oracle.SMALL)
    environment = os.environ
    if "skl2onnx" in code:
        pytest.importorskip("skl2onnx", reason="needs skl2onnx and ONNX Runtime: run `make oracles`")
        environment = environment | {"HWRT_PLUGINS__DISABLE": "cuda,opencl"}
    if "import torch" in code:
        pytest.importorskip("torch", reason="needs PyTorch: run `make oracles`")
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)
    assert printed
    for promised in re.findall(r"print\(.*\)  # (.*)", code):
        assert promised in printed


@pytest.mark.parametrize("text", [block for block in blocks("toml") if "[project" not in block.values[0]])
def test_a_config_example_loads(text, tmp_path):
    (tmp_path / "example.toml").write_text(text)
    assert hwrt.Config.load(tmp_path / "example.toml") != hwrt.Config()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_brick_is_in_the_manual():
    manual = (ROOT / "docs/bricks.md").read_text()
    assert [name for name in bricks.__all__ if f"`{name}" not in manual] == []
