import json
import subprocess
import sys

import pytest

from hwrt.cli.output import inert
from support import oracle, without
from support.checkpoints import write_checkpoint


def as_json(outcome):
    status, out, _ = outcome
    assert status == 0
    return json.loads(out)


def test_devices_lists_what_works_and_why_the_rest_does_not(hwrt, tmp_path, monkeypatch):
    monkeypatch.setenv("HWRT_PLUGINS__DISABLE", without("minimal", "cuda"))
    (tmp_path / "a.toml").write_text("[device]\nprefer = 'minimal'\nrequired = true")
    rows = {
        row["id"]: (row["backend"], row["available"], row["reason"])
        for row in as_json(hwrt("devices", "--json", "--config", "a.toml"))
    }
    assert (
        rows.items()
        >= {
            "cpu:0": ("cpu", True, None),
            "simd:0": ("simd", True, None),
            "minimal": ("minimal", False, "disabled by config"),
        }.items()
    )
    assert "simd:0" in hwrt("devices")[1]


def test_run_answers_through_the_chat_template_unless_raw(hwrt):
    expected, question = oracle.recorded()["plain"], oracle.CHAT[0]["content"]
    answer = as_json(hwrt("run", "tiny", question, "--max-tokens", "8", "--json", "--device", "simd"))
    assert (answer["prompt_tokens"], answer["tokens"], answer["device"]) == (
        expected["prompt"],
        expected["answer"][:8],
        "simd:0",
    )
    _, out, err = hwrt("run", "tiny", question, "--max-tokens", "8")
    assert out == inert(answer["text"]) + "\n"
    assert "tokens/s" in err
    assert (
        len(as_json(hwrt("run", "tiny", "abc", "--raw", "--json", "--max-tokens", "1"))["prompt_tokens"]) == 4
    )


def test_top_k_or_top_p_alone_samples(hwrt):
    def tokens(*flags):
        return as_json(hwrt("run", "tiny", "Hi", "--max-tokens", "12", "--seed", "1", "--json", *flags))[
            "tokens"
        ]

    greedy = tokens()
    assert greedy != tokens("--top-k", "5") == tokens("--top-k", "5", "--temperature", "1")
    assert greedy != tokens("--top-p", "0.9")


def test_score_reads_any_line_ends_and_a_bom_like_a_clean_file(hwrt, tmp_path):
    (tmp_path / "clean.txt").write_bytes("é one\n\n two \n".encode())
    (tmp_path / "windows.txt").write_bytes("\ufeffé one\r\n\r\n two \r\n".encode())
    clean = as_json(hwrt("score", "tiny", "clean.txt", "--json"))
    assert clean == as_json(hwrt("score", "tiny", "windows.txt", "--json"))
    (tmp_path / "mac.txt").write_bytes("é one\r\r two \r".encode())
    assert clean == as_json(hwrt("score", "tiny", "mac.txt", "--json"))
    assert len(clean["tokens"]) == len(clean["logprobs"]) + 1 == 15
    assert f"{clean['perplexity']:.4f}" in hwrt("score", "tiny", "clean.txt")[1]


@pytest.mark.parametrize("options", [[], ["--streams", "5", "--depth", "300", "--weights", "q8_0"]])
def test_bench_gives_three_rates(hwrt, options):
    figures = as_json(hwrt("bench", "tiny", "--generate", "4", "--json", *options))
    assert all(figures[f"{name}_tokens_per_s"] > 0 for name in ("prefill", "decode", "generate"))


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "tiny", "hi", "--device", "npu"], "npu was asked for"),
        (["run", "tiny", "hi", "--weights", "q3"], "weights must be"),
        (["run", "tiny", "hi", "--max-tokens", "many"], "Invalid value"),
        (["run", "tiny", "x" * 2000], "context of 1,024"),
        (["run", "./missing", "hi"], "neither a folder"),
        (["run", "tiny/config.json", "hi"], "is not a GGUF file"),
        (["score", "tiny", "missing.txt"], "cannot read missing.txt"),
        (["score", "tiny", "tiny/model.safetensors"], "not UTF-8"),
        (["bench", "tiny", "--prompt", "5000"], "needs a context"),
        (["bench", "tiny", "--streams", "0"], "streams"),
        (["verify", "--brick", "Sofmax"], "The nearest is 'Softmax'"),
        (["verify", "--device", "npu"], "npu was asked for"),
        (["verify", "--replay", "tiny/config.json"], "not an hwrt reproducer"),
        (["parity", "tiny", "--against", "npu"], "npu was asked for"),
        (["parity", "tiny", "--against", "missing.trace"], "cannot read missing.trace"),
        (["profile", "tiny", "--prompt", "5000"], "context of 1,024"),
        (["profile", "tiny", "--generate", "1", "--trace", "no/such.json"], "cannot write"),
        (["top", "tiny"], "needs a terminal"),
        (["explain", "MatMul"], "needs the shapes"),
        (["explain", "MatMul", "3x4", "5x6"], "MatMul(float32[3, 4], float32[5, 6])"),
        (["explain", "Add", "3by4"], "not a shape"),
        (["explain", "Sum", "3", "--set", "axes=0"], "axes"),
        (["devices", "--config", "missing\x1b[2J.toml"], "missing\\x1b[2J.toml"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_exits_with_status_2_and_a_message(hwrt, arguments, cause):
    status, out, err = hwrt(*arguments)
    assert (status, out) == (2, "")
    assert cause in err


@pytest.mark.slow
def test_a_missing_extra_prints_the_line_that_installs_it():
    script = "import sys; sys.modules['tokenizers'] = None; from hwrt.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", script, "run", "model", "hi"], capture_output=True, text=True
    )
    assert done.returncode == 2
    assert done.stderr.strip().endswith('pip install ".[llm]"')
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_with_no_home_and_nowhere_to_write_a_model_runs_with_one_warning(tmp_path):
    (tmp_path / "file").touch()
    variables = {
        "XDG_CACHE_HOME": str(tmp_path / "file/cache"),
        "HWRT_OFFLINE": "1",
        "HWRT_PLUGINS__DISABLE": without("cuda"),
    }
    command = [
        sys.executable,
        "-m",
        "hwrt",
        "run",
        write_checkpoint(tmp_path / "tiny"),
        "hi",
        "--max-tokens=2",
    ]
    done = subprocess.run(
        command, env=variables, capture_output=True, text=True, errors="replace", check=True
    )
    [warning] = [line for line in done.stderr.splitlines() if line.startswith("warning")]
    assert "cannot be written" in warning
