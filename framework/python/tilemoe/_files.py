"""What every reader of a user's file shares: limits, encodings, and errors that name the line."""

import codecs
import difflib
import io
import math
import re
import reprlib
from collections.abc import Iterable
from pathlib import Path

import charset_normalizer

from tilemoe.errors import InvalidArgumentError

MIB = 1 << 20
MAX_DEPTH = 32  # Of lists and mappings, in JSON and YAML.
TOO_DEEP = f"lists and mappings are nested over the limit of {MAX_DEPTH} deep"

# What matters is ASCII, so any code page will do for the rest. In cp850 every byte is printable.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "cp850"]

# What a terminal would obey, or XML and UTF-8 cannot hold.
_NOT_TEXT = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


class FileError(InvalidArgumentError):
    def __init__(self, path: Path, line: int | None, cause: str) -> None:
        super().__init__(f"{path}: {cause}" if line is None else f"{path}, line {line}: {cause}")


def brief(value: object) -> str:
    """A value for a message, however large it is."""
    return reprlib.repr(value)


def legible(text: str) -> str:
    """The text with control characters, lone surrogates and non-characters written as escapes."""
    return _NOT_TEXT.sub(lambda found: ascii(found[0])[1:-1], text)


def suggest(word: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown word."""
    names = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(str(word)[:100].lower(), names, n=1):
        return f"did you mean {names[close[0]]!r}?"
    return f"known are {', '.join(names.values()) or 'none'}"


def read_bytes(path: Path, limit: int) -> bytes:
    """Also reads a pipe, whose size is not known beforehand."""
    try:
        with path.open("rb") as file:
            data = None if path.stat().st_size > limit else file.read(limit + 1)
    except OSError as error:
        raise FileError(path, None, f"cannot be read: {error.strerror}") from None
    if data is None or len(data) > limit:
        raise FileError(path, None, f"is over the limit of {limit // MIB} MiB for such a file")
    return data


def decode(path: Path, data: bytes) -> str:
    """The text without a byte-order mark, and with every line ending as a line feed."""
    # It is given no sample to judge as prose, or a table of digits could count against valid UTF-8.
    matches = charset_normalizer.from_bytes(
        data.removeprefix(codecs.BOM_UTF8),
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=_ENCODINGS,
        preemptive_behaviour=False,
    )
    if "\0" in (text := str(matches.best())):
        raise FileError(path, None, "is not text in UTF-8, or in UTF-16 with a byte-order mark")
    return io.StringIO(text, newline=None).read()


def read_text(path: Path, limit: int) -> str:
    return decode(path, read_bytes(path, limit))


def write_text(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise FileError(path, None, f"cannot be written: {error.strerror}") from None
