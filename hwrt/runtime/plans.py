"""The plans of one variant, by placement."""

from collections.abc import Hashable

import anyio

from hwrt.hardware.records import Placement
from hwrt.runtime.constants import Snapshots
from hwrt.runtime.plan import Plan
from hwrt.runtime.session import Session
from hwrt.runtime.signature import Inputs
from hwrt.runtime.variant import Variant
from hwrt.values.lru import Lru

MAX_PLANS = 8


class Plans:
    def __init__(self, session: Session, variant: Variant, snapshots: Snapshots) -> None:
        self.variant, self._session, self._snapshots = variant, session, snapshots
        self._plans = Lru[Hashable, Plan](MAX_PLANS)
        self._building = anyio.Lock()

    async def get(self, inputs: Inputs, placement: Placement) -> Plan:
        session, variant, ids = self._session, self.variant, placement.devices
        key = (ids, placement.favours_first, variant.homes(inputs))
        if (plan := self._usable(key)) is not None:
            return plan
        async with self._building:
            if (plan := self._usable(key)) is None:
                plan = self._plans.keep(
                    key, await Plan.build(session, variant, inputs, placement, self._snapshots)
                )
                variant.linked_on |= set(ids) if len(ids) == 1 else set()
        return plan

    async def forget(self) -> None:
        """After a device's reset, which took what the program had made there."""
        self._plans.clear()
        self.variant.linked_on = frozenset()
        self._snapshots.forget_tensors()
        await self._session.tensors.drop_dead_replicas()

    def _usable(self, key: Hashable) -> Plan | None:
        plan = self._plans.use(key)
        if plan is None or plan.has_lost_constants() or plan.trusted != self._session.quarantines:
            return None
        return plan
