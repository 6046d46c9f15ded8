"""Models by their hub names, through the real client and a small hub on the loopback interface."""

import json
import shutil
from contextlib import suppress

import numpy as np
import pytest
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError

import hwrt
from hwrt.llm.checkpoints.fetching import fetch
from hwrt.llm.hub import locate
from support import oracle
from support.checkpoints import IDS, KINDS, TEMPLATE, update_json, write_checkpoint
from support.encoders import write_encoder
from support.gguf_files import write_gguf
from support.hub import contents, serving

QUANTS = ("m-Q4_0.gguf", "m-Q4_0_4_4.gguf", "m-BF16.gguf", "m.f16.gguf", "mmproj-m-f16.gguf", "m-IQ4_0.gguf")
TOKENIZER_EXTRAS = ("added_tokens.json", "special_tokens_map.json")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path) as server:
        yield server


def find(name, revision=None, **settings):
    return locate(name, revision, hwrt.Config.load().model_copy(update=settings), False)


@pytest.mark.parametrize("name", ["owner/m", "owner/m:f32", "owner/m/F32/m-F32-00002-of-00003.gguf"])
async def test_parts_are_downloaded_and_then_used_offline(hub, tmp_path, name):
    write_gguf(tmp_path, part_tensors=8)
    hub.files = {f"F32/{p.name.replace('tiny', 'm-F32')}": p.read_bytes() for p in tmp_path.glob("*.gguf")}
    with pytest.raises(hwrt.ModelError, match="`offline` forbids"):
        find(name, offline=True)
    path = find(name)
    assert path.is_relative_to(tmp_path / "ours")
    max(path.parent.iterdir()).unlink()  # as if the download had been interrupted
    assert find(name) == path == find(name, offline=True)

    # An image gets its own copy of what lies in the user's cache.
    (tmp_path / "ours").rename(tmp_path / "theirs")
    config = hwrt.Config.load().model_copy(update={"offline": True})
    assert fetch(name, config, False) == min(path.parent.iterdir())
    (tmp_path / "theirs").rename(tmp_path / "gone")
    async with hwrt.Runtime(config) as rt:
        score = await (await hwrt.llm.load(rt, name)).score(IDS)
    assert oracle.distance(score.logprobs, oracle.recorded()["plain"]) <= 1e-4


def test_a_tag_is_a_whole_word_in_any_case_and_only_its_file_is_fetched(hub):
    hub.files = {name: name.encode() for name in QUANTS}
    assert find("owner/m:F16").name == "m.f16.gguf"
    assert sorted(path.name for path in find("owner/m:q4_0").parent.iterdir()) == [
        "m-Q4_0.gguf",
        "m.f16.gguf",
    ]


def test_a_copy_is_kept_when_another_file_of_a_newer_commit_is_fetched(hub):
    hub.files = {name: name.encode() for name in QUANTS}
    first, hub.commit = find("owner/m:F16"), "b" * 40
    assert find("owner/m:BF16").parent != first.parent
    assert find("owner/m:F16", offline=True) == first


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("owner/m", r"has 5 GGUF models.*m-BF16\.gguf"),
        ("owner/m:Q8_0", r"has no GGUF models tagged Q8_0.*m-BF16\.gguf"),
        ("owner/m/other.gguf", "downloading it failed"),
        ("missing.gguf", "there is no file missing.gguf"),
        ("models/missing.gguf", "there is no file"),
        ("owner/m/../../missing.gguf", "there is no file"),
    ],
)
def test_a_name_that_means_no_one_file_is_refused(hub, name, cause):
    hub.files = {name: name.encode() for name in QUANTS}
    with pytest.raises(hwrt.ModelError, match=cause):
        find(name)


def test_a_folder_with_several_models_lists_them_unless_it_has_safetensors(folder):
    for name in QUANTS:
        (folder / name).touch()
    assert find(str(folder)) == folder
    (folder / "model.safetensors").unlink()
    with pytest.raises(hwrt.ModelError, match=r"has 5 GGUF models.*m-BF16\.gguf"):
        find(str(folder))


