import json
import zipfile

import anyio
import numpy as np
import pytest

import hwrt
from hwrt import bricks
from hwrt.observe import BrickTracer
from support import ROOT, noise
from support.bricks import MultiplyAdd

X = noise(6, 50)


def traced(*arrays, verbose=False, names="abcdef"):
    tracer = BrickTracer(verbose)
    for name, array in zip(names, arrays, strict=False):
        tracer.log(name, array)
    return tracer


def changed(index, value):
    array = X.copy()
    array[index] = value
    return array


def test_an_event_has_the_figures_that_numpy_gives():
    tracer = BrickTracer(verbose=True)
    tracer.position = 3
    event, wide = tracer.log("x", X.T), X.T.astype(np.float64)
    assert (event.name, event.position, event.length) == ("x", 3, 300)
    assert (event.l2_norm, event.mean, event.min, event.max) == pytest.approx(
        (np.linalg.norm(wide), wide.mean(), wide.min(), wide.max())
    )
    assert (list(event.head), event.values.tolist()) == (wide.ravel()[:8].tolist(), wide.ravel().tolist())
    assert BrickTracer().log("x", X).values is None


@pytest.mark.parametrize("verbose", [False, True])
@pytest.mark.parametrize(
    "wrong",
    [
        X[::-1],
        changed((0, [3, 4]), X[0, [4, 3]]),
        -X,
        1.05 * X,
        X[:, :-1],
        changed((2, 2), np.nan),
        changed((5, 49), np.inf),
        0 * X,
    ],
    ids=["permuted", "two swapped", "sign", "scale", "length", "nan", "infinity", "zeros"],
)
def test_it_sees_what_norms_or_cosines_alone_would_miss(wrong, verbose):
    comparison = BrickTracer.compare(
        traced(X, X, X, verbose=verbose), traced(X * 1.0001, wrong, -X, verbose=verbose), 0.01
    )
    assert [diff.name for diff in comparison.diffs] == ["b", "c"]
    assert (comparison.first_divergence().name, comparison.is_equivalent()) == ("b", False)
    assert "b at position 0" in comparison.summary() in str(comparison)


@pytest.mark.parametrize(
    "array",
    [
        X,
        [],
        3,
        [True],
        np.zeros(9),
        [1e300, -1e300],
        [1, -np.inf],
        X.astype(np.float16),
        hwrt.convert(noise(64), "q8_0"),
    ],
)
def test_an_array_matches_itself(array):
    comparison = BrickTracer.compare(traced(array), traced(array), 0)
    assert (comparison.first_divergence(), comparison.min_cosine) == (None, 1)


def test_a_missing_step_a_nan_and_no_step_never_match():
    def first(a, b):
        return BrickTracer.compare(a, b, 100).first_divergence().name

    assert (
        first(traced(X, X, X), traced(X, X, names="ac"))
        == first(traced(X, X, names="ac"), traced(X, X, X))
        == "b"
    )
    assert first(traced([np.nan]), traced([np.nan])) == "a"
    assert "each holds 1 NaN, and a NaN" in str(BrickTracer.compare(traced([np.nan]), traced([np.nan])))
    assert first(traced(X, X, names="aa"), traced(X)) == "a"
    assert not BrickTracer.compare(BrickTracer(), BrickTracer()).is_equivalent()


def test_events_pair_by_name_and_position():
    assert BrickTracer.compare(traced(X, -X, names="ab"), traced(-X, X, names="ba")).is_equivalent()
    later = BrickTracer()
    later.position = 1
    later.log("a", X)
    assert len(BrickTracer.compare(traced(X), later).diffs) == 2


def test_the_sketch_estimates_the_distance():
    for size, seed in ((40, 1), (1000, 2), (200_000, 3)):
        a = noise(size)
        b = a + 0.05 * noise(size, seed=seed)
        diff = BrickTracer.compare(traced(a), traced(b), 0).diffs[0]
        assert diff.distance == pytest.approx(np.linalg.norm(a - b) / np.linalg.norm(b), rel=0.3)
        assert diff.cosine == pytest.approx(a @ b / np.linalg.norm(a) / np.linalg.norm(b), abs=1e-3)


@pytest.mark.parametrize("bad", ["text", None, [1j], [[1], [1, 2]]])
def test_what_is_no_array_of_numbers_is_refused(bad):
    with pytest.raises(hwrt.InvalidInputError, match="real numbers"):
        BrickTracer().log("x", bad)


@pytest.mark.parametrize("device", ["cpu", "simd"])
async def test_attached_it_sees_each_step_of_each_replay_and_changes_nothing(rt, device):
    def function(x):
        return bricks.Softmax()(MultiplyAdd()(x, x, x, name="fused"), name="last")

    program, tracer = (
        await rt.capture(function, hwrt.Spec((8, 50), ragged="rows"), device=device),
        BrickTracer(True),
    )
    plain = (await rt.run(program, X)).output
    with program.attach(tracer):
        assert ((await rt.run(program, X)).output == plain).all()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(rt.run, program, X[:2])
            tasks.start_soon(rt.run, program, X[:2])
    await rt.run(program, X)
    assert sorted((each.position, each.name, each.length) for each in tracer.events) == [
        (position, name, length)
        for position, length in enumerate((300, 100, 100))
        for name in ("fused", "last")
    ]
    np.testing.assert_allclose(tracer.events[0].values, (X * X + X).ravel(), atol=1e-6)


@pytest.mark.parametrize("verbose", [False, True])
def test_a_trace_survives_its_file(tmp_path, verbose):
    tracer = traced(X, [1, np.inf], [], verbose=verbose, names=["a", "é\n", ""])
    tracer.save(tmp_path / "a.trace")
    loaded = BrickTracer.load(tmp_path / "a.trace")
    assert loaded.events == tracer.events
    assert not verbose or loaded.events[0].values.tolist() == X.ravel().tolist()


def test_a_trace_of_format_1_from_another_machine_still_compares():
    stored = BrickTracer.load(ROOT / "tests/observe/format-1.trace")
    values = np.arange(70_000) % 101 - 50
    assert BrickTracer.compare(stored, traced(values), 1e-9).is_equivalent()
    assert not BrickTracer.compare(stored, traced(values[::-1])).is_equivalent()


def test_a_file_that_is_cut_short_newer_or_foreign_says_so(tmp_path):
    path = tmp_path / "a.trace"
    traced(X, verbose=True).save(path)
    whole, header = path.read_bytes(), json.loads(zipfile.Path(path, "header.json").read_text())

    def fails(message):
        with pytest.raises(hwrt.FileFormatError, match=rf"a\.trace.*{message}"):
            BrickTracer.load(path)

    for size in (0, 2, 40, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        fails("cut short")
    for change, message in (
        ({"format": 2}, "newer format 2"),
        ({"events": [{}], "arrays": []}, "damaged"),
        ({"kind": "x"}, "not an"),
    ):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("header.json", json.dumps(header | change))
        fails(message)
    path.write_text("name,norm\n")
    fails("not an hwrt trace")
    path.unlink()
    fails("No such file")
