"""The experts' products in programs, and the routing kernel's marks against those of `route_record`."""

from contextlib import ExitStack, closing

import numpy as np
import pytest

import hwrt
from hwrt import Spec, bricks, convert
from hwrt.graph.tracing import trace
from hwrt.hardware import HardwareConfig, RouteCell
from hwrt.values import route_record as record
from hwrt_cuda.driver import CudaDriver
from support import noise, stand_in
from support.launches import kernels_of

pytestmark = pytest.mark.cuda

EXPERTS, K, CAPACITY = 40, 3, 90


def layer(x, experts, gates, gate, up, down):
    inner = bricks.ExpertGatedLinear()(x, experts, gate, up)
    return bricks.Add()(x, bricks.ExpertLinear()(inner, experts, gates, down))


def stacks(dtype, count=5, width=64, inner=96):
    shapes = [(inner, width), (inner, width), (width, inner)]
    return [convert(noise(count, *shape, seed=i) / 8, dtype) for i, shape in enumerate(shapes)]


def rows_of(capacity):
    return [
        Spec((capacity, size), dtype, "rows")
        for size, dtype in ((64, "float32"), (2, "int32"), (2, "float32"))
    ]


@pytest.mark.parametrize(
    ("rows", "dtype", "kernels"),
    [
        (1, "float16", "project_rows_float16 project_rows_float16"),
        (
            16,
            "float16",
            "round_rows group_routes narrow_tiles_float16 round_rows narrow_tiles_float16 mix_routes",
        ),
        (16, "float32", "group_routes expert_squares expert_squares mix_routes"),
    ],
)
def test_a_layer_groups_its_routes_once_and_takes_in_its_residual(rows, dtype, kernels):
    assert kernels_of(layer, [*rows_of(rows), *map(Spec.of, stacks(dtype))]) == kernels.split()


@pytest.mark.parametrize("dtype", ["float32", "float16", "q4_0"])
@pytest.mark.parametrize("capacity", [4, 70])
async def test_a_ragged_layer_agrees_with_simd_however_its_routes_fall(rt, dtype, capacity):
    weights, random = stacks(dtype), np.random.default_rng(0)
    program = await rt.capture(lambda *rows: layer(*rows, *weights), *rows_of(capacity))
    rounding = min(hwrt.DType.of(dtype).epsilon, 1 / 127)
    for rows, choices in ((capacity, [-1, 0, 1, 4]), (capacity, [3]), (0, [0]), (3, [2, 4]), (2, [-1])):
        inputs = noise(rows, 64), random.choice(choices, (rows, 2)).astype(np.int32), noise(rows, 2) / 2
        found, expected = [(await rt.run(program, *inputs, device=name)).output for name in ("cuda", "simd")]
        np.testing.assert_allclose(found, expected, atol=1e-4 + 16 * rounding)


@pytest.mark.parametrize(("rows", "dtype"), [(2, "float16"), (9, "float16"), (9, "float32")])
async def test_experts_that_nobody_chose_do_not_count_and_a_wrong_id_is_an_error(rt, rows, dtype):
    weights, experts = stacks(dtype), np.tile([1, 3], (rows, 1))
    inputs = noise(rows, 64), experts, noise(rows, 2), *weights
    clean = (await rt.run(layer, *inputs)).output
    for stack in weights:
        stack[[0, 2, 4]] = np.nan
    assert (await rt.run(layer, *inputs)).output.tobytes() == clean.tobytes()
    for wrong in (-2, 5, 2**32 + 1):
        experts[-1, 1] = wrong
        with pytest.raises(hwrt.InvalidInputError, match=f"index {wrong} is out of range for size 5"):
            await rt.run(layer, *inputs)


def blank(counting=True, capacity=0, count=0, rows=0):
    """A record, a word that nothing may touch, its trace, and another such word."""
    size = record.record_words(EXPERTS, counting)
    words = np.zeros(size + 2 * K * capacity + 2, np.uint32)
    words[: record.HEADER_WORDS], words[[size, -1]] = [7, 8, 9, 0, 0, count], 0xABCD
    extras = words[record.HEADER_WORDS + record.bitmap_words(EXPERTS) :]
    extras[: record.ARRIVED] = counting, capacity, size + 1, rows
    return words