def test_a_bare_name_finds_its_gguf_file_behind_a_mirror_and_then_offline(hub):
    hub.files, hub.is_mirror = {"m-Q4_0.gguf": b"weights"}, True
    assert find("owner/m").read_bytes() == find("owner/m", offline=True).read_bytes() == b"weights"


@pytest.mark.parametrize("where", ["hub", "mirror", "folder"])
@pytest.mark.parametrize(
    ("others", "advice"),
    [
        (
            ["training_args.bin", "onnx/model_q4.onnx", "onnx/model.onnx"],
            r"It has onnx/model\.onnx\. .*hwrt\.onnx\.load",
        ),
        (["onnx/model.onnx", "pytorch_model.bin"], r"It has pytorch_model\.bin\. .*save_pretrained"),
        ([], "or GGUF file$"),
    ],
)
async def test_weights_in_another_format_are_refused_with_what_to_do(
    hub, rt, tmp_path, where, others, advice
):
    folder = write_encoder(tmp_path / "source")
    (folder / "model.safetensors").unlink()
    (folder / "onnx").mkdir()
    for name in others:
        (folder / name).touch()
    hub.files, hub.is_mirror = contents(folder), where == "mirror"
    with pytest.raises(hwrt.ModelError, match=advice):
        await hwrt.llm.load(rt, folder if where == "folder" else "owner/m")


async def test_an_onnx_file_is_not_taken_for_a_damaged_gguf_file(rt, tmp_path):
    (tmp_path / "m.ONNX").write_bytes(b"\x08\x08")
    for name in (tmp_path / "m.ONNX", "owner/m/onnx/model.onnx"):
        with pytest.raises(hwrt.ModelError, match=r"is an ONNX file.*hwrt\.onnx\.load"):
            await hwrt.llm.load(rt, name)


async def test_an_encoder_is_downloaded_with_its_modules_and_then_used_offline(hub, tmp_path):
    folder = write_encoder(tmp_path / "source", pooling="cls", dense=8)
    hub.files = contents(folder) | {"pytorch_model.bin": b"unwanted"}
    path = find("owner/m")
    assert contents(path) == contents(folder)
    (path / "2_Dense/model.safetensors").unlink()  # as if the download had been interrupted
    assert contents(find("owner/m")) == contents(folder)

    (tmp_path / "ours").rename(tmp_path / "theirs")
    config = hwrt.Config.load().model_copy(update={"offline": True})
    assert fetch("owner/m", config, False) == path
    (tmp_path / "theirs").rename(tmp_path / "gone")
    async with hwrt.Runtime(config) as rt:
        fetched, own = [await hwrt.llm.load(rt, name, device="cpu") for name in ("owner/m", folder)]
        assert np.array_equal(await fetched.embed(["a cat"]), await own.embed(["a cat"]))


def test_a_mistyped_name_is_answered_with_those_of_the_config(hub):
    config = hwrt.Config(offline=True, models={"embed": {"source": "owner/m"}, "chat": {"source": "owner/n"}})
    with pytest.raises(hwrt.ModelError, match=r"embd is not a model of the config \(embed, chat\)"):
        locate("embd", None, config, False)
    with pytest.raises(hwrt.ModelError, match="owner/m is not on disk"):
        locate("owner/m", None, config, False)


def decoder_files(folder, **settings):
    write_checkpoint(folder, **settings)
    update_json(folder / "generation_config.json", eos_token_id=[1, 3])
    return contents(folder)


def encoder_files(folder, kind="embedding", **settings):
    return contents(write_encoder(folder, kind, **settings))


def sampled(cases, *, quick):
    """The cases at these places run with the quick tests, and the others in the exhaustive sweep."""
    marks = [() if at in quick else pytest.mark.exhaustive for at in range(len(cases))]
    return [pytest.param(*case, marks=mark) for case, mark in zip(cases, marks, strict=True)]


def edited(files, name, **changes):
    return files | {name: json.dumps(json.loads(files.get(name, "{}")) | changes).encode()}


