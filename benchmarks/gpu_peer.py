"""A Llama in plain PyTorch under CUDA graphs, as the peer that `cuda` is timed beside."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from hwrt.llm.architectures.base import EMBEDDING, FREQUENCIES, HEAD
from hwrt.llm.architectures.llama import Llama

Step = Callable[[Sequence[Sequence[int]], int], Any]
"""Takes each stream's next tokens and their first position, and gives each stream's log-probabilities."""


class Peer:
    """It computes in bfloat16, with QKV as one product, gate and up as one, and fused attention."""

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

    def new_cache(self, streams: int, context: int) -> Any:
        """Its axes are layer, keys or values, stream, head, position and the values of a head."""
        size = (len(self.layers), 2, streams, self.shape.kv_heads, context, self.shape.head_size)
        return torch.zeros(size, dtype=torch.bfloat16, device=self.device)

    def program(self, cache: Any, rows: int) -> Step:
        """A step of `rows` tokens for each of the cache's streams. On a GPU it replays one graph.

        A step of several rows must start at position 0. Making the program overwrites that position.
        """
        streams = cache.shape[2]
        inputs = torch.zeros((streams + 1, rows), dtype=torch.long, device=self.device)
        output = self.forward(inputs[1:], inputs[0], cache)
        graph = torch.cuda.CUDAGraph() if self.device == "cuda" else None
        if graph is not None:
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                output = self.forward(inputs[1:], inputs[0], cache)

        def step(tokens: Sequence[Sequence[int]], start: int) -> Any:
            inputs.copy_(torch.tensor([list(range(start, start + rows)), *tokens]))
            if graph is None:
                return self.forward(inputs[1:], inputs[0], cache).numpy()
            graph.replay()
            return output.cpu().numpy()

        return step

    def fill(self, cache: Any, stream: int, tokens: Sequence[int]) -> None:
        """Put a prompt into one stream's cache."""
        ids, positions = (torch.tensor(each, device=self.device) for each in ([tokens], range(len(tokens))))
        self.forward(ids, positions, cache[:, :, stream : stream + 1])

    def forward(self, tokens: Any, positions: Any, cache: Any) -> Any:
        shape, (streams, rows) = self.shape, tokens.shape
        heads, kv_heads = shape.num_attention_heads, shape.kv_heads
        angles = (positions[:, None] * self.frequencies).repeat(1, 2)
        cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()
        sin[:, : shape.head_size // 2] *= -1
        seen = (
            (torch.arange(cache.shape[-2], device=self.device) <= positions[:, None]) if rows == 1 else None
        )

        def norm(x: Any, weight: Any) -> Any:
            return functional.rms_norm(x, weight.shape, weight, shape.rms_norm_eps)

        x = self.embedding[tokens.reshape(-1)]
        for (attention_norm, qkv, out, ffn_norm, gate_up, down), (keys, values) in zip(
            self.layers, cache, strict=True
        ):
            mixed = (
                functional.linear(norm(x, attention_norm), qkv)
                .view(streams, rows, -1, shape.head_size)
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
                    q.reshape(streams, kv_heads, -1, shape.head_size), keys, values, seen
                )
            x = torch.addmm(x, h.reshape(streams * rows, -1), out.T)
            gate, up = functional.linear(norm(x, ffn_norm), gate_up).chunk(2, -1)
            x = torch.addmm(x, functional.silu(gate) * up, down.T)
        last = x.view(streams, rows, -1)[:, -1]
        return functional.linear(norm(last, self.norm), self.head).float().log_softmax(-1)
