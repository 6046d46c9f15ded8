"""Install as a user does: into a new environment, without our pins, and run outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import tomllib

import pytest

from support import ROOT, built_once, oracle, stand_in
from support.checkpoints import write_checkpoint
from support.clusters import local_cluster

pytestmark = pytest.mark.slow

A_FEW_CHECKS = ("--check=handles", "--brick=Add", "--brick=Linear", "--cases=4")


class Environment:
    def __init__(self, folder):
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)

    def pip(self, *arguments, **variables):
        """Run this process's pip in the environment, which saves installing a copy of it."""
        command = ["-m", "pip", "--python", self.folder / "venv", *arguments]
        return self.run(sys.executable, *command, **variables)

    def run(self, program, *arguments, **variables):
        """Run one of the environment's programs, or any other by its absolute path."""
        # Python compiles only the modules that get imported, which is far quicker than pip compiling all.
        unset = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
        clean = {name: value for name, value in os.environ.items() if name not in unset}
        clean |= {"PIP_COMPILE": "false"} | variables
        command = [self.folder / "venv/bin" / program, *arguments]
        return subprocess.run(
            command, cwd=self.folder, env=clean, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    def devices(self, **variables):
        return {
            row["backend"]: row["reason"]
            for row in json.loads(self.run("hwrt", "devices", "--json", **variables))
        }

    def assert_answers(self, device, **variables):
        model, question = write_checkpoint(self.folder / "tiny"), oracle.CHAT[0]["content"]
        command = ("hwrt", "run", model, question, "--max-tokens=8", "--json")
        answer = json.loads(self.run(*command, **variables))
        assert (answer["device"], answer["tokens"]) == (device, oracle.recorded()["plain"]["answer"][:8])


def on_the_stand_in(folder):
    return {
        "LD_LIBRARY_PATH": str(stand_in.build()),
        "HWRT_CACHE_DIR": str(folder / "cache"),
        "HWRT_PLUGINS__DISABLE": "",
    }


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


@pytest.fixture(scope="session")
def wheel(tmp_path_factory, worker_id):
    """The checkout's wheel. It is built once in a run, as compiling the kernels takes long."""

    def build(folder):
        command = ["pip", "wheel", "--no-deps", f"--wheel-dir={folder}", ROOT]
        subprocess.run([sys.executable, "-m", *command], check=True)

    own = tmp_path_factory.getbasetemp()
    [path] = built_once((own if worker_id == "master" else own.parent) / "wheel", build).glob("*.whl")
    return path


def test_from_its_wheel_with_the_newest_dependencies_and_then_a_plugin(environment, wheel, tmp_path):
    environment.pip("install", f"{wheel}[all]")
    assert environment.devices().items() >= {"cpu": None, "simd": None}.items()
    assert "minimal" not in environment.devices()
    # What this version of NVRTC has compiled for other tests is reused, apart from one family.
    (cubins := tmp_path / "cache/cuda").mkdir(parents=True)
    for path in (stand_in.CACHE_DIR / "cuda").glob("*.cubin"):
        if not path.name.startswith("indexing-"):
            shutil.copy(path, cubins)
    environment.assert_answers("cuda:0", **on_the_stand_in(tmp_path))
    assert list(cubins.glob("indexing-*.cubin"))
    environment.assert_answers("cpu:0")
    environment.pip("install", ROOT / "plugins/hwrt-minimal")
    assert environment.devices()["minimal"] is None
    environment.pip("install", f"{ROOT / 'plugins/hwrt-onnxruntime'}[cpu]")
    report = json.loads(
        environment.run("hwrt", "verify", "--device=ort", *A_FEW_CHECKS, "--json", HWRT_PLUGINS__DISABLE="")
    )
    assert report["failed"] == 0 < report["passed"]
    assert "pytest" not in environment.pip("list")
    report = json.loads(environment.run("hwrt", "verify", "--device", "minimal", "--json"))
    assert {each["brick"] for each in report["results"] if each["passed"]} >= {"Add", "Multiply"}
    assert report["failed"] == 0 < sum(each["outcome"] == "passed" for each in report["checks"])


@pytest.mark.usefixtures("opencl")
def test_installing_a_plugin_is_all_that_a_driver_or_a_cluster_needs(environment, wheel):
    environment.pip("install", wheel, ROOT / "plugins/hwrt-opencl", ROOT / "plugins/hwrt-dask")
    assert "backends.dask.address" in environment.devices()["dask"]
    with local_cluster(workers=1) as cluster:
        address = {"HWRT_BACKENDS__DASK__ADDRESS": cluster.scheduler_address}
        assert environment.devices(**address).items() >= {"dask": None, "opencl": None}.items()
        for device in ("opencl", "dask"):
            report = environment.run(
                "hwrt", "verify", f"--device={device}", *A_FEW_CHECKS, "--json", **address
            )
            assert json.loads(report)["failed"] == 0 < json.loads(report)["passed"]


def test_with_the_oldest_dependencies(environment, wheel, tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ranges = project["dependencies"] + [
        need for extra in ("llm", "cuda") for need in project["optional-dependencies"][extra]
    ]
    oldest = (
        [requirement.split(",")[0].replace(">=", "==") for requirement in ranges]
        if sys.version_info < (3, 13)
        else []
    )
    environment.pip("install", f"{wheel}[llm,cuda]", *oldest)
    environment.assert_answers("cpu:0")
    environment.assert_answers("cuda:0", **on_the_stand_in(tmp_path))
    with pytest.raises(subprocess.CalledProcessError, match="status 2"):
        environment.run("hwrt", "score", "tiny")
    oracle.folder_of(oracle.SMALL)
    empty_caches = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HWRT_CACHE_DIR": str(tmp_path / "cache")}
    assert "Paris" in environment.run(
        "hwrt", "run", oracle.SMALL, "The capital of France?", "--max-tokens=12", **empty_caches
    )


def test_from_a_git_url_with_no_compiler_and_no_cuda_extra_it_says_what_is_missing(environment):
    if not shutil.which("git") or not (ROOT / ".git").exists():
        pytest.skip("needs git and a clone")
    url = f"hwrt-runtime[llm] @ git+file://localhost{ROOT}"
    environment.pip("install", "--no-cache-dir", url, CC="/no/compiler")
    assert "no C compiler" in environment.devices()["cpu"]
    assert 'pip install ".[cuda]"' in environment.devices(**on_the_stand_in(environment.folder))["cuda"]
    environment.assert_answers("simd:0")
    with pytest.raises(subprocess.CalledProcessError, match="exit status 1"):
        environment.run("hwrt", "prepare", "tiny", HWRT_PACKED_CACHE_SIZE="1 GiB", HWRT_CACHE_DIR="cache")
