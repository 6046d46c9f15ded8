import pytest

from hwrt import testing
from support import stand_in

pytestmark = [pytest.mark.cuda, pytest.mark.slow]


class TestCuda(testing.DeviceConformance):
    @pytest.fixture
    def hwrt_target(self, monkeypatch, _tile_check):
        stand_in.provide_driver()
        monkeypatch.setattr("hwrt_cuda.driver.working_tile_formats", _tile_check)
        return testing.Target("cuda", cases=2)
