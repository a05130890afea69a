"""Where a checkpoint's files are: in a folder, or on the Hugging Face hub."""

import os
import re
from pathlib import Path

from tilemoe._files import FileError
from tilemoe.errors import InvalidArgumentError

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def has(self, file: str) -> bool:
        return (self.path / file).exists()

    def fetch(self, file: str) -> Path:
        return self.path / file


class Hub(Folder):
    """A file is downloaded when it is first needed, to huggingface_hub's cache and with its
    progress bar. All come from the commit that config.json came from."""

    def __init__(self, name: str, revision: str | None) -> None:
        super().__init__(Path(name))
        self._name, self._revision = name, revision
        self._revision = self.fetch("config.json").parent.name

    def has(self, file: str) -> bool:
        return self._download(file, needed=False) is not None

    def fetch(self, file: str) -> Path:
        return self._download(file, needed=True) or self.path / file

    def _download(self, file: str, *, needed: bool) -> Path | None:
        import huggingface_hub  # It is slow to import.

        try:
            return Path(huggingface_hub.hf_hub_download(self._name, file, revision=self._revision))
        except Exception as error:  # Its own classes, its HTTP library's and the system's.
            if not needed and isinstance(error, huggingface_hub.errors.EntryNotFoundError):
                return None
            # It tells of any failure as one of the connection, a 403 too.
            why = " ".join(str(error.__cause__ or error).split())
            cause = f"is no folder, and the hub gave no {file}: {why}"
            raise FileError(self.path, None, cause) from error


def as_source(folder: Path | Folder) -> Folder:
    return folder if isinstance(folder, Folder) else Folder(folder)


def source_of(name: str | os.PathLike[str], revision: str | None = None) -> Folder:
    """Text of the form owner/model is a name on the hub, unless there is such a folder."""
    if not isinstance(name, str | os.PathLike):
        raise InvalidArgumentError(
            f"layer: folder is a {type(name).__name__}, but must be a path or a name on the hub"
        )
    if isinstance(name, str) and _HUB_NAME.fullmatch(name) and not Path(name).exists():
        return Hub(name, revision)
    if revision is not None:
        raise InvalidArgumentError(f"layer: revision is {revision!r}, but {name} is not on the hub")
    return Folder(Path(os.path.expanduser(name)))
