"""What NumPy or PyTorch gives for each brick. An oracle takes the brick, then its inputs as arrays.

Floats arrive as float64. Where hwrt defines a result that neither library does, the oracle says so.
"""

from functools import partial

import numpy as np
import pytest

from support import axis_oracles, quantized_oracles

NUMPY = axis_oracles.NUMPY | quantized_oracles.NUMPY
PYTORCH = axis_oracles.PYTORCH | quantized_oracles.PYTORCH
"""These take `torch` first, and tensors in place of arrays."""


def _sum(x, *args, **options):
    """Unsigned integers of under 64 bits sum to int64, which every device holds."""
    return np.sum(x.astype(np.int64) if x.dtype.kind == "u" and x.itemsize < 8 else x, *args, **options)


def _mixed(*arrays):
    """In a float32 kernel, an integer that meets a float is rounded to float32, as in PyTorch."""
    if any(x.dtype.kind == "f" for x in arrays):
        return _floats(*arrays)
    has_no_home = np.result_type(*arrays) == np.int16  # which is what int8 and uint8 give
    return [x.astype(np.int32) for x in arrays] if has_no_home else arrays


def _floats(*arrays):
    return [x if x.dtype.kind == "f" else x.astype(np.float32).astype(np.float64) for x in arrays]


def _namesakes(names, prepare):
    for name in names.split():
        name, _, function = name.partition("=")
        function = getattr(np, function or name.lower())
        NUMPY[name] = lambda _, *arrays, function=function: function(*prepare(*arrays))


_namesakes(
    "Add Subtract Multiply FloorDivide=floor_divide Remainder Power Maximum Minimum MatMul Dot", _mixed
)
_namesakes("Equal NotEqual=not_equal Less LessEqual=less_equal Greater GreaterEqual=greater_equal", _mixed)
_namesakes("LogicalAnd=logical_and LogicalOr=logical_or LogicalNot=logical_not Invert", _mixed)
_namesakes("BitwiseAnd=bitwise_and BitwiseOr=bitwise_or BitwiseXor=bitwise_xor", _mixed)
_namesakes("Negative Abs Sign Square Round", _mixed)
_namesakes("Divide Reciprocal Sqrt Exp Log Tanh Sin Cos", _floats)


def _cast(brick, x):
    """NumPy leaves a float beyond an integer's range undefined, so Python's integers saturate it."""
    target = brick.dtype.storage
    if brick.dtype.is_float:
        return _floats(x)[0].astype(target)
    if x.dtype.kind != "f" or target.kind == "b":
        return x.astype(target)
    held = np.iinfo(target)
    saturate = np.frompyfunc(lambda value: int(min(max(value, held.min), held.max)), 1, 1)
    return np.asarray(saturate(x), target)


def _clip(brick, x):
    """Limits that the integers cannot hold make the result a float."""
    limits = [each for each in (brick.min, brick.max) if each is not None]
    keeps = x.dtype.kind in "iu" and all(np.asarray(each).astype(x.dtype) == each for each in limits)
    return np.clip(x if keeps else _floats(x)[0], brick.min, brick.max)


def _reduction(function, prepare=_mixed):
    return lambda brick, x: function(*prepare(x), axis=brick.axis, keepdims=brick.keepdims)


def _quantize(_, x):
    """The reference is the values before rounding, and NaN where a block's scale overflows float16."""
    blocks = x.reshape(-1, 32)
    holds = np.abs(blocks).max(-1, keepdims=True) / 127 <= np.finfo(np.float16).max
    return np.where(holds, blocks, np.nan).reshape(x.shape)


def _rope_angles(_, positions, frequencies):
    turns = np.exp(1j * positions[:, None] * frequencies)
    return turns.real, turns.imag


