"""Quick fingerprints of files. They tell accidents apart, and are no defence against a forger."""

from collections.abc import Iterable
from pathlib import Path

from xxhash import xxh3_128

_BLOCK_BYTES = 1 << 20


def digest_of_files(paths: Iterable[Path]) -> str:
    """Hash the files' contents in this order. Their paths and times do not count."""
    digest, block = xxh3_128(), memoryview(bytearray(_BLOCK_BYTES))
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while count := file.readinto(block):
                digest.update(block[:count])
            digest.update(file.tell().to_bytes(8))
    return digest.hexdigest()
