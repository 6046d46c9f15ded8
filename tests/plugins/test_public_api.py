import ast
import importlib

import pytest

from support import ROOT

PUBLIC = ("hwrt", "hwrt.bricks", "hwrt.graph", "hwrt.hardware", "hwrt.testing")


@pytest.mark.parametrize("plugin", ["minimal", "opencl", "dask"])
def test_a_plugin_imports_only_the_public_api(plugin):
    files = (ROOT / f"plugins/hwrt-{plugin}").rglob("*.py")
    nodes = [node for path in files for node in ast.walk(ast.parse(path.read_text()))]
    used = {
        (node.module, each.name) for node in nodes if isinstance(node, ast.ImportFrom) for each in node.names
    }
    used |= {(each.name, None) for node in nodes if isinstance(node, ast.Import) for each in node.names}
    ours = {
        pair for pair in used if pair[0].partition(".")[0] in ("hwrt", "hwrt_cpu", "hwrt_cuda", "hwrt_simd")
    }
    public = {
        (module, name) for module in PUBLIC for name in (None, *importlib.import_module(module).__all__)
    }
    assert ours
    assert ours - public == set()
