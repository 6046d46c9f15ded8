import ast
import importlib

import pytest

from support import ROOT

PUBLIC = ("hwrt", "hwrt.bricks", "hwrt.graph", "hwrt.hardware", "hwrt.onnx", "hwrt.testing")


@pytest.mark.parametrize(
    "folder", [*ROOT.glob("plugins/hwrt-*"), *ROOT.glob("backends/hwrt_*")], ids=lambda path: path.name
)
def test_a_backend_imports_only_the_public_api(folder):
    files = folder.rglob("*.py")
    nodes = [node for path in files for node in ast.walk(ast.parse(path.read_text()))]
    used = {
        (node.module, each.name) for node in nodes if isinstance(node, ast.ImportFrom) for each in node.names
    }
    used |= {(each.name, None) for node in nodes if isinstance(node, ast.Import) for each in node.names}
    ours = {
        pair
        for pair in used
        if pair[0].partition(".")[0] in ("hwrt", "hwrt_cpu", "hwrt_cuda", "hwrt_simd")
        and not pair[0].startswith(folder.name)
    }
    public = {
        (module, name) for module in PUBLIC for name in (None, *importlib.import_module(module).__all__)
    }
    assert ours
    assert ours - public == set()
