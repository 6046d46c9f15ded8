import pytest


@pytest.mark.parametrize("device", ["cpu", "simd", "minimal"])
async def test_a_device_can_time_itself(rt, device):
    limits = await rt.limits(device, again=True)
    assert limits.source == "measured"
    assert min(limits.bandwidth, limits.fill, limits.launch_us) > 0
