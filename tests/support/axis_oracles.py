"""The oracles of the bricks that work along one axis, and of the classic recurrent layers."""

import numpy as np


def _within(x, part, axis):
    return tuple(slice(None if at == axis % x.ndim else size) for at, size in enumerate(part.shape))


def _take_along_axis(brick, x, indices):
    return np.take_along_axis(x[_within(x, indices, brick.axis)], indices.astype(np.int64), brick.axis)


def _scatter(brick, x, indices, updates):
    """One slice of updates at a time, since no two of a slice meet."""
    dtype = np.result_type(x, updates)
    result = x.astype(np.int32 if dtype == np.int16 else dtype)
    part, indices = result[_within(x, updates, brick.axis)], np.broadcast_to(indices, updates.shape)
    combine = {"add": np.add, "multiply": np.multiply, "max": np.maximum, "min": np.minimum}.get(
        brick.reduction
    )
    for at in range(updates.shape[brick.axis]):
        places, new = indices.take([at], brick.axis).astype(np.int64), updates.take([at], brick.axis)
        new = combine(np.take_along_axis(part, places, brick.axis), new) if combine else new
        np.put_along_axis(part, places, new, brick.axis)
    return result


def _top_k(brick, x):
    """Python's sort is stable in both directions. hwrt defines that NaN ranks as infinity."""
    lines = np.moveaxis(x, brick.axis, -1)
    order = np.zeros((*lines.shape[:-1], brick.k), np.int64)
    for at in np.ndindex(lines.shape[:-1]):
        keys = [np.inf if key != key else key for key in lines[at].tolist()]
        order[at] = sorted(range(len(keys)), key=keys.__getitem__, reverse=brick.largest)[: brick.k]
    order = np.moveaxis(order, -1, brick.axis)
    return np.take_along_axis(x, order, brick.axis), order


def _cumulative(brick, x):
    function, identity = (np.cumsum, 0) if brick.name == "CumSum" else (np.cumprod, 1)
    x = np.flip(x, brick.axis) if brick.reverse else x
    totals = function(x if x.dtype.kind == "f" else x.astype(np.int64), brick.axis)
    if brick.exclusive:
        totals = np.delete(np.insert(totals, 0, identity, brick.axis), -1, brick.axis)
    return np.flip(totals, brick.axis) if brick.reverse else totals


def _fft(torch, brick, x):
    if not len(x):
        return _fft(torch, brick, x.new_zeros(1, *x.shape[1:]))[:0]
    signal = x[..., 0] if x.shape[-1] == 1 else torch.view_as_complex(x.contiguous())
    result = getattr(torch.fft, "i" * brick.inverse + "r" * brick.onesided + "fft")(signal, brick.length)
    return torch.view_as_real(result.resolve_conj()) if result.is_complex() else result[..., None]


def _activation(torch, name, alpha=None, beta=None):
    functional = torch.nn.functional
    return {
        "affine": lambda x: alpha * x + beta,
        "leaky_relu": lambda x: functional.leaky_relu(x, alpha),
        "thresholded_relu": lambda x: functional.threshold(x, alpha, 0),
        "scaled_tanh": lambda x: alpha * torch.tanh(beta * x),
        "hard_sigmoid": lambda x: functional.hardtanh(alpha * x + beta, 0, 1),
        "elu": lambda x: functional.elu(x, alpha),
        "softplus": lambda x: functional.softplus(x, threshold=40),
    }.get(name) or getattr(functional, name)


def _cell(torch, brick, functions, x, states, w, r, biases, peepholes):
    """PyTorch's own cell where it has one, with the gates in its order, and else ONNX's equations."""
    h, hidden = states[0], r.shape[1]
    is_usual = brick.activations is None and brick.clip is None and peepholes is None
    if (
        is_usual
        and hidden
        and not getattr(brick, "input_forget", 0)
        and getattr(brick, "linear_before_reset", 1)
    ):
        order = {"Lstm": [0, 2, 3, 1], "Gru": [1, 0, 2], "Rnn": [0]}[brick.name]
        weights = [each.unflatten(0, (-1, hidden))[order].flatten(0, 1) for each in (w, r, *biases)]
        if brick.name == "Lstm":
            return torch.lstm_cell(x, states, *weights)
        return [(torch.gru_cell if brick.name == "Gru" else torch.rnn_tanh_cell)(x, h, *weights)]

    def gate(which, sums):
        return functions[which](sums if brick.clip is None else sums.clamp(-brick.clip, brick.clip))

    given, past = (
        (a @ b.T + c).view(brick.gates, hidden) for a, b, c in zip((x, h), (w, r), biases, strict=True)
    )
    sums = given + past
    if brick.name == "Rnn":
        return [gate(0, sums)]
    if brick.name == "Gru":
        update, reset = gate(0, sums[:2])
        late = (reset * h) @ r[2 * hidden :].T + biases[1][2 * hidden :]
        return [
            torch.lerp(
                gate(1, given[2] + (reset * past[2] if brick.linear_before_reset else late)), h, update
            )
        ]
    c, p = states[1], torch.zeros(3, hidden) if peepholes is None else peepholes.view(3, hidden)
    taken = gate(0, sums[0] + p[0] * c)
    c = (1 - taken if brick.input_forget else gate(0, sums[2] + p[2] * c)) * c + taken * gate(1, sums[3])
    return gate(0, sums[1] + p[1] * c) * functions[2](c), c


def _recurrent_layer(torch, brick, x, w, r, *optional):
    """Each sequence alone."""
    bias, *firsts, lengths, peepholes = (*optional, *[None] * (brick.states + 3 - len(optional)))
    x, (ways, rows, hidden) = x if brick.batch_first else x.transpose(0, 1), r.shape
    functions = [_activation(torch, *each) for each in brick.all_activations()]
    output = x.new_zeros(*x.shape[:2], ways, hidden)
    lasts = [x.new_zeros(ways, len(x), hidden) if first is None else first.clone() for first in firsts]
    for way, row in np.ndindex(ways, len(x)):
        biases = x.new_zeros(2, rows) if bias is None else bias[way].view(2, rows)
        own = w[way], r[way], biases, None if peepholes is None else peepholes[way]
        steps = range(x.shape[1] if lengths is None else int(lengths[row]))
        for step in reversed(steps) if way or brick.direction == "reverse" else steps:
            states = [last[way, row, None] for last in lasts]
            new = _cell(
                torch, brick, functions[way * len(functions) // ways :], x[row, step, None], states, *own
            )
            for state, value in zip(states, new, strict=True):
                state[:] = value
            output[row, step, way] = states[0]
    return (output if brick.batch_first else output.transpose(0, 1)).flatten(2), *lasts


NUMPY = {
    "TakeAlongAxis": _take_along_axis,
    "Scatter": _scatter,
    "TopK": _top_k,
    **dict.fromkeys(("CumSum", "CumProd"), _cumulative),
}
PYTORCH = {"Fft": _fft, **dict.fromkeys(("Lstm", "Gru", "Rnn"), _recurrent_layer)}
