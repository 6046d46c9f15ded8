"""Adapters that PEFT wrote give what PEFT computes with them."""

import numpy as np
import pytest

import hwrt
from support import family_oracle, oracle
from support.adapters import train
from support.checkpoints import IDS, VOCABULARY
from support.families import FAMILIES, write_family

pytestmark = pytest.mark.slow

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
ENDS = ["embed_tokens", "lm_head"]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
TIED, BIASED = "qwen2", "llama with biases"
CASES = {
    "ranks and scales by pattern": (
        BIASED,
        {
            "target_modules": "all-linear",
            "use_rslora": True,
            "rank_pattern": {r"layers\.[01]\..*\.(up|down)_proj": 2, "up_proj": 7, "1.self_attn.q_proj": 3},
            "alpha_pattern": {"^model.layers.0.self_attn.v_proj": 20, "^v_proj": 50, "proj": 40},
        },
    ),
    "dora": (BIASED, {"target_modules": [*ATTENTION, *ENDS], "use_dora": True}),
    "both ends of a tied model": (TIED, {"target_modules": ["q_proj", *ENDS]}),
    "saved modules": ("gemma3", {"target_modules": ["q_proj"], "modules_to_save": [ENDS[0], "k_norm"]}),
    "trained tokens": (TIED, {"target_modules": ["q_proj"], "trainable_token_indices": IDS[:9]}),
    "biases": (BIASED, {"target_modules": ["v_proj", "up_proj"], "bias": "all", "lora_bias": True}),
    "experts": ("mixtral", {"target_modules": ["q_proj"], "target_parameters": [*STACKS, "gate.weight"]}),
    "transposed experts": ("gpt_oss", {"target_modules": [], "target_parameters": STACKS}),
    "dora in a transposed matrix": ("deepseek_v3", {"target_modules": r".*attn\..*proj.*", "use_dora": True}),
    "images": ("gemma3 with images", {"target_modules": "all-linear"}),
    "tied factors": (TIED, {"target_modules": ["q_proj", ENDS[0]], "ensure_weight_tying": True}),
}
FURTHER_CASES = {
    "one stack": ("olmoe", {"target_modules": [], "target_parameters": STACKS[1:]}),
    "stacks of their own ranks": (
        "qwen2_moe",
        {"target_modules": [], "target_parameters": STACKS, "rank_pattern": {STACKS[0]: 1}},
    ),
    "some layers": (BIASED, {"target_modules": ["o_proj"], "layers_to_transform": 1, "fan_in_fan_out": True}),
    "only the embedding of a tied model": ("gemma2", {"target_modules": ENDS[:1]}),
    "only the head of a tied model": (TIED, {"target_modules": ENDS[1:]}),
    "a saved head of a tied model": (TIED, {"target_modules": ["q_proj"], "modules_to_save": ENDS[1:]}),
    "tied copies": (
        TIED,
        {"target_modules": ["q_proj"], "modules_to_save": ENDS, "ensure_weight_tying": True},
    ),
    "other tokens in the head": (
        TIED,
        {"target_modules": ["q_proj"], "trainable_token_indices": {ENDS[0]: IDS[:3], ENDS[1]: IDS[2:8]}},
    ),
    "saved experts": ("mixtral", {"target_modules": ["q_proj"], "modules_to_save": ["experts", "gate"]}),
    "saved transposed experts": ("gpt_oss", {"target_modules": ["q_proj"], "modules_to_save": ["mlp"]}),
    **{
        f"started as {start}": (BIASED, {"target_modules": ["q_proj"], "init_lora_weights": start})
        for start in (False, "gaussian", "orthogonal", "mica", "nora")
    },
    **{
        f"all of {name}": (name, {"target_modules": "all-linear"}) for name in FAMILIES if "mxfp4" not in name
    },
}


def open_in_transformers(folder):
    transformers = oracle.import_transformers()
    config = transformers.AutoConfig.from_pretrained(folder)
    options = {"dtype": "float32", "attn_implementation": "eager"}
    return getattr(transformers, config.architectures[0]).from_pretrained(folder, **options)


def logprobs_of(model):
    import torch

    with torch.no_grad():
        table = model(input_ids=torch.tensor([IDS])).logits[0].double().log_softmax(-1).numpy()
    return table[np.arange(len(IDS) - 1), IDS[1:]]


@pytest.mark.parametrize(
    "case", [*CASES, *(pytest.param(case, marks=pytest.mark.exhaustive) for case in FURTHER_CASES)]
)
async def test_a_decoder_scores_as_in_peft(rt, tmp_path, case):
    family, settings = (CASES | FURTHER_CASES)[case]
    theirs = open_in_transformers(base := write_family(tmp_path / "base", family))
    before, expected = logprobs_of(theirs), logprobs_of(train(theirs, tmp_path / "adapter", **settings))
    score = await (await hwrt.llm.load(rt, base, adapter=tmp_path / "adapter")).score(IDS)
    assert np.abs(score.logprobs - expected).max() < 1e-3 < 0.01 < np.abs(before - expected).max()


@pytest.mark.exhaustive
async def test_an_adapter_fits_the_files_of_llama_cpps_converter(rt, tmp_path):
    """Each of these has another order of rows or other names in GGUF."""
    names = ("llama with biases", "gemma3", "granite4", "gpt_oss", "deepseek_v3", "qwen3_5")
    folders = [write_family(tmp_path / name, name) for name in names]
    for folder, file in zip(folders, family_oracle.convert(folders, "f32"), strict=True):
        adapter = tmp_path / "adapters" / folder.name
        expected = logprobs_of(train(open_in_transformers(folder), adapter, target_modules="all-linear"))
        score = await (await hwrt.llm.load(rt, file, adapter=adapter)).score(IDS)
        assert np.abs(score.logprobs - expected).max() < 1e-3, folder.name


@pytest.mark.sample(2)
@pytest.mark.parametrize("family", [TIED, BIASED])
@pytest.mark.parametrize(
    "settings",
    [{}, {"trainable_token_indices": [VOCABULARY, IDS[0]]}, {"modules_to_save": ENDS}],
    ids=["frozen", "tokens", "saved"],
)
async def test_tokens_that_were_added_for_training_lengthen_the_vocabulary(rt, tmp_path, family, settings):
    theirs = open_in_transformers(write_family(tmp_path / "base", family))
    theirs.resize_token_embeddings(VOCABULARY + 3, mean_resizing=False)
    expected = logprobs_of(train(theirs, tmp_path / "adapter", target_modules=["q_proj"], **settings))
    model = await hwrt.llm.load(rt, tmp_path / "adapter")
    assert np.abs((await model.score(IDS)).logprobs - expected).max() < 1e-3
    assert len(await model.next_logprobs([VOCABULARY + 2])) == VOCABULARY + 3
