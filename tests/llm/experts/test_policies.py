"""What a running model keeps resident, and what its policy learns from."""

import sys
import threading

import numpy as np
import pytest

import hwrt
from hwrt import routes
from hwrt.llm.experts import learning
from support.checkpoints import write_checkpoint
from support.experts import EXPERT_BYTES, EXPERTS, LAYERS, K, answer, load_tiered, watch_reads, write_mixture
from support.generations import ask, ids


def policy(worth):
    return type("Own", (routes.Lru,), {"worth": worth})


ODD = {
    "the worst choice": policy(lambda self, token: -routes.Lru.worth(self, token)),
    "nothing stays": policy(lambda self, token: self.table - np.inf),
    "all must stay": policy(lambda self, token: self.table + np.inf),
    "not a number": policy(lambda self, token: self.table + np.nan),
    "the largest numbers": policy(lambda self, token: np.where(routes.Lru.worth(self, token), 1e308, -1e308)),
    "pinned": "pinned",
}
FAILING = {
    "raises": policy(lambda self, token: 1 / 0),
    "exits": policy(lambda self, token: sys.exit(1)),
    "gives nothing": policy(lambda self, token: None),
    "gives another shape": policy(lambda self, token: np.zeros((2, 2))),
}


@pytest.mark.slow
@pytest.mark.sample(10)
@pytest.mark.parametrize("name", ODD | FAILING)
async def test_a_policy_changes_no_bit_and_one_that_fails_is_replaced(rt, mixture, expected, caplog, name):
    model = await load_tiered(rt, mixture, expert_policy=(ODD | FAILING)[name])
    assert [await answer(model), await answer(model)] == [expected] * 2
    is_replaced = model.activity().experts.policy == routes.DEFAULT_POLICY.__name__
    assert is_replaced == (name in FAILING) == len(caplog.messages)


@pytest.mark.slow
async def test_a_policy_that_hangs_is_replaced(rt, mixture, expected, monkeypatch, caplog):
    monkeypatch.setattr(learning, "_PATIENCE_S", 0.02)
    release = threading.Event()
    model = await load_tiered(rt, mixture, expert_policy=policy(lambda self, token: release.wait(20)))
    assert await answer(model) == expected
    release.set()
    assert "took more than 0.02 s" in caplog.text


async def test_prefill_reads_each_expert_once_and_keeps_what_decoding_uses(rt, mixture, monkeypatch):
    reads = watch_reads(monkeypatch)
    model = await load_tiered(rt, mixture, 6 * LAYERS, expert_policy="lfu")
    async with model.routes(trace=8) as recorder:
        await model.next_logprobs([7])
    used = recorder.last.trace.experts.reshape(LAYERS, K)
    kept = {(layer, expert) for layer in range(LAYERS) for expert in used[layer].tolist()}
    assert set(reads) == kept
    for seed in range(2):
        reads.clear()
        before = model.activity().experts.prefill
        await model.next_logprobs(ids(200, seed))
        assert (set(reads.values()), kept & set(reads)) == ({1}, set())
        assert model.activity().experts.prefill.bytes_read - before.bytes_read == len(reads) * EXPERT_BYTES
    reads.clear()
    await model.next_logprobs([7])
    assert not reads


@pytest.mark.slow
@pytest.mark.sample(6)
@pytest.mark.parametrize("slots", [4, 6])
@pytest.mark.parametrize("name", ["lru", "lfu", "lrfu"])
async def test_the_hit_rate_is_that_of_a_replay(tmp_path, name, slots):
    """The slots that are being filled are a small share only if there are many layers."""
    folder = write_mixture(tmp_path / "model", num_hidden_layers=16)
    async with hwrt.Runtime(hwrt.Config.load(cache_dir=tmp_path, packed_cache_size=1 << 30)) as rt:
        model = await load_tiered(rt, folder, 16 * slots, expert_policy=name)
        async with model.routes(trace=60) as recorder:
            await ask(model, [5], 60, seed=1)
    [replayed], decode = routes.replay(recorder.last, [name], [slots]), model.activity().experts.decode
    assert decode.hit_rate >= replayed.hit_rate - 0.03


