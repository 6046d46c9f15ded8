"""/classify as vLLM's clients use it, and /predict as those of Text Embeddings Inference do."""

from dataclasses import asdict

import pytest

from hwrt.serve import classification
from support import servers
from support.encoders import CONTEXT, LABELS, write_encoder

TEXTS, TOO_LONG = ["the cat sat", "paris"], "word " * CONTEXT


@pytest.fixture
def classifier(tmp_path):
    return write_encoder(tmp_path / "classifier", "classification")


async def test_both_protocols_give_the_models_own_scores(classifier, ranker):
    async with servers.embedded([classifier, ranker]) as server:

        async def post(path, **body):
            return (await server.http.post(path, json=body)).json()

        expected = await server.model.classify([*TEXTS, TEXTS])
        reply = await post("/classify", input=[*TEXTS, TEXTS], user="someone")
        assert reply["data"] == [
            {"index": at, "label": each.label, "probs": list(each.scores.values()), "num_classes": 3}
            for at, each in enumerate(expected)
        ]
        assert (reply["model"], reply["usage"]["total_tokens"]) == ("classifier", 5 + 3 + 7)
        [raw] = (await post("/v1/classify", input=TEXTS[0], use_activation=False))["data"]
        assert raw["probs"] == (await server.model.encode(TEXTS[:1])).output[0].tolist()

        ranked = [
            [
                {"score": each.scores[label], "label": label}
                for label in sorted(each.scores, key=each.scores.get)[::-1]
            ]
            for each in expected
        ]
        assert await post("/predict", inputs=TEXTS[0], truncation_direction="Right") == ranked[0]
        assert await post("/predict", inputs=TEXTS) == ranked[2]
        assert await post("/predict", inputs=[TEXTS[:1], TEXTS[1:], TEXTS] * 100) == ranked * 100
        assert [each["label"] for each in await post("/predict", model="ranker", inputs=TEXTS)] == ["LABEL_0"]
        assert len(await post("/predict", inputs=TOO_LONG, truncate=True)) == 3

        for path, body, code, param in (
            ("/classify", {"input": ["a", TOO_LONG]}, "context_length_exceeded", "input"),
            ("/classify", {"input": []}, "invalid_value", "input"),
            ("/classify", {"input": [["a", "b", "c"]]}, "invalid_value", "input"),
            (
                "/classify",
                {"input": "a", "aggregation_strategy": "max"},
                "invalid_value",
                "aggregation_strategy",
            ),
            ("/classify", {"input": "a", "messages": [{}]}, "unsupported_parameter", "messages"),
            ("/predict", {"inputs": ["a", "b", "c"]}, "invalid_value", "inputs"),
            (
                "/predict",
                {"inputs": "a", "truncation_direction": "Left"},
                "unsupported_parameter",
                "truncation_direction",
            ),
            ("/v1/embeddings", {"model": "classifier", "input": "a"}, "wrong_kind_of_model", "model"),
        ):
            error = (await post(path, **body))["error"]
            assert (error["code"], error["param"]) == (code, param), error
        asked = {"query": "a", "documents": ["the cat"]}
        instructed = await post("/v1/rerank", instruction="what is ", **asked)
        assert (
            instructed["results"] == (await post("/v1/rerank", **asked | {"query": "what is a"}))["results"]
        )
        cards = (await server.http.get("/v1/models")).json()["data"]
        assert (cards[0]["kind"], tuple(cards[0]["labels"])) == ("classification", LABELS["classification"])
        assert (
            'hwrt_requests_total{path="/classify",status="200"} 1' in (await server.http.get("/metrics")).text
        )


@pytest.mark.slow
async def test_a_token_classifier_answers_with_entities(tmp_path, embedder, monkeypatch):
    monkeypatch.setattr(classification, "MAX_TAGGED_CHARACTERS", 10_000)
    async with servers.embedded(
        [write_encoder(tmp_path / "tagger", "token_classification"), embedder]
    ) as server:
        texts, post = [TEXTS[0], TOO_LONG * 10], server.http.post
        expected = await server.model.classify(texts, aggregation="none", ignore_labels=[])
        entities = [list(map(asdict, each.entities)) for each in expected]
        options = {"aggregation_strategy": "none", "ignore_labels": []}
        reply = (await post("/classify", json={"input": texts} | options)).json()
        assert [each["entities"] for each in reply["data"]] == entities
        assert (await post("/predict", json={"inputs": texts[0]} | options)).json() == entities[0]
        assert (await post("/classify", json={"input": texts * 4})).json()["error"][
            "code"
        ] == "context_length_exceeded"
        wrong = await post("/classify", json={"model": "embedder", "input": "a"})
        assert (wrong.status_code, "there is 'tagger'" in wrong.text) == (400, True)
