"""Each setting of a model's files that changes the result is obeyed or refused, and no other is refused."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import hwrt
from hwrt.llm.checkpoints.formats import open_checkpoint
from support import oracle
from support.checkpoints import EOS, GRANITE, IDS, LLAMA3, QWEN3_MOE, update_json, write_checkpoint
from support.encoders import write_encoder
from support.gguf_files import write_gguf

PROMPT = IDS[:20]
NO_CONTEXT = {key: value for key, value in LLAMA3.items() if key != "original_max_position_embeddings"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"rope_parameters": NO_CONTEXT, "original_max_position_embeddings": 16},
        {"rope_scaling": LLAMA3, "original_max_position_embeddings": 16},
        {"rope_scaling": LLAMA3, "rope_parameters": {"rope_theta": 700.0}},
        {"rope_theta": 50.0, "rope_parameters": {"rope_theta": 700.0}},
        {"transformers_weights": "other.safetensors"},
        {"tie_word_embeddings": True},
        {"auto_map": {"AutoModelForCausalLM": "code.Other"}, "pretraining_tp": 2, "pad_token_id": IDS[3]},
    ],
    ids=lambda settings: " ".join(settings),
)
async def test_a_decoder_reads_its_config_as_transformers_does(rt, tmp_path, settings):
    write_checkpoint(tmp_path, **settings)
    scaled = {name: values * 1.5 for name, values in load_file(tmp_path / "model.safetensors").items()}
    save_file(scaled, tmp_path / "other.safetensors", {"format": "pt"})
    score = await (await hwrt.llm.load(rt, tmp_path)).score(IDS)
    assert oracle.distance(score.logprobs, oracle.ask(tmp_path, IDS)) <= 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("distilbert", {"num_attention_heads": 2, "layer_norm_eps": 0.1, "sinusoidal_pos_embds": True}),
        ("mpnet", {"pad_token_id": 0, "is_causal": True}),
        ("roberta", {"pad_token_id": 0, "is_encoder_decoder": True}),
        ("bert", {"auto_map": {"AutoModel": "code.Other"}}),
    ],
)
async def test_an_encoder_reads_its_config_as_transformers_does(rt, tmp_path, family, settings):
    transformers, ids = oracle.import_transformers(), [2, 9, 1, 0, 20, 31, 3]
    import torch

    write_encoder(tmp_path, family=family, normalize=False, **settings)
    with torch.no_grad():
        rows = transformers.AutoModel.from_pretrained(tmp_path)(torch.tensor([ids]))[0][0]
    encoded = await (await hwrt.llm.load(rt, tmp_path)).encode([ids])
    np.testing.assert_allclose(encoded.output[0], rows.mean(0), atol=1e-4)


GENERATION_SETTINGS = {
    "repetition_penalty": lambda plain: {"repetition_penalty": 3.0},
    "repetition_reward": lambda plain: {"repetition_penalty": 0.4, "no_repeat_ngram_size": 2},
    "no_repeat_ngram_size": lambda plain: {"no_repeat_ngram_size": 1},
    "bad_words_ids": lambda plain: {"bad_words_ids": [plain[1:3], [plain[6]], [EOS]]},
    "sequence_bias": lambda plain: {"sequence_bias": [[[plain[1], 7], 30.0], [[9], 2.0]]},
    "suppress_tokens": lambda plain: {"suppress_tokens": [plain[2], 10**6]},
    "begin_suppress_tokens": lambda plain: {"begin_suppress_tokens": plain[:3]},
    "min_new_tokens": lambda plain: {"eos_token_id": plain[2], "min_new_tokens": 4},
    "min_length": lambda plain: {"eos_token_id": plain[2], "min_length": len(PROMPT) + 3},
    "forced_eos_token_id": lambda plain: {"forced_eos_token_id": EOS},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "file"),
    [
        *((name, "generation_config.json") for name in GENERATION_SETTINGS),
        ("repetition_penalty", "config.json"),
    ],
)
async def test_a_generation_setting_gives_the_greedy_answer_of_transformers(rt, folder, name, file):
    transformers = oracle.import_transformers()
    import torch

    plain = (await (await hwrt.llm.load(rt, folder)).generate(PROMPT, max_tokens=24)).tokens
    update_json(folder / file, **{"eos_token_id": EOS} | GENERATION_SETTINGS[name](plain))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = theirs.generate(torch.tensor([PROMPT]), do_sample=False, max_new_tokens=24)[0, len(PROMPT) :]
    answer = await (await hwrt.llm.load(rt, folder)).generate(PROMPT, max_tokens=24)
    assert answer.tokens == expected.tolist() != plain[: len(answer.tokens)]


async def test_a_repetition_penalty_changes_the_answer_and_no_log_probability(rt, folder):
    plain = await hwrt.llm.load(rt, folder)
    update_json(folder / "generation_config.json", repetition_penalty=100)
    model = await hwrt.llm.load(rt, folder)
    answer = await model.generate(IDS, max_tokens=20, ignore_eos=True)
    assert not {*answer.tokens} & {*IDS} and len({*answer.tokens}) == 20
    assert (await model.score(IDS + answer.tokens)).logprobs[-20:] == answer.logprobs
    assert oracle.distance((await model.score(IDS)).logprobs, oracle.recorded()["plain"]) <= 1e-4
    np.testing.assert_allclose(await model.next_logprobs(IDS), await plain.next_logprobs(IDS), atol=1e-4)


async def test_sampling_settings_and_old_defaults_leave_the_answer_greedy(rt, folder):
    sampling = {"do_sample": True, "temperature": 5.0, "top_k": 50, "num_beams": 4, "max_length": 20}
    defaults = {"repetition_penalty": 1.0, "bad_words_ids": None, "min_length": 0, "guidance_scale": None}
    text = json.dumps(sampling | defaults | {"encoder_no_repeat_ngram_size": 0}, indent=2)
    (folder / "generation_config.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    answer = await (await hwrt.llm.load(rt, folder)).generate(oracle.CHAT, max_tokens=oracle.ANSWER_TOKENS)
    assert answer.tokens == oracle.recorded()["plain"]["answer"]


async def test_a_models_own_stop_strings_end_an_answer_unless_eos_is_ignored(rt, folder):
    whole = (await (await hwrt.llm.load(rt, folder)).generate(IDS, max_tokens=30)).text
    stop = next(character for character in whole[3:] if character.isalnum())
    update_json(folder / "generation_config.json", stop_strings=stop)
    model = await hwrt.llm.load(rt, folder)
    assert (await model.generate(IDS, max_tokens=30)).text == whole.partition(stop)[0]
    assert (await model.generate(IDS, max_tokens=30, ignore_eos=True)).text.startswith(whole)


@pytest.mark.parametrize(
    ("file", "settings", "cause"),
    [
        ("config.json", {"is_causal": False}, "is_causal is False"),
        ("config.json", {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ("config.json", {"configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
        ("config.json", {"transformers_weights": "../model.safetensors"}, "transformers_weights.*own folder"),
        ("config.json", {"transformers_weights": "adapter_model.bin"}, "transformers_weights"),
        ("generation_config.json", {"guidance_scale": 1.5}, "guidance_scale"),
        ("generation_config.json", {"repetition_penalty": 0}, "repetition_penalty"),
        ("generation_config.json", {"bad_words_ids": [[260]]}, "bad_words_ids.*only 260 tokens"),
        ("adapter_config.json", {}, "peft_type is None"),
    ],
)
def test_a_decoders_setting_that_is_not_implemented_is_refused_by_name(folder, file, settings, cause):
    update_json(folder / file, **settings)
    with pytest.raises(hwrt.ModelError, match=cause):
        open_checkpoint(folder).list_tensors()


@pytest.mark.parametrize(
    ("file", "settings", "cause"),
    [
        ("config.json", {"is_causal": True}, "is_causal is True"),
        ("config.json", {"architectures": ["OwnModel"], "auto_map": {"AutoModel": "a.OwnModel"}}, "auto_map"),
        ("adapter_config.json", {}, "peft_type is None"),
    ],
)
def test_an_encoders_setting_that_is_not_implemented_is_refused_by_name(tmp_path, file, settings, cause):
    update_json(write_encoder(tmp_path) / file, **settings)
    with pytest.raises(hwrt.ModelError, match=cause):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [(GRANITE, "granitemoe.attention.sliding_window", 8), (QWEN3_MOE, "qwen3moe.expert_group_count", 2)],
)
def test_a_gguf_setting_that_changes_the_logits_of_llama_cpp_is_refused(tmp_path, family, key, value):
    with pytest.raises(hwrt.ModelError, match=f"{key} is {value}"):
        open_checkpoint(write_gguf(tmp_path, metadata={key: value}, **family))


def test_gguf_settings_that_llama_cpp_does_not_read_for_a_family_are_passed_over(tmp_path):
    unread = {"qwen3moe.logit_scale": 2.0, "qwen3moe.expert_weights_norm": False}
    with_them = open_checkpoint(write_gguf(tmp_path / "a", metadata=unread, **QWEN3_MOE))
    assert with_them.architecture == open_checkpoint(write_gguf(tmp_path / "b", **QWEN3_MOE)).architecture


@pytest.mark.parametrize(
    ("sampling", "window"),
    [
        ({}, 64),
        ({"penalty_last_n": 3}, 3),
        ({"penalty_last_n": 0}, 0),
        ({"sequence": "top_k;temperature"}, 0),
    ],
)
async def test_a_gguf_files_penalty_covers_its_window_of_tokens(rt, tmp_path, sampling, window):
    metadata = {
        f"general.sampling.{key}": value for key, value in (sampling | {"penalty_repeat": 4.0}).items()
    }
    model = await hwrt.llm.load(rt, write_gguf(tmp_path, metadata=metadata))
    tokens = list(IDS)
    for token in (await model.generate(IDS, max_tokens=12, ignore_eos=True)).tokens:
        logprobs = await model.next_logprobs(tokens)
        logprobs[
            tokens[len(tokens) - window :]
        ] = -np.inf  # The best logit is positive, so this penalty bans.
        assert token == logprobs.argmax()
        tokens.append(token)
