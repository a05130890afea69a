"""What a reader finds in a file, before its values are checked."""

import difflib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilemoe._files import FileError

IDS, WEIGHTS, EXPERTS = "topk_ids", "topk_weights", "num_experts"

# Those of dispatch. They are checked here too, where the line is known.
MAX_EXPERTS, MAX_TOPK = 8192, 32


@dataclass
class Recording:
    path: Path
    ids: Any  # NumPy arrays, of any dtype and shape.
    weights: Any = None
    num_experts: Any = None
    lines: Sequence[int] | None = None  # Of each token, in a text file.
    skipped_records: int = 0
    notes: list[str] = field(default_factory=list)  # What was left out or assumed.
    layers: Sequence[str] | None = None  # Of each row, if a text file names them.
    layer: int | None = None  # The one that was chosen, of a file that names its layers.

    def error(self, token: int, cause: str) -> FileError:
        line = None if self.lines is None else self.lines[token]
        return FileError(self.path, line, f"token {token} {cause}")


@dataclass(frozen=True)
class Wanted:
    """What the caller has said of the file."""

    num_experts: int | None
    layer: int | None

    def check_row(self, token: int, ids: Sequence[float]) -> None:
        """Refuses an id past the limit at its row, however much of the file is left."""
        limit = self.num_experts or MAX_EXPERTS
        if (largest := max(ids)) >= max(limit, MAX_EXPERTS):
            raise ValueError(f"token {token} has expert {largest:.15g}, outside -1 to {limit - 1}")


def too_wide(ids: int) -> str:
    return f"it has {ids} ids, over the limit of {MAX_TOPK} for top-k; give each token its own row"


def misspelling(keys: Collection[str], wanted: Collection[str]) -> str | None:
    """The cause for a message, if a key that is missing looks like one that is there."""
    others = {key[:100].lower().strip(): key for key in keys if key not in wanted}
    for name in wanted:
        if name not in keys and (close := difflib.get_close_matches(name, others, 1, 0.85)):
            return f"unknown key {others[close[0]]!r}; did you mean {name!r}?"
    return None
