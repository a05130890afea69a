"""What a reader finds in a file, before its values are checked."""

import difflib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilemoe._files import FileError

IDS, WEIGHTS, EXPERTS = "topk_ids", "topk_weights", "num_experts"


@dataclass
class Recording:
    path: Path
    ids: Any  # NumPy arrays, of any dtype and shape.
    weights: Any = None
    num_experts: Any = None
    lines: Sequence[int] | None = None  # Of each token, in a text file.
    skipped_records: int = 0
    notes: list[str] = field(default_factory=list)  # What was left out or assumed.

    def error(self, token: int, cause: str) -> FileError:
        line = None if self.lines is None else self.lines[token]
        return FileError(self.path, line, f"token {token} {cause}")


def misspelling(keys: Collection[str], wanted: Collection[str]) -> str | None:
    """The cause for a message, if a key that is missing looks like one that is there."""
    others = {key[:100].lower().strip(): key for key in keys if key not in wanted}
    for name in wanted:
        if name not in keys and (close := difflib.get_close_matches(name, others, 1, 0.85)):
            return f"unknown key {others[close[0]]!r}; did you mean {name!r}?"
    return None
