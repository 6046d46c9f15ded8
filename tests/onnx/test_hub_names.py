"""ONNX models by their hub names, through the real client and a small hub on the loopback interface."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download

import hwrt
from hwrt.hub.onnx_files import names_onnx
from hwrt.onnx.foreign import Takers
from hwrt.onnx.reading import read
from hwrt.onnx.request import request_of
from support.hub import contents, serving
from support.onnx_files import encoded, encoder, parse

FILES = (
    "onnx/model.onnx",
    "onnx/model_q4.onnx",
    "onnx/model_q4f16.onnx",
    "a/ann-low.onnx",
    "a/ann-high.onnx",
)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path) as server:
        server.files = {name: labelled(name) for name in FILES}
        yield server


def labelled(label):
    model = parse("g (float[n] x) => (float[n] y) { y = Neg(x) }")
    model.doc_string = label
    return model.SerializeToString()


def find(name, revision=None, copies=False, **settings):
    config = hwrt.Config.load().model_copy(update=settings)
    return read(request_of(config, name, revision=revision), config, Takers([], []), copies)


def label(name, revision=None, **settings):
    return find(name, revision, **settings).metadata.doc_string


def with_external_data(folder):
    (folder / "source/onnx/weights").mkdir(parents=True)
    onnx.save(
        encoder(), folder / "source/onnx/model.onnx", save_as_external_data=True, location="weights/all"
    )
    return contents(folder / "source")


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("owner/m", "onnx/model.onnx"),
        ("owner/m:Q4", "onnx/model_q4.onnx"),
        ("owner/m:ann-low", "a/ann-low.onnx"),
        ("owner/m:high", "a/ann-high.onnx"),
        ("owner/m/a/ann-high.onnx", "a/ann-high.onnx"),
    ],
)
def test_a_name_downloads_one_file_which_is_then_used_without_the_hub(hub, name, file):
    with pytest.raises(hwrt.ModelError, match="`offline` forbids"):
        find(name, offline=True)
    assert (label(name), list(hub.sent)) == (file, [file])
    hub.push({file: labelled("newer")})
    hub.requests.clear()
    assert (label(name), label(name, offline=True), hub.requests) == (file, file, [])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (
            "owner/m:ann",
            r"has 2 ONNX files tagged ann\. Name one as owner/m/FILE, of: a/ann-high\.onnx, a/\S*$",
        ),
        ("owner/m:int8", r"has no ONNX files tagged int8.*onnx/model_q4\.onnx"),
        ("owner/m/model.onnx", r"has no model\.onnx.*onnx/model\.onnx"),
    ],
)
def test_a_name_that_fits_no_one_file_lists_the_choices(hub, name, message):
    find("owner/m/a/ann-low.onnx")  # That it is on disk does not make it the one that is meant.
    with pytest.raises(hwrt.ModelError, match=message):
        find(name)


def test_a_revision_has_its_own_copy(hub):
    first = hub.commit
    hub.push({"onnx/model.onnx": labelled("newer")})
    for offline in (False, True):
        assert label("owner/m", offline=offline) == "newer"
        assert label("owner/m/onnx/model.onnx", first, offline=offline) == "onnx/model.onnx"
    with pytest.raises(hwrt.ModelError, match="RevisionNotFound"):
        find("owner/m/onnx/model.onnx", "f" * 40)


def test_a_mistyped_path_is_not_sent_to_the_hub(hub, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("models/new").mkdir(parents=True)
    for name in ("a.onnx", "gone/a.onnx", "models/new/a.onnx", "./x/y/a.onnx", "word", "", Path("owner/m")):
        with pytest.raises(hwrt.ModelError, match=r"no such file|is not a file"):
            find(name)
    assert hub.requests == []


async def test_external_data_comes_along_and_an_interrupted_download_is_completed(hub, tmp_path):
    hub.files = with_external_data(tmp_path)
    data = find("owner/m").path.parent / "weights/all"
    data.unlink()
    with pytest.raises(hwrt.ModelError, match="lacks onnx/weights/all, and `offline` forbids"):
        find("owner/m", offline=True)
    ids, mask = np.array([[3, 99]]), np.ones((1, 2), np.float32)
    async with hwrt.Runtime() as rt:
        result = await rt.run(await hwrt.onnx.load(rt, "owner/m"), ids, mask, device="cpu")
    np.testing.assert_allclose(result.output["pooled"], encoded(ids, mask), atol=1e-4)


def test_external_data_that_is_absent_or_outside_the_folder_is_refused(hub, tmp_path):
    data = with_external_data(tmp_path)["onnx/model.onnx"]
    hub.files = {
        "onnx/a.onnx": data,
        "onnx/b.onnx": data.replace(b"weights/all", b"../kept/all"),
        "kept/all": b"x",
    }
    with pytest.raises(hwrt.ModelError, match="has no 'onnx/weights/all', the external data"):
        find("owner/m:a")
    with pytest.raises(hwrt.ModelError, match="outside the model's folder"):
        find("owner/m:b")
    assert "kept/all" not in hub.sent


def test_the_shared_cache_is_only_read_and_can_be_copied(hub, tmp_path):
    hub.files, theirs = with_external_data(tmp_path), tmp_path / "theirs"
    for file in hub.files:
        hf_hub_download("owner/m", file, cache_dir=theirs / "hub")
    before, hub.is_down = contents(theirs), True
    assert find("owner/m").path.is_relative_to(theirs)
    copy = find("owner/m", copies=True, offline=True).path
    assert contents(theirs) == before
    shutil.rmtree(theirs)
    assert find("owner/m", offline=True).path == copy


def test_a_repository_is_taken_for_onnx_if_it_has_no_other_weights(hub):
    config = hwrt.Config.load()
    assert names_onnx("owner/m", config)
    find("owner/m")
    hub.files["model.safetensors"] = b"weights"
    assert not names_onnx("owner/both", config)
    assert names_onnx("owner/both/onnx/model.onnx", config)
    assert names_onnx("owner/m", config.model_copy(update={"offline": True}))
