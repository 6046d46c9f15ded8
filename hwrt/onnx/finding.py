"""Find a model's file and its external data: on disk, in a cache, or on the Hugging Face hub."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from onnx import ModelProto, TensorProto

from hwrt import Config, ModelError
from hwrt.hub.cache import Snapshot, own_cache, shared_cache
from hwrt.hub.names import ModelName
from hwrt.hub.onnx_files import candidates, choose, files_in, is_onnx_file, usual_names
from hwrt.hub.repository import Repository, ask, copying, downloading
from hwrt.onnx.external import parts_below
from hwrt.onnx.request import Request
from hwrt.onnx.wire import ModelFile

Read = Callable[[Path], ModelFile]


def find(request: Request, config: Config, read: Read, copies: bool = False) -> tuple[Path, ModelFile]:
    """Return a model's path and what `read` makes of it, after any download.

    A copy that is on disk stays at its commit, so a model never changes unasked. With `copies`, one in the
    user's Hugging Face cache is copied into hwrt's.
    """
    source = request.source
    assert not isinstance(source, memoryview)
    if isinstance(source, str) and (name := _hub_name(source)):
        repository = Repository(name.repository, request.revision, own_cache(config), request.progress)
        return _from_hub(source, name, repository, config, read, copies)
    path = Path(os.path.expanduser(source))
    if source and os.path.isdir(path):
        path /= choose(str(path), files_in(path))
    elif isinstance(source, str) and not (source and (os.path.lexists(path) or is_onnx_file(source))):
        named = f", a model of the config ({', '.join(config.models)})" if config.models else ""
        raise ModelError(
            f"{source!r:.300} is not a file, a folder{named} or a hub name such as 'owner/model'"
        )
    if request.revision is not None and os.path.exists(path):
        raise ModelError(f"{source} is on disk, so it has no revision {request.revision!r}")
    return path, read(path)


def _hub_name(source: str) -> ModelName | None:
    """Parse a hub name. What looks like a mistyped path is none, so that the hub is not asked about it."""
    name = ModelName.parse(source, "onnx")
    if name is None or "/" not in name.repository or os.path.lexists(source):
        return None
    if is_onnx_file(source) and not (name.file and not os.path.isdir(name.repository)):
        return None
    return name


def _from_hub(
    source: str, name: ModelName, repository: Repository, config: Config, read: Read, copies: bool
) -> tuple[Path, ModelFile]:
    ours, partial = repository.cache, None
    for snapshot, file in _cached(name, repository):
        model = read(snapshot.folder / file)
        data = _data_files(file, model.proto)
        if missing := [each for each in data if not snapshot.holds(each)]:
            partial = partial or (snapshot, missing[0])
            continue
        if copies and snapshot.cache != ours:
            with copying(snapshot, ours, _reference(repository, snapshot)) as target:
                for each in (*data, file):
                    target.take(each, snapshot)
                if snapshot.listing is not None:
                    target.note_listing(snapshot.listing)
            return target.folder / file, read(target.folder / file)
        return snapshot.folder / file, model
    with downloading(source, config, partial):
        snapshot, file = _choose_on_hub(name, repository)
        repository.fetch(snapshot, file, repository.progress)
        model = read(snapshot.folder / file)
        for each in _data_files(file, model.proto):
            if not (snapshot.holds(each) or ask(name.repository, each, snapshot.commit)):
                raise ModelError(f"{name.repository} has no {each!a:.300}, the external data of {file}")
            repository.fetch(snapshot, each, repository.progress)
        snapshot.add_reference(_reference(repository, snapshot))
    return snapshot.folder / file, model


def _cached(name: ModelName, repository: Repository) -> Iterator[tuple[Snapshot, str]]:
    """Yield the copies of the file that a name means, without asking the hub."""
    for cache in (repository.cache, shared_cache()):
        snapshots = []
        with suppress(OSError):  # A cache that cannot be read has nothing to offer.
            snapshots = Snapshot.all_at(cache, name.repository, repository.revision)
        for snapshot in snapshots:
            if name.file:
                files = [name.file]
            elif snapshot.listing is not None:
                files = candidates(snapshot.listing, name.tag)
            else:  # The files that it lacks may match as well, unless the name leaves no doubt.
                files = [
                    file
                    for file in candidates(snapshot.files(), name.tag)
                    if file in usual_names(name.tag) or PurePosixPath(file).stem == name.tag
                ]
            if len(files) == 1 and snapshot.holds(files[0]):
                yield snapshot, files[0]


def _choose_on_hub(name: ModelName, repository: Repository) -> tuple[Snapshot, str]:
    if name.file and (found := ask(name.repository, name.file, repository.revision)):
        return repository.snapshot(found.commit_hash), name.file
    snapshot, listed = repository.list_files()
    files = [each for each in listed if parts_below(each)]
    file = choose(name.repository, files, name.tag, name.file)
    snapshot.note_listing(files)  # With it, the name finds the same file offline.
    return snapshot, file


def _reference(repository: Repository, snapshot: Snapshot) -> str:
    """Return the branch that is to mean a new copy, or else its commit.

    The main branch stays where it is, since a language model of the same repository may depend on that.
    """
    if repository.revision is None and Snapshot.at(repository.cache, repository.repository, None):
        return snapshot.commit
    return repository.revision or "main"


def _data_files(file: str, model: ModelProto) -> list[str]:
    """Return the repository's files that hold a model's external data.

    Those that lead out of its folder are left out, and the parser refuses them.
    """
    tensors = (each for body in (model.graph, *model.functions) for each in _tensors(body))
    locations = {
        entry.value
        for tensor in tensors
        if tensor.data_location == TensorProto.EXTERNAL
        for entry in tensor.external_data
        if entry.key == "location" and isinstance(entry.value, str)
    }
    folder = PurePosixPath(file).parent
    return sorted({str(folder.joinpath(*parts)) for parts in map(parts_below, locations) if parts})


def _tensors(body: Any) -> Iterator[TensorProto]:
    """Yield the tensors of a graph or a function, and of the graphs in it."""
    yield from getattr(body, "initializer", ())
    sparse = list(getattr(body, "sparse_initializer", ()))
    for attribute in (each for node in body.node for each in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        elif attribute.HasField("g"):
            yield from _tensors(attribute.g)
        elif attribute.HasField("sparse_tensor"):
            sparse.append(attribute.sparse_tensor)
    yield from (part for each in sparse for part in (each.values, each.indices))
