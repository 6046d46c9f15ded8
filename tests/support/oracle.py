"""What transformers gives in float32.

Its figures for the tiny checkpoints, the 135M model and two Granites are kept in recorded.json, so that
`make test` checks them without PyTorch. `python -m support.oracle`, run in tests/, records them again.
"""

import functools
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest

import hwrt
from hwrt.llm.hub import locate
from support.checkpoints import IDS, KINDS, write_checkpoint

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GRANITE_4 = "ibm-granite/granite-4.0-350m"
TEXT = Path(__file__).with_name("text.txt").read_text(encoding="utf-8")
CHAT = [{"role": "user", "content": "Name 3 rivers of Europe, and the 2 longest in Asia."}]
ANSWER_TOKENS = 24

_RECORDED = Path(__file__).with_name("recorded.json")


@functools.cache
def folder_of(name):
    try:
        return locate(name, None, hwrt.Config(), progress=False)
    except hwrt.ModelError as error:
        pytest.skip(f"needs a model from the hub: {error}")


def import_transformers():
    pytest.importorskip("torch", reason="needs PyTorch: run `make oracles`")
    return pytest.importorskip("transformers", reason="needs transformers: run `make oracles`")


def _load(folder):
    transformers = import_transformers()
    import torch

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def count_routes(model, ids):
    """How many of `ids` go to each expert, as a list for each layer that has a router."""
    import torch

    with torch.no_grad():
        layers = model.model(torch.tensor([ids]), output_router_logits=True).router_logits
    chosen = [logits.topk(model.config.num_experts_per_tok).indices.flatten() for logits in layers]
    return [experts.bincount(minlength=layers[0].shape[-1]).tolist() for experts in chosen]


def routes(folder, ids):
    """Layers x experts. `recorded()[name]["routes"]` has the same for its "tokens", without PyTorch."""
    return np.array(count_routes(_load(folder), ids))


def ask(folder, ids=None):
    """Log-probabilities and any routes of `ids` or of TEXT, and the greedy answer to CHAT."""
    model, tokenizer = _load(folder), import_transformers().AutoTokenizer.from_pretrained(folder)
    import torch

    tokens = ids or tokenizer(TEXT)["input_ids"]
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    with torch.no_grad():
        table = model(torch.tensor([tokens])).logits[0].double().log_softmax(-1).numpy()
        mask = torch.ones(1, len(prompt), dtype=torch.long)
        answer = model.generate(
            torch.tensor([prompt]), attention_mask=mask, do_sample=False, max_new_tokens=ANSWER_TOKENS
        )
    has_experts = getattr(model.config, "num_experts_per_tok", 0)
    logprobs = table[np.arange(len(tokens) - 1), tokens[1:]].round(5).tolist()
    return {
        "tokens": tokens,
        "logprobs": logprobs,
        "prompt": prompt,
        "answer": answer[0, len(prompt) :].tolist(),
    } | ({"routes": count_routes(model, tokens)} if has_experts else {})


def ask_about(name):
    if name not in KINDS:
        return ask(folder_of(name))
    with tempfile.TemporaryDirectory() as folder:
        return ask(write_checkpoint(Path(folder), **KINDS[name]), IDS)


def recorded():
    return json.loads(_RECORDED.read_text())


def distance(logprobs, expected):
    """The mean absolute difference, in nats."""
    assert len(logprobs) == len(expected["logprobs"])
    return np.abs(np.subtract(logprobs, expected["logprobs"])).mean()


if __name__ == "__main__":
    lines = [
        f"{json.dumps(name)}: {json.dumps(ask_about(name))}" for name in (*KINDS, SMALL, GRANITE, GRANITE_4)
    ]
    _RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
