"""What a backend whose devices come and go offers beyond `HardwareBackend`."""

from typing import Protocol, runtime_checkable


@runtime_checkable
class ChangingBackend(Protocol):
    """A backend whose devices can join an open runtime.

    A device leaves by going offline. One that comes back joins under a new id.
    """

    async def wait_for_device(self) -> str:
        """Return the id of the next device to join. It is called even if `discover_devices` found none."""

    async def close(self) -> None:
        """Stop looking for devices. It is called last, whether or not `discover_devices` was."""
