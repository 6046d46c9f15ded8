"""Bad parameters and shapes are refused before anything runs, with the cause."""

import pytest

import hwrt
from hwrt import Spec, bricks

ROWS, IMAGE, FILTERS = (3, 4), (1, 4, 5, 5), (6, 4, 3, 3)
INDICES = Spec((3,), "int32")
CACHE = [(2, 1, 4, 16), (2, 1, 16, 4), INDICES, INDICES, Spec((1, 2), "int32")]
NAN = float("nan")
STACKS = [Spec((3, 2), "int32"), (6, 5, 4), (6, 5, 4)]
DELTA = [(3, 2), (3, 2), (1, 2, 4, 5), INDICES, INDICES]

REFUSALS = [
    ("Add", {}, [ROWS], r"takes \(a, b\), but was given 1"),
    ("Linear", {}, [ROWS] * 4, r"takes \(x, weight, bias\), but was given 4"),
    ("Subtract", {}, [Spec((), "bool")] * 2, "two bools"),
    ("Invert", {}, [ROWS], "integers and bools only"),
    ("Where", {}, [(2,), ROWS, ()], "do not broadcast"),
    ("Clip", {"min": 2, "max": 1}, [ROWS], "holds no number"),
    ("Clip", {"min": NAN}, [ROWS], "holds no number"),
    ("Gelu", {"approximate": True}, [ROWS], "approximate is True"),
    ("LeakyRelu", {"negative_slope": NAN}, [ROWS], "negative_slope must be finite"),
    ("Elu", {"alpha": "1"}, [ROWS], "alpha must be finite"),
    ("Cast", {"dtype": "q8_0"}, [(32,)], "use Quantize"),
    ("Cast", {"dtype": "float8"}, [ROWS], "float8 is not supported"),
    ("Quantize", {}, [ROWS], "divisible by 32"),
    ("Reshape", {"shape": (-1, -1)}, [ROWS], "only one size can be unknown"),
    ("Reshape", {"shape": (2.0, 6)}, [ROWS], "shape must be an integer or a sequence"),
    ("Transpose", {"axes": (0,)}, [ROWS], "each of the 2 axes once"),
    ("BroadcastTo", {"shape": (3, 5)}, [ROWS], "does not fit"),
    ("Slice", {"key": True}, [ROWS], "a slice takes integers"),
    ("Concatenate", {}, [], "needs an array"),
    ("Concatenate", {}, [ROWS, (3, 5)], "all axes but 0 must match"),
    ("Concatenate", {"axis": 1}, [ROWS, (3,)], "all axes but 1 must match"),
    ("Take", {"axis": 2}, [ROWS, INDICES], "axis 2 is not one of the 2 axes"),
    ("Take", {}, [ROWS, ROWS], "indices must hold integers"),
    ("TakeAlongAxis", {"axis": 0}, [ROWS, Spec((9, 5), "int32")], "longer than the data on axis 1"),
    ("Scatter", {}, [ROWS, Spec((2, 3), "int32"), (2, 4)], "size of the updates' axis, or 1"),
    ("Scatter", {"reduction": "mean"}, [(3,), INDICES, (3,)], "reduction is 'mean'"),
    ("TopK", {"k": 5}, [ROWS], "cannot pick 5 of 4 values"),
    ("CumSum", {"axis": 2}, [ROWS], "axis 2 is not one"),
    ("Fft", {}, [ROWS], r"x must be \(..., samples, 1\)"),
    ("Fft", {"length": 0}, [(3, 2)], "length must be above 0"),
    ("Fft", {"onesided": True}, [(3, 2)], "needs a real signal"),
    ("Lstm", {}, [(5, 3, 4), (1, 6, 4), (1, 6, 2)], r"recurrence must be \(1, 8, 2\)"),
    ("Gru", {"direction": "both"}, [(5, 3, 4), (1, 6, 4), (1, 6, 2)], "direction is 'both'"),
    ("Gru", {"activations": ["tanh"]}, [(5, 3, 4), (1, 6, 4), (1, 6, 2)], "activations must list 2"),
    ("Rnn", {"activations": ["gelu"]}, [(5, 3, 4), (1, 2, 4), (1, 2, 2)], "activation 'gelu' is not one of"),
    ("Rnn", {"clip": 0}, [(5, 3, 4), (1, 2, 4), (1, 2, 2)], "clip must be above 0"),
    ("Embedding", {}, [INDICES, (4,)], "table must be a matrix"),
    ("Sum", {"axis": (0, -2)}, [ROWS], "names an axis twice"),
    ("Mean", {"axis": 0.5}, [ROWS], "axis must be an integer"),
    ("Max", {"axis": 1}, [(3, 0)], "at least one value"),
    ("Argmax", {"axis": (0, 1)}, [ROWS], "one axis or None"),
    ("Softmax", {"axis": None}, [ROWS], "axis None is not one"),
    ("RmsNorm", {"eps": -1}, [ROWS, (4,)], "eps must be finite and not negative"),
    ("RmsNorm", {"eps": None}, [ROWS, (4,)], "eps must be finite and not negative"),
    ("RmsNorm", {}, [ROWS, (3,)], "weight must have one value"),
    ("LayerNorm", {"normalized_shape": 3}, [ROWS], "must end in that of a row"),
    ("LayerNorm", {}, [ROWS, (4,), (3,)], "weight and bias must be"),
    ("MatMul", {}, [(2, 3, 4), (3, 4, 5)], "do not broadcast"),
    ("Dot", {}, [ROWS, (2, 3, 4)], "inner sizes 4 and 3 differ"),
    ("Linear", {}, [ROWS, (4, 5)], r"weight must be \(outputs, inputs\)"),
    ("Linear", {}, [ROWS, (5, 4), (4,)], "bias must have one value"),
    ("Linear", {}, [Spec(ROWS, "int32"), (5, 4)], "x must hold floats"),
    ("GatedLinear", {}, [ROWS, (5, 4), (6, 4)], "gate and up must have one shape"),
    ("GatedFeedForward", {}, [ROWS, *[(5, 4)] * 3], r"weight must be \(outputs, inputs\)"),
    ("GatedLinear", {"activation": "relu"}, [ROWS, (5, 4), (5, 4)], "activation is 'relu'"),
    ("GatedLinear", {"limit": 0}, [ROWS, (5, 4), (5, 4)], "limit must be above 0"),
    ("QkvProjection", {}, [ROWS, *[(5, 4)] * 3, (5,)], "a bias for each of its 3 weights, or none"),
    ("GroupedLinear", {}, [ROWS, (2, 5, 4)], "must hold 2 groups of 4 values"),
    ("ExpertGatedLinear", {}, [ROWS, *STACKS, (5,), (5,)], r"biases must be \(experts, outputs\)"),
    ("TopKRouter", {"k": 2}, [ROWS, (3, 5)], "scores must have the shape of the logits"),
    ("TopGroups", {"groups": 4, "keep": 1}, [ROWS], "equal groups of at least two"),
    ("TopGroups", {"groups": 2, "keep": 3}, [ROWS], "keep must be from 1 to the 2 groups"),
    ("Conv1d", {"stride": (1, 2)}, [(4, 9), (6, 4, 3)], "stride must be an integer from 1"),
    ("Conv1d", {}, [(4, 9), (6, 4, 2, 3)], "weight must be"),
    ("Conv1d", {"dilation": 5}, [(4, 9), (6, 4, 3)], "window is larger than the padded signal"),
    ("Conv2d", {"stride": 0}, [IMAGE, FILTERS], "stride must be one or two integers from 1"),
    ("Conv2d", {"padding": -1}, [IMAGE, FILTERS], "padding must be one or two integers from 0"),
    ("Conv2d", {"padding": 1, "extra_padding": -2}, [IMAGE, FILTERS], "more padding than there is"),
    ("Conv2d", {"padding": "full"}, [IMAGE, FILTERS], "padding must be"),
    ("Conv2d", {"padding": "same", "stride": 2}, [IMAGE, FILTERS], "needs a stride of 1"),
    ("Conv2d", {"dilation": 3}, [IMAGE, FILTERS], "window is larger than the padded image"),
    ("Conv2d", {"groups": 4}, [IMAGE, FILTERS], "6 outputs do not divide into 4 groups"),
    ("Conv2d", {"groups": 2}, [IMAGE, FILTERS], "x must have 8 channels"),
    ("MaxPool2d", {"kernel_size": 2, "padding": 3}, [IMAGE], "more than the kernel size"),
    ("MaxPool2d", {"kernel_size": (2, 2, 2)}, [IMAGE], "kernel_size must be one or two"),
    ("AvgPool2d", {"kernel_size": 6}, [IMAGE], "window is larger"),
    ("AvgPool2d", {"kernel_size": 2}, [ROWS], "x must be .batch, channels"),
    ("RopeAngles", {}, [(3,), (2,)], "positions must hold integers"),
    ("Rope", {"pairs": "neox"}, [ROWS, (3, 2), (3, 2)], "pairs is 'neox'"),
    ("Rope", {}, [ROWS, (3, 3), (3, 3)], "whole heads"),
    ("StoreKv", {}, [(3, 8), (3, 8), *CACHE], "rows of 4 and 4 values"),
    ("PagedAttention", {}, [(3, 6), *CACHE], "a multiple of 4 values"),
    ("PagedAttention", {"scale": "1"}, [ROWS, *CACHE], "scale must be finite"),
    ("Rope", {"head_dim": 2}, [ROWS, (3, 2), (3, 2)], "a head of 2 values has no 2 pairs"),
    ("PagedAttention", {"window": 0}, [ROWS, *CACHE], "window must be"),
    ("PagedAttention", {"softcap": -1}, [ROWS, *CACHE], "softcap must be above 0"),
    ("PagedAttention", {}, [ROWS, *CACHE, (2,)], "a score for each of 1 heads"),
    ("RaggedAttention", {"heads": 4}, [ROWS, (3, 3), (3, 3), INDICES], "a count of heads that divides 4"),
    ("DisentangledAttention", {"heads": 2}, [*[ROWS] * 3, INDICES, ROWS, (2, 4), INDICES], "must both be"),
    ("CausalConv1d", {}, [ROWS, (3, 4), (1, 3, 4), INDICES, INDICES], r"state must be \(slots, 2, 4\)"),
    ("CausalConv1d", {}, [ROWS, (3, 4), Spec((1, 2, 4), "float16"), INDICES, INDICES], "must be float32"),
    ("GatedDeltaRule", {}, [(3, 34), *DELTA], "where key_heads divides 2"),
    ("GatedDeltaRule", {"sharing": "none"}, [(3, 18), *DELTA], "sharing is 'none'"),
    ("ScaledDotProductAttention", {}, [(3, 2, 4), (2, 2, 4), (2, 2, 4)], "multiple of kv_heads"),
    ("ScaledDotProductAttention", {}, [ROWS, ROWS, ROWS, (2, 3, 3)], r"mask must broadcast to \(3, 3\)"),
]


@pytest.mark.parametrize(("name", "parameters", "inputs", "cause"), REFUSALS)
def test_a_refusal_gives_the_cause(name, parameters, inputs, cause):
    specs = [each if isinstance(each, Spec) else Spec(each) for each in inputs]
    with pytest.raises(hwrt.InvalidInputError, match=cause):
        getattr(bricks, name)(**parameters).output_specs(*specs)
