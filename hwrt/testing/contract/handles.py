"""Handles to memory, their accounting and their misuse."""

from dataclasses import replace

import numpy as np

from hwrt import (
    DoubleFreeError,
    HandleError,
    OutOfMemoryError,
    UseAfterFreeError,
    UseAfterResetError,
    WrongDeviceError,
)
from hwrt.hardware import DeviceMemory
from hwrt.testing.contract.registry import check
from hwrt.testing.device_under_test import DeviceUnderTest
from hwrt.testing.results import expect, expect_error, needs

_LIMIT = 8 << 20


async def _expect_refused(
    it: DeviceUnderTest, memory: DeviceMemory, error: type[HandleError], which: str
) -> None:
    """Expect each use of a handle to fail. `memory` was made for the workload's input."""
    await expect_error(error, f"reading {which}", it.device.read(memory))
    await expect_error(error, f"writing {which}", it.device.write(memory, it.workload.first))
    await expect_error(error, f"a run on {which}", it.launch(await it.link(), memory))


@check()
async def memory_is_counted(it: DeviceUnderTest) -> None:
    before, memory = await it.used(), await it.device.allocate_memory(1000)
    expect(memory.device_id == it.id and memory.size >= 1000, f"1,000 bytes on {it.id} became {memory}")
    grown = await it.used() - before
    expect(grown >= 1000, f"1,000 bytes were allocated, but its status counts {grown:,}")
    await it.device.free_memory(memory)
    await it.expect_used(before, "after an allocation was freed")


@check()
async def runs_leave_no_memory_behind(it: DeviceUnderTest) -> None:
    graph = it.workload.graph(3)
    constants = await it.constants_of(graph)
    before, linked = await it.used(), await it.device.link(graph, constants)
    await it.launch(linked, it.workload.first)
    for memory in (*(await it.launch(linked, it.workload.first, keep=True)).outputs, linked):
        assert isinstance(memory, DeviceMemory), "a run with `keep` gave an array"
        await it.device.free_memory(memory)
    await it.expect_used(before, "after a graph and its outputs were freed")


@check(memory_limit=_LIMIT)
async def past_its_limit_it_refuses_and_goes_on(it: DeviceUnderTest) -> None:
    first = await it.device.allocate_memory(_LIMIT // 2)
    await expect_error(OutOfMemoryError, "passing memory_limit", it.device.allocate_memory(_LIMIT // 2 + 1))
    await it.device.free_memory(first)
    await it.device.free_memory(await it.device.allocate_memory(_LIMIT // 2 + 1))
    await it.expect_working("after it ran out of memory")


@check()
async def freeing_twice_is_an_error(it: DeviceUnderTest) -> None:
    for memory in (await it.store_bytes(1), await it.link()):
        await it.device.free_memory(memory)
        successor = await it.store_bytes(2)
        await expect_error(DoubleFreeError, "freeing twice", it.device.free_memory(memory))
        expect((await it.device.read(successor) == 2).all(), "freeing twice harmed a later allocation")


@check()
async def use_after_free_is_an_error(it: DeviceUnderTest) -> None:
    memory, linked = await it.store(it.workload.first), await it.link()
    await it.device.free_memory(memory)
    await it.device.free_memory(linked)
    await it.store(it.workload.first)  # It may take the freed one's address.
    await _expect_refused(it, memory, UseAfterFreeError, "freed memory")
    await expect_error(UseAfterFreeError, "launching a freed graph", it.launch(linked, it.workload.first))


@check()
async def a_graph_never_reads_a_freed_constant(it: DeviceUnderTest) -> None:
    """It may keep the constant alive, or refuse to run."""
    graph = it.workload.graph()
    needs(graph.constants, "a brick with two inputs")
    constants = await it.constants_of(graph)
    linked = await it.device.link(graph, constants)
    for value, memory in constants.items():
        await it.device.free_memory(memory)
        await it.store(np.zeros_like(np.asarray(value.constant)))
    await expect_error(UseAfterFreeError, "linking with a freed constant", it.device.link(graph, constants))
    try:
        launch = await it.launch(linked, it.workload.first)
    except UseAfterFreeError:
        return
    it.judge(0, launch.outputs, "a graph whose constants were freed")


@check()
async def use_after_a_reset_is_an_error(it: DeviceUnderTest) -> None:
    memory, linked = await it.store(it.workload.first), await it.link()
    await it.device.reset()
    await it.store(it.workload.first)
    await _expect_refused(it, memory, UseAfterResetError, "memory from before a reset")
    await expect_error(UseAfterResetError, "freeing it", it.device.free_memory(memory))
    await expect_error(UseAfterResetError, "launching an old graph", it.launch(linked, it.workload.first))


@check()
async def a_foreign_handle_is_an_error(it: DeviceUnderTest) -> None:
    own = await it.store(it.workload.first)
    async with it.target.open() as rt:
        foreigners = {
            "another device's memory": replace(own, device_id="another:0"),
            "another runtime's memory": await DeviceUnderTest(it.target, rt).store(it.workload.first),
        }
        for which, memory in foreigners.items():
            await _expect_refused(it, memory, WrongDeviceError, which)
            await expect_error(WrongDeviceError, f"freeing {which}", it.device.free_memory(memory))


@check()
async def tensors_and_graphs_are_told_apart(it: DeviceUnderTest) -> None:
    memory, linked = await it.store(it.workload.first), await it.link()
    await _expect_refused(it, linked, HandleError, "a linked graph")
    await expect_error(HandleError, "launching a tensor", it.launch(memory, it.workload.first))
