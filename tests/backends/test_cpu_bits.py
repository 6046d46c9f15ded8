"""On `cpu`, a row's bits depend on neither its neighbours nor the threads."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import cases

# For each brick, the inputs that have a row for each row of the output.
ROW_INPUTS = {
    "GatedFeedForward": [0],
    "Linear": [0],
    "LogSoftmax": [0],
    "PagedAttention": [0, 3, 4],
    "RmsNorm": [0],
    "Rope": [0, 1, 2],
    "Silu": [0],
}


@pytest.mark.parametrize("name", cases.CASES)
@settings(max_examples=15)
@given(data=st.data())
def test_threads_change_no_bit(thread_counts, name, data):
    brick, inputs = data.draw(cases.CASES[name])
    outputs = [device.run(brick, *inputs) for device in thread_counts]
    assert (
        len(
            {
                np.hstack([x.ravel() for x in out]).tobytes() if isinstance(out, tuple) else out.tobytes()
                for out in outputs
            }
        )
        == 1
    )


@pytest.mark.parametrize("name", ROW_INPUTS)
@settings(max_examples=25)
@given(data=st.data())
def test_a_row_has_the_same_bits_alone_and_in_a_batch(thread_counts, name, data):
    def has_rows(case):
        brick, (first, *_) = case
        return first.ndim > 1 and len(first) and getattr(brick, "axis", 1) % first.ndim

    brick, inputs = data.draw(cases.CASES[name].filter(has_rows))
    device = thread_counts[1]
    whole = device.run(brick, *inputs)
    start = data.draw(st.integers(0, len(whole) - 1))
    for part in (slice(start, start + 1), slice(start, None)):
        alone = device.run(brick, *(x[part] if i in ROW_INPUTS[name] else x for i, x in enumerate(inputs)))
        assert alone.tobytes() == whole[part].tobytes()
