"""The arguments of `load` that concern the expert cache."""

import os
from dataclasses import dataclass
from typing import Self, TypeAlias

from hwrt import InvalidInputError, parse_size
from hwrt.bricks import require
from hwrt.routes import DEFAULT_POLICY, Policy, RouteWindow, live_policy_class

PolicyName: TypeAlias = type[Policy] | str | None
Recording: TypeAlias = RouteWindow | str | os.PathLike[str] | None


@dataclass(frozen=True)
class ExpertOptions:
    """`expert_memory`, `expert_policy` and `expert_routes`, checked."""

    memory: int | None = None
    policy: type[Policy] = DEFAULT_POLICY
    recording: RouteWindow | None = None

    @classmethod
    def read(cls, memory: int | str | None, policy: PolicyName, routes: Recording) -> Self:
        """Parse the size, import the policy and open the recording. This blocks."""
        try:
            size = None if memory is None else parse_size(memory)
        except ValueError:
            raise InvalidInputError(
                f'expert_memory must be a count of bytes or a size such as "4 GiB", not {memory!r:.80}'
            ) from None
        require(
            isinstance(routes, RouteWindow | str | os.PathLike | None),
            f"expert_routes must be a recording or its file, not {routes!r:.80}",
        )
        if isinstance(routes, str | os.PathLike):
            routes = RouteWindow.load(os.path.expanduser(routes))
        return cls(size, DEFAULT_POLICY if policy is None else live_policy_class(policy), routes)
