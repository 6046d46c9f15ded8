"""Adapters by their hub names."""

import shutil

import pytest
from huggingface_hub import hf_hub_download

import hwrt
from hwrt.llm.checkpoints.fetching import fetch
from hwrt.llm.checkpoints.finding import find_checkpoint
from support.adapters import write_adapter
from support.checkpoints import write_checkpoint
from support.gguf_files import write_gguf
from support.hub import contents, serving

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def hub(monkeypatch, tmp_path, folder):
    with serving(monkeypatch, tmp_path) as server:
        server.files = contents(folder)
        yield server


@pytest.fixture
def adapter_files(tmp_path, folder):
    def write(base=folder, **settings):
        settings = {"base_model_name_or_path": "owner/m"} | settings
        return contents(write_adapter(tmp_path / "adapter", base, **settings))

    return write


def weight_files(name, *adapters, offline=False):
    """The repository and the name of each file that a load would read weights from."""
    config = hwrt.Config.load(offline=offline)
    files = find_checkpoint(name, None, adapters, config, False, (), lambda architecture: None).files()
    paths = [file.as_posix().partition("--owner--")[2].split("/") for file in files if file.suffix != ".json"]
    return ["/".join([path[0], *path[3:]]) for path in paths]


@pytest.mark.sample(2)
@pytest.mark.parametrize("is_mirror", [False, True])
def test_an_adapter_brings_its_base_model_and_both_are_then_used_offline(hub, adapter_files, is_mirror):
    merged = {"config.json": hub.files["config.json"], "model.safetensors": b"merged", "m.gguf": b"merged"}
    hub.repositories["owner/a"], hub.is_mirror = adapter_files() | merged, is_mirror
    expected = ["m/model.safetensors", f"a/{WEIGHTS}"]
    assert weight_files("owner/a") == expected
    hub.requests.clear()
    assert weight_files("owner/a") == weight_files("owner/m", "owner/a") == expected and not hub.requests
    assert weight_files("owner/a", offline=True) == expected


def test_an_adapter_beside_the_weights_of_its_own_repository_is_applied(hub, adapter_files):
    hub.files |= adapter_files(base_model_name_or_path="/where/it/was/trained")
    for offline in (False, True):
        assert weight_files("owner/m", offline=offline) == ["m/model.safetensors", f"m/{WEIGHTS}"]


def test_an_adapter_may_be_in_a_folder_of_a_commit(hub, adapter_files):
    hub.history["c" * 40] = {f"tasks/sql/{name}": data for name, data in adapter_files().items()}
    for offline in (False, True):
        assert weight_files("owner/m", f"owner/a/tasks/sql@{'c' * 40}", offline=offline)[1:] == [
            f"a/tasks/sql/{WEIGHTS}"
        ]
    with pytest.raises(hwrt.ModelError, match=r"owner/a .*has no adapter_config\.json"):
        weight_files("owner/m", "owner/a")


@pytest.mark.slow
def test_prepare_copies_an_adapter_from_the_users_cache(hub, tmp_path, adapter_files):
    hub.repositories["owner/a"] = adapter_files()
    for name in hub.repositories["owner/a"]:
        hf_hub_download("owner/a", name)
    fetch("tuned", hwrt.Config.load(models={"tuned": {"source": "owner/m", "adapter": "owner/a"}}), False)
    shutil.rmtree(tmp_path / "theirs")
    assert len(weight_files("owner/a", offline=True)) == 2


def test_a_faulty_adapter_is_refused_before_its_weights(hub, folder, adapter_files):
    pickled = {"adapter_config.json": adapter_files()["adapter_config.json"], "adapter_model.bin": b"?"}
    for name, files, cause in (
        ("a", adapter_files(init_lora_weights="olora"), "olora"),
        ("b", pickled, "pickles"),
    ):
        hub.repositories[f"owner/{name}"] = files
        with pytest.raises(hwrt.ModelError, match=cause):
            weight_files("owner/m", f"owner/{name}")
    assert list(hub.sent) == ["adapter_config.json"]


def test_an_adapter_for_another_model_is_refused_before_that_models_weights(hub, tmp_path, adapter_files):
    hub.repositories["owner/a"] = adapter_files(write_checkpoint(tmp_path / "other", hidden_size=32))
    hub.files["m.gguf"] = write_gguf(tmp_path / "gguf").read_bytes()
    for arguments in (["owner/a"], ["owner/m/m.gguf", "owner/a"]):
        with pytest.raises(hwrt.ModelError, match="for another model"):
            weight_files(*arguments)
    assert "model.safetensors" not in hub.sent and hub.sent["m.gguf"] < len(hub.files["m.gguf"]) / 4


def test_an_adapter_from_the_hub_cannot_name_a_folder_of_this_machine(hub, folder, adapter_files):
    hub.repositories["owner/a"] = adapter_files(base_model_name_or_path=str(folder))
    for offline in (False, True):
        with pytest.raises(hwrt.ModelError, match="which is not on the hub"):
            weight_files("owner/a", offline=offline)
