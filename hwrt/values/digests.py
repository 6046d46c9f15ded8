"""Quick fingerprints of files. They tell accidents apart, and are no defence against a forger."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from xxhash import xxh3_128

_BLOCK_BYTES = 1 << 20
_SAMPLES, _SAMPLE_BYTES = 128, 128 << 10


def digest_of_samples(paths: Sequence[Path]) -> str:
    """Hash evenly spaced pieces of the files, about 16 MiB in all. Small files are hashed whole."""
    digest, pieces = xxh3_128(), max(_SAMPLES // max(len(paths), 1), 2)
    for path in paths:
        with path.open("rb", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            for offset in range(0, size, max(size // pieces, _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
            digest.update(size.to_bytes(8))
    return digest.hexdigest()


def digest_of_files(paths: Iterable[Path]) -> str:
    """Hash the files' contents in this order. Their paths and times do not count."""
    digest, block = xxh3_128(), memoryview(bytearray(_BLOCK_BYTES))
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while count := file.readinto(block):
                digest.update(block[:count])
            digest.update(file.tell().to_bytes(8))
    return digest.hexdigest()
