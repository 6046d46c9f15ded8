"""Which experts a served model uses."""

from typing import Any, NoReturn

import anyio
import numpy as np

from hwrt.llm import Model
from hwrt.routes import RouteRecorder, RouteWindow

_WINDOW_S = 1.0


class RouteTally:
    """Sums short windows, so that no record overflows and a reader never waits for a device."""

    def __init__(self, model: Model, recorder: RouteRecorder, first: RouteWindow) -> None:
        self._model, self._recorder, self._recent = model, recorder, first
        self._tokens, self._counts = 0, np.zeros_like(first.counts)

    async def keep_up(self) -> NoReturn:
        steps = self._model.activity().steps
        while True:
            await anyio.sleep(_WINDOW_S)
            before, steps = steps, self._model.activity().steps
            if steps > before and (window := await self._recorder.window()).rows:
                self._recent = window
                self._tokens += window.rows
                self._counts += window.counts

    def report(self) -> dict[str, Any]:
        recent = self._recent
        layers = zip(recent.routers.items(), self._counts, np.asarray(recent.counts), strict=True)
        return {
            "tokens": self._tokens,
            "recent_tokens": recent.rows,
            "decision": recent.decision,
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