@pytest.mark.slow
async def test_a_pass_that_fails_or_has_no_routes_is_not_learned_from(rt, tmp_path, monkeypatch):
    def spoil(weights):
        weights["model.embed_tokens.weight"][9] = np.nan

    seen = []
    own = policy(lambda self, token: seen.append(token) or self.table)
    model = await load_tiered(rt, write_mixture(tmp_path, edit=spoil), 2, expert_policy=own)
    with pytest.raises(hwrt.HwrtError):
        await ask(model, [5, 9, 6])
    with monkeypatch.context() as patch, pytest.raises(hwrt.ExpertReadError):
        patch.setattr("hwrt.llm.checkpoints.weights.Weight.read", lambda *given: 1 / 0)
        await ask(model, [5, 6])
    assert not seen
    await ask(model, [5, 6], 3)
    assert seen == [0, 1, 2, 3]


@pytest.fixture
async def recording(rt, mixture):
    model = await hwrt.llm.load(rt, mixture, device="cpu")
    async with model.routes(trace=8) as recorder:
        await model.next_logprobs([7])
    return recorder.last


async def test_a_saved_recording_warms_the_cache(rt, mixture, expected, recording, tmp_path):
    recording.save(tmp_path / "saved.routes")
    model = await load_tiered(rt, mixture, K * LAYERS, expert_routes=tmp_path / "saved.routes")
    await model.next_logprobs([7])
    assert model.activity().experts.prefill.hit_rate == 1
    assert await answer(model) == expected


@pytest.mark.exhaustive
async def test_a_recording_that_fails_closed_or_is_of_another_model_warms_nothing(rt, tmp_path, caplog):
    def spoil(weights):
        weights["model.embed_tokens.weight"][9] = np.nan

    folder = write_mixture(tmp_path / "model", edit=spoil)
    resident = await hwrt.llm.load(rt, folder, device="cpu")
    async with resident.routes(trace=8) as recorder:
        with pytest.raises(hwrt.HwrtError):
            await ask(resident, [7, 9])
    assert recorder.last.decision != "hot_set"
    model = await load_tiered(rt, folder, K * LAYERS, expert_routes=recorder.last)
    await model.next_logprobs([7])
    assert (model.activity().experts.prefill.hits, "is not used" in caplog.text) == (0, True)
    other = write_mixture(tmp_path / "other", num_local_experts=EXPERTS + 1)
    with pytest.raises(hwrt.InvalidInputError, match="it has 8 experts in a layer, and the model has 9"):
        await load_tiered(rt, other, expert_routes=recorder.last)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"expert_memory": "much"}, "expert_memory must be"),
        ({"expert_memory": -1}, "expert_memory must be"),
        ({"expert_memory": True}, "expert_memory must be"),
        ({"expert_memory": [1]}, "expert_memory must be"),
        ({"expert_memory": float("nan")}, "expert_memory must be"),
        ({"expert_policy": "best"}, "there is no policy"),
        ({"expert_policy": "optimum"}, "only in a replay"),
        ({"expert_policy": routes.Policy}, "does not define"),
        ({"expert_routes": 5}, "expert_routes must be"),
        ({"expert_routes": "absent.routes"}, "absent.routes"),
    ],
)
async def test_a_bad_option_is_refused_by_name(rt, mixture, option, message):
    with pytest.raises(hwrt.HwrtError, match=message):
        await hwrt.llm.load(rt, mixture, **option)


async def test_a_dense_model_takes_no_option_for_experts(rt, tmp_path):
    with pytest.raises(hwrt.InvalidInputError, match="has no experts, so it takes no expert_memory"):
        await hwrt.llm.load(rt, write_checkpoint(tmp_path), expert_memory="1 MiB")
