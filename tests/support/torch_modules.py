"""Tiny modules with random weights, of the families that people export. Importing this needs PyTorch."""

import torch
import transformers
from torch import nn
from torch.nn import functional

LAYERS = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 48}
WORDS = LAYERS | {"vocab_size": 100}
PATCHES = LAYERS | {"image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1]}


def _model(name, **settings):
    def make(attention):
        kind = getattr(transformers, name)
        return kind(kind.config_class(**settings, attn_implementation=attention))

    return make


class Encoder(nn.Module):
    """PyTorch's own layers, pooled as sentence-transformers does it."""

    def __init__(self, attention):
        super().__init__()
        self.words = nn.Embedding(100, 32)
        layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)

    def forward(self, input_ids, attention_mask):
        states = self.layers(self.words(input_ids), src_key_padding_mask=attention_mask == 0)
        weights = attention_mask[..., None].expand(states.size()).float()
        mean = (states * weights).sum(1) / weights.sum(1).clamp(min=1e-9)
        last = states[torch.arange(states.shape[0]), attention_mask.sum(1) - 1]
        return functional.normalize(torch.cat([mean, last, states[:, 0]], 1))


class Recurrent(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.words, self.bag = nn.Embedding(100, 8), nn.EmbeddingBag(100, 6)
        self.lstm = nn.LSTM(8, 5, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(10, 6, batch_first=True)

    def forward(self, input_ids, attention_mask):
        states, _ = self.lstm(self.words(input_ids) * attention_mask[..., None])
        return (self.gru(states)[0] + self.bag(input_ids)[:, None]).topk(3).values


class UNet(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.first = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 8), nn.SiLU()
        )
        self.down = nn.Sequential(
            nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, padding=2, dilation=2), nn.InstanceNorm2d(8, affine=True)
        )
        self.up = nn.Sequential(nn.ConvTranspose2d(8, 4, 4, 2, 1), nn.BatchNorm2d(4), nn.PReLU(4))
        self.last = nn.Sequential(nn.Conv2d(36, 8, 1), nn.PixelShuffle(2), nn.Upsample(scale_factor=2))

    def forward(self, pixel_values):
        fine = self.first(pixel_values)
        coarse = self.down(fine)
        modes = ("nearest", "bilinear", "bicubic")
        grown = [functional.interpolate(coarse, fine.shape[2:], mode=mode) for mode in modes]
        return self.last(torch.cat([fine, self.up(coarse), *grown], 1))


class Signal(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv1d(3, 8, 5, 2, 2), nn.BatchNorm1d(8), nn.ELU(), nn.MaxPool1d(3, 2, 1)),
            *(nn.Conv1d(8, 16, 4, padding="same", groups=2), nn.GLU(1), nn.InstanceNorm1d(8)),
            *(nn.ConvTranspose1d(8, 4, 4, 2), nn.Mish(), nn.AvgPool1d(3, 2, ceil_mode=True)),
            *(nn.Upsample(scale_factor=2, mode="linear"), nn.GroupNorm(1, 4)),
        )

    def forward(self, pixel_values):
        return self.layers(pixel_values.flatten(2))


TEXT = {
    "gpt2": _model("GPT2Model", **WORDS, bos_token_id=1, eos_token_id=2, use_cache=False),
    "llama": _model("LlamaModel", **WORDS, num_key_value_heads=2, use_cache=False),
    "bert": _model("BertModel", **WORDS),
    "distilbert": _model("DistilBertModel", vocab_size=100, dim=32, n_layers=1, n_heads=4, hidden_dim=48),
    "roberta": _model("RobertaModel", **WORDS),
    "mpnet": _model("MPNetModel", **WORDS),
    "deberta": _model(
        "DebertaV2Model", **WORDS, relative_attention=True, position_buckets=8, pos_att_type=["c2p", "p2c"]
    ),
    "t5": _model("T5EncoderModel", vocab_size=100, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4),
    "encoder": Encoder,
    "recurrent": Recurrent,
}
ONE_SIZE = {
    "vit": _model("ViTModel", **PATCHES),
    "clip": _model("CLIPVisionModel", **PATCHES),
    "swin": _model("SwinModel", image_size=32, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4),
    "efficientnet": _model(
        "EfficientNetModel",
        width_coefficient=1.0,
        depth_coefficient=1.0,
        kernel_sizes=[3, 5],
        in_channels=[32, 16],
        out_channels=[16, 24],
        strides=[1, 2],
        num_block_repeats=[1, 2],
        expand_ratios=[1, 6],
        hidden_dim=1280,
    ),
}
ANY_SIZE = {
    "dinov2": _model("Dinov2Model", **PATCHES),
    "resnet": _model("ResNetModel", embedding_size=8, **STAGES),
    "bit": _model("BitModel", embedding_size=8, num_groups=2, hidden_sizes=[32, 64], depths=[1, 1]),
    "mobilenet": _model("MobileNetV2Model", depth_multiplier=0.25),
    "convnext": _model("ConvNextV2Model", num_stages=2, **STAGES),
    "unet": UNet,
    "signal": Signal,
}


def make(name, attention):
    """The usual first weights are too small, and the biases zero, for a fault to show."""
    torch.manual_seed(0)
    module = (TEXT | ONE_SIZE | ANY_SIZE)[name](attention)
    for weight in module.parameters():
        noise = torch.randn_like(weight)
        weight.data = weight.data + noise / 5 if weight.ndim < 2 else noise / weight[0].numel() ** 0.5
    return module
