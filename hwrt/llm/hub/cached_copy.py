"""Tell, without asking the hub, whether a cached copy of a model is complete."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hwrt.hub.cache import Snapshot
from hwrt.llm.adapters.config import ADAPTER_CONFIG
from hwrt.llm.checkpoints.checkpoint import CONFIG, is_index
from hwrt.llm.hub.model_files import Collect, Source
from hwrt.llm.text.tokenizer_files import SETTINGS_FILES


class _Incomplete(Exception):
    """Ends the examination at the first file that is missing."""


class CachedCopy(Source):
    """A snapshot, examined as it lies. Nothing is written.

    A cache seldom says for every file whether the commit has it: libraries ask for different files, and they
    note no absences behind a mirror. Such a file counts as missing if models of this kind usually have it.
    """

    def __init__(self, snapshot: Snapshot, ours: Path, collect: Collect) -> None:
        """`ours` is hwrt's own cache, which has the hub's answers about copies in other caches too.

        `collect` asks for the files of a model, or for those of an adapter.
        """
        self.snapshot = snapshot
        self._records: Sequence[Snapshot] = (snapshot, Snapshot(ours, snapshot.repository, snapshot.commit))
        # Every download notes whether there is an adapter. A copy in hwrt's cache without that note was made
        # from a copy that was accepted, or by a release that noted nothing, and got its weights last.
        self.is_vouched_for = snapshot.cache == ours and snapshot.exists_on_hub(ADAPTER_CONFIG) is None
        self.files: dict[str, None] = {}
        """The model's files that it holds, in order, with the weights last."""
        self.absent: set[str] = set()
        """The files that the commit is known not to have."""
        self.assumed_absent: set[str] = set()
        self.missing: str | None = None
        """The first file that it needs and does not hold."""
        self.folder: Path | None = None
        """Where the model is, if the copy is complete."""
        with suppress(_Incomplete):
            self.folder = collect(self)

    def exists(self, file: str, expected: bool = False) -> bool:
        answers = (record.exists_on_hub(file) for record in self._records)
        known = next((answer for answer in answers if answer is not None), None)
        if known is False:
            self.absent.add(file)
            return False
        is_weights = file.endswith(".safetensors") or is_index(file)
        if self.is_vouched_for and not (
            self.snapshot.holds(file) or is_weights or file.endswith(ADAPTER_CONFIG)
        ):
            found = bool(known and expected) or (expected and file.rpartition("/")[2] == CONFIG)
        else:
            found = bool(known or expected)
        if not found:
            self.assumed_absent.add(file)
        return found

    def fetch(self, file: str) -> None:
        if not self.snapshot.holds(file):
            self.missing = file
            raise _Incomplete
        self.files[file] = None

    def check_settings(self) -> None:
        """Loading checks a copy that is already on disk."""

    def check_small_files(self) -> None:
        """Loading checks a copy that is already on disk."""

    def records_absences(self, prefix: str) -> bool:
        return any(self.snapshot.is_marked_absent(prefix + name) for name in SETTINGS_FILES)
