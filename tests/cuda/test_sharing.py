"""DLPack, in and out."""

import gc
import traceback
import weakref

import numpy as np
import pytest

import hwrt
from hwrt import bricks
from hwrt.values import dlpack
from support import eventually, noise, stand_in

pytestmark = pytest.mark.cuda


class Foreign:
    """Another library's tensor: `view` of a tensor's GPU memory. No value is touched on the host."""

    def __init__(self, tensor, view=lambda layout: layout):
        self.layout, self.streams = view(dlpack.consume(tensor.__dlpack__())), []

    def __dlpack_device__(self):
        return dlpack.CUDA, 0

    def __dlpack__(self, stream):
        self.streams.append(stream)
        if self.layout.dtype == "bfloat16":
            return dlpack.produce(self.layout.ctypes.data, hwrt.Spec.of(self.layout), (dlpack.CUDA, 0), self)
        capsule = (
            self.layout.__dlpack__() if self.layout.flags.writeable else _writeable(self.layout).__dlpack__()
        )
        dlpack._header(capsule).device_type = dlpack.CUDA
        return capsule


def _writeable(layout):
    interface = layout.__array_interface__
    return np.asarray(dlpack._Holder(layout, interface | {"data": (interface["data"][0], False)}))


async def bytes_moved(rt):
    return (await rt.device("cuda").metrics()).bytes_moved


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64"])
async def test_a_tensor_on_the_same_gpu_is_not_copied(rt, dtype):
    values = hwrt.convert(np.arange(12).reshape(3, 4), dtype)
    foreign, before = Foreign(await rt.put(values)), await bytes_moved(rt)
    kept = (await rt.run(bricks.Add(), {"a": foreign, "b": foreign}, keep=True)).output
    assert await bytes_moved(rt) == before
    assert (await rt.get(kept) == 2 * np.arange(12).reshape(3, 4)).all()
    assert all(stream > 2 for stream in foreign.streams)


async def test_a_write_in_place_reaches_the_other_librarys_memory_but_put_copies(rt):
    keys, values = await rt.zeros((1, 1, 16, 16)), await rt.zeros((1, 1, 16, 16))
    copy, x = await rt.put(Foreign(values)), noise(1, 16)
    await rt.run(bricks.StoreKv(), x, x, Foreign(keys), Foreign(values), [3], [0], [[0]])
    assert ((await rt.get(values))[0, 0, 3] == x).all()
    assert not (await rt.get(copy)).any()


@pytest.mark.parametrize(
    ("dtype", "view"),
    [
        ("float32", lambda x: x.T),
        ("float32", lambda x: x[::-1, 1::2]),
        ("float32", lambda x: x.reshape(-1)[1:]),
        ("float16", lambda x: x[:, :3]),
        ("int8", lambda x: x[1:, 1:]),
        ("int64", lambda x: x[:, 2]),
        ("int64", lambda x: x.view(np.float64)),
        ("float32", lambda x: x[:0]),
    ],
)
async def test_other_layouts_and_float64_are_gathered_on_the_gpu(rt, dtype, view):
    values = (
        noise(5, 6).astype(np.float64).view(np.int64) if dtype == "int64" else (noise(5, 6) * 9).astype(dtype)
    )
    foreign, before = Foreign(await rt.put(values), view), await bytes_moved(rt)
    kept = (await rt.run(lambda x: bricks.Multiply()(x, x), foreign, keep=True)).output
    assert await bytes_moved(rt) == before
    expected = view(values).astype(kept.dtype.storage)
    np.testing.assert_array_equal(await rt.get(kept), expected * expected)


async def test_shared_memory_lasts_while_either_side_needs_it(rt):
    tensor = await rt.put(hwrt.convert(noise(1000), "bfloat16"))
    foreign, expected = Foreign(tensor), await rt.get(tensor)
    await rt.free(tensor)
    await rt.put(np.zeros(500))
    with pytest.raises(hwrt.UseAfterFreeError):
        tensor.__dlpack__()
    job, gone = await rt.start(lambda x: x, foreign), weakref.ref(foreign)
    del foreign
    gc.collect()
    assert (await job).output.tobytes() == expected.tobytes()
    await eventually(lambda: gone() is None)