def _rope(brick, x, cos, sin):
    """Each pair is a complex number, and is multiplied by its turn."""
    rows, half = cos.shape
    head_dim, pairs = brick.head_dim or 2 * half, np.arange(half)
    heads = x.reshape(rows, x.shape[1] // head_dim, head_dim).copy()
    real, imaginary = (pairs, pairs + half) if brick.pairs == "halves" else (2 * pairs, 2 * pairs + 1)
    turned = (heads[..., real] + 1j * heads[..., imaginary]) * (cos + 1j * sin)[:, None]
    heads[..., real], heads[..., imaginary] = turned.real, turned.imag
    return heads.reshape(x.shape)


def _store_kv(_, k, v, keys, values, positions, sequences, table):
    _, kv_heads, _, page_size = keys.shape
    for row, (position, sequence) in enumerate(zip(positions, sequences, strict=True)):
        page, slot = table[sequence, position // page_size], position % page_size
        keys[page, :, :, slot] = np.split(k[row], kv_heads)
        values[page, :, slot] = np.split(v[row], kv_heads)
    return ()


def _noise(is_normal, brick, key):
    """Each raw word of Philox gives two values, from the top 24 bits of each half."""
    count = int(np.prod(brick.shape))
    words = np.random.Philox(key=key.astype(np.uint64)).random_raw((count + 1) // 2)
    low, high = (words >> 8) % 2**24 / 2**24, (words >> 40) / 2**24
    pairs = np.sqrt(-2 * np.log1p(-low)) * np.exp(2j * np.pi * high) if is_normal else low + 1j * high
    return pairs.view(np.float64)[:count].reshape(brick.shape)


def _roi_align(brick, x, boxes, images):
    """A pixel's weight in a sample is a tent over their distance. ONNX Runtime judges the operator too."""

    def tents(start, end, bins, length):
        extent = (end - start) * brick.spatial_scale
        extent = extent if brick.aligned else max(extent, 1)
        count = brick.sampling_ratio or max(int(np.ceil(extent / bins)), 0)
        places = start * brick.spatial_scale - brick.aligned / 2
        places += (np.arange(bins * count).reshape(bins, count, 1) + 0.5) * extent / max(bins * count, 1)
        weights = np.maximum(1 - np.abs(places.clip(0, length - 1) - np.arange(length)), 0)
        is_inside, low = (places >= -1) & (places <= length), np.floor(places.clip(0, length - 1))
        # A sample outside, or one that has a pixel of no weight among its four, has a term of zero.
        has_zero = (~is_inside | (low == places.clip(0, length - 1))).any((1, 2))
        return weights * is_inside, has_zero

    result = np.zeros((len(boxes), x.shape[1], *brick.output_size))
    for out, box, image in zip(result, boxes, images, strict=True):
        (down, zero_rows), (across, zero_columns) = (
            tents(*box[1 - at :: 2], brick.output_size[at], x.shape[2 + at]) for at in range(2)
        )
        if not (down.size and across.size):
            continue
        if brick.mode == "mean":
            out[:] = down.mean(1) @ x[image] @ across.mean(1).T
            continue
        for i, j in np.ndindex(brick.output_size):
            heaviest = np.outer(down[i].max(0), across[j].max(0))
            lightest = np.outer(*(np.where(w > 0, w, 1).min(0) for w in (down[i], across[j])))
            terms = np.maximum(x[image] * heaviest, x[image] * lightest)[:, heaviest > 0]
            out[:, i, j] = terms.max(1, initial=0 if zero_rows[i] or zero_columns[j] else -np.inf)
    return result


def _linear_attention(brick, q, k, v, state, log_decay, beta=None):
    """In the papers' form, where the delta rule multiplies the state by a matrix that erases the key."""
    heads, states = v.shape[2], [state]
    k = k.repeat(heads // k.shape[2], 2)
    for at in range(v.shape[1]):
        key, rate = k[:, at, :, :, None], 1 if beta is None else beta[:, at, :, None, None]
        erasing = np.eye(k.shape[3]) - (beta is not None) * rate * key * key.swapaxes(2, 3)
        states.append(
            erasing @ (np.exp(log_decay[:, at, :, :, None]) * states[-1]) + rate * key * v[:, at, :, None]
        )
    every, most = np.stack(states, 1)[:, 1:], max(heads, q.shape[2])
    output = np.einsum("bthk,bthkv->bthv", q.repeat(most // q.shape[2], 2), every.repeat(most // heads, 2))
    return (brick.scale * output, states[-1], every)[: 2 + brick.keeps_states]


NUMPY |= {
    "RoiAlign": _roi_align,
    "LinearAttention": _linear_attention,
    "RandomNormal": partial(_noise, True),
    "RandomUniform": partial(_noise, False),
    "Cast": _cast,
    "Clip": _clip,
    "Floor": lambda _, x: np.floor(x).astype(x.dtype) if x.dtype.kind == "f" else x,
    "Ceil": lambda _, x: np.ceil(x).astype(x.dtype) if x.dtype.kind == "f" else x,
    "Where": lambda _, condition, a, b: np.where(condition, *_mixed(a, b)),
    "Quantize": _quantize,
    "Reshape": lambda brick, x: np.reshape(x, brick.shape),
    "Transpose": lambda brick, x: np.transpose(x, brick.axes),
    "BroadcastTo": lambda brick, x: np.broadcast_to(x, brick.shape),
    "Slice": lambda brick, x: x[brick.key],
    "Concatenate": lambda brick, *arrays: np.concatenate(_mixed(*arrays), brick.axis),
    "Take": lambda brick, x, indices: np.take(x, indices, brick.axis),
    "Sum": _reduction(_sum),
    "Mean": _reduction(np.mean, _floats),
    "Max": _reduction(np.max),
    "Min": _reduction(np.min),
    "Argmax": _reduction(np.argmax),
    "Argmin": _reduction(np.argmin),
    "RopeAngles": _rope_angles,
    "Rope": _rope,
    "StoreKv": _store_kv,
}


def _as_float(x):
    return x if x.is_floating_point() else x.float().double()


def _functional(name, *fields):
    """The function of `torch.nn.functional`, given the brick's fields of the same names."""

    def oracle(torch, brick, x, *others):
        options = {field: getattr(brick, field) for field in fields}
        return getattr(torch.nn.functional, name)(_as_float(x), *others, **options)

    return oracle


def _hardsigmoid(torch, _, x):
    return torch.nn.functional.relu6(_as_float(x) + 3) / 6  # as PyTorch defines it, with an exact sixth


def _layer_norm(torch, brick, x, *affine):
    row = brick.normalized_shape or affine[0].shape
    return torch.nn.functional.layer_norm(x, row, *affine, eps=brick.eps)


def _qkv_projection(torch, _, x, *rest):
    weights, biases = rest[:3], rest[3:] or [None] * 3
    return tuple(torch.nn.functional.linear(x, *pair) for pair in zip(weights, biases, strict=True))


def _grouped_linear(torch, _, x, weight):
    return torch.einsum("rgi,goi->rgo", x.reshape(len(x), len(weight), weight.shape[2]), weight).flatten(1)


def _gated(torch, brick, x, gate, up, *rest):
    """The dense and the experts' gated layers."""
    functional = torch.nn.functional
    down, *biases = rest if brick.name.endswith("FeedForward") else (None, *rest)
    gates, ups = functional.linear(x, gate, *biases[:1]), functional.linear(x, up, *biases[1:2])
    if brick.activation == "swiglu_oai":
        gates, ups = gates.clamp(max=brick.limit), ups.clamp(-brick.limit, brick.limit)
        hidden = (ups + 1) * gates * torch.sigmoid(1.702 * gates)
    elif brick.activation == "silu":
        hidden = functional.silu(gates) * ups
    else:
        hidden = functional.gelu(gates, approximate="none" if brick.activation == "gelu" else "tanh") * ups
    return hidden if down is None else functional.linear(hidden, down, *biases[2:])


def _conv2d(torch, brick, x, weight, *bias):
    """PyTorch refuses to make no channels, so it makes one that is then dropped."""
    filters, bias = (weight, bias) if len(weight) else (weight.new_zeros(1, *weight.shape[1:]), ())
    if brick.extra_padding:
        below, right = brick.extra_padding
        x = torch.nn.functional.pad(x, (0, right, 0, below))
    convolve = _functional("conv2d", "stride", "padding", "dilation", "groups")
    return convolve(torch, brick, x, filters, *bias)[..., : len(weight), :, :]


def _conv1d(torch, brick, x, weight, *bias):
    """PyTorch pads both ends alike, and refuses to make no channels."""
    filters, bias = (weight, bias) if len(weight) else (weight.new_zeros(1, *weight.shape[1:]), ())
    padding, functional = brick.padding, torch.nn.functional
    if isinstance(padding, tuple):
        x, padding = functional.pad(x, padding), 0
    sums = functional.conv1d(
        x, filters.flatten(2), *bias or [None], brick.stride, padding, brick.dilation, brick.groups
    )
    return sums[..., : len(weight), :]


def _fused_conv1d(torch, brick, x, *others):
    return _fused("Conv1d", torch, brick, torch.nn.functional.leaky_relu(x, brick.input_slope), *others)


def _pool(torch, brick, x):
    """PyTorch pads by half a kernel at most. Beyond that it pools an image that was padded before."""
    functional, is_max = torch.nn.functional, brick.name == "MaxPool2d"
    taps, stride, padding = brick.kernel_size, brick.stride or brick.kernel_size, brick.padding
    if all(2 * pad <= size for pad, size in zip(padding, taps, strict=True)):
        if is_max:
            return functional.max_pool2d(x, taps, stride, padding, brick.dilation, brick.ceil_mode)
        return functional.avg_pool2d(x, taps, stride, padding, brick.ceil_mode, brick.count_include_pad)

    def pooled(image, ceil_mode):
        sides = (padding[1], padding[1], padding[0], padding[0])
        padded = functional.pad(image, sides, value=-np.inf if is_max else 0)
        if is_max:
            return functional.max_pool2d(padded, taps, stride, 0, brick.dilation, ceil_mode)
        return functional.avg_pool2d(padded, taps, stride, 0, ceil_mode)

    result = pooled(x, brick.ceil_mode)
    if not (is_max or brick.count_include_pad):
        result = result / pooled(torch.ones_like(x), brick.ceil_mode)
    for axis in (-2, -1):  # PyTorch's rule for `ceil_mode`: drop the last window if it starts in the padding.
        last = result.shape[axis] - 1
        if brick.ceil_mode and last * stride[axis] >= x.shape[axis] + padding[axis]:
            result = result.narrow(axis, 0, last)
    return result


def _attention(torch, brick, q, k, v, mask=None):
    """PyTorch takes a mask or `is_causal`, so with both the triangle goes into the mask."""
    if mask is not None:
        mask = mask.expand(*q.shape[:-1], k.shape[-2])
        if brick.is_causal:
            later = torch.ones(mask.shape[-2:], dtype=bool).triu(1)
            mask = mask.masked_fill(later, False if mask.dtype == torch.bool else -np.inf)
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=brick.is_causal and mask is None, scale=brick.scale, enable_gqa=q.ndim > 2
    )


def _multi_head_attention(torch, brick, q, k, v, mask=None):
    q, k, v = (x.unflatten(2, (brick.heads, x.shape[2] // brick.heads)).transpose(1, 2) for x in (q, k, v))
    mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=brick.scale)
    return mixed.transpose(1, 2).flatten(2)


def _fused(product, torch, brick, x, weight, bias, residual=0):
    sums = PYTORCH[product](torch, brick, x, weight, bias) + residual
    return sums if brick.activation is None else expected(brick.activation, [sums.numpy()])


def _fused_projection(torch, brick, x, *rest):
    *rest, residual = rest if brick.adds_residual else (*rest, None)
    if brick.eps is not None:
        *rest, weight = rest
        x = torch.nn.functional.rms_norm(x, weight.shape, weight, brick.eps)
    projected = PYTORCH[brick.projection.name](torch, brick.projection, x, *rest)
    return projected if residual is None else projected + residual


def _chain(brick, *inputs):
    values = list(_floats(*inputs))
    for step, *operands in brick.steps:
        (result,) = expected(step, [values[at] for at in operands])
        values.append(result.astype(brick._precision.storage).astype(np.float64))
    return values[-1]


def _batch_norm(torch, brick, x, *by_channel):
    return torch.nn.functional.batch_norm(x, *by_channel, eps=brick.eps) if x.numel() else x


def _paged_attention(torch, brick, q, keys, values, positions, sequences, table, sinks=None):
    """One row at a time, with Gemma 2's soft cap and gpt-oss's sinks as transformers applies them."""
    _, kv_heads, head_dim, page_size = keys.shape
    output = q.new_empty(len(q), q.shape[1] // head_dim * values.shape[3])
    for row, (position, sequence) in enumerate(zip(positions.tolist(), sequences.tolist(), strict=True)):
        seen = torch.arange(position + 1)[-(brick.window or 0) :]
        pages, slots = table[sequence, seen // page_size], seen % page_size
        grouped = q[row].reshape(kv_heads, -1, head_dim)
        scores = torch.einsum("hgd,phd->hgp", grouped, keys[pages, :, :, slots])
        scores = scores * (head_dim**-0.5 if brick.scale is None else brick.scale)
        if brick.softcap:
            scores = torch.tanh(scores / brick.softcap) * brick.softcap
        if sinks is not None:
            scores = torch.cat([scores, sinks.reshape(kv_heads, -1, 1)], -1)
        weights = scores.softmax(-1)[..., : len(seen)]
        output[row] = torch.einsum("hgp,phd->hgd", weights, values[pages, :, slots]).flatten()
    return output


def _sequences_in_slots(positions, slots):
    """Yield each slot with the rows that go through it in one run, and whether that run starts from zeros."""
    for slot in set(slots.tolist()):
        rows = (slots.long() == slot).nonzero()[:, 0]
        for run in rows.tensor_split((positions[rows] == 0).nonzero()[:, 0]):
            if len(run):
                yield slot, run, bool(positions[run[0]] == 0)


def _causal_conv1d(torch, brick, x, weight, state, positions, slots, bias=None):
    """A depthwise convolution over each whole run of rows, after the rows in the state."""
    output = torch.empty_like(x)
    for slot, rows, is_new in _sequences_in_slots(positions, slots) if x.numel() else ():
        padded = torch.cat([torch.zeros_like(state[slot]) if is_new else state[slot], x[rows]])
        output[rows] = torch.nn.functional.conv1d(padded.T, weight.T[:, None], bias, groups=x.shape[1]).T
        state[slot] = padded[len(rows) :]
    return torch.nn.functional.silu(output) if brick.activation else output


def _gated_delta_rule(torch, brick, qkv, log_decay, beta, state, positions, slots):
    """The parallel form, which solves one triangular system for a whole run of rows.

    transformers' own functions compute in float32, which is too coarse to judge a reference.
    """
    _, heads, key_dim, value_dim = state.shape
    width = (qkv.shape[1] - heads * value_dim) // 2
    *both, values = qkv.split([width, width, heads * value_dim], 1)
    both, group = torch.stack(both).unflatten(2, (width // key_dim, key_dim)), heads * key_dim // width
    both = both * torch.rsqrt((both * both).sum(-1, keepdim=True) + 1e-6)
    both = both.repeat(1, 1, group, 1) if brick.sharing == "tiled" else both.repeat_interleave(group, 2)
    by_head = both[0] / key_dim**0.5, both[1], values.unflatten(1, (heads, value_dim))
    output = torch.empty_like(values)
    for slot, rows, is_new in _sequences_in_slots(positions, slots):
        q, k, v = (each[rows].transpose(0, 1) for each in by_head)
        total, rate = log_decay[rows].T.cumsum(1)[..., None], beta[rows].T[..., None]
        before = torch.zeros_like(state[slot]) if is_new else state[slot]
        decays = (total - total.mT).exp().tril()
        system, known = rate * decays * (k @ k.mT), rate * (v - total.exp() * k @ before)
        changes = torch.linalg.solve_triangular(system, known, upper=False, unitriangular=True)
        output[rows] = (total.exp() * q @ before + decays * (q @ k.mT) @ changes).transpose(0, 1).flatten(1)
        state[slot] = total[:, -1:].exp() * before + (decays[:, -1, :, None] * k).mT @ changes
    return output


def _within_sequences(torch, brick, q, k, v, sequences, added):
    """All rows as one sequence, under a mask."""
    runs = torch.unique_consecutive(sequences.long(), return_inverse=True)[1]
    mask = torch.where(runs == runs[:, None], added, -torch.inf)
    split = (x.unflatten(1, (-1, q.shape[1] // brick.heads)).transpose(0, 1) for x in (q, k, v))
    mixed = torch.nn.functional.scaled_dot_product_attention(*split, mask, scale=brick.scale, enable_gqa=True)
    return mixed.transpose(0, 1).flatten(1)


def _distances(torch, rows):
    """How many rows each key is after each query."""
    return torch.arange(rows) - torch.arange(rows)[:, None]


def _ragged_attention(torch, brick, q, k, v, sequences, bias=None):
    distances = _distances(torch, len(q))
    added = q.new_zeros(distances.shape)
    if bias is not None:
        reach = bias.shape[1] // 2
        added = bias[:, distances.clamp(-reach, reach) + reach]
    if brick.is_causal:
        added = added.masked_fill(distances > 0, -torch.inf)
    if brick.window:
        added = added.masked_fill(distances.abs() >= brick.window, -torch.inf)
    return _within_sequences(torch, brick, q, k, v, sequences, added)


def _disentangled_attention(torch, brick, q, k, v, sequences, distance_queries, distance_keys, buckets):
    """The terms of the distances are gathered as in transformers' DeBERTa."""
    reach, dim = len(buckets) // 2, q.shape[1] // brick.heads
    chosen = buckets.long()[_distances(torch, len(q)).clamp(-reach, reach) + reach].expand(
        brick.heads, -1, -1
    )

    def by_distance(content, table):
        return torch.einsum("rhd,bhd->hrb", *(x.unflatten(1, (brick.heads, dim)) for x in (content, table)))

    added = by_distance(q, distance_keys).gather(2, chosen) + by_distance(k, distance_queries).mT.gather(
        1, chosen
    )
    scale = dim**-0.5 if brick.scale is None else brick.scale
    return _within_sequences(torch, brick, q, k, v, sequences, added * scale)


def _ragged_pool(torch, brick, x, starts, ends):
    output = x.new_zeros(len(starts), x.shape[1])
    for row, start, end in zip(output, starts.tolist(), ends.tolist(), strict=True):
        if start < end:
            row[:] = (torch.amax if brick.mode == "max" else torch.mean)(x[start:end], 0)
    return output


def _router(torch, brick, logits, scores=None):
    experts = torch.sort(logits, stable=True, descending=True).indices[:, : brick.k]
    gates = logits.gather(1, experts).softmax(1) if brick.normalize else logits.softmax(1).gather(1, experts)
    if scores is not None:
        gates = scores.gather(1, experts)
        gates = gates / (gates.sum(1, keepdim=True) + 1e-20) if brick.normalize else gates
    void = logits.isnan().any(1, keepdim=True)
    return experts.masked_fill(void, -1).int(), gates.masked_fill(void, np.nan)


def _top_groups(torch, brick, logits):
    """DeepSeek-V3's mask. hwrt defines what happens at a tie or a NaN."""
    grouped = logits.unflatten(1, (brick.groups, -1))
    sums = grouped.topk(2).values.sum(2)
    best = sums.sort(stable=True, descending=True).indices[:, : brick.keep]
    is_kept = torch.zeros_like(sums, dtype=bool).scatter(1, best, True)
    kept = grouped.masked_fill(~is_kept[..., None], -torch.inf).flatten(1)
    return kept.masked_fill(sums.isnan().any(1, keepdim=True), np.nan)


def _experts(torch, brick, x, experts, *rest):
    """Every expert on every row, of which a one-hot mask keeps the chosen."""
    gates, *stacks = (None, *rest) if brick.name == "ExpertGatedLinear" else rest
    if brick.name == "ExpertLinear":
        every = torch.einsum("rki,eoi->rkeo", x, stacks[0]) + sum(stacks[1:])
    else:
        dense = [_gated(torch, brick, x, *weights) for weights in zip(*stacks, strict=True)]
        every = torch.stack(dense, 1)[:, None]
    chosen = (every * (experts[..., None] == torch.arange(len(stacks[0])))[..., None]).sum(2)
    return chosen if gates is None else torch.einsum("rko,rk->ro", chosen, gates)


PYTORCH |= {
    "Rsqrt": lambda torch, _, x: torch.rsqrt(_as_float(x)),
    "Erf": lambda torch, _, x: torch.erf(_as_float(x)),
    "Relu": lambda torch, _, x: x if x.dtype == torch.uint32 else torch.relu(x),
    "LeakyRelu": _functional("leaky_relu", "negative_slope"),
    "Elu": _functional("elu", "alpha"),
    "Gelu": _functional("gelu", "approximate"),
    "Sigmoid": _functional("sigmoid"),
    "Silu": _functional("silu"),
    "Softplus": lambda torch, _, x: torch.nn.functional.softplus(_as_float(x), threshold=40),
    "Hardsigmoid": _hardsigmoid,
    "Hardswish": _functional("hardswish"),
    "Softmax": lambda torch, brick, x: torch.softmax(x, brick.axis),
    "LogSoftmax": lambda torch, brick, x: torch.log_softmax(x, brick.axis),
    "RmsNorm": lambda torch, brick, x, w: torch.nn.functional.rms_norm(x, w.shape, w, brick.eps),
    "LayerNorm": _layer_norm,
    "Embedding": lambda torch, _, indices, table: torch.nn.functional.embedding(indices.long(), table),
    "Linear": _functional("linear"),
    "QkvProjection": _qkv_projection,
    "GroupedLinear": _grouped_linear,
    "GatedLinear": _gated,
    "GatedFeedForward": _gated,
    "TopKRouter": _router,
    "TopGroups": _top_groups,
    "ExpertGatedLinear": _experts,
    "ExpertLinear": _experts,
    "ExpertFeedForward": _experts,
    "Conv1d": _conv1d,
    "FusedConv1d": _fused_conv1d,
    "Conv2d": _conv2d,
    "FusedConv2d": partial(_fused, "Conv2d"),
    "FusedLinear": partial(_fused, "Linear"),
    "FusedProjection": _fused_projection,
    "ElementwiseChain": lambda torch, brick, *inputs: _chain(brick, *(each.numpy() for each in inputs)),
    "BatchNorm": _batch_norm,
    "MultiHeadAttention": _multi_head_attention,
    "RaggedAttention": _ragged_attention,
    "DisentangledAttention": _disentangled_attention,
    "RaggedPool": _ragged_pool,
    "MaxPool2d": _pool,
    "AvgPool2d": _pool,
    "ScaledDotProductAttention": _attention,
    "PagedAttention": _paged_attention,
    "CausalConv1d": _causal_conv1d,
    "GatedDeltaRule": _gated_delta_rule,
}


def expected(brick, inputs):
    """The oracle's outputs, as a tuple of arrays. It writes in place what the brick does."""
    if brick.name in NUMPY:
        outputs = NUMPY[brick.name](brick, *inputs)
    else:
        torch = pytest.importorskip("torch", reason="needs PyTorch: run `make oracles`")
        tensors = [torch.tensor(each.copy()) for each in inputs]
        outputs = PYTORCH[brick.name](torch, brick, *tensors)
        for at in brick.writes:
            inputs[at][...] = tensors[at].numpy()
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return tuple(each.numpy() if hasattr(each, "numpy") else np.asarray(each) for each in outputs)
