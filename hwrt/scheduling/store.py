"""Times and limits on disk, in one SQLite file that any number of processes share.

Each row belongs to a fingerprint of a device, its machine and the versions that it ran with. Rows with
another fingerprint are left alone, so machines can share a folder.
"""

import json
import logging
import sqlite3
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TypeVar

from pydantic import NonNegativeFloat, PositiveInt, TypeAdapter, ValidationError

from hwrt.hardware.limits import Limits
from hwrt.scheduling.history import Learned, Rows
from hwrt.values.cache import warn_unwritable

logger = logging.getLogger("hwrt")

T = TypeVar("T")

FORMAT = 1
FILE_NAME = "timings.sqlite"
MAX_ROWS = 20_000
MAX_LIMITS = 256
LIMITS_LAST_S = 7 * 86400
"""Limits are measured again after this long, in case the machine was busy when they were taken."""

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS timings (
    device TEXT, kind TEXT, run_us REAL, overhead_us REAL, samples INTEGER, updated REAL,
    PRIMARY KEY (device, kind));
CREATE TABLE IF NOT EXISTS limits (device TEXT PRIMARY KEY, figures TEXT, updated REAL);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class _NewerFormatError(Exception):
    pass


class Store:
    """The file of timings and limits.

    Its calls block, and none raises: without the file, all is learned again.
    """

    def __init__(self, cache_dir: Path, fingerprints: Mapping[str, str]) -> None:
        self.path, self._fingerprints = cache_dir / FILE_NAME, fingerprints
        self._is_usable = True

    def load(self) -> tuple[Rows, dict[str, Limits]]:
        return (self._using("rw", self._read) if self.path.is_file() else None) or ({}, {})

    def save(self, rows: Rows, limits: Mapping[str, Limits]) -> None:
        self._using("rwc", lambda database: self._write(database, rows, limits))

    def _read(self, database: sqlite3.Connection) -> tuple[Rows, dict[str, Limits]]:
        rows: dict[str, dict[str, Learned]] = {}
        limits: dict[str, Limits] = {}
        if not _format_of(database):
            return rows, limits
        shape = TypeAdapter(list[tuple[str, NonNegativeFloat, NonNegativeFloat | None, PositiveInt]])
        for device_id, fingerprint in self._fingerprints.items():
            query = (
                f"SELECT kind, run_us, overhead_us, samples FROM timings WHERE device = ? LIMIT {MAX_ROWS}"
            )
            for kind, *figures in shape.validate_python(database.execute(query, [fingerprint]).fetchall()):
                rows.setdefault(kind, {})[device_id] = Learned(*figures)  # type: ignore[arg-type]
            query = "SELECT figures FROM limits WHERE device = ? AND updated > ?"
            for (text,) in database.execute(query, [fingerprint, time.time() - LIMITS_LAST_S]):
                limits[device_id] = TypeAdapter(Limits).validate_json(text)
        return rows, limits

    def _write(self, database: sqlite3.Connection, rows: Rows, limits: Mapping[str, Limits]) -> None:
        if not _format_of(database):
            database.executescript(_SCHEMA)
        now, known = time.time(), self._fingerprints
        with database:
            database.executemany(
                "REPLACE INTO timings VALUES (?, ?, ?, ?, ?, ?)",
                [
                    (known[device_id], kind, *learned[:3], now)
                    for kind, devices in rows.items()
                    for device_id, learned in devices.items()
                    if device_id in known
                ],
            )
            database.executemany(
                "REPLACE INTO limits VALUES (?, ?, ?)",
                [(known[device_id], json.dumps(asdict(each)), now) for device_id, each in limits.items()],
            )
            for table, most in (("timings", MAX_ROWS), ("limits", MAX_LIMITS)):
                oldest = f"SELECT rowid FROM {table} ORDER BY updated DESC LIMIT -1 OFFSET {most}"
                database.execute(f"DELETE FROM {table} WHERE rowid IN ({oldest})")

    def _using(self, mode: str, use: Callable[[sqlite3.Connection], T]) -> T | None:
        if not self._is_usable:
            return None
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            address = f"{self.path.absolute().as_uri()}?mode={mode}"
            with closing(sqlite3.connect(address, timeout=2, uri=True)) as database:
                return use(database)
        except _NewerFormatError as error:
            self._is_usable = False
            logger.warning("%s is left alone, and times are learned again: %s", self.path, error)
        except (OSError, sqlite3.OperationalError) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_ERROR:  # It lacks our tables.
                self._set_aside(error)
            elif getattr(error, "sqlite_errorcode", None) != sqlite3.SQLITE_BUSY:
                self._is_usable = False
                warn_unwritable(self.path.parent, getattr(error, "strerror", None) or str(error))
        except (sqlite3.DatabaseError, ValidationError) as error:
            self._set_aside(error)
        return None

    def _set_aside(self, error: Exception) -> None:
        cause = str(error).splitlines()[0]
        logger.warning("%s is damaged or cut short (%s), so times are learned again", self.path, cause)
        with suppress(OSError):
            self.path.replace(self.path.with_suffix(".damaged"))


def _format_of(database: sqlite3.Connection) -> int:
    version: int = database.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT:
        raise _NewerFormatError(f"it has format {version}, and this hwrt reads up to {FORMAT}")
    return version
