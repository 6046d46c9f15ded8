"""Which experts a served model uses."""

from collections import deque
from typing import Any, NoReturn

import anyio
import numpy as np

from hwrt.llm import Model
from hwrt.routes import RouteRecorder, RouteWindow

_WINDOW_S, _RECENT_WINDOWS = 1.0, 10


class ExpertStats:
    """Counts a model's routes.

    It sums short windows, so no record overflows and no reader waits for a device.
    """

    def __init__(self, model: Model, recorder: RouteRecorder, first: RouteWindow) -> None:
        self._model, self._recorder = model, recorder
        self._recent = deque([first], maxlen=_RECENT_WINDOWS)
        """The last in which anything was routed."""
        self._tokens, self._counts = 0, np.zeros_like(first.counts)

    async def keep_up(self) -> NoReturn:
        steps = self._model.activity().steps
        while True:
            await anyio.sleep(_WINDOW_S)
            before, steps = steps, self._model.activity().steps
            if steps > before and (window := await self._recorder.window()).rows:
                self._recent.append(window)
                self._tokens += window.rows
                self._counts += window.counts

    def report(self) -> dict[str, Any]:
        last, recent = self._recent[-1], np.sum([np.asarray(each.counts) for each in self._recent], axis=0)
        layers = zip(last.routers.items(), self._counts, recent, strict=True)
        return {
            "tokens": self._tokens,
            "recent_tokens": sum(each.rows for each in self._recent),
            "decision": last.decision,
            "layers": [
                {
                    "name": name,
                    "k": router.k,
                    "counts": counts[: router.experts].tolist(),
                    "recent_counts": recent_counts[: router.experts].tolist(),
                }
                for (name, router), counts, recent_counts in layers
            ],
        }
