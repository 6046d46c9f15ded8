"""Choose the device for a new tensor."""

from collections.abc import Mapping

from hwrt.devices.supervisor import DeviceSupervisor
from hwrt.hardware.types import Survey
from hwrt.scheduling.placement import DeviceRequest
from hwrt.scheduling.scheduler import Scheduler
from hwrt.values.dtypes import DType, float32, float64, precision_of


def home_for(
    devices: Mapping[str, DeviceSupervisor], scheduler: Scheduler, dtype: DType, request: DeviceRequest
) -> tuple[str, DType]:
    """Return the device, and the tensor's dtype there. A named device may round float64 to float32."""
    if len(request.devices) == 1 and dtype is not float64:  # A model names the device of each of its tensors.
        named = devices.get(request.devices[0])
        if named is not None and named.is_online and dtype in named.device.capabilities.dtypes:
            return named.id, dtype
    rounding = scheduler.named_below(float64, _survey(dtype), request) if dtype is float64 else ()
    held = {id: float32 if id in rounding else dtype for id in devices}
    unable = (id for id, each in devices.items() if held[id] not in each.device.capabilities.dtypes)
    home = scheduler.place(_survey(dtype, *unable), request).device_id
    return home, held[home]


def _survey(dtype: DType, *unable: str) -> Survey:
    refusals = dict.fromkeys(unable, (f"it cannot hold {dtype}",))
    return Survey(f"a {dtype} tensor", refusals, precision=precision_of([dtype]))
