"""The names and shapes of the weights of common layers."""

from hwrt.llm.architectures.base import Shapes


def linear_shapes(name: str, outputs: int, inputs: int, bias: bool = False) -> Shapes:
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})


def norm_shapes(size: int, *names: str) -> Shapes:
    return {f"{name}.weight": (size,) for name in names}


def gated_shapes(name: str, hidden: int, inner: int, bias: bool = False) -> Shapes:
    return {
        **linear_shapes(f"{name}.gate_proj", inner, hidden, bias),
        **linear_shapes(f"{name}.up_proj", inner, hidden, bias),
        **linear_shapes(f"{name}.down_proj", hidden, inner, bias),
    }
