"""An adapter that hwrt cannot merge exactly is refused by name."""

import shutil

import numpy as np
import pytest

import hwrt
from hwrt.llm.adapters.patterns import Patterns
from hwrt.llm.checkpoints.fetching import fetch
from support.adapters import PREFIX, write_adapter
from support.checkpoints import update_json, write_checkpoint
from support.gguf_files import write_gguf

QUERIES = f"{PREFIX}model.layers.0.self_attn.q_proj"
FACTOR = np.ones((4, 64), "f")


def check(model, *adapters):
    return fetch(str(model), hwrt.Config(offline=True), False, (), list(map(str, adapters)))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"task_type": "SEQ_2_SEQ_LM"}, "task_type is 'SEQ_2_SEQ_LM'"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4.*changed copy"),
        ({"init_lora_weights": "loftq"}, "loftq"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens.*cannot be merged"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"use_qalora": True}, "use_qalora"),
        ({"kasa_config": {"beta": 1}}, "kasa_config"),
        ({"r": 0}, "r is 0"),
        ({"r": 8}, "lora_A.weight has the shape .* rank 8"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"rank_pattern": {"(?!x)q_proj": 4}}, "rank_pattern.*look-around"),
        ({"revision": "../../main"}, "revision"),
        ({"base_model_name_or_path": "~\0"}, "control characters"),
        ({"use_dora": True}, "no lora_magnitude_vector"),
        ({"target_modules": ["q_proj", "v_proj"]}, "down_proj.*target_modules"),
        ({"layers_to_transform": 0}, r"layers\.1.*layers_to_transform"),
    ],
)
def test_a_setting(folder, adapter, settings, cause):
    update_json(adapter / "adapter_config.json", **settings)
    with pytest.raises(hwrt.ModelError, match=cause):
        check(folder, adapter)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({f"{QUERIES}.lora_B.weight": None}, "no lora_B.weight"),
        ({f"{QUERIES}.lora_E": FACTOR}, "lora_E, which its adapter_config.json does not account for"),
        ({f"{QUERIES}.lora_magnitude_vector": FACTOR[0]}, "lora_magnitude_vector, which its"),
        ({f"{QUERIES}.lora_A.weight": FACTOR[:, :32].copy()}, r"for another model.*\(64, 32\)"),
        ({f"{QUERIES}.lora_A.weight": FACTOR.astype("i")}, "stored as I32"),
        ({f"{QUERIES}.base_layer.bias": FACTOR[0]}, "bias, but .* has no such weight"),
        (
            {f"{PREFIX}model.embed_tokens.weight": np.ones((300, 64), "f")},
            r"lm_head.weight .* needs \(300, 64\)",
        ),
        (
            {
                f"{QUERIES.replace('0', '9')}.lora_{x}.weight": f.copy()
                for x, f in (("A", FACTOR), ("B", FACTOR.T))
            },
            r"has no weight model\.layers\.9",
        ),
    ],
)
def test_a_tensor(tmp_path, folder, tensors, cause):
    def edit(stored):
        stored |= tensors
        for name in [name for name in tensors if tensors[name] is None]:
            del stored[name]

    with pytest.raises(hwrt.ModelError, match=cause):
        check(folder, write_adapter(tmp_path / "adapter", folder, edit=edit))


async def test_values_that_are_not_finite_and_arguments_that_are_no_names(rt, tmp_path, folder):
    adapter = write_adapter(tmp_path / "a", folder, edit=lambda t: t[f"{QUERIES}.lora_B.weight"].fill(np.nan))
    with pytest.raises(hwrt.ModelError, match=r"lora_B\.weight has values that are not finite"):
        await hwrt.llm.load(rt, folder, adapter=adapter)
    with pytest.raises(hwrt.InvalidInputError, match="adapter is a folder or a hub name"):
        await hwrt.llm.load(rt, folder, adapter=[adapter, 0.5])


def test_files_that_are_no_whole_adapter(folder, adapter):
    weights = adapter / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    for name, cause in (
        ("", "neither"),
        (folder, "no adapter_config"),
        ("a.gguf", "GGUF"),
        (adapter, "cut short"),
    ):
        with pytest.raises(hwrt.ModelError, match=cause):
            check(folder, name)
    weights.rename(adapter / "adapter_model.bin")
    with pytest.raises(hwrt.ModelError, match="reads no pickles"):
        check(adapter)
    shutil.copy(adapter / "adapter_model.bin", folder)
    with pytest.raises(hwrt.ModelError, match=r"no adapter_config\.json"):
        check(folder)


def test_a_base_model_that_is_missing_or_is_the_adapter_itself(adapter):
    for base, cause in (
        (None, "names no base model"),
        ("a/b", "offline.*base model of"),
        (str(adapter), "circle"),
    ):
        update_json(adapter / "adapter_config.json", base_model_name_or_path=base)
        with pytest.raises(hwrt.ModelError, match=cause):
            check(adapter)


def test_a_gguf_file_beside_an_adapter_needs_to_be_told(tmp_path):
    path = write_gguf(tmp_path)
    write_adapter(tmp_path, tmp_path / "source")
    with pytest.raises(hwrt.ModelError, match="may or may not include it"):
        check(path)
    assert check(path, tmp_path) == path


def test_an_adapter_for_fewer_layers_gets_a_warning(tmp_path, adapter, caplog):
    check(write_checkpoint(tmp_path / "deeper", num_hidden_layers=3), adapter)
    assert "ends at layer 1" in caplog.text


def test_a_pattern_that_backtracks_in_python_is_matched_at_once():
    patterns = Patterns({"(.*.*)*x": 1, "^a": 2, r"b\.c": 3, "c": 4})
    assert [patterns.get(name, 0) for name in ("a." * 99, "a", "z.a", "a.b.c", "ab.c")] == [0, 2, 0, 3, 4]
