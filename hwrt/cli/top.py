"""The live view of `hwrt top`."""

import re
import sys
import time
from collections import deque
from operator import itemgetter
from pathlib import Path
from typing import ClassVar

import anyio
from rich.console import Group
from textual.app import App, ComposeResult
from textual.binding import BindingType
from textual.containers import VerticalScroll
from textual.widgets import Footer, Static

import hwrt
from hwrt.cli.output import plain, size_text, table
from hwrt.llm import Model
from hwrt.observe import Profile
from hwrt.observe.profiling import HEADINGS

PROMPT_TOKENS, ANSWER_TOKENS = 32, 224
_REFRESH_S, _WINDOW = 0.5, 32
_HEADLESS_SIZE, _HEADLESS_S = (104, 30), 5.0


class Top(App[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        ("q,ctrl+c", "quit", "Quit"),
        ("l", "layers", "Each layer, or their sums"),
    ]
    ENABLE_COMMAND_PALETTE = False
    CSS = "Static { padding: 0 1; }"
    TITLE = "hwrt top"

    def __init__(self, rt: hwrt.Runtime, model: Model, seconds: float | None) -> None:
        super().__init__()
        self.profile, self.token_times = Profile(_WINDOW), deque[float](maxlen=4 * _WINDOW)
        self.picture = ""
        self._rt, self._model, self._seconds, self._each_layer = rt, model, seconds, False

    def compose(self) -> ComposeResult:
        yield VerticalScroll(Static(id="view"))
        yield Footer()

    def on_mount(self) -> None:
        self.set_interval(_REFRESH_S, self._draw)
        if self._seconds is not None:
            self.set_timer(max(self._seconds, 0.01), self.action_quit)

    async def action_layers(self) -> None:
        self._each_layer = not self._each_layer
        await self._draw()

    async def action_quit(self) -> None:
        # Without its web fonts, which a viewer would have to fetch.
        self.picture = re.sub(r"@font-face \{.*?\}\s*", "", self.export_screenshot(simplify=True), flags=re.S)
        self.exit()

    async def _draw(self) -> None:
        profile, times = self.profile, self.token_times
        steps, verdict = await self._rt.to_thread(
            lambda: (
                profile.steps if self._each_layer else profile.folded,
                profile.verdict() if profile else "",
            )
        )
        rate = f"{(len(times) - 1) / (times[-1] - times[0]):,.1f} tokens/s" if len(times) > 1 else "starting"
        shown = itemgetter(
            *(range(8) if self.size.width >= _HEADLESS_SIZE[0] else (0, *range(2, 8)))
        )  # without the brick
        view = Group(
            plain(f"{self._model.name}: {rate}", "bold"),
            plain(f"{verdict}\n"),
            table(
                ("device", "state", "jobs", "memory", "limit", "pooled", "busy", "misses", "faults"),
                self._devices(),
                7,
            ),
            plain(
                f"\nMedians of {len(profile)} passes. Yellow is over budget, and red over 1.5 times it.",
                "dim",
            ),
            table(
                shown(HEADINGS), [shown(step.cells()) for step in steps], 5, [step.status for step in steps]
            ),
        )
        for widget in self.query("#view").results(Static):
            widget.update(view)

    def _devices(self) -> list[tuple[str, ...]]:
        rows = []
        for id, health in self._rt.health().items():
            status = self._rt.device(id).status()
            usage, busy = (
                status.memory_usage,
                "-" if status.utilization is None else f"{status.utilization:.0%}",
            )
            sizes = map(size_text, (usage.used, usage.total, usage.pooled) if usage else (None,) * 3)
            rows.append(
                (
                    id,
                    health.state,
                    str(health.jobs),
                    *sizes,
                    busy,
                    str(health.budget_misses),
                    str(health.faults),
                )
            )
        return rows


async def watch(
    rt: hwrt.Runtime,
    model: Model,
    prompt: list[int],
    streams: int,
    seconds: float | None,
    screenshot: Path | None,
) -> None:
    """Without a terminal it needs a `screenshot`, which it takes after `seconds`."""
    is_headless = not sys.stdout.isatty()
    if is_headless and screenshot is None:
        raise hwrt.InvalidInputError("hwrt top needs a terminal, or --screenshot FILE. Try hwrt profile.")
    app, errors = Top(rt, model, _HEADLESS_S if is_headless and seconds is None else seconds), []

    async def generate() -> None:
        try:
            while True:
                async for _ in model.generate(prompt, max_tokens=ANSWER_TOKENS, ignore_eos=True):
                    app.token_times.append(time.perf_counter())
        except hwrt.HwrtError as error:
            errors.append(error)
            app.exit()

    with model.program.attach(app.profile):
        async with anyio.create_task_group() as tasks:
            for _ in range(streams):
                tasks.start_soon(generate)
            await app.run_async(headless=is_headless, size=_HEADLESS_SIZE if is_headless else None)
            tasks.cancel_scope.cancel()
    if errors:
        raise errors[0]
    if screenshot is not None:
        try:
            screenshot.write_text(app.picture, encoding="utf-8")
        except OSError as error:
            raise hwrt.FileFormatError(f"cannot write {screenshot}: {error.strerror}") from None
