"""/v1/embeddings through the `openai` client, and /v1/rerank, beside a model that generates."""

import asyncio
import base64
import contextlib
import threading

import numpy as np
import openai
import pytest

from hwrt.serve import responses
from support import eventually, servers
from support.checkpoints import write_checkpoint
from support.encoders import CONTEXT, WIDTH, write_encoder

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

TEXTS = ["the cat sat on the mat", "paris", "", "a dog"]
TOKENS = 8 + 3 + 2 + 4
QUERY, TOO_LONG = "what is the capital of france", "word " * CONTEXT
LARGE_BATCH = ["word " * (CONTEXT - 2)] * 2048


@pytest.fixture
def folders(embedder, ranker, tiny):
    return [embedder, ranker, tiny]


def vectors(reply):
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return np.array([each.embedding for each in reply.data], np.float32)


async def test_embeddings_are_the_models_own_in_either_encoding(folders):
    async with servers.embedded(folders) as server:
        create, expected = server.client.embeddings.create, await server.model.embed(TEXTS)
        reply = await create(model="Embedder", input=TEXTS, encoding_format="float", user="someone")
        assert np.array_equal(vectors(reply), expected)
        assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == (
            "embedder",
            TOKENS,
            TOKENS,
        )

        lenient = server.client.copy(_extra_kwargs={"_strict_response_validation": False})
        assert np.array_equal(
            vectors(await lenient.embeddings.create(model="embedder", input=TEXTS)), expected
        )
        (one,) = (
            await server.http.post("/v1/embeddings", json={"input": TEXTS[0], "encoding_format": "base64"})
        ).json()["data"]
        assert np.array_equal(np.frombuffer(base64.b64decode(one["embedding"]), "<f4"), expected[0])

        short = vectors(await create(model="embedder", input=TEXTS, dimensions=5, encoding_format="float"))
        np.testing.assert_allclose(
            short, expected[:, :5] / np.linalg.norm(expected[:, :5], axis=1)[:, None], 1e-5
        )
        listed = [(each.id, each.kind) async for each in server.client.models.list()]
        assert listed == [("embedder", "embedding"), ("ranker", "reranking"), ("tiny", "generation")]
        metrics = (await server.http.get("/metrics")).text
        assert 'hwrt_model_requests_total{model="embedder",status="200"} 4.0' in metrics
        assert 'hwrt_kv_cache_size_tokens{model="embedder"}' not in metrics


async def test_reranking_sorts_the_models_own_scores(folders):
    async with servers.embedded(folders) as server:

        async def rerank(path="/v1/rerank", **body):
            return (await server.http.post(path, json={"query": QUERY, "documents": TEXTS} | body)).json()

        scores = (await server.models["ranker"].rerank(QUERY, TEXTS)).tolist()
        order = sorted(range(len(TEXTS)), key=lambda index: -scores[index])
        assert order != sorted(order)
        bare = [{"index": index, "relevance_score": scores[index]} for index in order]
        reply = await rerank(model="ranker")
        assert reply["results"] == [each | {"document": {"text": TEXTS[each["index"]]}} for each in bare]
        assert (reply["model"], reply["usage"]["total_tokens"]) == ("ranker", TOKENS + 7 * len(TEXTS))
        documents = [{"text": text, "id": 7} for text in TEXTS]
        assert (await rerank(documents=documents, top_n=2, return_documents=False))["results"] == bare[:2]
        assert len((await rerank(top_n=100, stream=False))["results"]) == len(TEXTS)
        assert (await rerank(documents=[]))["results"] == []

        for asking in ({"truncate": True}, {"truncate_prompt_tokens": -1}, {"max_tokens_per_doc": 4096}):
            assert (await rerank(documents=[TOO_LONG], **asking))["usage"]["total_tokens"] == CONTEXT
        cut = await server.http.post("/v1/embeddings", json={"input": TOO_LONG, "truncate": True})
        assert cut.json()["data"][0]["embedding"] == (await server.model.embed(LARGE_BATCH[:1]))[0].tolist()


