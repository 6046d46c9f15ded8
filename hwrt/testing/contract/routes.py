"""The marks that a routing kernel leaves, word for word against the same rules in NumPy."""

import numpy as np

from hwrt import Array, Spec, bricks
from hwrt.graph.tracing import trace
from hwrt.hardware import DeviceMemory, Feature, RouteMarks
from hwrt.testing.contract.registry import check
from hwrt.testing.device_under_test import DeviceUnderTest
from hwrt.testing.results import expect, expect_same, needs
from hwrt.testing.workloads import runs
from hwrt.values import route_record
from hwrt.values.route_record import RecordLayout, Router

_ROWS, _EXPERTS, _K = 9, 70, 3
_NAME = "router"


class _Recorded:
    """A routing node, its record on the device, and the words that the record should have."""

    _linked: DeviceMemory
    marks: RouteMarks

    def __init__(
        self, it: DeviceUnderTest, counting: bool = True, capacity: int = 20, ragged: bool = False
    ) -> None:
        needs(Feature.ROUTES in it.has.features, 'the feature "routes"')
        logits = Spec((_ROWS, _EXPERTS), ragged="rows" if ragged else None)
        self._graph = trace(lambda x: bricks.TopKRouter(_K)(x, name=_NAME), [logits]).graph
        expect(runs(it.device, self._graph), f'it claims the feature "routes", but cannot route {logits}')
        # Another record comes first, so that this one's offset counts.
        layout = RecordLayout({"other": Router(5, 1, 0), _NAME: Router(_EXPERTS, _K, 0)}, counting, capacity)
        blank = layout.blank(1, 7, 0)
        self._it, self._random, self._offset = it, np.random.default_rng(0), layout.offsets[_NAME]
        self._words = np.pad(blank, (0, layout.words - len(blank)))
        self.record = self._words[self._offset :]

    async def arm(self) -> None:
        self._linked = await self._it.link(self._graph)
        self.marks = RouteMarks(await self._it.store(self._words), {_NAME: self._offset})

    def logits(self, rows: int = _ROWS) -> Array:
        return self._random.standard_normal((rows, _EXPERTS), np.float32)

    async def run(self, logits: Array, armed: bool = True) -> list[Array]:
        rows = {"rows": len(logits)} if self._graph.nodes[0].is_ragged else {}
        launch = await self._it.launch(self._linked, logits, rows=rows, routes=self.marks if armed else None)
        routes, gates = map(np.asarray, launch.outputs)
        if armed:
            route_record.mark_routes(self.record, _EXPERTS, routes, gates)
        return [routes, gates]

    async def expect_right(self, when: str) -> None:
        expect_same(await self._it.device.read(self.marks.memory), self._words, f"{when}, the record")


@check()
async def replays_add_up_in_the_record(it: DeviceUnderTest) -> None:
    for counting, capacity in ((False, 0), (True, 20)):
        recorded = _Recorded(it, counting, capacity)
        await recorded.arm()
        for number in range(1, 5):
            await recorded.run(recorded.logits())
            await recorded.expect_right(f"after run {number}, with room to trace {capacity} rows")


@check()
async def an_unarmed_run_marks_nothing_and_gives_the_same_bits(it: DeviceUnderTest) -> None:
    recorded = _Recorded(it)
    await recorded.arm()
    logits = recorded.logits()
    for armed, unarmed in zip(await recorded.run(logits), await recorded.run(logits, False), strict=True):
        expect_same(armed, unarmed, "an armed run's output")
    await recorded.expect_right("after an armed run and an unarmed one")


@check()
async def a_row_without_experts_poisons_the_record(it: DeviceUnderTest) -> None:
    recorded = _Recorded(it, capacity=0)
    await recorded.arm()
    spoiled = recorded.logits()
    spoiled[4, 11] = np.nan
    for logits in (spoiled, recorded.logits()):
        await recorded.run(logits)
        expect(recorded.record[route_record.POISON], "a row with a NaN was given experts")
        await recorded.expect_right("after a row with a NaN")


@check()
async def the_count_saturates(it: DeviceUnderTest) -> None:
    recorded = _Recorded(it)
    recorded.record[route_record.COUNT] = route_record.MOST - _ROWS * _K - 5
    await recorded.arm()
    for _ in range(3):
        await recorded.run(recorded.logits())
        await recorded.expect_right("with a count near 2³²")


@check()
async def padding_rows_are_not_marked(it: DeviceUnderTest) -> None:
    needs(Feature.RAGGED in it.has.features, 'the feature "ragged"')
    recorded = _Recorded(it, ragged=True)
    await recorded.arm()
    for rows in (2, 0, _ROWS, 1):
        await recorded.run(recorded.logits(rows))
        await recorded.expect_right(f"after a run on {rows} of {_ROWS} rows")


@check()
async def a_run_goes_on_without_a_record_that_was_freed(it: DeviceUnderTest) -> None:
    recorded = _Recorded(it)
    await recorded.arm()
    logits = recorded.logits()
    before = await recorded.run(logits)
    await it.device.free_memory(recorded.marks.memory)
    successor = await it.store_bytes(0, recorded.marks.memory.size)
    expect_same((await recorded.run(logits))[0], before[0], "the output of a run whose record was freed")
    expect(not (await it.device.read(successor)).any(), "it marked the memory where the record had been")
