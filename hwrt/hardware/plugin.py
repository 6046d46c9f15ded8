"""Import one plugin, and ask it what it brings. All of this blocks."""

import linecache
import re
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import EntryPoint
from typing import Any

import pluggy

from hwrt import bricks
from hwrt.bricks.base import Brick
from hwrt.hardware import hooks
from hwrt.hardware.extra_kernel import ExtraKernel
from hwrt.hardware.policy import PlacementPolicy
from hwrt.hardware.protocols import HardwareBackend
from hwrt.values.errors import HwrtError
from hwrt.values.settings import Section, SettingError

_VERSION = "HWRT_API_VERSION"


@dataclass(frozen=True)
class Plugin:
    """A plugin that has loaded, for one runtime."""

    name: str
    """That of its entry point, in lower case."""
    settings: Section | None
    backends: tuple[HardwareBackend, ...]
    bricks: tuple[type[Brick], ...]
    kernels: tuple[ExtraKernel, ...]
    scheduler: PlacementPolicy | None
    architectures: Callable[[], Mapping[str, type]] = field(repr=False)
    """Asks the plugin, which may block or raise."""


class PluginSettingError(SettingError):
    """A fault in a plugin's table. It is the user's to fix, and no reason to leave the plugin out."""


def load_plugin(entry: EntryPoint, table: Mapping[str, Any]) -> Plugin:
    """Return a plugin loads whole or not at all."""
    name = entry.name.lower()
    # A manager of its own, because pluggy stops a hook call at the first plugin that raises.
    manager = pluggy.PluginManager(hooks.GROUP)
    manager.add_hookspecs(hooks)
    manager.register(_import(entry), name)
    manager.check_pending()
    ask = manager.hook
    settings = _settings(name, ask.hwrt_settings(), table)

    def gather(hook: pluggy.HookCaller, require: Callable[[Any], None]) -> tuple[Any, ...]:
        answers: Iterable[Any] = next(iter(hook(settings=settings)), ())
        for each in (found := tuple(answers)):
            require(each)
        return found

    scheduler = ask.hwrt_scheduler(settings=settings)
    if not (
        scheduler is None or (isinstance(scheduler, PlacementPolicy) and not isinstance(scheduler, type))
    ):
        raise HwrtError(f"{scheduler!r} is not an instance with the method `choose` of a PlacementPolicy")
    return Plugin(
        name,
        settings,
        gather(ask.hwrt_backends, require_backend),
        gather(ask.hwrt_bricks, _require_brick),
        gather(ask.hwrt_kernels, _require_kernel),
        scheduler,
        cache(lambda: dict(ask.hwrt_architectures(settings=settings) or {})),
    )


def require_backend(backend: object) -> None:
    if not isinstance(backend, HardwareBackend):
        raise HwrtError(f"{backend!r} is not a HardwareBackend")
    if not backend.name or backend.name != backend.name.lower() or ":" in backend.name:
        raise HwrtError(f"a backend's name must be in lower case and have no colon, unlike {backend.name!r}")


def _require_brick(kind: object) -> None:
    if not (isinstance(kind, type) and issubclass(kind, Brick)):
        raise HwrtError(f"{kind!r} is not a subclass of Brick")
    if getattr(bricks, kind.__name__, kind) is not kind:
        raise HwrtError(f"its brick {kind.__name__} has a name that hwrt.bricks uses")


def _require_kernel(kernel: object) -> None:
    if not isinstance(kernel, ExtraKernel):
        raise HwrtError(f"{kernel!r} is not an instance of ExtraKernel")
    if not isinstance(getattr(kernel, "backend", None), str):
        raise HwrtError(f"{type(kernel).__name__}.backend must be a backend's name")
    _require_brick(getattr(kernel, "brick", None))


def _settings(name: str, model: Any, table: Mapping[str, Any]) -> Section | None:
    if not (model is None or (isinstance(model, type) and issubclass(model, Section))):
        raise HwrtError(f"its settings, {model!r}, are not a subclass of Section")
    try:
        settings: Section = (model or Section).parse(table)
    except SettingError as error:
        raise PluginSettingError(("plugins", name, *error.key), error.problem) from None
    return settings if model else None


def _import(entry: EntryPoint) -> object:
    try:
        plugin = entry.load()
    except Exception as error:
        # One for another version is likely to fail on a name that this version lacks, before it can say so.
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__") == entry.module:
                source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
                if stated := re.search(rf"^{_VERSION} = (\d+)\s*(#.*)?$", source, re.MULTILINE):
                    _require_version(int(stated[1]))
        raise
    _require_version(getattr(plugin, _VERSION, None))
    return plugin


def _require_version(stated: object) -> None:
    versions = stated if isinstance(stated, tuple | list) else (stated,)
    numbers = [each for each in versions if type(each) is int]
    if hooks.API_VERSION not in numbers:
        if not numbers:
            advice = f"Its module must set {_VERSION} to a number"
        else:
            advice = "Upgrade hwrt" if min(numbers) > hooks.API_VERSION else "Upgrade the plugin"
        raise HwrtError(
            f"its {_VERSION} is {stated!r}, but this hwrt has version {hooks.API_VERSION}. {advice}"
        )
