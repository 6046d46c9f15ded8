"""2,000 requests with a third abandoned, after 1,000 that fill the bounded caches and start the threads."""

import asyncio
import contextlib
import gc
import random
import sys

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support import eventually, servers

pytestmark = pytest.mark.slow

WARM_UP, REQUESTS, CLIENTS = 1000, 2000, 12
WORDS = ("river", "lamp", "winter", "engine", "garden", "letter", "stone", "market")


async def soak(url, count):
    """Gives the server's metrics, once it is idle again."""
    chance, numbers, path = random.Random(count), iter(range(count)), "/v1/chat/completions"

    async def client():
        for number in numbers:
            body = {
                "messages": [{"role": "user", "content": " ".join(chance.choices(WORDS, k=2 + number % 16))}],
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


async def test_no_object_outlives_its_request(tiny):
    def blocks():
        gc.collect()
        return sys.getallocatedblocks()

    async with servers.embedded([tiny]) as server:
        await soak(server.url, WARM_UP)
        before, tensors = blocks(), len(server.rt.live_tensors())
        await soak(server.url, REQUESTS)
        print(f"blocks: {before:,}, then {blocks():,}")
        assert blocks() - before < 3 * REQUESTS
        assert len(server.rt.live_tensors()) == tensors


async def test_the_servers_resident_memory_is_flat(tiny):
    with servers.command(tiny, "--device", "cpu") as server:
        before, after = await soak(server.url, WARM_UP), await soak(server.url, REQUESTS)
    resident, files = ("process_resident_memory_bytes",), ("process_open_fds",)
    print(f"resident: {before[resident]:,.0f}, then {after[resident]:,.0f}")
    assert after[resident] - before[resident] < 8 << 20  # A huge page alone is 2 MiB.
    assert after[files] <= before[files] + 2
