"""Models by their hub names, through the real client and a small hub on the loopback interface."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from huggingface_hub import constants, hf_api

import hwrt
from hwrt.llm.fetching import fetch
from hwrt.llm.hub import locate
from support import oracle
from support.checkpoints import IDS
from support.encoders import write_encoder
from support.gguf_files import write_gguf

QUANTS = ("m-Q4_0.gguf", "m-Q4_0_4_4.gguf", "m-BF16.gguf", "m.f16.gguf", "mmproj-m-f16.gguf", "m-IQ4_0.gguf")


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files, commit, status, headers = self.server.files, self.server.commit, 200, {}
        if "/tree/" in self.path:
            listing = [
                {"type": "file", "path": name, "size": len(files[name]), "oid": commit} for name in files
            ]
            body = json.dumps(listing).encode()
        elif self.path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "owner/m", "sha": commit, "siblings": siblings}).encode()
        elif (body := files.get(re.sub(r".*/resolve/\w+/", "", self.path))) is None:
            body, status, headers = (
                b"",
                404,
                {} if self.server.is_mirror else {"X-Error-Code": "EntryNotFound"},
            )
        self.send_response(status)
        headers |= {
            "X-Repo-Commit": commit,
            "ETag": hashlib.sha1(body).hexdigest(),
            "Content-Length": len(body),
        }
        for key, value in headers.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.commit, address = {}, "a" * 40, f"http://127.0.0.1:{server.server_port}"
        server.is_mirror = False
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "theirs" / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("HWRT_CACHE_DIR", str(tmp_path / "ours"))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def find(name, **settings):
    return locate(name, None, hwrt.Config.load().model_copy(update=settings), False)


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
    assert fetch(name, config, False) == path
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
