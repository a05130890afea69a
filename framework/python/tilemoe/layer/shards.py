"""The tensors of a Hugging Face checkpoint: one safetensors file, or shards and their index."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from tilemoe._files import MIB, FileError, brief, read_text
from tilemoe.layer.sources import Folder, as_source

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_MAX_JSON_BYTES = 256 * MIB


def read_mapping(path: Path) -> dict[str, Any]:
    text = read_text(path, _MAX_JSON_BYTES)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise FileError(path, getattr(error, "lineno", None), f"is not JSON: {cause}") from None
    if not isinstance(content, dict):
        raise FileError(path, None, f"must be a mapping, but is {brief(content)}")
    return content


class Shards:
    """A file is opened only once a tensor in it is asked for, so the others need not be there."""

    def __init__(self, folder: Path | Folder) -> None:
        self._source = source = as_source(folder)
        self.folder = source.path
        self._open: dict[str, Any] = {}
        self._read: set[str] = set()
        if source.has(_WHOLE):
            self._files = dict.fromkeys(self._file(_WHOLE).keys(), _WHOLE)
        elif source.has(_INDEX):
            files = read_mapping(index := source.fetch(_INDEX)).get("weight_map")
            if not isinstance(files, dict) or not all(isinstance(f, str) for f in files.values()):
                raise FileError(index, None, "has no weight_map from tensors to files")
            self._files = files
        else:
            raise FileError(self.folder, None, f"has neither {_WHOLE} nor {_INDEX}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def has_any(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._files)

    def unread(self, prefix: str) -> list[str]:
        """The tensors under `prefix` that have not been read, also those that the index omits."""
        names = set(self._files).union(*(file.keys() for file in self._open.values()))
        return sorted(name for name in names - self._read if name.startswith(prefix))

    def was_read(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._read)

    def is_empty(self, name: str) -> bool:
        if name not in self:
            return False
        file = self._file(self._files[name], name)
        return name in set(file.keys()) and 0 in self.shape(name)

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self:
            raise FileError(self.folder, None, f"has no tensor {name}")
        try:
            return tuple(self._file(self._files[name], name).get_slice(name).get_shape())
        except SafetensorError as error:
            path = self.folder / self._files[name]
            raise FileError(path, None, f"{name} cannot be read: {error}") from None

    def read(self, name: str, shape: tuple[int, ...], index: int | None = None) -> torch.Tensor:
        """The tensor, which must have that shape; or only one `index` of its first dimension."""
        found, path = self.shape(name), self.folder / self._files[name]
        if found != shape:
            cause = f"{name} is {list(found)}, but config.json makes it {list(shape)}"
            raise FileError(path, None, cause)
        try:
            stored = self._file(self._files[name]).get_slice(name)
            with torch.device("cpu"):  # safetensors would make it on the default device.
                tensor: torch.Tensor = stored[...] if index is None else stored[index]
        except SafetensorError as error:
            raise FileError(path, None, f"{name} cannot be read: {error}") from None
        self._read.add(name)
        return tensor

    def _file(self, file: str, wanted: str = "the tensors") -> Any:
        if file not in self._open:
            path = self._source.fetch(file)
            if not path.is_file():
                raise FileError(path, None, f"is missing, and should hold {wanted}")
            try:
                self._open[file] = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise FileError(path, None, f"cannot be read as safetensors: {error}") from None
        return self._open[file]
