"""The whole contract, as pytest cases."""

from hwrt.testing import DeviceConformance


class TestMinimal(DeviceConformance):
    device = "minimal"