def weights_sent(hub):
    return [name for name in hub.sent if name.endswith(".safetensors")]


def cache_as_a_library_would(hub, *, but=(), asks=TOKENIZER_EXTRAS):
    """Fill the shared cache file by file, and ask in vain for the files in `asks`."""
    for name in (*hub.files, *asks):
        if name not in but:
            with suppress(EntryNotFoundError):
                hf_hub_download("owner/m", name)
    hub.sent.clear()
    hub.requests.clear()


@pytest.mark.parametrize(
    ("kind", "is_mirror"), [("plain", False), ("tied", True), ("granitemoe", False), ("qwen3_moe", True)]
)
def test_a_model_is_downloaded_file_by_file_and_then_needs_no_request(hub, tmp_path, kind, is_mirror):
    files = decoder_files(tmp_path / "source", **KINDS[kind] | {"shards": 1 if kind == "plain" else 2})
    hub.files, hub.is_mirror = files | {"pytorch_model.bin": b"unwanted"}, is_mirror
    with pytest.raises(hwrt.ModelError, match="`offline` forbids"):
        find("owner/m", "v1", offline=True)
    folder = find("owner/m", "v1")
    assert folder.is_relative_to(tmp_path / "ours") and contents(folder) == files
    assert not [path for path in hub.requests if path.startswith("/api/")]
    hub.requests.clear()
    assert find("owner/m", "v1") == find("owner/m", "v1", offline=True) == folder
    assert not hub.requests


def test_all_files_come_from_one_commit_though_the_branch_moves(hub, tmp_path):
    hub.files = files = decoder_files(tmp_path / "source", shards=2)
    hub.after_download = lambda name: name == "config.json" and hub.push(dict.fromkeys(files, b"newer"))
    assert contents(find("owner/m")) == files


async def test_a_context_that_is_too_long_is_refused_before_the_weights(hub, rt, tmp_path):
    hub.files = decoder_files(tmp_path / "source")
    with pytest.raises(hwrt.ModelError, match="context is 5,000"):
        await hwrt.llm.load(rt, "owner/m", context=5000)
    config = hwrt.Config(cache_dir=tmp_path, models={"chat": {"source": "owner/m", "context": 5000}})
    with pytest.raises(hwrt.ModelError, match="context is 5,000"):
        fetch("chat", config, False)
    assert not weights_sent(hub)


def test_the_file_that_transformers_weights_names_is_the_one_downloaded(hub, tmp_path):
    files = decoder_files(tmp_path / "source", transformers_weights="sub/other.safetensors")
    hub.files = files
    with pytest.raises(hwrt.ModelError, match=r"has no sub/other\.safetensors"):
        find("owner/m")
    hub.push(files | {"sub/other.safetensors": files["model.safetensors"]})
    find("owner/m")
    assert weights_sent(hub) == ["sub/other.safetensors"]


INDEX = "model.safetensors.index.json"


