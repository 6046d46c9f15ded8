"""Oracles for the bricks of quantised integers. `tests/onnx` holds their operators to ONNX Runtime."""

import numpy as np

from hwrt import bricks
from support import axis_oracles


def _spread(brick, x, parameter):
    if parameter.size == 1:
        return parameter.reshape(())
    if brick.block:
        return np.repeat(parameter, brick.block, brick.axis)[tuple(map(slice, x.shape))]
    return np.moveaxis(parameter.reshape(parameter.size, *[1] * (x.ndim - 1)), 0, brick.axis)


def _rounded(steps, zero, limits=None):
    low, high = limits or (np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max)
    return np.clip(np.where(np.isnan(steps), low, np.round(steps) + zero), low, high).astype(zero.dtype)


def _quantize(brick, x, scale, zero):
    return _rounded(
        np.float32(x) / _spread(brick, x, np.float32(scale)), _spread(brick, x, zero), brick.limits
    )


def _dequantize(brick, x, scale, zero):
    return np.float32(x.astype(int) - _spread(brick, x, zero)) * _spread(brick, x, np.float32(scale))


def _quantize_dynamically(_, x):
    ends = np.append(x, 0).astype(np.float32)
    scale = np.ptp(ends) / np.float32(255) if ends.any() else np.float32(1)
    zero = _rounded(-ends.min() / scale, np.uint8(0))
    return _rounded(np.float32(x) / scale, zero), scale, zero


def _add(brick, a, a_scale, a_zero, b, b_scale, b_zero, scale, zero):
    total = _dequantize(brick, a, a_scale, a_zero) + _dequantize(brick, b, b_scale, b_zero)
    return _quantize(brick, total, scale, zero)


def _finished(brick, sums, scale=None, bias=None, last=None):
    """The channels of `sums` are last."""
    if scale is None:
        return sums.astype(np.int32)
    is_rounded = last is not None and last.dtype.kind != "f"
    floats = np.float32 if is_rounded else np.float64
    y = (
        floats(sums + bias) * floats(scale)
        if bias.dtype == np.int32
        else floats(sums) * floats(scale) + floats(bias)
    )
    y = y if is_rounded or last is None else y + last
    y = brick.activation.reference(y) if brick.activation else y
    return _rounded(y, last) if is_rounded else y


def _linear(brick, x, weight, x_zero, weight_zero, *rest):
    return _finished(
        brick, (x.astype(int) - x_zero) @ (weight.swapaxes(-1, -2).astype(int) - weight_zero), *rest
    )


def _convolution(torch, brick, *inputs):
    x, weight, x_zero, weight_zero, *rest = (each.numpy() for each in inputs)
    x = np.moveaxis(x, -1, 1) if brick.channels_last[0] else x
    x = np.pad(x - np.float64(x_zero), [(0, 0), (0, 0), *brick.padding])
    weight = np.moveaxis((weight.T - weight_zero.astype(float)).T, -1, 1)
    weight = weight[:, :, 0] if x.ndim == 3 else weight
    if not weight.size:  # PyTorch gives no output channels for no input channels.
        x, weight = (np.zeros((len(a), n, *a.shape[2:])) for a, n in ((x, brick.groups), (weight, 1)))
    convolve = getattr(torch.nn.functional, f"conv{x.ndim - 2}d")
    sums = convolve(
        torch.tensor(x), torch.tensor(weight), None, brick.stride, 0, brick.dilation, brick.groups
    )
    axis = -1 if brick.channels_last[1] else 1
    rest = [np.moveaxis(each, axis, -1) if each.ndim > 1 else each for each in rest]
    return np.moveaxis(_finished(brick, np.moveaxis(sums.numpy().astype(int), 1, -1), *rest), -1, axis)


def _lstm(torch, brick, given, recurrence, scale, zero, *optional):
    """One step of the float layer's oracle at a time, from a state that has been rounded."""
    h, c, lengths, peepholes = (*optional, *[None] * (4 - len(optional)))
    ways, hidden, functions = brick.directions, recurrence.shape[1], brick.all_activations()
    given = (given if brick.batch_first else given.transpose(0, 1)).unflatten(2, (ways, 4 * hidden))
    floats = ((recurrence.double().T - zero) * scale).T.reshape(ways, 1, 4 * hidden, hidden)
    h, c = (given.new_zeros(ways, len(given), hidden) if x is None else x.clone() for x in (h, c))
    output, identity = given.new_zeros(*given.shape[:3], hidden), torch.eye(4 * hidden).double()[None]
    for way, row in np.ndindex(ways, len(given)):
        cell = bricks.Lstm("forward", False, functions[3 * way : 3 * way + 3], brick.clip, brick.input_forget)
        steps = range(given.shape[1] if lengths is None else int(lengths[row]))
        for step in reversed(steps) if way or brick.direction == "reverse" else steps:
            ends = np.append(h[way, row].numpy(), 0)
            size = np.ptp(ends) / 255 or 1
            lowest = np.rint(ends.min() / size)
            rounded = (h[way, row] / size).round().clamp(lowest, lowest + 255) * size
            states = rounded[None, None], c[way, row, None, None]
            own = None if peepholes is None else peepholes[way, None]
            inputs = given[row, step, way, None, None], identity, floats[way], None, *states, None, own
            output[row, step, way], h[way, row], c[way, row] = axis_oracles.PYTORCH["Lstm"](
                torch, cell, *inputs
            )
    return (output if brick.batch_first else output.transpose(0, 1)).flatten(2), h, c


def _packed_linear(brick, x, weight, scales, zeros, bias, residual=0):
    depth = x.shape[-1]
    if brick.bits < 8:
        digits = np.unpackbits(weight, 1, bitorder="little")[:, : depth * brick.bits]
        weight = digits.reshape(len(weight), depth, brick.bits) @ 2 ** np.arange(brick.bits)
    scales, zeros = (np.repeat(np.broadcast_to(a, scales.shape), brick.block, 1) for a in (scales, zeros))
    y = x @ ((weight[:, :depth] - zeros[:, :depth]) * scales[:, :depth]).T + bias + residual
    return brick.activation.reference(y) if brick.activation else y


NUMPY = {
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "QuantizedAdd": _add,
    "QuantizedLinear": _linear,
    "PackedLinear": _packed_linear,
}
PYTORCH = {"QuantizedConv": _convolution, "QuantizedLstm": _lstm}
