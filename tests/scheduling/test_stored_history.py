import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import hwrt
from hwrt import bricks
from hwrt.devices import calibration
from hwrt.scheduling.history import Learned
from hwrt.scheduling.store import Store
from support import noise

X = noise(64, 64)


async def source_after(cache_dir, runs, **settings):
    """Where the estimate came from before the runs."""
    config = hwrt.Config(
        cache_dir=cache_dir, scheduler={"persist": True} | settings, device={"allow": "simd"}
    )
    async with hwrt.Runtime(config) as rt:
        source = (await rt.place(bricks.Softmax(), X)).candidates[0].source
        for _ in range(runs):
            await rt.run(bricks.Softmax(), X)
    return source


async def test_times_and_limits_persist(tmp_path):
    assert await source_after(tmp_path, 0, measure=True) == "measured limits"
    with closing(sqlite3.connect(tmp_path / "timings.sqlite")) as database, database:
        database.execute("UPDATE limits SET figures = json_set(figures, '$.throughput', 42.0)")
    async with hwrt.Runtime(
        hwrt.Config(cache_dir=tmp_path, scheduler={"persist": True, "measure": True})
    ) as rt:
        assert (await rt.limits("simd")).throughput == 42
        assert (await rt.limits("simd", again=True)).throughput > 1e6
    await source_after(tmp_path, 30)
    assert (await source_after(tmp_path, 0)).startswith("stored history")


@pytest.mark.parametrize(
    "damage", ["cut short", "another version", "another machine", "newer format", "text"]
)
async def test_timings_that_cannot_be_trusted_are_set_aside_and_learned_again(
    tmp_path, monkeypatch, caplog, damage
):
    await source_after(tmp_path, 30)
    path = tmp_path / "timings.sqlite"
    if damage == "another version":
        monkeypatch.setattr(calibration, "VERSION", "99.0")
    elif damage == "another machine":
        monkeypatch.setattr(calibration, "processor_name", lambda: "Z80")
    elif damage == "newer format":
        with closing(sqlite3.connect(path)) as database:
            database.execute("PRAGMA user_version = 2")
    else:
        path.write_bytes(path.read_bytes()[:5000] if damage == "cut short" else b"hello" * 100)
    before = path.read_bytes()

    assert await source_after(tmp_path, 30) == "nominal limits"
    assert len(caplog.messages) == (not damage.startswith("another"))
    if damage == "newer format":
        assert path.read_bytes() == before
    else:
        assert (await source_after(tmp_path, 0)).startswith("stored history")


async def test_a_cache_that_cannot_be_written_costs_one_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    for _ in range(2):
        await source_after(tmp_path / "file" / "cache", 10)
    [message] = caplog.messages
    assert "cannot be written" in message


@pytest.mark.slow
def test_several_processes_share_the_file(tmp_path):
    code = f"""if True:
        import pathlib, sys
        from hwrt.scheduling.history import Learned
        from hwrt.scheduling.store import Store
        store = Store(pathlib.Path({str(tmp_path)!r}), {{"a:0": "a"}})
        for n in range(10):
            store.save({{f"{{sys.argv[1]}}{{n}}": {{"a:0": Learned(n, None, 5)}}}}, {{}})
    """
    for writer in [subprocess.Popen([sys.executable, "-c", code, name]) for name in "xyz"]:
        assert writer.wait() == 0
    rows, _ = Store(tmp_path, {"a:0": "a"}).load()
    assert rows == {f"{name}{n}": {"a:0": Learned(n, None, 5)} for name in "xyz" for n in range(10)}
