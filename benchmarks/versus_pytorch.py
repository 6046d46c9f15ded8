#!/usr/bin/env python3
"""Time `cuda` and PyTorch under CUDA graphs in turns, on the same random bfloat16 weights.

Prefill is 512 tokens into an empty cache, and decode is 128 steps from an empty one. In both, each
side takes its tokens from the host and brings the last row's log-probabilities back. It prints a
Markdown table, and exits with status 1 if the two disagree on the numbers. The table also has what
timing each brick adds to hwrt's decode.
"""

import random
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import anyio
import numpy as np
import torch
from torch.nn import functional

import hwrt
from hwrt.llm.architectures.base import EMBEDDING, FREQUENCIES, HEAD
from hwrt.llm.architectures.llama import Llama
from hwrt.llm.decoder import Chunk, Decoder, Layout
from hwrt.llm.model import Model
from hwrt.llm.speed import Workload, measure
from hwrt.observe import Profile

AIMS = {"decode": 1.3, "prefill": 0.8}
BANDWIDTH_AIM, TIMING_AIM = 0.7, 0.05


def llama(
    hidden: int, inner: int, layers: int, heads: int, kv_heads: int, vocabulary: int, tied: bool
) -> Llama:
    sizes = {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "vocab_size": vocabulary,
    }
    return Llama.model_validate(
        sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "tie_word_embeddings": tied}
    )


SHAPES = {
    "SmolLM2-360M": llama(960, 2560, 32, 15, 5, 49152, tied=True),
    "Llama-3-8B": llama(4096, 14336, 32, 32, 8, 128256, tied=False),
}


