"""Write to the terminal. Results go to stdout, and everything else to stderr."""

import json
import logging
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def inert(text: str) -> str:
    """The text with its control characters spelled out, so that a terminal shows them and obeys none."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r\n", "\n"))


def show(text: str, end: str = "\n") -> None:
    encoding = sys.stdout.encoding
    print(inert(text).encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)


def note(text: str) -> None:
    print(inert(text), file=sys.stderr, flush=True)


def show_json(value: Any) -> None:
    print(json.dumps(value))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(inert(cell)) for cell in row))
    Console().print(table)


class TerminalFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return inert(f"{record.levelname.lower()}: {super().format(record)}")
