"""Encoders with adapters, which may bring their task."""

import numpy as np
import pytest

import hwrt
from support import oracle
from support.adapters import PREFIX, merging, train, write_adapter
from support.checkpoints import update_json
from support.encoder_gguf import TEXTS, write_case_gguf
from support.encoder_oracle import QUERY, ask, import_oracle, write_case
from support.encoders import WIDTH, write_encoder


def sampled(usual, further):
    return [*usual, *(pytest.param(case, marks=pytest.mark.exhaustive) for case in further)]


@pytest.mark.slow
async def test_an_adapter_fits_an_encoder_in_gguf_and_in_safetensors(rt, tmp_path):
    path, source = write_case_gguf(tmp_path / "gguf", "bert"), tmp_path / "gguf" / "source"
    adapter = write_adapter(tmp_path / "adapter", source, ["query", "intermediate.dense"], size=0.3)
    merged = await hwrt.llm.load(rt, write_encoder(tmp_path / "merged", edit=merging(adapter)))
    for base in (path, source):
        model = await hwrt.llm.load(rt, base, adapter=adapter)
        np.testing.assert_allclose(await model.embed(TEXTS[:1]), await merged.embed(TEXTS[:1]), atol=1e-4)
    update_json(adapter / "adapter_config.json", task_type="SEQ_CLS")
    with pytest.raises(hwrt.ModelError, match="task_type SEQ_CLS, but a GGUF file"):
        await hwrt.llm.load(rt, path, adapter=adapter)


async def test_a_classifier_needs_a_task_type_and_takes_its_labels_from_the_adapters_config(rt, tmp_path):
    head = {
        f"{PREFIX}classifier.weight": np.ones((2, WIDTH), "f"),
        f"{PREFIX}classifier.bias": np.ones(2, "f"),
    }
    base = write_encoder(tmp_path / "base")
    adapter = write_adapter(tmp_path / "adapter", base, ["query"], edit=lambda tensors: tensors.update(head))
    with pytest.raises(hwrt.ModelError, match="Set task_type"):
        await hwrt.llm.load(rt, adapter)
    update_json(adapter / "adapter_config.json", task_type="TOKEN_CLS")
    update_json(adapter / "config.json", id2label={0: "O", 1: "B-PER"})
    model = await hwrt.llm.load(rt, adapter)
    assert (model.kind, tuple(model.labels)) == ("token_classification", ("O", "B-PER"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    sampled(
        ["bert", "deberta-v2"],
        [
            "distilbert",
            "mpnet",
            "xlm-roberta",
            "modernbert",
            "nomic_bert",
            "qwen3 embedding",
            "gemma embedding",
        ],
    ),
)
async def test_an_adapter_that_sentence_transformers_saved_embeds_as_there(rt, tmp_path, case):
    theirs = import_oracle().SentenceTransformer(str(write_case(tmp_path / "base", case)), device="cpu")
    import peft

    before = theirs.encode(TEXTS)
    theirs.add_adapter(
        peft.LoraConfig(r=4, lora_alpha=2, target_modules="all-linear", init_lora_weights=False)
    )
    theirs[1].pooling_mode = "max"
    theirs.save(str(tmp_path / "adapter"), create_model_card=False)
    expected = ask(tmp_path / "adapter", TEXTS)
    ours = await (await hwrt.llm.load(rt, tmp_path / "adapter")).embed(TEXTS)
    assert np.abs(ours - expected).max() < 1e-4 < 0.01 < np.abs(before - expected).max()


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", sampled(["roberta", "qwen3 embedding"], ["bert reranking", "modernbert classification"])
)
async def test_an_adapter_with_a_classifier_makes_its_base_model_classify(rt, tmp_path, case):
    transformers, base = oracle.import_transformers(), write_case(tmp_path / "base", case)
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(
        base, num_labels=5, ignore_mismatched_sizes=True, dtype="float32"
    )
    theirs = train(
        theirs, tmp_path / "adapter", task_type="SEQ_CLS", target_modules="all-linear", use_dora=True
    )
    inputs = transformers.AutoTokenizer.from_pretrained(base)(QUERY, return_tensors="pt")
    [ours] = await (await hwrt.llm.load(rt, tmp_path / "adapter")).classify([QUERY], raw_scores=True)
    np.testing.assert_allclose(list(ours.scores.values()), theirs(**inputs).logits[0].tolist(), atol=1e-4)
