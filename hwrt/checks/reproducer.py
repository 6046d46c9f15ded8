"""A brick and the inputs that a kernel got wrong, as a file. Reading one imports nothing and runs no code."""

import contextlib
import hashlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hwrt.bricks.assertions import Evidence
from hwrt.bricks.base import Brick, known_bricks
from hwrt.values.archive import read_archive, write_archive
from hwrt.values.dtypes import Array, DType
from hwrt.values.errors import FileFormatError, InvalidInputError
from hwrt.values.spec import Spec

FORMAT = 1
MAX_FILES = 32
"""In one folder. The oldest go first."""
_SMALL_BYTES = 4096


class Reproducer(NamedTuple):
    """A brick, the inputs that a kernel got wrong, and the device that ran it."""

    brick: Brick
    inputs: list[Array]
    device_id: str
    reason: str


def save(folder: Path, device_id: str, run: Evidence, reason: str) -> Path:
    kind = type(run.brick)
    header = _describe(run.brick) | {"device": device_id}
    digest = hashlib.sha256(repr((header, *map(Spec.of, run.inputs))).encode()).hexdigest()[:8]
    path = folder / (re.sub(r"\W", "-", f"{device_id} {kind.__name__} {digest}") + ".hwrt")
    with contextlib.suppress(OSError):  # Writing reports it.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # The inputs are some caller's data.
        for old in sorted(folder.glob("*.hwrt"), key=lambda each: -each.stat().st_mtime)[MAX_FILES - 1 :]:
            old.unlink()
    write_archive(path, "reproducer", FORMAT, header | {"reason": reason}, run.inputs)
    return path


def load(path: Path) -> Reproducer:
    def build(header: dict[str, Any], inputs: list[Array]) -> Reproducer:
        return Reproducer(_rebuild(header, path), inputs, str(header["device"]), str(header["reason"]))

    return read_archive(path, "reproducer", FORMAT, build)


def halvings(brick: Brick, inputs: Sequence[Array]) -> Iterator[list[Array]]:
    """Yield inputs that the brick takes, with half the rows of one of them, or of all that have as many."""
    if sum(each.nbytes for each in inputs) <= _SMALL_BYTES:
        return
    counts = [len(each) if each.ndim else 0 for each in inputs]
    alike = [tuple(at for at, other in enumerate(counts) if other == count) for count in counts]
    for chosen in dict.fromkeys([*alike, *((at,) for at in range(len(inputs)))]):
        half = counts[chosen[0]] // 2
        for part in (slice(half), slice(half, None)) if half else ():
            smaller = [each[part] if at in chosen else each for at, each in enumerate(inputs)]
            with contextlib.suppress(InvalidInputError):
                brick.output_specs(*map(Spec.of, smaller))
                yield smaller


def _describe(brick: Brick) -> dict[str, Any]:
    fields = {
        name: _encode(value) for name, value in vars(brick).items() if name not in ("assertions", "budget")
    }
    return {"module": type(brick).__module__, "brick": type(brick).__qualname__, "fields": fields}


def _rebuild(described: dict[str, Any], path: Path) -> Brick:
    kinds = [each for each in known_bricks() if each.__qualname__ == described["brick"]]
    if not kinds:
        raise FileFormatError(
            f"{path} is about {described['brick']} from the module {described['module']}, which is not "
            "imported. Name that module with --import"
        )
    brick = object.__new__(max(kinds, key=lambda each: each.__module__ == described["module"]))
    vars(brick).update({name: _decode(value, path) for name, value in described["fields"].items()})
    getattr(brick, "__post_init__", lambda: None)()
    return brick


def _encode(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple | list):
        return list(map(_encode, value))
    if isinstance(value, np.generic):
        return _encode(value.item())
    if isinstance(value, Brick):
        return _describe(value)
    if isinstance(value, DType):
        return {"dtype": value.name}
    if isinstance(value, slice):
        return {"slice": _encode((value.start, value.stop, value.step))}
    if value is ...:
        return {"ellipsis": None}
    raise FileFormatError(f"a parameter of the type {type(value).__name__} cannot be stored")


def _decode(value: Any, path: Path) -> Any:
    if isinstance(value, list):
        return tuple(_decode(each, path) for each in value)
    if not isinstance(value, dict):
        return value
    if "brick" in value:
        return _rebuild(value, path)
    return (
        DType.of(value["dtype"]) if "dtype" in value else slice(*value["slice"]) if "slice" in value else ...
    )
