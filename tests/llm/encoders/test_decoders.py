"""Encoders that are made of decoders. test_agreement.py compares their results with sentence-transformers."""

from pathlib import Path

import numpy as np
import pytest

import hwrt
from hwrt.llm.checkpoints.formats import open_checkpoint
from hwrt.llm.encoders.folder import is_encoder
from hwrt.llm.encoders.texts import TextFormat
from support.encoder_decoders import CHAT, RERANK, TOKENS, write_decoder
from support.encoder_oracle import QUERY, TEXTS, merge, write_case
from support.encoders import CONTEXT
from support.hub import contents, serving


@pytest.mark.slow
async def test_a_chat_model_generates_even_if_its_template_speaks_of_queries_and_documents(rt, tmp_path):
    model = await hwrt.llm.load(rt, write_decoder(tmp_path, template=CHAT + RERANK), device="cpu")
    assert model.kind == "generation"


def test_a_plugins_model_generates_even_if_the_name_of_its_class_ends_in_model(tmp_path):
    for model_type, saved, encodes in (
        ("gpt2", "GPT2LMHeadModel", False),
        ("chatglm", "ChatGLMModel", False),
        ("gpt2", "GPT2ForSequenceClassification", True),
        ("qwen3", "Qwen3Model", True),
    ):
        merge("config.json", model_type=model_type, architectures=[saved])(tmp_path)
        assert is_encoder(tmp_path) == encodes


def test_the_manuals_template_makes_a_reranker_of_a_chat_model(tmp_path):
    manual = (Path(__file__).parents[3] / "docs/encoders.md").read_text()
    source = manual.partition("```jinja\n")[2].partition("```")[0]
    (write_decoder(tmp_path) / "chat_template.jinja").write_text(source)
    checkpoint = open_checkpoint(tmp_path)
    _, reader = checkpoint.read_vocabulary("tiny", 1024)
    [text] = reader.read(["d"], 0, TextFormat(query="q", prompt="Sort"))
    written = "".join(TOKENS[id] for id in text.tokens).translate({ord("Ġ"): " ", ord("Ċ"): "\n"})
    assert checkpoint.task.kind == "reranking" and written.startswith("<|im_start|>system\nJudge")
    assert written.endswith(
        "<Instruct>: Sort\n<Query>: q\n<Document>: d<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )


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
