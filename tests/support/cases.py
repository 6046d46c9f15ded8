"""Strategies that draw a brick with inputs. Sizes straddle every tile and vector width."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import hwrt
from hwrt import bricks

SIZES = st.sampled_from([0, 1, 2, 3, 4, 5, 6, 7, 15, 16, 17, 31, 32, 33, 47, 49, 63, 65, 129, 193, 257, 300])
BLOCKS = st.sampled_from([0, 32, 64, 96, 288, 544])
FLOATS = st.sampled_from(["float32", "float32", "float16", "bfloat16"])
WEIGHTS = st.sampled_from(["float32", "float16", "bfloat16", "q8_0", "q8_0"])
INTEGERS = st.sampled_from(["int64", "int32", "uint32", "int8", "uint8"])
LEADING = st.one_of(st.tuples(SIZES), st.tuples(SIZES), st.lists(st.integers(0, 4), max_size=3).map(tuple))


@st.composite
def arrays(draw, shape, dtype="float32", scale=1.0):
    """Random values, laid out as C, Fortran or with a stride."""
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    if hwrt.DType.of(dtype).is_float:
        array = hwrt.convert(random.standard_normal(shape) * scale, dtype)
    else:
        array = np.asarray(random.integers(-300, 300, shape)).astype(dtype)
    layout = draw(st.sampled_from(["c", "c", "fortran", "strided"])) if array.ndim else "c"
    if layout == "strided":
        return np.repeat(array, 2, axis=-1)[..., ::2]
    return np.asfortranarray(array) if layout == "fortran" else array


@st.composite
def arithmetic(draw, brick):
    small = mutually_broadcastable_shapes(num_shapes=2, max_dims=5, min_side=0, max_side=5).map(
        lambda s: s.input_shapes
    )
    large = st.sampled_from(
        [((300, 257), (257,)), ((300, 1), (1, 257)), ((70000,), ()), ((9, 40, 129), (9, 1, 129))]
    )
    dtypes = st.one_of(FLOATS, FLOATS, INTEGERS, st.just("bool"))
    return brick, [draw(arrays(shape, draw(dtypes))) for shape in draw(st.one_of(small, large))]


@st.composite
def silu(draw):
    scale = draw(st.sampled_from([1e-3, 1, 50, 1e30]))
    return bricks.Silu(), [
        draw(arrays((*draw(LEADING), draw(SIZES)), "float32" if scale > 50 else draw(FLOATS), scale))
    ]


@st.composite
def softmax(draw, brick_type):
    shape = (*draw(LEADING), draw(SIZES))
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    return brick_type(axis), [draw(arrays(shape, draw(FLOATS), draw(st.sampled_from([1, 10, 3000]))))]


@st.composite
def rms_norm(draw):
    width = draw(SIZES)
    x = draw(arrays((*draw(LEADING), width), draw(FLOATS), draw(st.sampled_from([1e-3, 1, 3000]))))
    return bricks.RmsNorm(draw(st.sampled_from([1e-6, 1e-2]))), [x, draw(arrays((width,), draw(FLOATS)))]


@st.composite
def matmul(draw):
    stacks = draw(
        mutually_broadcastable_shapes(num_shapes=2, max_dims=2, min_side=0, max_side=3)
    ).input_shapes
    depth = draw(SIZES)
    a = draw(st.sampled_from([(*stacks[0], draw(SIZES), depth), (depth,)]))
    b = draw(st.sampled_from([(*stacks[1], depth, draw(SIZES)), (depth,)]))
    return bricks.MatMul(), [draw(arrays(a, draw(FLOATS))), draw(arrays(b, draw(FLOATS)))]


@st.composite
def projection(draw, brick, count):
    dtypes = [draw(WEIGHTS) for _ in range(count)]
    depth, width = (draw(BLOCKS if "q8_0" in dtypes else SIZES) for _ in range(2))
    if isinstance(brick, bricks.GatedFeedForward):
        shapes = [(width, depth), (width, depth), (draw(SIZES), width)]
    else:
        outputs = [draw(SIZES) for _ in dtypes]
        shapes = [(outputs[0 if isinstance(brick, bricks.GatedLinear) else i], depth) for i in range(count)]
    x = draw(arrays((*draw(LEADING), depth), draw(FLOATS), draw(st.sampled_from([1e-3, 1, 100]))))
    return brick, [x, *(draw(arrays(shape, dtype, 0.1)) for shape, dtype in zip(shapes, dtypes, strict=True))]


@st.composite
def embedding(draw):
    dtype, rows = draw(WEIGHTS), draw(SIZES.filter(bool))
    indices = np.random.default_rng(rows).integers(0, min(rows, 128), draw(LEADING))
    table = draw(arrays((rows, draw(BLOCKS if dtype == "q8_0" else SIZES)), dtype))
    return bricks.Embedding(), [np.asarray(indices).astype(draw(INTEGERS)), table]


@st.composite
def rope_angles(draw):
    positions = np.random.default_rng(0).integers(0, 200_000, draw(SIZES))
    return bricks.RopeAngles(), [positions, draw(arrays((draw(SIZES),)))]


@st.composite
def rope(draw):
    rows, heads, half = draw(SIZES), draw(st.integers(0, 3)), draw(st.sampled_from([1, 3, 8, 20, 32]))
    inputs = [
        draw(arrays(shape, draw(FLOATS))) for shape in ((rows, heads * 2 * half), (rows, half), (rows, half))
    ]
    return bricks.Rope(draw(st.sampled_from(["halves", "neighbours"]))), inputs


@st.composite
def paged(draw):
    """The width of a row of keys, then keys, values, positions, sequences and the page table."""
    kv_heads, head_dim = draw(st.integers(1, 3)), draw(st.sampled_from([2, 16, 22, 64]))
    page_size, dtype = draw(st.sampled_from([16, 32, 48])), draw(FLOATS)
    lengths = draw(st.lists(st.sampled_from([1, 2, 16, 17, 33, 70, 256, 257, 600]), min_size=1, max_size=3))
    width = -(-max(lengths) // page_size)
    pages = width * len(lengths)
    table = np.random.default_rng(pages).permutation(pages).reshape(len(lengths), width)
    rows = [
        (p, s)
        for s, n in enumerate(lengths)
        for p in range(max(0, n - draw(st.sampled_from([0, 1, 1, 5, 60]))), n)
    ]
    if draw(st.booleans()):
        np.random.default_rng(0).shuffle(rows)
    positions, sequences = np.array(rows, np.int32).reshape(-1, 2).T
    keys = draw(arrays((pages, kv_heads, head_dim, page_size), dtype))
    values = draw(arrays((pages, kv_heads, page_size, head_dim), dtype))
    return kv_heads * head_dim, [keys, values, positions, sequences, table]


@st.composite
def attention(draw):
    width, cache = draw(paged())
    q = draw(
        arrays(
            (len(cache[2]), width * draw(st.sampled_from([1, 3, 7, 50]))), scale=draw(st.sampled_from([1, 8]))
        )
    )
    return bricks.PagedAttention(draw(st.sampled_from([None, 0.3]))), [q, *cache]


CASES = {
    "Add": arithmetic(bricks.Add()),
    "Embedding": embedding(),
    "GatedFeedForward": projection(bricks.GatedFeedForward(), 3),
    "GatedLinear": projection(bricks.GatedLinear(), 2),
    "Linear": projection(bricks.Linear(), 1),
    "LogSoftmax": softmax(bricks.LogSoftmax),
    "MatMul": matmul(),
    "Multiply": arithmetic(bricks.Multiply()),
    "PagedAttention": attention(),
    "QkvProjection": projection(bricks.QkvProjection(), 3),
    "RmsNorm": rms_norm(),
    "Rope": rope(),
    "RopeAngles": rope_angles(),
    "Silu": silu(),
    "Softmax": softmax(bricks.Softmax),
}
