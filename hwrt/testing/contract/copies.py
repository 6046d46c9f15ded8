"""Moving values between the host and a device."""

import mmap
from collections.abc import Iterable

import numpy as np

from hwrt import DType, InvalidInputError, Spec, UnsupportedError
from hwrt.hardware import Image, MappingDevice
from hwrt.testing.contract.registry import check
from hwrt.testing.device_under_test import DeviceUnderTest
from hwrt.testing.generators import Draw
from hwrt.testing.results import expect, expect_error, expect_same, needs
from hwrt.values.arrays import as_plain
from hwrt.values.dtypes import BUILT_IN_DTYPES


def _shapes(dtype: DType) -> list[tuple[int, ...]]:
    if dtype.block == 1:
        return [(), (0,), (4, 0), (1,), (67,), (5, 3), (37, 2, 33), (70, 4099)]
    return [(0, dtype.block), (5 * dtype.block,), (5, dtype.block), (37, 2, 3 * dtype.block)]


async def _copy(it: DeviceUnderTest, dtypes: Iterable[DType]) -> None:
    for dtype in dtypes:
        for number, shape in enumerate(_shapes(dtype)):
            spec, draw = Spec(shape, dtype), Draw(dtype.name, number, it.target.seed)
            memory, blank = await it.device.allocate_tensor(spec), np.zeros(spec.storage_shape, dtype.storage)
            expect_same(await it.device.read(memory), blank, "a new tensor")
            for _ in range(4 if spec.size < 10_000 else 1):
                values = as_plain(draw.stressful(shape, dtype.name)).copy()
                await it.device.write(memory, values)
                expect_same(await it.device.read(memory), values, "a tensor that was written")
            if shape and len(values) > 4:
                values[2:-1] = as_plain(draw.array(shape, dtype.name))[2:-1]
                await it.device.write(memory, values[2:-1].copy(), 2 * (dtype.block if spec.ndim == 1 else 1))
                expect_same(await it.device.read(memory), values, "a tensor that was written from row 2 on")
            await it.device.free_memory(memory)


def _add_check_of(dtype: DType) -> None:
    @check(f"{dtype}_is_kept_exactly")
    async def is_kept_exactly(it: DeviceUnderTest) -> None:
        needs(dtype in it.has.dtypes, f"the dtype {dtype}")
        await _copy(it, [dtype])


for _dtype in sorted(BUILT_IN_DTYPES, key=lambda each: (each.block, each.name)):
    _add_check_of(_dtype)


@check()
async def its_own_dtypes_are_kept_exactly(it: DeviceUnderTest) -> None:
    needs(own := it.has.dtypes - BUILT_IN_DTYPES - {DType.of("opaque")}, "a dtype of its own")
    await _copy(it, own)


@check()
async def an_undeclared_dtype_is_refused(it: DeviceUnderTest) -> None:
    needs(lacking := BUILT_IN_DTYPES - it.has.dtypes - {DType.of("uint8")}, "that it lacks any dtype")
    for dtype in lacking:
        spec = Spec((2, dtype.block), dtype)
        await expect_error(UnsupportedError, f"allocating {spec}", it.device.allocate_tensor(spec))


@check()
async def new_memory_is_zero_even_where_it_is_reused(it: DeviceUnderTest) -> None:
    for size in (1, 100, 4096, 1 << 20):
        for _ in range(2):
            memory = await it.device.allocate_memory(size)
            expect_same(await it.device.read(memory), np.zeros(size, np.uint8), "new memory")
            await it.device.write(memory, np.full(size, 0xA5, np.uint8))
            await it.device.free_memory(memory)


@check()
async def allocations_do_not_overlap(it: DeviceUnderTest) -> None:
    sizes = [1, 3, 64, 65, 255, 4097, 3, 1]
    held = [await it.store_bytes(fill, size) for fill, size in enumerate(sizes, 1)]
    await it.device.free_memory(held[3])
    held[3] = await it.store_bytes(4, sizes[3])
    for fill, (memory, size) in enumerate(zip(held, sizes, strict=True), 1):
        expect_same(await it.device.read(memory), np.full(size, fill, np.uint8), "one of several allocations")


@check()
async def the_host_and_the_device_share_no_array(it: DeviceUnderTest) -> None:
    given = np.full(64, 1, np.uint8)
    memory = await it.device.allocate_memory(given.size)
    await it.device.write(memory, given)
    given[:] = 2
    first = await it.device.read(memory)
    expect((first == 1).all(), "a tensor changed with the array that had been written to it")
    expect(first.flags.writeable, "what `read` gives belongs to the caller, but is read-only")
    await it.device.write(memory, given)
    expect((first == 1).all(), "an array that had been read changed with its tensor")


@check()
async def a_write_that_does_not_fit_is_refused(it: DeviceUnderTest) -> None:
    memory, zeros = await it.store_bytes(1, 8), np.zeros(4, np.uint8)
    for what, array, at in (
        ("past the end", zeros, 5),
        ("at a negative row", zeros, -5),
        ("of another dtype", zeros.view(np.int8), 0),
        ("of another rank", zeros.reshape(2, 2), 0),
    ):
        await expect_error(InvalidInputError, f"a write {what}", it.device.write(memory, array, at))
    expect((await it.device.read(memory) == 1).all(), "a write that was refused changed the tensor")


@check()
async def an_adopted_image_holds_the_exposed_values(it: DeviceUnderTest) -> None:
    device = it.device
    needs(isinstance(device, MappingDevice) and await device.image_layout(), "mapping tensors from files")
    assert isinstance(device, MappingDevice)
    graph = it.workload.graph()
    originals = await it.constants_of(graph)
    await device.link(graph, originals)
    blanks = {value: await device.allocate_tensor(value.spec) for value in originals}
    linked = await device.link(graph, blanks)
    for value, memory in originals.items():
        image = await device.expose(memory)
        pages = np.frombuffer(mmap.mmap(-1, len(image.data)), np.uint8)
        pages[:] = image.data
        await device.adopt({blanks[value]: Image(pages, image.note)})
        expect_same(await device.read(blanks[value]), np.asarray(value.constant), "an adopted tensor")
    it.judge(0, (await it.launch(linked, it.workload.first)).outputs, "a graph whose constants were adopted")
