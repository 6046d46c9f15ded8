"""The warning that all users of `cache_dir` share."""

import logging
from pathlib import Path

logger = logging.getLogger("hwrt")

_warned: set[Path] = set()


def warn_unwritable(cache_dir: Path, cause: str) -> None:
    """Warn that a cache folder cannot be written. This warns once for each folder."""
    if cache_dir not in _warned:
        _warned.add(cache_dir)
        logger.warning(
            "the cache %s cannot be written (%s), so each process measures, compiles and packs afresh",
            cache_dir,
            cause,
        )