async def test_a_gpu_tensor_reaches_the_host_where_it_has_to(rt):
    foreign, host = Foreign(await rt.put(noise(4))), await rt.zeros((4,), device="cpu")
    await rt.write(host, foreign)
    copies = [host, await rt.put(foreign, device="simd"), await rt.put(foreign, dtype="float32")]
    assert [(await rt.get(copy) == noise(4)).all() for copy in copies] == [True] * 3
    assert ((await rt.run(bricks.Add(), foreign, 0.0, device="cpu")).output == noise(4)).all()


async def test_what_cannot_be_shared_is_refused_by_name(rt):
    foreign = Foreign(await rt.put(noise(4)))
    with pytest.raises(hwrt.InvalidInputError, match="not in host memory"):
        await rt.run(lambda: bricks.Silu()(foreign))
    with pytest.raises(hwrt.InvalidInputError, match="int16 is not supported on the GPU"):
        await rt.run(bricks.Silu(), Foreign(await rt.put(noise(4)), lambda x: x.view(np.int16)))
    foreign.__dlpack_device__ = lambda: (dlpack.CUDA, 77)
    with pytest.raises(hwrt.DeviceUnavailableError, match=r"\(2, 77\)"):
        await rt.run(bricks.Silu(), foreign)
    with pytest.raises(BufferError, match="q8_0"):
        (await rt.put(noise(32), dtype="q8_0")).__dlpack__()
    with pytest.raises(hwrt.InvalidInputError, match=r"rt\.get"):
        np.from_dlpack(await rt.put(noise(4), device="cpu"))


async def test_an_error_reporter_can_print_every_local(rt):
    table = await rt.put(noise(3, 4))
    for inputs in (([99], Foreign(table)), ([0], Foreign(table, lambda x: x.view(np.int16)))):
        with pytest.raises(hwrt.InvalidInputError) as caught:
            await rt.run(bricks.Embedding(), *inputs)
        assert "Embedding" in "".join(
            traceback.TracebackException.from_exception(caught.value, capture_locals=True).format()
        )


async def test_shared_memory_is_not_freed_while_other_streams_cannot_be_waited_for(driver, rt):
    tensor = await rt.put(noise(1000))
    Foreign(tensor)
    before = driver["cuMemFreeAsync"]
    with driver.changed({"fail cuCtxRecordEvent": 900}):
        await rt.free(tensor)
    assert driver["cuMemFreeAsync"] == before
    await rt.zeros((1,))
    assert driver["cuMemFreeAsync"] > before


async def test_pytorch_shares_both_ways(rt):
    """Without a GPU, PyTorch still shows that it reads our capsules, and we its own, bfloat16 too."""
    torch = pytest.importorskip("torch", reason="needs PyTorch: run `make oracles`")
    on_gpu = stand_in.has_real_gpu() and torch.cuda.is_available()
    x = torch.arange(12, dtype=torch.bfloat16, device="cuda" if on_gpu else "cpu").reshape(3, 4)
    kept = (await rt.run(bricks.Multiply(), x, x.T.contiguous().T, keep=True)).output
    if on_gpu:
        assert await bytes_moved(rt) == 0
        shared = torch.from_dlpack(kept)
        assert shared.data_ptr() == dlpack.Foreign(kept.__dlpack__()).address
    else:
        array = hwrt.convert(await rt.get(kept), "bfloat16")
        shared = torch.from_dlpack(
            dlpack.produce(array.ctypes.data, hwrt.Spec.of(array), (dlpack.HOST, 0), array)
        )
    assert torch.equal(shared.float(), x.float() ** 2)


async def test_a_shared_float64_tensor_keeps_its_precision_on_a_device_that_has_it(rt):
    times = np.array([[1798563175.25, 0], [1798563170.0, 0]])
    foreign = Foreign(await rt.put(times.view(np.int64)), lambda x: x.view(np.float64)[:, 0])
    assert (await rt.run(lambda t: t[0] - t[1], foreign, device="cpu")).output == 5.25
    assert (await rt.put(foreign, device="cuda")).dtype == "float32"
