"""Write to the terminal. Results go to stdout, and everything else to stderr."""

import json
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

SHADES = " .:-=+*#%@"
_PIPED_WIDTH = 1000
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def inert(text: str) -> str:
    """Return the text with its control characters escaped, so that a terminal obeys none."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r\n", "\n"))


def show(text: str, end: str = "\n") -> None:
    encoding = sys.stdout.encoding
    print(inert(text).encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)


def note(text: str) -> None:
    print(inert(text), file=sys.stderr, flush=True)


def show_json(value: Any) -> None:
    """Print a value as JSON. NaN and infinity, which JSON lacks, become null."""
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None)))


def plain(text: str, style: str = "") -> Text:
    return Text(inert(text), style)


def table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], figures: int = 0, styles: Iterable[str] = ()
) -> Table:
    """Build a table.

    The last `figures` columns are aligned to the right. `styles` has a colour for each row.
    """
    result = Table(box=None, pad_edge=False)
    for at, heading in enumerate(headings):
        result.add_column(
            plain(heading), overflow="fold", justify="left" if at < len(headings) - figures else "right"
        )
    for row, style in zip_longest(rows, styles):
        result.add_row(*map(plain, row), style=style)
    return result


def show_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], figures: int = 0, styles: Iterable[str] = ()
) -> None:
    show_view(table(headings, rows, figures, styles))


def show_view(view: RenderableType) -> None:
    console = Console(width=None if sys.stdout.isatty() else _PIPED_WIDTH)
    with console.capture() as captured:
        console.print(view)
    lines = "\n".join(map(str.rstrip, captured.get().splitlines()))
    print(lines.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))


def shaded(counts: Iterable[int], most: int) -> str:
    """Return a line of a heat map. Only a count of zero is blank."""
    return "".join(SHADES[-(-count * (len(SHADES) - 1) // max(most, 1))] for count in counts)


def size_text(size: int | None) -> str:
    if size is None:
        return "-"
    shift, unit = (30, "GiB") if size >= 2**30 else (20, "MiB") if size >= 2**20 else (10, "KiB")
    return f"{size / 2**shift:.1f} {unit}"


@contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[], None]]:
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task(title, total=total)
        yield lambda: bar.advance(task)


class TerminalFormatter(logging.Formatter):
    """Formats log records so that a terminal obeys none of their characters."""

    def format(self, record: logging.LogRecord) -> str:
        return inert(f"{record.levelname.lower()}: {super().format(record)}")
