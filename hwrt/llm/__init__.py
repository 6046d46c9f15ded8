"""Language models and encoders, built on the runtime's public calls alone. Needs the extra `llm`."""

from importlib.util import find_spec

from hwrt import MissingExtraError

for _module in ("gguf", "huggingface_hub", "jinja2", "safetensors", "tokenizers"):
    if find_spec(_module) is None:
        raise MissingExtraError("llm", _module)

from hwrt.llm.architectures.base import Architecture  # noqa: E402
from hwrt.llm.architectures.inputs import Batch, KvCache, RecurrentState  # noqa: E402
from hwrt.llm.architectures.llama import Llama  # noqa: E402
from hwrt.llm.encoders.engine import Encoded  # noqa: E402
from hwrt.llm.encoders.labels import Classification, Entity  # noqa: E402
from hwrt.llm.engine.engine import Activity  # noqa: E402
from hwrt.llm.engine.generation import Generation, Usage  # noqa: E402
from hwrt.llm.engine.request import Piece  # noqa: E402
from hwrt.llm.experts.activity import ExpertActivity, ExpertTraffic  # noqa: E402
from hwrt.llm.loading import load, place  # noqa: E402
from hwrt.llm.model import Model, Score  # noqa: E402

__all__ = [
    "Activity",
    "Architecture",
    "Batch",
    "Classification",
    "Encoded",
    "Entity",
    "ExpertActivity",
    "ExpertTraffic",
    "Generation",
    "KvCache",
    "Llama",
    "Model",
    "Piece",
    "RecurrentState",
    "Score",
    "Usage",
    "load",
    "place",
]