class Peer:
    """The same model in plain PyTorch, with QKV as one product, gate and up as one, and fused attention."""

    def __init__(self, shape: Llama, weights: dict[str, Any], device: str) -> None:
        self.shape, self.device = shape, device
        self.embedding, self.head, self.norm = (
            weights.pop(n) for n in (EMBEDDING, HEAD, "model.norm.weight")
        )
        self.frequencies = torch.from_numpy(shape.computed_weights()[FREQUENCIES]).to(device)
        groups = (
            "input_layernorm",
            "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
            "self_attn.o_proj",
            "post_attention_layernorm",
            "mlp.gate_proj mlp.up_proj",
            "mlp.down_proj",
        )
        self.layers = [
            [
                torch.cat([weights.pop(f"model.layers.{index}.{part}.weight") for part in group.split()])
                for group in groups
            ]
            for index in range(shape.num_hidden_layers)
        ]

    def program(self, rows: int, context: int) -> Callable[[list[int], int], Any]:
        """A function of the tokens and their first position. On a GPU it replays one graph."""
        shape = self.shape
        size = (len(self.layers), 2, 1, shape.kv_heads, context, shape.head_size)
        cache = torch.zeros(size, dtype=torch.bfloat16, device=self.device)
        inputs = torch.zeros((2, rows), dtype=torch.long, device=self.device)
        output = self._forward(inputs, cache)
        graph = torch.cuda.CUDAGraph() if self.device == "cuda" else None
        if graph is not None:
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                output = self._forward(inputs, cache)

        def run(tokens: list[int], start: int) -> Any:
            inputs.copy_(torch.tensor([tokens, list(range(start, start + rows))]))
            if graph is None:
                return self._forward(inputs, cache).numpy()
            graph.replay()
            return output.cpu().numpy()

        return run

    def _forward(self, inputs: Any, cache: Any) -> Any:
        shape, (tokens, positions) = self.shape, inputs
        rows, heads, kv_heads = len(tokens), shape.num_attention_heads, shape.kv_heads
        angles = (positions[:, None] * self.frequencies).repeat(1, 2)
        cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()
        sin[:, : shape.head_size // 2] *= -1
        seen = (
            (torch.arange(cache.shape[-2], device=self.device) <= positions[:, None]) if rows == 1 else None
        )

        def norm(x: Any, weight: Any) -> Any:
            return functional.rms_norm(x, weight.shape, weight, shape.rms_norm_eps)

        x = self.embedding[tokens]
        for (attention_norm, qkv, out, ffn_norm, gate_up, down), (keys, values) in zip(
            self.layers, cache, strict=True
        ):
            mixed = (
                functional.linear(norm(x, attention_norm), qkv)
                .view(1, rows, -1, shape.head_size)
                .transpose(1, 2)
            )
            qk, v = mixed.split([heads + kv_heads, kv_heads], 1)
            q, k = torch.addcmul(qk * cos, qk.roll(shape.head_size // 2, -1), sin).split([heads, kv_heads], 1)
            keys.index_copy_(2, positions, k)
            values.index_copy_(2, positions, v)
            if seen is None:
                h = functional.scaled_dot_product_attention(
                    q, k, v, is_causal=True, enable_gqa=True
                ).transpose(1, 2)
            else:  # A KV head's queries go as its rows, so the fused kernel can take the mask.
                h = functional.scaled_dot_product_attention(
                    q.reshape(1, kv_heads, -1, shape.head_size), keys, values, seen
                )
            x = torch.addmm(x, h.reshape(rows, -1), out.T)
            gate, up = functional.linear(norm(x, ffn_norm), gate_up).chunk(2, -1)
            x = torch.addmm(x, functional.silu(gate) * up, down.T)
        return functional.linear(norm(x[-1:], self.norm), self.head).float().log_softmax(-1)[0]


def random_weights(shape: Llama, device: str) -> dict[str, Any]:
    torch.manual_seed(0)
    weights = {
        name: torch.randn(size, dtype=torch.bfloat16, device=device) * size[-1] ** -0.5
        if len(size) > 1
        else torch.ones(size, dtype=torch.bfloat16, device=device)
        for name, size in shape.weight_shapes()
    }
    return weights | ({HEAD: weights[EMBEDDING]} if shape.tie_word_embeddings else {})


async def load(
    rt: hwrt.Runtime, shape: Llama, weights: dict[str, Any], context: int
) -> tuple[Model, Decoder]:
    tensors = {
        name: await rt.put(w if w.ndim > 1 else w.float(), device="cuda") for name, w in weights.items()
    }
    tensors |= {name: await rt.put(array, device="cuda") for name, array in shape.computed_weights().items()}
    layout = Layout(shape, context, context, hwrt.DType.of("float16"))
    placement, homes = await layout.place(rt, tensors, "cuda")
    decoder = await Decoder.build(rt, layout, tensors, homes, fallback=False)
    await decoder.warm()
    return Model("random", decoder, None, frozenset(), placement), decoder


async def compare(
    rt: hwrt.Runtime, shape: Llama, peer_device: str, prompt: int = 512, generate: int = 128, rounds: int = 3
) -> dict[str, Any]:
    """The median tokens a second as [ours, the peer's], and how far the two agree."""
    work, weights = Workload(prompt, generate, repeat=1), random_weights(shape, peer_device)
    read_a_token = sum(weight.nbytes for name, weight in weights.items() if name != EMBEDDING)
    model, decoder = await load(rt, shape, weights, work.cache_tokens)
    peer = Peer(shape, weights, peer_device)
    prefill, decode = peer.program(prompt, prompt), peer.program(1, generate)
    tokens = random.Random(0).choices(range(shape.vocab_size), k=max(prompt, generate))

    cosines = []
    for count, step in ((prompt, 128), (generate, 1)):
        sequence = await decoder.pages.reserve(count)
        for start in range(0, count, step):
            ours = await decoder.step([Chunk(sequence, tokens[start : min(start + step, count)], 1, "check")])
        decoder.pages.release(sequence)
        theirs = (
            [decode([tokens[at]], at) for at in range(count)][-1] if step == 1 else prefill(tokens[:count], 0)
        )
        cosines.append(float(np.corrcoef(ours[0], theirs)[0, 1]))

    turns = []
    for _ in range(rounds):
        speed, began = await measure(model, work), time.perf_counter()
        prefill(tokens[:prompt], 0)
        middle = time.perf_counter()
        for position in range(generate):
            decode([tokens[position]], position)
        peer_rates = prompt / (middle - began), generate / (time.perf_counter() - middle)
        with model.program.attach(Profile()):
            timed = await measure(model, Workload(1, generate, repeat=1))
        prefills = speed.prefill_tokens_per_s, peer_rates[0]
        turns.append((*prefills, speed.decode_tokens_per_s, peer_rates[1], timed.decode_tokens_per_s))
    await model.close()
    medians = [statistics.median(column) for column in zip(*turns, strict=True)]
    return {
        "prefill": medians[:2],
        "decode": medians[2:4],
        "timed decode": medians[4],
        "cosine": float(np.min(cosines)),
        "bytes": read_a_token,
    }


def measured_bandwidth() -> float:
    """Bytes a second, for the faster of a sum and a copy."""
    source, rates = torch.ones(1 << 28, device="cuda"), []
    target = torch.empty_like(source)
    for passes, work in ((1, source.sum), (2, lambda: target.copy_(source))) * 2:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(20):
            work()
        torch.cuda.synchronize()
        rates.append(20 * passes * source.nbytes / (time.perf_counter() - start))
    return float(max(rates))


def fitted(shape: Llama) -> Llama:
    """The shape with as many layers as leave room for both sides."""
    torch.cuda.empty_cache()
    while sum(2 * 2.4 * np.prod(size) for _, size in shape.weight_shapes()) > torch.cuda.mem_get_info()[0]:
        if shape.num_hidden_layers == 1:
            break
        shape = shape.model_copy(update={"num_hidden_layers": shape.num_hidden_layers // 2})
    return shape


async def main() -> bool:
    async with hwrt.Runtime() as rt:
        has, bandwidth, agree = rt.device("cuda:0").capabilities, measured_bandwidth(), True
        print(f"{has.name}, {bandwidth / 1e9:,.0f} GB/s measured; PyTorch {torch.__version__}")
        print(f"Features: {', '.join(sorted(has.features))}\n")
        print("| shape | work | hwrt, tokens/s | PyTorch | ratio | aim |\n|---|---|---|---|---|---|")
        for name, whole in SHAPES.items():
            shape = fitted(whole)
            figures = await compare(rt, shape, "cuda")
            title = f"{name}, {shape.num_hidden_layers} layers"
            for work, aim in AIMS.items():
                ours, theirs = figures[work]
                print(f"| {title} | {work} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.2f} | {aim} |")
            share = figures["decode"][0] * figures["bytes"] / bandwidth
            goal = BANDWIDTH_AIM if "8B" in name else ""
            print(f"| {title} | decode's share of the bandwidth | | | {share:.2f} | {goal} |")
            timed = figures["timed decode"]
            added = f"{figures['decode'][0] / timed - 1:+.1%} time | under {TIMING_AIM:.0%}"
            print(f"| {title} | decode, with each brick timed | {timed:,.0f} | | {added} |")
            print(
                f"| {title} | cosine of the two sides' logits | | | {figures['cosine']:.4f} | 0.99 |",
                flush=True,
            )
            agree &= figures["cosine"] >= 0.99
    return agree


if __name__ == "__main__":
    sys.exit(not anyio.run(main))