def with_bias_in_index(files):
    weight_map = json.loads(files[INDEX])["weight_map"]
    return edited(files, INDEX, weight_map=weight_map | {"lm_head.bias": "model-0.safetensors"})


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    sampled(
        [
            (
                "decoder",
                lambda files: edited(files, "config.json", model_type="gpt2"),
                "model_type is 'gpt2'",
            ),
            ("decoder", lambda files: edited(files, "config.json", hidden_act="relu2"), "hidden_act"),
            ("decoder", lambda files: edited(files, "config.json", num_hidden_layers=3), "lacks the tensor"),
            ("decoder", with_bias_in_index, r"has lm_head\.bias"),
            (
                "decoder",
                lambda files: edited(files, "generation_config.json", guidance_scale=2),
                "guidance_scale",
            ),
            ("decoder", lambda files: files | {"tokenizer.json": b"{}"}, r"tokenizer\.json"),
            ("decoder", lambda files: files | {"model-1.safetensors": None}, r"has no model-1\.safetensors"),
            ("decoder", lambda files: files | {"adapter_config.json": b"{}"}, "peft_type is None"),
            ("decoder", lambda files: {"adapter_config.json": b"{}", "m.gguf": b"?"}, "peft_type is None"),
            ("embedding", lambda files: files | {"adapter_config.json": b"{}"}, "peft_type is None"),
            ("embedding", lambda files: edited(files, "config.json", is_decoder=True), "is_decoder"),
            (
                "embedding",
                lambda files: edited(files, "1_Pooling/config.json", pooling_mode="x"),
                "pooling_mode",
            ),
            ("embedding", lambda files: files | {"2_Dense/model.safetensors": None}, "has no 2_Dense/model"),
            (
                "reranking",
                lambda files: edited(files, "config.json", hidden_act="other"),
                "hidden_act",
            ),
        ],
        quick=(0, 3, 6, 9),
    ),
)
def test_what_the_small_files_show_is_refused_before_any_weights(hub, tmp_path, kind, change, cause):
    folder = tmp_path / "source"
    files = decoder_files(folder, shards=2) if kind == "decoder" else encoder_files(folder, kind, dense=8)
    hub.files = {name: data for name, data in change(files).items() if data}
    with pytest.raises(hwrt.ModelError, match=cause):
        fetch("owner/m", hwrt.Config.load(), False)
    assert not weights_sent(hub)
    hub.push(files)  # A refusal does not hold the name to the faulty commit.
    assert contents(find("owner/m")) == files


@pytest.mark.parametrize(
    ("options", "cause"),
    sampled(
        [
            ({"metadata": {"general.architecture": "gemma"}}, "general.architecture is 'gemma'"),
            ({"metadata": {"general.type": "adapter"}}, "so it is an adapter"),
            ({"metadata": {"llama.rope.scaling.type": "other"}}, "scaling.type"),
            ({"metadata": {"tokenizer.ggml.pre": "chameleon"}}, "chameleon"),
            (
                {"change": lambda writer: writer.add_tensor("blk.0.attn_q.bias", np.ones(64, "f"))},
                "attn_q.bias",
            ),
        ],
        quick=(0, 4),
    ),
)
def test_a_gguf_file_is_refused_on_its_header(hub, tmp_path, options, cause):
    hub.files = {"m.gguf": write_gguf(tmp_path, **options).read_bytes()}
    with pytest.raises(hwrt.ModelError, match=cause):
        find("owner/m/m.gguf")
    assert hub.sent["m.gguf"] < len(hub.files["m.gguf"]) / 4


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_a_long_gguf_header_is_read_whether_or_not_the_server_knows_ranges(hub, tmp_path, serves_ranges):
    path = write_gguf(tmp_path, metadata={"general.description": "long " * 60_000})
    hub.files, hub.serves_ranges = {"m.gguf": path.read_bytes()}, serves_ranges
    assert find("owner/m/m.gguf").read_bytes() == path.read_bytes()


def test_the_gguf_file_of_another_revision_is_not_taken_for_the_default_one(hub):
    hub.files = {"m.gguf": b"old"}
    find("owner/m/m.gguf", "v1")
    hub.push({"m.gguf": b"new"})
    assert find("owner/m/m.gguf").read_bytes() == b"new"


@pytest.mark.parametrize(
    ("kind", "is_mirror"), [("decoder", False), ("embedding", True), ("reranking", True)]
)
def test_a_complete_shared_copy_is_used_where_it_lies(hub, tmp_path, kind, is_mirror):
    folder, hub.is_mirror = tmp_path / "source", is_mirror
    hub.files = decoder_files(folder, shards=2) if kind == "decoder" else encoder_files(folder, kind)
    cache_as_a_library_would(hub, asks=(*TOKENIZER_EXTRAS, "config_sentence_transformers.json"))
    before, path = contents(tmp_path / "theirs"), find("owner/m", offline=True)
    assert path.is_relative_to(tmp_path / "theirs") and not hub.requests

    hub.is_down = True
    assert find("owner/m") == path
    hub.is_down = False
    assert find("owner/m") == path and not hub.sent
    hub.requests.clear()
    assert find("owner/m") == path and not hub.requests  # The hub's answers were noted.
    assert contents(tmp_path / "theirs") == before


