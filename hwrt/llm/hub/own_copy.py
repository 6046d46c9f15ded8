"""Copy a model or an adapter from the user's Hugging Face cache, which an image does not have."""

from pathlib import Path

from hwrt.hub.cache import Snapshot
from hwrt.hub.repository import copying
from hwrt.llm.checkpoints.checkpoint import INDEX, SINGLE_FILE
from hwrt.llm.gguf.shards import part_names
from hwrt.llm.hub.cached_copy import CachedCopy
from hwrt.llm.hub.download import Downloader


def copy_to_own_cache(path: Path, downloader: Downloader) -> Path:
    """Return where a folder or a GGUF file that was found in some cache is in the downloader's."""
    ours = downloader.cache
    if path.is_relative_to(ours):
        return path
    theirs = Snapshot.containing(path)
    relative = path.relative_to(theirs.folder)
    if path.is_dir():
        copy = CachedCopy(theirs, ours, downloader.collect)
        files, absent = list(copy.files), copy.absent
    else:
        files = part_names(relative.as_posix())
        has_none = theirs.exists_on_hub(SINGLE_FILE) is False and not theirs.exists_on_hub(INDEX)
        absent = {SINGLE_FILE, INDEX} if has_none else set()
    with copying(theirs, ours, downloader.revision) as target:
        for file in absent:
            target.mark_absent(file)
        for file in files:
            target.take(file, theirs)
    return target.folder / relative
