import graphlib

import grimp
import pytest


@pytest.mark.parametrize(
    "package", ["hwrt", "hwrt_cpu", "hwrt_cuda", "hwrt_simd", "hwrt_opencl", "hwrt_dask"]
)
def test_no_modules_import_each_other(package):
    graph = grimp.build_graph(package, exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)
