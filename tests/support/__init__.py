"""What several test files share."""

import fcntl
import gc
import inspect
import re
import tempfile
from importlib.metadata import entry_points
from pathlib import Path

import anyio
import numpy as np

ROOT = Path(__file__).parents[2]
_INSTALLED = entry_points(group="hwrt").names


def without(*plugins):
    """A value for `plugins.disable`. It has `opencl` and `ort` too, which start slowly and get trials."""
    return ",".join([*plugins, *sorted({"opencl", "ort"} & _INSTALLED)])


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


async def eventually(condition):
    """Wait for something that another thread or the garbage collector brings about."""
    with anyio.fail_after(20):
        for tries in range(1, 10**9):
            outcome = condition()
            if await outcome if inspect.isawaitable(outcome) else outcome:
                return
            if tries % 20 == 0:
                gc.collect()
            await anyio.sleep(0.002)


def used(rt, device):
    return rt.device(device).status().memory_usage.used


def built_once(folder, build):
    """Return `folder`, which `build` fills unless this or another test process has done so already."""
    folder.parent.mkdir(exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            build(scratch := Path(tempfile.mkdtemp(dir=folder.parent)))
            scratch.rename(folder)
    return folder


def write_plugin(folder, name, module, source=None):
    """What pip would leave in `folder` for a distribution with the entry point `name`."""
    metadata = folder / f"{module}-1.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[hwrt]\n{name} = {module}\n")
    if source is not None:
        (folder / f"{module}.py").write_text(source)
    return folder


def files_in(page):
    """The files that a page of the manual gives, in blocks that are headed with their names."""
    files = {}
    for name, code in re.findall(r"^```python (\S+)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S):
        files[name] = files.get(name, "") + code
    return files


def packed_files(folder):
    """What a folder of packed weights holds, apart from its empty lock files."""
    return [path for path in folder.iterdir() if path.suffix != ".lock" or path.stat().st_size]
