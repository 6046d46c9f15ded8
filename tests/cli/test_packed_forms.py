from bisect import bisect_left

import pytest

import hwrt
from hwrt.cli import packed_forms
from hwrt.llm.loading import plan_load
from support.checkpoints import GRANITE, write_checkpoint


@pytest.mark.parametrize("context", [None, 1024])
async def test_the_predicted_form_changes_at_the_limit_at_which_a_load_does(tmp_path, context):
    folder = write_checkpoint(tmp_path, **GRANITE | {"num_local_experts": 64})
    async with hwrt.Runtime() as rt:
        demand = await (await plan_load(rt, folder, device="cpu", context=context)).measure()
        least = bisect_left(range(1 << 26), True, key=lambda limit: packed_forms._fits(rt, demand, limit))
    for limit, is_tiered in ((least - 1, True), (least, False)):
        async with hwrt.Runtime(hwrt.Config(device={"memory_limit": {"cpu": limit}})) as rt:
            placement = await hwrt.llm.place(rt, folder, device="cpu", context=context)
        assert ("of its experts" in str(placement)) == is_tiered
