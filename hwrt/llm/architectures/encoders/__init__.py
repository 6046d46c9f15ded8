"""Encoder architectures, one file each."""

from hwrt.llm.architectures.encoders.bert import Bert
from hwrt.llm.architectures.encoders.distilbert import DistilBert
from hwrt.llm.architectures.encoders.mpnet import MpNet
from hwrt.llm.architectures.encoders.roberta import Roberta, XlmRoberta

ENCODERS: dict[str, type[Bert]] = {
    "bert": Bert,
    "distilbert": DistilBert,
    "mpnet": MpNet,
    "roberta": Roberta,
    "xlm-roberta": XlmRoberta,
}
