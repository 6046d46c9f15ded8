"""Encoder architectures, one file each."""

from hwrt.llm.architectures.encoders.base import EncoderArchitecture
from hwrt.llm.architectures.encoders.bert import Bert
from hwrt.llm.architectures.encoders.deberta_v2 import DebertaV2
from hwrt.llm.architectures.encoders.distilbert import DistilBert
from hwrt.llm.architectures.encoders.modernbert import ModernBert
from hwrt.llm.architectures.encoders.mpnet import MpNet
from hwrt.llm.architectures.encoders.nomic_bert import NomicBert
from hwrt.llm.architectures.encoders.roberta import Roberta, XlmRoberta

ENCODERS: dict[str, type[EncoderArchitecture]] = {
    "bert": Bert,
    "deberta-v2": DebertaV2,
    "distilbert": DistilBert,
    "modernbert": ModernBert,
    "mpnet": MpNet,
    "nomic_bert": NomicBert,
    "roberta": Roberta,
    "xlm-roberta": XlmRoberta,
}
GGUF_ENCODERS = {name: kind for kind in ENCODERS.values() if (name := vars(kind).get("gguf_name"))}
"""By their `general.architecture`."""
GGUF_GEMMA = "gemma-embedding"
"""That of EmbeddingGemma, which is made of a decoder."""
