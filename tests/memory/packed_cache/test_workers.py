"""Real processes that share one cache."""

import ctypes
import json
import os
import resource
import signal
import subprocess
import sys

import pytest

import hwrt
from support import packed_files, without

WORKER = """
import json, sys, hwrt
from hwrt.llm.checkpoints.weights import Weight

def refuse_the_network(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo"), event

sys.addaudithook(refuse_the_network)
read, reads = Weight.read, []
Weight.read = lambda *arguments: reads.append(1) or read(*arguments)
{}
with hwrt.blocking.Runtime() as rt:
    model = rt.load(sys.argv[1], weights="q8_0", device="cpu")
    tokens = model.generate("Hi", max_tokens=8, ignore_eos=True).result().tokens
    mapped = [line.split()[4] for line in open("/proc/self/maps") if ".packed" in line]
    print(json.dumps(dict(tokens=tokens, packed=bool(reads), inodes=sorted(set(map(int, mapped))))))
"""
PR_CAPBSET_DROP, CAP_DAC_OVERRIDE = 24, 1


@pytest.fixture
def answer(folder):
    with hwrt.blocking.Runtime(hwrt.Config.load(packed_cache_size=0)) as rt:
        return rt.load(folder, weights="q8_0").generate("Hi", max_tokens=8, ignore_eos=True).result().tokens


def start(model, prelude="", **options):
    command = [sys.executable, "-c", WORKER.format(prelude), str(model)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def outcome_of(worker):
    printed, log = worker.communicate(timeout=120)
    assert worker.returncode == 0, log
    return json.loads(printed) | {"warnings": log.splitlines()}


def obey_permissions():
    """Root writes to read-only folders, unless it gives that up."""
    ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, 0, 0, 0)


@pytest.mark.slow
def test_of_four_workers_that_start_together_one_packs_and_all_map_one_file(folder, cache, answer):
    outcomes = [outcome_of(worker) for worker in [start(folder) for _ in range(4)]]
    [entry] = packed_files(cache)
    assert sorted(outcome.pop("packed") for outcome in outcomes) == [False, False, False, True]
    assert outcomes == [{"tokens": answer, "inodes": [entry.stat().st_ino], "warnings": []}] * 4


@pytest.mark.slow
def test_a_worker_that_is_killed_as_it_writes_holds_up_nobody(folder, cache, answer):
    killed = start(
        folder,
        "import os; from hwrt.memory import packed_file\n"
        "packed_file.write = lambda *given: (given[2].write_bytes(b'x' * 99999), os.kill(os.getpid(), 9))",
    )
    killed.communicate(timeout=120)
    assert killed.returncode == -signal.SIGKILL
    [left] = packed_files(cache)
    assert left.suffix == ".partial"
    (cache / "of-another-model.partial").write_bytes(b"x")
    outcome = outcome_of(start(folder))
    assert (outcome["tokens"], outcome["warnings"]) == (answer, [])
    assert [path.suffix for path in packed_files(cache)] == [".packed"]


@pytest.mark.slow
def test_a_worker_whose_writes_the_system_refuses_goes_on(folder, cache, answer):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))

    outcome = outcome_of(start(folder, "sys.dont_write_bytecode = True", preexec_fn=limit_files))
    assert outcome["tokens"] == answer
    assert ["packs its own copy" in line for line in outcome["warnings"]] == [True]
    assert not packed_files(cache)


@pytest.mark.slow
def test_a_writable_volume_in_a_read_only_cache_is_packed_into(folder, cache, answer):
    cache.mkdir(parents=True, exist_ok=True)
    cache.parent.chmod(0o555)
    outcome = outcome_of(start(folder, preexec_fn=obey_permissions))
    [entry] = packed_files(cache)
    assert (outcome["tokens"], outcome["inodes"]) == (answer, [entry.stat().st_ino])


@pytest.mark.slow
def test_a_prepared_image_starts_read_only_and_offline_with_no_home(folder, cache, answer, tmp_path):
    """The model comes from the builder's Hugging Face cache, which the image lacks."""
    repository, commit = tmp_path / "hf" / "models--someone--tiny", "a" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    (repository / "snapshots" / commit).mkdir(parents=True)
    absent = repository / ".no_exist" / commit  # where the library notes what the hub has not got
    absent.mkdir(parents=True)
    for name in ("generation_config.json", "special_tokens_map.json", "added_tokens.json"):
        (absent / name).touch()
    for file in folder.iterdir():
        (repository / "snapshots" / commit / file.name).symlink_to(file)
    subprocess.run(
        [sys.executable, "-m", "hwrt", "prepare", "someone/tiny", "--weights", "q8_0", "--offline"],
        env=os.environ | {"HF_HUB_CACHE": str(repository.parent)},
        check=True,
    )
    folder.rename(tmp_path / "gone")
    image = cache.parent.rename(tmp_path / "image")
    [entry] = packed_files(image / "packed")
    paths = [image, *image.rglob("*")]
    for path in paths:
        path.chmod(0o555)

    def serve(**settings):
        environment = {
            "HWRT_CACHE_DIR": str(image),
            "HWRT_OFFLINE": "true",
            "HWRT_PLUGINS__DISABLE": without("cuda"),
        }
        outcome = outcome_of(start("someone/tiny", env=environment | settings, preexec_fn=obey_permissions))
        assert outcome["tokens"] == answer
        assert sorted([image, *image.rglob("*")]) == sorted(paths)
        return outcome

    settled = {"HWRT_SCHEDULER__PERSIST": "false"}
    assert serve(**settled) == {
        "tokens": answer,
        "packed": False,
        "inodes": [entry.stat().st_ino],
        "warnings": [],
    }
    assert not serve()["packed"]
    elsewhere = serve(HWRT_BACKENDS__CPU__ISA="scalar")
    assert (elsewhere["packed"], elsewhere["inodes"]) == (True, [])
    assert [("another processor" in line, "cannot be written" in line) for line in elsewhere["warnings"]] == [
        (True, False),
        (False, True),
    ]
