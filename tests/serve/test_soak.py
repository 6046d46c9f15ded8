"""2,000 requests with a third abandoned, after 1,000 that fill the bounded caches and start the threads."""

import asyncio
import contextlib
import ctypes
import gc
import random
import string
import sys

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from hwrt.compiler.signature import Signature
from hwrt.compiler.specialization import Specialization
from hwrt.scheduling.scheduler import Scheduler
from hwrt.values import spec
from support import eventually, servers

pytestmark = pytest.mark.slow

WARM_UP, REQUESTS, CLIENTS = 1000, 2000, 12
KEEP_ALIVE_SECONDS = 2


class MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (("counts", ctypes.c_size_t * 10),)


def heap_bytes():
    """What malloc has handed out and not got back. Unlike the resident size, it has no slack."""
    read = ctypes.CDLL(None).mallinfo2
    read.restype = MallocInfo
    _, _, _, _, mapped, _, _, in_arenas, _, _ = read().counts
    return mapped + in_arenas


async def soak(url, count):
    """Gives the server's metrics, once it is idle again."""
    chance, numbers, path = random.Random(count), iter(range(count)), "/v1/chat/completions"

    async def client():
        for number in numbers:
            words = ("".join(chance.choices(string.ascii_lowercase, k=6)) for _ in range(2 + number % 16))
            body = {
                "messages": [{"role": "user", "content": " ".join(words)}],
                "stream": chance.random() < 0.5,
                "logprobs": chance.random() < 0.3,
                "temperature": chance.randrange(2),
                "max_tokens": 6 if number % 3 else None,
                "ignore_eos": True,
            }
            reader, writer = await asyncio.open_connection(http.base_url.host, http.base_url.port)
            with contextlib.closing(writer):
                writer.write(servers.raw_post(path, body))
                if number % 3:
                    await reader.readuntil(b'"finish_reason":"length"')
                elif body["stream"] and chance.random() < 0.5:
                    await reader.readuntil(b'"delta"')
                else:  # It leaves while it is read, tokenised, queued or answered.
                    await asyncio.sleep(chance.uniform(0, 0.02))

    async def is_idle():
        status = (await http.get("/status")).json()
        return not (status["requests"]["unfinished"] or status["models"][0]["activity"]["used_tokens"])

    async with httpx2.AsyncClient(base_url=url, **servers.HTTP_OPTIONS) as http:
        await asyncio.gather(*(client() for _ in range(CLIENTS)))
        await eventually(is_idle)
        families = text_string_to_metric_families((await http.get("/metrics")).text)
    metrics = {
        (each.name, *each.labels.values()): each.value for family in families for each in family.samples
    }
    assert metrics["hwrt_requests_total", path, "499"] > 0.3 * count
    return metrics


@pytest.mark.long
async def test_nothing_outlives_its_request(tiny):
    """Python's small objects are counted as blocks. Larger ones, and all that libraries hold, are heap."""

    def held():
        """Without the bounded caches of shapes, which fill at a pace that depends on the timing."""
        spec._of_array.cache_clear()
        spec._with_rows.cache_clear()
        for each in gc.get_objects():
            if type(each) is Specialization:
                each._surveys.clear()
            elif type(each) is Signature:
                each._layouts.clear()
            elif type(each) is Scheduler:
                each.forget_decisions()
        gc.collect()
        return sys.getallocatedblocks(), heap_bytes()

    async def settle():
        """uvicorn keeps a connection that was reset until its keep-alive timer ends."""
        await asyncio.sleep(KEEP_ALIVE_SECONDS + 0.5)

    def is_flat(before, after):
        return after[0] - before[0] < 3 * REQUESTS and after[1] - before[1] < 512 * REQUESTS

    async with servers.embedded([tiny], keep_alive=KEEP_ALIVE_SECONDS) as server:
        await soak(server.url, WARM_UP)
        await settle()
        before, tensors = held(), len(server.rt.live_tensors())
        await soak(server.url, REQUESTS)
        await settle()
        after = held()
        print(f"blocks and bytes of heap: {before}, then {after}")
        assert is_flat(before, after)
        assert len(server.rt.live_tensors()) == tensors

        for size, pieces in ((1024, 1), (256, 4)):  # The gauges see a KiB a request, however it is cut.
            leak = [bytes(size) for _ in range(pieces * REQUESTS)]
            assert not is_flat(after, held())
            leak.clear()


@pytest.mark.exhaustive
async def test_the_servers_resident_memory_is_flat(tiny):
    with servers.command(tiny, "--device", "cpu") as server:
        before, after = await soak(server.url, WARM_UP), await soak(server.url, REQUESTS)
    resident, files = ("process_resident_memory_bytes",), ("process_open_fds",)
    print(f"resident: {before[resident]:,.0f}, then {after[resident]:,.0f}")
    assert after[resident] - before[resident] < 8 << 20  # malloc keeps freed memory for each thread.
    assert after[files] <= before[files] + 2
