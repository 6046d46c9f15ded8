"""Encoders in GGUF, against llama.cpp."""

import numpy as np
import pytest

import hwrt
from hwrt.llm.checkpoints.formats import open_checkpoint
from hwrt.llm.encoders.templates import format_template
from support import encoder_gguf
from support.encoder_gguf import CASES, TEXTS, answers, write_case_gguf
from support.hub import serving


@pytest.mark.sample(4)
@pytest.mark.parametrize("name", CASES)
async def test_it_gives_what_llama_cpp_gives(rt, tmp_path, name):
    model = await hwrt.llm.load(rt, write_case_gguf(tmp_path, name), device="cpu")
    # llama.cpp takes GELU from a table in float16, and holds keys and values so.
    np.testing.assert_allclose(await answers(model), encoder_gguf.recorded()[name], atol=3e-3)
    assert model.labels == {"classification": ("bad", "fair", "good")}.get(model.kind, model.labels)


@pytest.mark.parametrize(
    ("source", "plain", "prompted"),
    [
        (
            "<Instruct>: Judge\n{query}|{document}",
            "<Instruct>: Judge\nq|{query}",
            "<Instruct>: \\1 {document}\nq|{query}",
        ),
        ("Q: {query}|{document}", "Q: q|{query}", "Q: \\1 {document}q|{query}"),
    ],
)
def test_a_prompt_replaces_a_rerankers_instruction_or_else_goes_before_the_query(source, plain, prompted):
    render = format_template(source).render
    assert [render(["q", "{query}"], prompt) for prompt in ("", "\\1 {document}")] == [plain, prompted]


def test_embedding_gemma_without_its_dense_layers_gets_a_warning(tmp_path, caplog):
    open_checkpoint(write_case_gguf(tmp_path / "whole", "gemma-embedding"))
    assert not caplog.text
    open_checkpoint(write_case_gguf(tmp_path, "gemma-embedding", has_dense=False))
    assert "lacks EmbeddingGemma's dense layers" in caplog.text


@pytest.mark.slow
async def test_what_is_not_implemented_is_refused_by_its_key_before_the_download(rt, tmp_path, monkeypatch):
    with serving(monkeypatch, tmp_path) as hub:
        async with hwrt.Runtime() as online:
            for index, (name, key, value) in enumerate(
                (
                    ("bert", "pooling_type", 7),
                    ("bert", "attention.causal", True),
                    ("bert", "attention.max_alibi_bias", 8.0),
                    ("nomic-bert", "attention.head_count_kv", 1),
                    ("modern-bert", "hidden_activation", "mish"),
                    ("modern-bert classification", "classifier.output_labels", ["one"]),
                    ("qwen3", "attention.clamp_kqv", 8.0),
                )
            ):
                path = write_case_gguf(tmp_path / str(index), name, **{key: value})
                hub.files = {f"{index}.gguf": path.read_bytes()}
                with pytest.raises(hwrt.ModelError, match=key):
                    await hwrt.llm.load(online, f"owner/m/{index}.gguf")
            assert not list((tmp_path / "ours").rglob("*.gguf"))
            hub.files = {"m-F32.gguf": (path := write_case_gguf(tmp_path, "bert")).read_bytes()}
            vectors = await (await hwrt.llm.load(online, "owner/m:F32", device="cpu")).embed(TEXTS)
    assert np.array_equal(vectors, await (await hwrt.llm.load(rt, path, device="cpu")).embed(TEXTS))
