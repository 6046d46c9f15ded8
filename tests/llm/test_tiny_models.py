"""Tiny random checkpoints of each kind, against what transformers gives for them."""

import anyio
import pytest

import hwrt
from hwrt.llm.engine import batching, decoder, engine
from support import oracle
from support.checkpoints import IDS, KINDS, write_checkpoint

SETUPS = [("simd", None, 1e-4), ("cpu", "float32", 1e-4), ("cpu", None, 2e-3), ("cpu", "q8_0", 0.09)]


@pytest.mark.sample(5)
@pytest.mark.parametrize(
    ("kind", "device", "weights", "limit"),
    [(kind, *setup) for kind in KINDS for setup in SETUPS],
)
async def test_it_gives_what_transformers_gives(rt, tmp_path, kind, device, weights, limit):
    expected = oracle.recorded()[kind]
    model = await hwrt.llm.load(rt, write_checkpoint(tmp_path, **KINDS[kind]), device=device, weights=weights)
    if (kind, weights) == ("qwen3_moe", "q8_0"):
        limit = 0.15  # Rounding the weights alone, with exact arithmetic, flips routes and gives 0.105.
    assert oracle.distance((await model.score(IDS)).logprobs, expected) <= limit
    answer = await model.generate(oracle.CHAT, max_tokens=oracle.ANSWER_TOKENS)
    assert answer.prompt_tokens == expected["prompt"]
    if weights != "q8_0":
        assert answer.tokens == expected["answer"]


@pytest.mark.sample(4)
@pytest.mark.parametrize("weights", ["float32", "float16", "bfloat16", "q8_0"])
async def test_on_cpu_the_bits_are_the_same_for_any_chunks_threads_and_company(folder, monkeypatch, weights):
    prompt, seen = (IDS * 7)[:600], set()
    for threads, rows, others in ((1, decoder.MAX_ROWS, 0), (2, 1, 0), (5, 37, 3), (3, 100, 15)):
        monkeypatch.setattr(engine, "Batcher", lambda _, rows=rows: batching.Batcher(rows))
        async with hwrt.Runtime(hwrt.Config(backends={"cpu": {"threads": threads}})) as rt:
            model = await hwrt.llm.load(rt, folder, device="cpu", weights=weights, cache_tokens=4096)
            async with anyio.create_task_group() as tasks:
                for index in range(others):
                    tasks.start_soon(model.generate(IDS[index:], max_tokens=30, ignore_eos=True)._complete)
                answer = await model.generate(prompt, max_tokens=8, ignore_eos=True)
            assert (await model.score(prompt + answer.tokens)).logprobs[-8:] == answer.logprobs
            seen.add((*answer.tokens, *answer.logprobs))
    assert len(seen) == 1
