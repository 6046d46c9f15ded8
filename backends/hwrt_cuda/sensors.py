"""A GPU's status, from NVML."""

import logging
import threading
from contextlib import ExitStack
from typing import Any

from hwrt.hardware import DeviceStatus, MemoryUsage

logger = logging.getLogger("hwrt.cuda")

INTERVAL_S = 1.0


class Sensors:
    """A reading can take milliseconds, too long for the loop. So a thread keeps `latest` fresh."""

    def __init__(self, bus_id: str, cleanup: ExitStack) -> None:
        import pynvml

        self.latest = DeviceStatus(online=True)
        self._nvml = pynvml
        try:
            pynvml.nvmlInit()
            cleanup.callback(pynvml.nvmlShutdown)
            self._handle = pynvml.nvmlDeviceGetHandleByPciBusId(bus_id)
        except pynvml.NVMLError as error:
            logger.warning("NVML cannot read the GPU at %s, so its status has no sensors: %s", bus_id, error)
            return
        self._read()
        closing = threading.Event()
        thread = threading.Thread(target=self._watch, args=[closing], name="hwrt nvml", daemon=True)
        thread.start()
        cleanup.callback(thread.join)
        cleanup.callback(closing.set)

    def _watch(self, closing: threading.Event) -> None:
        while not closing.wait(INTERVAL_S):
            self._read()

    def _read(self) -> None:
        memory, milliwatts, rates = map(self._ask, ("MemoryInfo", "PowerUsage", "UtilizationRates"))
        self.latest = DeviceStatus(
            online=True,
            memory_usage=None if memory is None else MemoryUsage(memory.total, memory.used, memory.free),
            temperature=self._ask("Temperature", self._nvml.NVML_TEMPERATURE_GPU),
            power_consumption=None if milliwatts is None else milliwatts / 1000,
            utilization=None if rates is None else rates.gpu / 100,
        )

    def _ask(self, what: str, *arguments: int) -> Any:
        try:
            return getattr(self._nvml, f"nvmlDeviceGet{what}")(self._handle, *arguments)
        except self._nvml.NVMLError:  # Not every GPU has every sensor.
            return None