@pytest.mark.parametrize(
    ("kind", "missing"),
    sampled(
        [
            ("decoder", "generation_config.json"),
            ("decoder", "tokenizer.json"),
            ("decoder", "tokenizer_config.json"),
            ("decoder", "chat_template.jinja"),
            ("decoder", "model-1.safetensors"),
            ("embedding", "modules.json"),
            ("embedding", "sentence_bert_config.json"),
            ("embedding", "config_sentence_transformers.json"),
            ("embedding", "1_Pooling/config.json"),
        ],
        quick=(0, 3, 5),
    ),
)
def test_a_partial_copy_is_refused_offline_and_else_completed_at_its_commit(hub, tmp_path, kind, missing):
    if kind == "decoder":
        files = edited(
            decoder_files(tmp_path / "source", shards=2), "tokenizer_config.json", chat_template=None
        )
        hub.files = files = files | {"chat_template.jinja": TEMPLATE.encode()}
    else:
        hub.files = files = edited(encoder_files(tmp_path / "source"), "config_sentence_transformers.json")
    cache_as_a_library_would(hub, but=[missing])
    hub.push(dict.fromkeys(files, b"newer"))
    with pytest.raises(hwrt.ModelError, match=f"lacks {missing}, and `offline` forbids"):
        find("owner/m", offline=True)
    path = find("owner/m")
    assert list(hub.sent) == [missing]
    shutil.rmtree(tmp_path / "theirs")
    assert find("owner/m", offline=True) == path and contents(path) == files

    (path / missing).unlink()
    with pytest.raises(hwrt.ModelError, match=f"lacks {missing}"):
        find("owner/m", offline=True)


def test_the_listing_of_a_snapshot_download_tells_what_is_missing_and_what_is_absent(hub, tmp_path):
    hub.files = contents(write_checkpoint(tmp_path / "source")) | {"added_tokens.json": b"{}"}
    hub.lists_trees = True
    snapshot_download("owner/m", ignore_patterns=["added*"])
    with pytest.raises(hwrt.ModelError, match=r"lacks added_tokens\.json"):
        find("owner/m", offline=True)
    assert str(snapshot_download("owner/m")) == str(find("owner/m", offline=True))

    config = hwrt.Config.load().model_copy(update={"offline": True})
    path = fetch("owner/m", config, False)
    shutil.rmtree(tmp_path / "theirs")
    assert find("owner/m", offline=True) == path and contents(path) == hub.files


def test_an_adapter_that_a_cached_copy_lacks_is_found_on_the_hub_and_remembered(hub, tmp_path):
    hub.files = decoder_files(tmp_path / "source") | {"adapter_config.json": b"{}"}
    cache_as_a_library_would(hub, but=["adapter_config.json"])
    for offline, cause in ((False, "peft_type is None"), (True, "lacks adapter_config.json")):
        with pytest.raises(hwrt.ModelError, match=cause):
            find("owner/m", offline=offline)


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_partial_copy_of_a_commit_that_is_gone_is_replaced(hub, tmp_path, is_mirror):
    hub.files, hub.is_mirror = decoder_files(tmp_path / "source"), is_mirror
    cache_as_a_library_would(hub, but=["generation_config.json"])
    hub.commit = "b" * 40
    assert contents(find("owner/m")) == hub.files


def test_a_prepared_cache_that_records_no_absences_opens_offline(hub, tmp_path):
    """The last release's `hwrt prepare` left only the files and the reference."""
    root = tmp_path / "ours" / "hub" / "models--owner--m"
    folder = write_checkpoint(root / "snapshots" / hub.commit)
    (root / "refs").mkdir()
    (root / "refs" / "main").write_text(hub.commit)
    assert find("owner/m", offline=True) == folder
    hub.files = edited(contents(folder), "generation_config.json", eos_token_id=3)
    assert contents(find("owner/m")) == hub.files
