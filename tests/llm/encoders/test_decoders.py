"""Encoders that are made of decoders. test_agreement.py compares their results with sentence-transformers."""

import numpy as np
import pytest

import hwrt
from support.encoder_decoders import CHAT, RERANK, write_decoder
from support.encoder_oracle import QUERY, TEXTS, merge, write_case
from support.encoders import CONTEXT
from support.hub import contents, serving


@pytest.mark.slow
async def test_a_chat_model_generates_even_if_its_template_speaks_of_queries_and_documents(rt, tmp_path):
    model = await hwrt.llm.load(rt, write_decoder(tmp_path, template=CHAT + RERANK), device="cpu")
    assert model.kind == "generation"


async def test_what_an_encoder_cannot_run_is_refused_by_name(rt, tmp_path):
    logit_score = {"modules": "LogitScore", "template": RERANK}
    for index, (options, change, cause) in enumerate(
        (
            (
                {},
                merge("config.json", model_type="gemma2", architectures=["Gemma2Model"]),
                "attn_logit_softcapping",
            ),
            ({}, merge("config.json", architectures=["OtherModel"]), r"architectures is \['OtherModel'\]"),
            ({}, merge("config.json", auto_map={"AutoModel": "own.Own"}, architectures=["Own"]), "auto_map"),
            (logit_score, merge("tokenizer_config.json", chat_template=CHAT), "roles query and document"),
            (logit_score, merge("1_LogitScore/config.json", true_token_id=999), "999 is out of range"),
            (logit_score, merge("config.json", tie_word_embeddings=False), "lacks the tensor lm_head.weight"),
            (
                logit_score,
                merge("sentence_bert_config.json", processing_kwargs={"text": {"a": 1}}),
                "processing_kwargs.text",
            ),
        )
    ):
        change(folder := write_decoder(tmp_path / str(index), **{"modules": "lasttoken"} | options))
        with pytest.raises(hwrt.ModelError, match=cause):
            await hwrt.llm.load(rt, folder, device="cpu")


@pytest.mark.slow
async def test_the_template_counts_towards_the_context_and_a_document_can_be_cut_first(rt, tmp_path):
    model = await hwrt.llm.load(rt, write_case(tmp_path, "qwen3 reranking"), device="cpu")
    with pytest.raises(hwrt.ContextLengthError, match="document 1 with the query has 80 tokens"):
        await model.rerank("a", ["a", "b" * CONTEXT])
    huge = await model.encode(["b" * 10**7, "b" * CONTEXT], query="a", truncate=True)
    assert (huge.token_counts, huge.output[0]) == ([CONTEXT] * 2, huge.output[1])
    cut = await model.encode(["abcdef"], query=QUERY, max_document_tokens=3)
    assert cut.output == await model.rerank(QUERY, ["abc"])
    own = [await model.rerank(QUERY, ["abc"], prompt=prompt) for prompt in ("Rank", "Sort")]
    assert own[0] == cut.output != own[1]
    with pytest.raises(hwrt.InvalidInputError, match="together with a prompt"):
        await model.rerank(QUERY, ["abc"], prompt="Rank", prompt_name="query")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3 embedding", "qwen3 reranking", "qwen3 reranking by its template"])
async def test_the_hub_gives_all_its_files_and_they_then_serve_offline(rt, tmp_path, monkeypatch, name):
    folder, query = write_case(tmp_path / "source", name), None if "embedding" in name else QUERY

    async def run(runtime, source):
        model = await hwrt.llm.load(runtime, source, device="cpu")
        return (await model.encode(TEXTS, query=query, truncate=True)).output

    with serving(monkeypatch, tmp_path) as hub:
        hub.files, expected = contents(folder), await run(rt, folder)
        for offline in (False, True):
            async with hwrt.Runtime(hwrt.Config.load(offline=offline)) as other:
                assert np.array_equal(await run(other, "owner/m"), expected)
