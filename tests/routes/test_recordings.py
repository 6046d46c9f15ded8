"""Windows in files. format-1.routes was saved by format 1, and must open in every later release."""

from pathlib import Path

import pytest

import hwrt
from hwrt import routes
from hwrt.routes import RouteWindow
from support.routing import EXPERTS, WIDTH, K, batch, counts_of, routes_of

STORED = Path(__file__).with_name("format-1.routes")


async def test_a_window_comes_back_whole(rt, program, tmp_path):
    async with routes.record(rt, program, trace=4) as recorder:
        with routes.labelled("aabbb", [0, 1, 0, 1, 2]):
            await rt.run(program, *batch(5))
    recorder.last.save(tmp_path / "window")

    for window in (RouteWindow.load(tmp_path / "window"), RouteWindow.load(STORED)):
        assert (window.name, window.epoch, window.decision) == ("layer", 1, "hot_set")
        assert list(window.routers.values()) == [(EXPERTS, K, 3 * 4 * WIDTH**2)]
        assert window.counts.tolist() == [counts_of(batch(5)).tolist()]
        assert window.trace.experts.tolist() == routes_of(batch(5))[:4].tolist()
        assert (window.trace.request_ids, window.trace.dropped) == (("a", "b"), 1)
        for name, column in window.trace.columns.items():
            assert column == pytest.approx(recorder.last.trace.columns[name])
    assert RouteWindow.load(tmp_path / "window").dense_bytes == 0
    assert RouteWindow.load(STORED).dense_bytes is None


async def test_a_window_that_failed_closed_still_does_when_loaded(rt, program, tmp_path):
    async with routes.record(rt, program, counts=False) as recorder:
        pass
    recorder.last.save(tmp_path / "window")
    window = RouteWindow.load(tmp_path / "window")
    assert (list(window.doubts.values()), window.counts, window.trace) == ([routes.Reason.EMPTY], None, None)


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.99])
def test_a_file_that_is_cut_short_is_refused(tmp_path, share):
    whole = STORED.read_bytes()
    (tmp_path / "cut").write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(hwrt.FileFormatError, match="cut"):
        RouteWindow.load(tmp_path / "cut")
