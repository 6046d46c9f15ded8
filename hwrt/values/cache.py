"""What the users of `cache_dir` share."""

import logging
from pathlib import Path

logger = logging.getLogger("hwrt")

_warned: set[Path] = set()


def warn_unwritable(cache_dir: Path, cause: str) -> None:
    """Once for each folder, whatever was to be kept there."""
    if cache_dir not in _warned:
        _warned.add(cache_dir)
        logger.warning(
            "the cache %s cannot be written (%s), so each process measures, compiles and packs afresh",
            cache_dir,
            cause,
        )
