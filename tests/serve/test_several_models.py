"""One server with several models, none of which may shut out another."""

import asyncio
import contextlib

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support import eventually, servers
from support.checkpoints import IDS, write_checkpoint
from support.encoders import CONTEXT

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

SHORT = {"prompt": IDS, "max_tokens": 4, "temperature": 0}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("served") / "other", rope_theta=5.0)


def samples(text):
    families = text_string_to_metric_families(text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


async def test_a_flood_on_one_model_leaves_room_for_the_other(tiny, other):
    async with servers.embedded([tiny, other], max_requests=2) as server:
        create, pages = server.client.completions.create, server.model.decoder.pages
        held = await pages.reserve(server.model.context)
        waiting = [asyncio.ensure_future(create(model="tiny", **SHORT)) for _ in range(2)]
        await eventually(lambda: server.model.activity().waiting == 2)
        with contextlib.ExitStack() as uploads:
            for _ in range(3):
                _, writer = await asyncio.open_connection(*server.address)
                uploads.callback(writer.close)
                writer.write(servers.raw_post("/v1/completions", {"model": "tiny"}, length=1000))
            await eventually(lambda: server.admission.taken == 5)
            with pytest.raises(openai.RateLimitError, match="tiny is full at 2"):
                await create(model="tiny", **SHORT)
            with pytest.raises(openai.RateLimitError, match="the server is full at 4"):
                await create(model="other", user="x" * 100_000, **SHORT)
            assert len((await create(model="other", n=2, **SHORT)).choices) == 2
            shares = {
                each["name"]: each["requests"] for each in (await server.http.get("/status")).json()["models"]
            }
            assert shares == {"tiny": {"unfinished": 2, "limit": 2}, "other": {"unfinished": 0, "limit": 2}}
        pages.release(held)
        await asyncio.gather(*waiting)
        await eventually(lambda: not server.admission.taken)
        metrics = samples((await server.http.get("/metrics")).text)
        ended = {key[1:]: count for key, count in metrics.items() if key[0] == "hwrt_model_requests_total"}
        assert ended == {("tiny", "200"): 2, ("tiny", "429"): 1, ("other", "200"): 1}
        assert metrics["hwrt_model_requests_unfinished", "tiny"] == 0


@pytest.mark.slow
def test_the_command_serves_each_model_of_its_config_with_its_own_options(tiny, other, tmp_path):
    config = tmp_path / "hwrt.toml"
    config.write_text(
        f'[models.Chat]\nsource = "{tiny}"\nweights = "q8_0"\ncontext = 128\ndevice = "cpu"\n'
        f'[models."org/other"]\nsource = "{other}"\ndevice = "simd"\n'
    )
    with servers.command("--config", config) as server:
        listed = [(model.id, model.max_model_len) for model in server.client.models.list()]
        assert listed == [("chat", 128), ("org/other", 1024)]
        replies = [server.client.completions.create(model=name, **SHORT) for name in ("Chat", "org/other")]
        assert [reply.model for reply in replies] == ["chat", "org/other"]
        assert replies[0].choices != replies[1].choices
        assert server.http.post("/v1/completions", json=SHORT).status_code == 404
        chat, second = server.http.get("/status").json()["models"]
        assert (chat["weights"], chat["devices"], second["devices"]) == ("q8_0", ["cpu:0"], ["simd:0"])


@pytest.mark.slow
def test_a_context_applies_where_it_can_and_a_name_is_only_the_end_of_a_path(tiny, embedder, tmp_path):
    twin = write_checkpoint(tmp_path / "tiny", max_position_embeddings=128)
    with servers.command(tiny, twin, embedder, "--context", 512) as server:
        listed = [(model.id, model.max_model_len) for model in server.client.models.list()]
        names = [f"{folder.parent.name}/tiny" for folder in (tiny, twin)]
        assert listed == [(names[0], 512), (names[1], 128), ("embedder", CONTEXT)]
        assert server.client.completions.create(model=str(twin), **SHORT).model == names[1]
        assert str(tmp_path) not in server.http.get("/status").text + server.http.get("/metrics").text
    assert server.log.count("--context is left out") == 2
