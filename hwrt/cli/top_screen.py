"""The live views of `hwrt top`: of a model that it runs itself, and of a server."""

import re
import sys
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import anyio
import anyio.to_thread
from rich.console import Group
from textual.app import App, ComposeResult
from textual.binding import BindingType
from textual.containers import VerticalScroll
from textual.widgets import Footer, Static

import hwrt
from hwrt.cli.output import plain, table
from hwrt.cli.remote import ExpertStatus, Remote, ServerStatus
from hwrt.cli.top_views import device_table, expert_view, server_view
from hwrt.observe import Profile
from hwrt.observe.profiling import HEADINGS
from hwrt.observe.readings import read_devices

if TYPE_CHECKING:
    from hwrt.llm import Model

_REFRESH_S, _WINDOW, _RATE_READINGS = 0.5, 32, 6
_HEADLESS_SIZE, _HEADLESS_S = (104, 30), 5.0


class Top(App[None]):
    """The base of the full-screen views."""

    BINDINGS: ClassVar[list[BindingType]] = [("q,ctrl+c", "quit", "Quit")]
    ENABLE_COMMAND_PALETTE = False
    CSS = "Static { padding: 0 1; }"
    TITLE = "hwrt top"

    def __init__(self, seconds: float | None, screenshot: Path | None) -> None:
        """Without a terminal it needs a `screenshot`, which it takes after `seconds`."""
        super().__init__()
        self._has_terminal, self._screenshot_file, self._picture = sys.stdout.isatty(), screenshot, ""
        if not self._has_terminal and screenshot is None:
            raise hwrt.InvalidInputError("hwrt top needs a terminal, or --screenshot FILE. Try hwrt profile.")
        self._seconds = _HEADLESS_S if seconds is None and not self._has_terminal else seconds

    async def view(self) -> Group:
        raise NotImplementedError

    async def _show_beside(self, feeders: Sequence[Callable[[], Awaitable[None]]]) -> None:
        errors = []

        async def feed(feeder: Callable[[], Awaitable[None]]) -> None:
            try:
                await feeder()
            except hwrt.HwrtError as error:
                errors.append(error)
                self.exit()

        async with anyio.create_task_group() as tasks:
            for feeder in feeders:
                tasks.start_soon(feed, feeder)
            await self.run_async(
                headless=not self._has_terminal, size=None if self._has_terminal else _HEADLESS_SIZE
            )
            tasks.cancel_scope.cancel()
        if errors:
            raise errors[0]
        if self._screenshot_file is not None:
            try:
                self._screenshot_file.write_text(self._picture, encoding="utf-8")
            except OSError as error:
                raise hwrt.FileFormatError(
                    f"cannot write {self._screenshot_file}: {error.strerror}"
                ) from None

    def compose(self) -> ComposeResult:
        yield VerticalScroll(Static(id="view"))
        yield Footer()

    async def on_mount(self) -> None:
        await self.draw()
        self.set_interval(_REFRESH_S, self.draw)
        if self._seconds is not None:
            self.set_timer(max(self._seconds, 0.01), self.action_quit)

    async def action_quit(self) -> None:
        # Without its web fonts, which a viewer would have to fetch.
        self._picture = re.sub(
            r"@font-face \{.*?\}\s*", "", self.export_screenshot(simplify=True), flags=re.S
        )
        self.exit()

    async def draw(self) -> None:
        view = await self.view()
        for widget in self.query("#view").results(Static):
            widget.update(view)


class ServerTop(Top):
    """The view of a server. It outlasts a restart of the server."""

    def __init__(
        self, remote: Remote, first: ServerStatus, seconds: float | None, screenshot: Path | None
    ) -> None:
        super().__init__(seconds, screenshot)
        self._remote, self._readings, self._trouble = remote, deque([first], maxlen=_RATE_READINGS), ""

    async def show_server(self) -> None:
        await self._show_beside([self._poll])

    async def view(self) -> Group:
        view = server_view(self._remote.url, self._readings[-1], self._readings[0])
        return Group(plain(self._trouble, "bold red"), view) if self._trouble else view

    async def _poll(self) -> None:
        while True:
            await anyio.sleep(_REFRESH_S)
            try:
                status, _ = await anyio.to_thread.run_sync(self._remote.read, abandon_on_cancel=True)
            except hwrt.HwrtError as error:
                self._trouble = f"{error}. This is its last status."
                continue
            if self._trouble or status.uptime < self._readings[-1].uptime:
                self._readings.clear()
            self._trouble = ""
            self._readings.append(status)


class ModelTop(Top):
    """The view of a model's bricks against their budgets."""

    BINDINGS: ClassVar[list[BindingType]] = [("l", "layers", "Each layer, or their sums")]

    def __init__(
        self, rt: hwrt.Runtime, model: "Model", seconds: float | None, screenshot: Path | None
    ) -> None:
        super().__init__(seconds, screenshot)
        self._profile, self._token_times = Profile(_WINDOW), deque[float](maxlen=4 * _WINDOW)
        self._rt, self._model, self._each_layer = rt, model, False
        self._tokens_each = 1
        self._expert_readings = deque[tuple[float, ExpertStatus]](maxlen=_RATE_READINGS)

    async def show_answers(self, prompt: list[int], max_tokens: int, streams: int) -> None:
        async def generate() -> None:
            while True:
                async for _ in self._model.generate(prompt, max_tokens=max_tokens, ignore_eos=True):
                    self._token_times.append(time.perf_counter())

        async def encode() -> None:
            self._tokens_each = len(prompt)
            while True:
                await self._model.encode([prompt])
                self._token_times.append(time.perf_counter())

        with self._model.program.attach(self._profile):
            await self._show_beside([generate if self._model.kind == "generation" else encode] * streams)

    async def action_layers(self) -> None:
        self._each_layer = not self._each_layer
        await self.draw()

    async def view(self) -> Group:
        profile, times = self._profile, self._token_times
        steps, verdict = await self._rt.to_thread(
            lambda: (
                profile.steps if self._each_layer else profile.folded,
                profile.verdict() if profile else "",
            )
        )
        tokens = self._tokens_each * (len(times) - 1)
        rate = f"{tokens / (times[-1] - times[0]):,.1f} tokens/s" if tokens > 0 else "starting"
        shown = itemgetter(
            *(range(8) if self.size.width >= _HEADLESS_SIZE[0] else (0, *range(2, 8)))
        )  # without the brick
        return Group(
            plain(f"{self._model.name}: {rate}", "bold"),
            plain(f"{verdict}\n"),
            device_table(read_devices(self._rt)),
            *self._expert_views(),
            plain(
                f"\nMedians of {len(profile)} passes. Yellow is over budget, and red over 1.5 times it.",
                "dim",
            ),
            table(
                shown(HEADINGS), [shown(step.cells()) for step in steps], 5, [step.status for step in steps]
            ),
        )

    def _expert_views(self) -> list[Group]:
        if (experts := self._model.activity().experts) is None:
            return []
        readings = self._expert_readings
        readings.append((time.perf_counter(), ExpertStatus.model_validate(experts, from_attributes=True)))
        (began, before), (ended, now) = readings[0], readings[-1]
        return [expert_view(now, before, ended - began)]
