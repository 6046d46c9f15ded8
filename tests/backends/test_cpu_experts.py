"""The experts' products on `cpu`, and its routing kernel's marks against those of `route_record`."""

from contextlib import closing

import numpy as np
import pytest

import hwrt
from hwrt import Spec, bricks, convert
from hwrt.graph.tracing import trace
from hwrt.hardware import HardwareConfig, RouteCell
from hwrt.values import route_record as record
from hwrt_cpu.driver import CpuDriver, CpuOptions
from support import noise

EXPERTS, K, ROWS = 40, 3, 900
LAYER = bricks.ExpertFeedForward()


def stacks(dtype, width=64, inner=96):
    shapes = [(inner, width), (inner, width), (width - 11, inner)]
    return [convert(noise(5, *shape, seed=i) / 8, dtype) for i, shape in enumerate(shapes)]


def routed(rows, choices):
    return noise(rows, 64), np.random.default_rng(0).choice(choices, (rows, 2)), noise(rows, 2)


@pytest.mark.parametrize("dtype", ["float16", "q4_0"])
def test_a_packed_stack_gives_the_same_bits_and_is_read_and_written_as_before(path, dtype):
    weights, inputs = stacks(dtype), routed(130, [-1, 0, 1, 1, 4])
    *_, down = held = [path.put(stack) for stack in weights]
    for _ in range(2):
        packed = path.run(lambda *rows: LAYER(*rows, *held), *inputs)
        assert packed.tobytes() == path.run(LAYER, *inputs, *weights).tobytes()
        assert path.get(down).tobytes() == weights[2].tobytes()
        widened = [path.run(bricks.Cast("float32"), each) for each in (down, weights[2])]
        np.testing.assert_array_equal(*widened)
        weights[2][1] = weights[2][3]
        path.write(down, weights[2][1:2], 1)


def test_experts_that_nobody_chose_do_not_count_and_a_wrong_id_is_an_error(path):
    weights, inputs = stacks("float16"), routed(9, [1, 3])
    clean = path.run(LAYER, *inputs, *weights)
    for stack in weights:
        stack[[0, 2, 4]] = np.nan
    assert path.run(LAYER, *inputs, *weights).tobytes() == clean.tobytes()
    for wrong in (-2, 5, 2**32 + 1):
        inputs[1][-1, 1] = wrong
        with pytest.raises(hwrt.InvalidInputError, match=f"index {wrong} is out of range for size 5"):
            path.run(LAYER, *inputs, *weights)


def test_a_row_that_the_router_cannot_place_comes_out_as_nan(path):
    logits = noise(3, 5)
    logits[1, 2] = np.nan
    output = path.run(LAYER, noise(3, 64), *path.run(bricks.TopKRouter(2), logits), *stacks("q8_0"))
    assert np.isnan(output).mean(1).tolist() == [0, 1, 0]


def blank(counting=True, capacity=0, count=0, rows=0):
    """A record, a word that nothing may touch, its trace, and another such word."""
    size = record.record_words(EXPERTS, counting)
    words = np.zeros(size + 2 * K * capacity + 2, np.uint32)
    words[: record.HEADER_WORDS], words[[size, -1]] = [7, 8, 9, 0, 0, count], 0xABCD
    extras = words[record.HEADER_WORDS + record.bitmap_words(EXPERTS) :]
    extras[: record.ARRIVED] = counting, capacity, size + 1, rows
    return words


class Routers:
    """Two routing nodes in one graph, on the bare driver. The second sees the logits negated."""

    def __init__(self, driver):
        router, spec = bricks.TopKRouter(K), Spec((ROWS, EXPERTS), ragged="rows")
        graph = trace(lambda first, second: (*router(first), *router(second)), [spec, spec]).graph
        self.driver, self.executable = driver, driver.link(graph, {}).loaded()
        self.names = [node.name for node in graph.nodes]

    def cell(self, words, offset=3):
        buffer = self.driver.allocate(Spec([offset + len(words)], "uint32"))
        self.driver.write(buffer, words, offset)
        return RouteCell(buffer, offset)

    def words(self, cell):
        return self.driver.read(cell.buffer)[cell.offset :].tolist()

    def run(self, logits):
        outputs = self.executable.run([logits, -logits], {"rows": len(logits)}, False)
        return outputs[:2], outputs[2:]


@pytest.fixture(scope="module")
def routers():
    with closing(CpuDriver(HardwareConfig("cpu:0", options=CpuOptions(threads=3)))) as driver:
        assert "routes" in driver.capabilities.features
        yield Routers(driver)


RECORDS = {
    "a bitmap alone": blank(counting=False),
    "a trace with room": blank(capacity=1000),
    "a trace that fills": blank(capacity=50),
    "a count that just fits": blank(count=record.MOST - K * (1 + ROWS + 9)),
    "a count that saturates": blank(count=record.MOST - 100),
    "rows that saturate": blank(capacity=4, rows=record.MOST - 20),
}


@pytest.mark.parametrize("name", RECORDS)
def test_marks_accumulate_over_replays_as_they_do_in_numpy(routers, name):
    start = RECORDS[name]
    expected, cells = [start.copy(), start.copy()], [routers.cell(start), routers.cell(start, 0)]
    routers.executable.aim(dict(zip(routers.names, cells, strict=True)))
    for turn, rows in enumerate([1, 0, ROWS, 9]):
        outputs = routers.run(noise(rows, EXPERTS, seed=turn))
        for words, cell, output in zip(expected, cells, outputs, strict=True):
            record.mark_routes(words, EXPERTS, *output)
            assert routers.words(cell) == words.tolist(), f"run {turn}"
    assert expected[0][record.OVERFLOW] == (name == "a count that saturates")


def test_a_row_with_nan_poisons_the_record_and_sets_no_bit(routers):
    cell, logits = routers.cell(blank()), noise(3, EXPERTS)
    logits[1, 37] = np.nan
    routers.executable.aim({routers.names[0]: cell})
    routers.run(logits)
    routers.run(logits[:1])
    bitmap, _ = record.cpu_bitmap(np.argsort(-logits[[0, 2]])[:, :K], EXPERTS)
    assert routers.words(cell)[record.OVERFLOW : record.HEADER_WORDS + 2] == [0, 1, 3 * K, *bitmap]


def test_only_the_nodes_aimed_at_mark_and_outputs_stay_the_same_bytes(routers):
    logits, cell, expected, seen = noise(20, EXPERTS), routers.cell(blank()), blank(), set()
    for aimed in (None, 1, None, 0, None):
        routers.executable.aim({} if aimed is None else {routers.names[aimed]: cell})
        outputs = routers.run(logits)
        seen.add(b"".join(array.tobytes() for pair in outputs for array in pair))
        if aimed is not None:
            record.mark_routes(expected, EXPERTS, *outputs[aimed])
        assert routers.words(cell) == expected.tolist()
    assert len(seen) == 1
