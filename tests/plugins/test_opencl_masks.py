"""Attention beside NaNs and infinities."""

import pytest

from support.attention import ATTENTIONS, assert_hidden_keys_have_no_effect, assert_is_as_written

pytestmark = pytest.mark.usefixtures("opencl")


@pytest.mark.slow
async def test_fused_attention_gives_what_was_written(rt):
    for name in ATTENTIONS:
        await assert_is_as_written(rt, "opencl", name)


async def test_a_key_that_the_attention_brick_hides_has_no_effect(rt):
    await assert_hidden_keys_have_no_effect(rt, "opencl")
