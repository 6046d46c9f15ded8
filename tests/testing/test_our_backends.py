"""`cpu` and `simd` pass the kit. Their own tests give their kernels many more cases."""

import pytest

from hwrt import testing

pytestmark = pytest.mark.slow


class TestCpu(testing.DeviceConformance):
    @pytest.fixture
    def hwrt_target(self):
        return testing.Target("cpu", cases=2)


class TestSimd(testing.DeviceConformance):
    @pytest.fixture
    def hwrt_target(self):
        return testing.Target("simd", cases=2)