async def test_version_2_of_rerank_gives_probabilities_and_cuts_long_documents(ranker, tmp_path):
    identity = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    async with servers.embedded([ranker, write_encoder(tmp_path / "raw", "reranking", **identity)]) as server:

        async def scores(model, documents, path="/v2/rerank", **body):
            body |= {"model": model, "query": QUERY, "documents": documents}
            results = (await server.http.post(path, json=body)).json()["results"]
            return {each["index"]: each["relevance_score"] for each in results}

        documents = [*TEXTS, TOO_LONG]
        expected = await server.models["ranker"].rerank(QUERY, documents, truncate=True)
        for model in ("ranker", "raw"):
            assert await scores(model, documents) == pytest.approx(dict(enumerate(expected)), abs=1e-6)
        for path in ("/v1/rerank", "/v2/rerank"):
            cut = await scores("raw", ["the cat sat on the mat", "paris"], path, max_tokens_per_doc=2)
            assert cut == await scores("raw", ["the cat", "paris"], path)
        strict = {"model": "raw", "query": QUERY, "documents": documents, "truncate": False}
        assert (await server.http.post("/v2/rerank", json=strict)).status_code == 400


async def test_a_bad_request_is_refused_with_its_field_and_cause(folders):
    async with servers.embedded(folders) as server:
        embed, rerank = ("/v1/embeddings", {"input": "a"}), ("/v1/rerank", {"query": "a", "documents": ["a"]})
        complete = "/v1/completions", {"prompt": "a"}
        for (path, body), changes, code, param, cause in (
            (embed, {"input": ["a", TOO_LONG]}, "context_length_exceeded", "input", "text 1 has 66 tokens"),
            (embed, {"input": [1, 2]}, "unsupported_parameter", "input", "token ids"),
            (embed, {"input": [[1, 2]]}, "unsupported_parameter", "input", "token ids"),
            (embed, {"input": []}, "invalid_value", "input", "at least 1"),
            (embed, {"input": None}, "invalid_value", "input", "required"),
            (embed, {"input": ["a", None]}, "invalid_value", "input[1]", "string"),
            (embed, {"input": ["a"] * 2049}, "invalid_value", "input", "2048"),
            (embed, {"dimensions": WIDTH + 1}, "invalid_value", "dimensions", f"gives {WIDTH}"),
            (embed, {"dimensions": 0}, "invalid_value", "dimensions", "1"),
            (embed, {"encoding_format": "int8"}, "invalid_value", "encoding_format", "base64"),
            (embed, {"prompt_name": "query"}, "invalid_value", "prompt_name", "'query'. It has none"),
            (rerank, {"prompt_name": "query"}, "invalid_value", "prompt_name", "ranker has no prompt"),
            (embed, {"stream": True}, "unsupported_parameter", "stream", "does not implement"),
            (embed, {"normalize": False}, "unsupported_parameter", "normalize", "does not implement"),
            (embed, {"truncate_prompt_tokens": 8}, "unsupported_parameter", "truncate_prompt_tokens", "64"),
            (embed, {"model": "tiny"}, "wrong_kind_of_model", "model", "For embedding there is 'embedder'"),
            (embed, {"model": "ranker"}, "wrong_kind_of_model", "model", "/v1/rerank"),
            (embed, {"model": "gone"}, "model_not_found", "model", "'embedder'"),
            (rerank, {"documents": ["a", TOO_LONG]}, "context_length_exceeded", "documents", "document 1"),
            (rerank, {"query": TOO_LONG}, "context_length_exceeded", "query", "the query has"),
            (rerank, {"documents": "a"}, "invalid_value", "documents", "list"),
            (rerank, {"documents": ["a", {"title": "a"}]}, "invalid_value", "documents[1]", '"text"'),
            (
                rerank,
                {"documents": [{"image": "a"}]},
                "unsupported_parameter",
                "documents[0].image",
                "images",
            ),
            (rerank, {"documents": ["a"] * 2049}, "invalid_value", "documents", "2048"),
            (rerank, {"top_n": -1}, "invalid_value", "top_n", "0"),
            (
                rerank,
                {"rank_fields": ["title"]},
                "unsupported_parameter",
                "rank_fields",
                "does not implement",
            ),
            (rerank, {"model": "embedder"}, "wrong_kind_of_model", "model", "/v1/embeddings"),
            (
                complete,
                {"model": "embedder"},
                "wrong_kind_of_model",
                "model",
                "For generation there is 'tiny'",
            ),
        ):
            response = await server.http.post(path, json=body | changes)
            error, status = response.json()["error"], 404 if code == "model_not_found" else 400
            found = response.status_code, error["code"], error["param"], cause in error["message"]
            assert found == (status, code, param, True), error
        for path, body in (embed, rerank):
            assert (await server.http.post(path, json=body, headers={"authorization": ""})).status_code == 401
            lost = await server.http.post(path.removeprefix("/v1"), json=body)
            assert (lost.status_code, f"There is {path}: " in lost.text) == (404, True)
        assert not server.admission.taken


