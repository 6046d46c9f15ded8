"""A GPU's status, from NVML."""

import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from hwrt.hardware import DeviceStatus, MemoryUsage

logger = logging.getLogger("hwrt.cuda")

INTERVAL_S = 1.0


class Sensors:
    """Reads a GPU's sensors.

    A reading can take milliseconds, too long for the loop. So a thread takes one every second.
    """

    def __init__(self, bus_id: str, held_bytes: Callable[[], int], cleanup: ExitStack) -> None:
        import pynvml

        self._latest = DeviceStatus(online=True), 0
        """The last reading, and how much memory this device held when it was taken."""
        self._nvml, self._held_bytes = pynvml, held_bytes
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

    def status(self) -> DeviceStatus:
        """Return the last reading, corrected for what this device has allocated and freed since."""
        status, held = self._latest
        if (usage := status.memory_usage) is None or usage.free is None:
            return status
        taken = min(self._held_bytes() - held, usage.free)
        return replace(status, memory_usage=replace(usage, used=usage.used + taken, free=usage.free - taken))

    def _watch(self, closing: threading.Event) -> None:
        while not closing.wait(INTERVAL_S):
            self._read()

    def _read(self) -> None:
        held = self._held_bytes()
        memory, milliwatts, rates = map(self._ask, ("MemoryInfo", "PowerUsage", "UtilizationRates"))
        status = DeviceStatus(
            online=True,
            memory_usage=None if memory is None else MemoryUsage(memory.total, memory.used, memory.free),
            temperature=self._ask("Temperature", self._nvml.NVML_TEMPERATURE_GPU),
            power_consumption=None if milliwatts is None else milliwatts / 1000,
            utilization=None if rates is None else rates.gpu / 100,
        )
        self._latest = status, held

    def _ask(self, what: str, *arguments: int) -> Any:
        try:
            return getattr(self._nvml, f"nvmlDeviceGet{what}")(self._handle, *arguments)
        except self._nvml.NVMLError:  # Not every GPU has every sensor.
            return None
