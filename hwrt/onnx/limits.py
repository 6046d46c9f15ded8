"""What a file may ask of the host, so that a small one cannot cost unbounded time or memory."""

MAX_FILE_BYTES = 2**31 - 1
"""Protobuf's own limit. Larger models keep their weights in external data."""
MAX_NODES = 100_000
"""With each call of a local function counted as its body."""
MAX_INLINED_BYTES = 256 << 20
MAX_SPARSE_VALUES = 1 << 28
"""In all of a file's sparse tensors, with their zeros, since they are held as dense ones."""
MAX_NESTING = 24
"""Of branches and calls."""
MAX_AXES = 32
MAX_STEPS = 500_000
"""Operators and bricks, in one trace."""
MAX_FOLDED_VALUES = 1 << 20
"""A larger constant is left to the device, unless it is made from constants half as large."""
FOLDING_BYTES = 512 << 20
"""What is folded at load, and again for a set of shapes, beyond four times the size of the files."""
MAX_TABLE_BYTES = 1 << 30
"""The indices and weights that `Range`, `Resize` and their like make for a set of shapes."""
MAX_VALUE_BYTES = 2 << 30
"""One array whose size follows from values, what a loop stacks, and what a run inserts into sequences."""
MAX_KNOWN_VALUES = 10_000
"""The numbers in a list of sizes that the run computes."""
MAX_SEQUENCE_LENGTH = 100_000
MAX_ROUNDS = 100_000
"""Of all loops in one run."""
MAX_UNROLLED_ROUNDS = 16
MAX_UNROLLED_STEPS = 4096
"""A loop with a constant count is traced as a whole if it stays within both."""
MAX_UNIQUE_VALUES = 1 << 24
MAX_BOX_COMPARISONS = 1 << 31
"""Of one `NonMaxSuppression`, if it were to suppress nothing."""
MAX_IMAGE_PIXELS = 1 << 26
"""In an image that `ImageDecoder` reads."""