@pytest.mark.slow
async def test_a_long_answer_is_written_off_the_loop_and_is_the_same(folders, monkeypatch):
    async with servers.embedded(folders) as server:
        threads, to_json = set(), responses.to_json

        def noting(value, **options):
            if value == "relevance_score" or (isinstance(value, dict) and "embedding" in value):
                threads.add(threading.current_thread())
            return to_json(value, **options)

        monkeypatch.setattr(responses, "to_json", noting)
        texts = [f"cat {number}" for number in range(1000)]
        reply = await server.client.embeddings.create(model="embedder", input=texts, encoding_format="float")
        assert np.array_equal(vectors(reply), await server.model.embed(texts))
        results = (await server.http.post("/v1/rerank", json={"query": "a", "documents": texts})).json()[
            "results"
        ]
        assert sorted((each["index"], each["document"]["text"]) for each in results) == list(enumerate(texts))
        assert threads
        assert threading.current_thread() not in threads


@pytest.mark.slow
async def test_a_short_call_passes_a_large_batch_and_a_hang_up_ends_that(embedder):
    async with servers.embedded([embedder], max_requests=2) as server:
        model, encoder = server.model, server.model._runner.encoder
        step = encoder.step

        async def slow_step(texts):
            await asyncio.sleep(0.05)
            return await step(texts)

        encoder.step = slow_step
        with contextlib.ExitStack() as clients:
            for count in (1, 2):
                _, writer = await asyncio.open_connection(*server.address)
                clients.callback(writer.close)
                writer.write(servers.raw_post("/v1/embeddings", {"input": LARGE_BATCH}))
                await eventually(
                    lambda count=count: server.admission.taken == count and model.activity().steps
                )
                status = (await server.http.post("/v1/embeddings", json={"input": "a"})).status_code
                assert status == (200 if count == 1 else 429)
        await eventually(lambda: not (server.admission.taken or model.activity().running))
        await server.rt.drain()
        assert model.activity().computed_tokens < CONTEXT * len(LARGE_BATCH)
        assert 'path="/v1/embeddings",status="499"} 2.0' in (await server.http.get("/metrics")).text


@pytest.mark.slow
async def test_a_short_call_is_answered_while_a_long_prompt_is_still_being_read(embedder, ranker, tmp_path):
    long, prompt = write_checkpoint(tmp_path / "long", max_position_embeddings=1 << 15), [5] * 30_000
    async with servers.embedded([long, embedder, ranker]) as server:
        _, writer = await asyncio.open_connection(*server.address)
        with contextlib.closing(writer):
            writer.write(servers.raw_post("/v1/completions", {"prompt": prompt, "max_tokens": 1}))
            await eventually(lambda: server.model.activity().steps)
            for path, body in (
                ("/v1/embeddings", {"input": "a cat"}),
                ("/v1/rerank", {"query": QUERY, "documents": TEXTS}),
                ("/v1/completions", {"prompt": "a", "max_tokens": 1}),
            ):
                assert (await server.http.post(path, json=body)).status_code == 200
            assert server.model.activity().computed_tokens < len(prompt)
            with pytest.raises(openai.BadRequestError, match="/v1/chat/completions"):
                await server.client.embeddings.create(model="long", input="a")