class Routers:
    """Two routing nodes in one graph, on the bare driver."""

    def __init__(self, device):
        router, spec = bricks.TopKRouter(K), Spec((CAPACITY, EXPERTS), ragged="rows")
        graph = trace(lambda first, second: (*router(first), *router(second)), [spec, spec]).graph
        self.device, self.executable = device, device.link(graph, {}).loaded()
        self.names = [node.name for node in graph.nodes]

    def cell(self, words, offset=3):
        padded = np.concatenate([np.zeros(offset, np.uint32), words])
        buffer = self.device.allocate(Spec.of(padded))
        self.device.write(buffer, padded, 0)
        return RouteCell(buffer, offset)

    def words(self, cell):
        return self.device.read(cell.buffer)[cell.offset :].tolist()

    def run(self, logits, timed=False):
        """Each node's experts and gates. The second sees the logits negated."""
        given = [self.device.borrow(each) for each in (logits, -logits)], {"rows": len(logits)}, False
        outputs = self.executable.run_timed(*given)[0] if timed else self.executable.run(*given)
        arrays = [self.device.take(output) for output in outputs]
        return arrays[:2], arrays[2:]

    def close(self):
        self.executable.close()


@pytest.fixture(params=[{"multiprocessors": 2}, {"backwards": 1}], ids=["forwards", "backwards"])
def routers(request, monkeypatch):
    stand_in.provide_driver()
    monkeypatch.setattr("hwrt_cuda.driver.working_tile_formats", lambda machine: frozenset())
    with ExitStack() as stack:
        if not stand_in.has_real_gpu():
            stack.enter_context(stand_in.load().changed(request.param))
        assert CudaDriver.count(None)
        config = HardwareConfig("cuda:0", cache_dir=stand_in.CACHE_DIR)
        yield stack.enter_context(closing(Routers(stack.enter_context(closing(CudaDriver(config))))))


RECORDS = {
    "a bitmap alone": blank(counting=False),
    "a trace with room": blank(capacity=200),
    "a trace that fills": blank(capacity=50),
    "a count that just fits": blank(count=record.MOST - K * (1 + CAPACITY + 9 + 1)),
    "a count that saturates": blank(count=record.MOST - 100),
    "rows that saturate": blank(capacity=4, rows=record.MOST - 20),
}


def test_marks_accumulate_over_replays_as_they_do_in_numpy(routers):
    assert "routes" in routers.device.capabilities.features
    for name, start in RECORDS.items():
        expected, cells = [start.copy(), start.copy()], [routers.cell(start), routers.cell(start, 0)]
        routers.executable.aim(dict(zip(routers.names, cells, strict=True)))
        for turn, rows in enumerate([1, 0, CAPACITY, 9, 1]):
            outputs = routers.run(noise(rows, EXPERTS, seed=turn), timed=turn == 3)
            for words, cell, routed in zip(expected, cells, outputs, strict=True):
                record.mark_routes(words, EXPERTS, *routed)
                assert routers.words(cell) == words.tolist(), f"{name}, run {turn}"
        assert expected[0][record.OVERFLOW] == (name == "a count that saturates")


def test_a_row_with_nan_poisons_the_record_and_sets_no_bit(routers):
    expected, logits = blank(capacity=8), noise(3, EXPERTS)
    cell, logits[1, 37] = routers.cell(expected), np.nan
    routers.executable.aim({routers.names[0]: cell})
    for rows in (logits, logits[:1]):
        record.mark_routes(expected, EXPERTS, *routers.run(rows)[0])
    bitmap, _ = record.cpu_bitmap(np.argsort(-logits[[0, 2]])[:, :K], EXPERTS)
    assert routers.words(cell) == expected.tolist()
    assert routers.words(cell)[record.OVERFLOW : record.HEADER_WORDS + 2] == [0, 1, 3 * K, *bitmap]


def test_only_the_nodes_aimed_at_mark_and_outputs_stay_the_same_bytes(routers):
    logits, cell, expected = noise(20, EXPERTS), routers.cell(blank()), blank()
    plain = routers.run(logits)
    for aimed in (1, None, 0, None):
        routers.executable.aim({} if aimed is None else {routers.names[aimed]: cell})
        assert [a.tobytes() for pair in routers.run(logits) for a in pair] == [
            a.tobytes() for pair in plain for a in pair
        ]
        if aimed is not None:
            record.mark_routes(expected, EXPERTS, *plain[aimed])
        assert routers.words(cell) == expected.tolist()


def test_arming_records_no_graph_and_a_marking_run_makes_no_extra_call(routers, driver):
    def calls_of(work):
        names = [
            "cuGraphInstantiateWithFlags",
            "cuGraphLaunch",
            "cuEventSynchronize",
            "cuMemcpyHtoDAsync",
            "cuMemAllocFromPoolAsync",
        ]
        before = [driver[name] for name in names]
        work()
        return [driver[name] - count for name, count in zip(names, before, strict=True)]

    cell = routers.cell(blank())
    assert calls_of(lambda: routers.executable.aim({routers.names[0]: cell})) == [0] * 5
    assert calls_of(lambda: routers.run(noise(5, EXPERTS))) == [0, 1, 1, 1, 0]
