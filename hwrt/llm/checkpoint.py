"""A folder of safetensors files, read a few rows at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from hwrt import Array, ModelError, Spec
from hwrt.llm.files import read_json, require_content

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"

_DTYPES = {"F64": "float32", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_CHUNK_VALUES = 1 << 20


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    shape: tuple[int, ...]
    format: str

    @property
    def spec(self) -> Spec:
        if self.format not in _DTYPES:
            raise ModelError(
                f"{self.path}: {self.name} is stored as {self.format}, which hwrt does not implement"
            )
        return Spec(self.shape, _DTYPES[self.format])

    def chunks(self) -> list[range]:
        step = max(1, _CHUNK_VALUES * self.shape[0] // self.spec.size)
        return [range(start, min(start + step, self.shape[0])) for start in range(0, self.shape[0], step)]

    def read(self, rows: range) -> Array:
        # The file is opened for each chunk, because pages that stay mapped count as the process's memory.
        with _opened(self.path) as file:
            return np.asarray(file.get_slice(self.name)[rows.start : rows.stop])

    def equals(self, other: "StoredTensor") -> bool:
        return self.shape == other.shape and all(
            np.array_equal(self.read(r), other.read(r)) for r in self.chunks()
        )


def shard_names(folder: Path) -> list[str]:
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX).exists():
        return [SINGLE_FILE]
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelError(f"{folder / INDEX} has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise ModelError(
                f"{folder / INDEX} names {name!r}, which is not a file in the model's own folder"
            )
    return sorted(set(weight_map.values()))


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    names = shard_names(folder)
    if names == [SINGLE_FILE] and not (folder / SINGLE_FILE).exists():
        raise ModelError(
            f"{folder} has neither {SINGLE_FILE} nor {INDEX}. hwrt reads only safetensors weights."
        )
    tensors = {}
    for path in (folder / name for name in names):
        require_content(path)
        with _opened(path) as file:
            for name in file.keys():  # noqa: SIM118 (it is no dict)
                piece = file.get_slice(name)
                tensors[name] = StoredTensor(name, path, tuple(piece.get_shape()), piece.get_dtype())
    return tensors


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "np") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise ModelError(
            f"{path} is damaged or was cut short ({error}). Delete it and fetch it again."
        ) from None
