"""Routing in CSV and TSV: a row for each token, perhaps under a header and a title."""

import csv
import difflib
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilemoe._files import FileError, brief
from tilemoe.routing.recording import Recording

_SEPARATORS = "\t;|,"  # Or else spaces.
_SAMPLE_LINES = 100  # The separator, the title and the header are looked for in these.

# Python also takes nan and 1_000. A comma within a cell is a decimal one.
_NUMBER = re.compile(r"[-+\u2212]?(\d+([.,]\d+|\.)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)

_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]$|N/A$|#{3,}$)")  # But not a spreadsheet's error.

# What a column holds, by its name in lower case and without punctuation. The first match decides.
_KINDS = {
    "other": re.compile(
        r"(unnamed\d*|id|idx|index|no|row|line|pos|position|topk|k|num.*"
        r"|(tok|token|layer|batch|step|req|request|seq|sample)(id|idx|index|no)?)?"
    ),
    "weight": re.compile(r".*(weight|prob|score|gate).*|[wp]\d+"),
    "id": re.compile(r".*(expert|topk).*|(e|k|ids?|top|choice|slot|route)?\d+|ids"),
}


class _Row(NamedTuple):
    line: int
    cells: list[str]  # Without the empty ones at its end.
    is_comment: bool


def _split(texts: Iterable[str], separator: str) -> Iterator[_Row]:
    """The rows that are not blank."""
    if separator == " ":
        texts = (text.replace("\t", " ").strip() for text in texts)
    reader = csv.reader((text + "\n" for text in texts), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for raw in reader:
            cells = [cell.strip().strip("\ufeff") for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield _Row(line, cells, bool(_COMMENT.match(cells[0])))
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(line, f"{error}; is a quote left open?") from None


def _items(cell: str) -> list[str]:
    """A cell may hold a whole list, as pandas writes one."""
    is_tuple = cell.startswith("(") and cell.endswith(")") and "," in cell  # (1) can mean -1.
    if is_tuple or (cell.startswith("[") and cell.endswith("]")):
        return cell[1:-1].replace(",", " ").split() or [cell]
    return [cell]


def _numbers(row: _Row) -> int:
    """How many of its cells are numbers."""
    return sum(all(map(_NUMBER.fullmatch, _items(cell))) for cell in row.cells)


def _separator(texts: list[str]) -> str:
    """The one that yields most numbers."""
    sample = list(itertools.islice(filter(str.strip, texts), _SAMPLE_LINES))

    def score(separator: str) -> int:
        try:
            return sum(map(_numbers, _split(sample, separator)))
        except csv.Error:
            return 0

    best = max(_SEPARATORS, key=score)
    in_use = 2 * sum(best in text for text in sample) >= len(sample) and score(best)
    return best if in_use or score(best) >= score(" ") else " "


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name[:100].lower())


def _kind(name: str) -> str:
    matches = (kind for kind, pattern in _KINDS.items() if pattern.fullmatch(_letters(name)))
    return next(matches, "unknown")


def _is_names(row: _Row) -> bool:
    """Words; or the name of an index and then 0, 1, 2, as pandas writes them."""
    index, *others = row.cells
    counting = [[str(first + i) for i in range(len(others))] for first in (0, 1)]
    is_numbered = others in counting and _kind(index) == "other" and (others[1:] or not index)
    return bool(is_numbered) or not _numbers(row)


def _heads(row: _Row, below: _Row) -> bool:
    """Whether it is a header, not a title: it is as wide as the data, or its names are known."""
    known = sum(_kind(cell) != "unknown" for cell in row.cells if cell)
    fits = len(row.cells) == len(below.cells) or 2 * known > max(len(row.cells), 2)
    return fits and _is_names(row)


def _find_start(rows: list[_Row]) -> tuple[_Row | None, int]:
    """The header, and the index of the first token's row."""
    for index, (row, after) in enumerate(itertools.zip_longest(rows, rows[1:])):
        above = [other for other in rows[:index] if not other.is_comment][-1:] + rows[:index][-1:]
        header = next((other for other in above if _heads(other, row)), None)
        is_named = header and any(_kind(name) == "id" for name in header.cells[1:])
        # A header may have numbers for names, and must not be taken for a token.
        if not is_named and after and after.cells[0] and _numbers(row) and _heads(row, after):
            return row, index + 1
        if row.is_comment:
            continue
        filled = sum(map(bool, row.cells))
        as_wide_as_data = after and len(after.cells) == len(row.cells) and _numbers(after)
        if _numbers(row) and (2 * _numbers(row) > filled or as_wide_as_data or is_named):
            if header and header.cells[0] == "#" and len(header.cells) > len(row.cells):
                header = header._replace(cells=header.cells[1:])  # As numpy.savetxt writes it.
            return header, index
    return None, len(rows)


@dataclass
class _Columns:
    ids: list[int]
    weights: list[int]
    ignored: list[str]


def _choose_columns(path: Path, header: _Row | None, first: _Row) -> _Columns:
    if header is None:
        margin = next(i for i, cell in enumerate(first.cells) if cell)
        return _Columns(list(range(margin, len(first.cells))), [], [])
    kinds = [_kind(name) for name in header.cells]
    known = {
        _letters(n): n
        for n, kind in zip(header.cells, kinds, strict=True)
        if kind in ("id", "weight")
    }
    if "id" not in kinds:
        fallback = "unknown" if "unknown" in kinds or len(kinds) > 1 else "other"
        kinds = ["id" if kind == fallback else kind for kind in kinds]
    if "id" not in kinds:
        cause = f"no column of {brief(header.cells)} holds ids; name those expert_0, expert_1, …"
        raise FileError(path, header.line, cause)
    for name, kind in zip(header.cells, kinds, strict=True):
        models = [*known, "topkids", "topkweights", "weight", "expert"]
        if kind == "unknown" and (
            close := difflib.get_close_matches(_letters(name), models, 1, 0.7)
        ):
            like = known.get(close[0], close[0])
            cause = f"unknown column {name!r}; did you mean one like {like!r}?"
            raise FileError(path, header.line, cause)

    def columns(wanted: str) -> list[int]:
        """In the order of the numbers in their names, so that ids and weights pair up."""
        found = [i for i, kind in enumerate(kinds) if kind == wanted]
        return sorted(
            found, key=lambda i: [int(n) for n in re.findall(r"\d{1,9}", header.cells[i])]
        )

    ignored = [
        n for n, kind in zip(header.cells, kinds, strict=True) if n and kind not in ("id", "weight")
    ]
    return _Columns(columns("id"), columns("weight"), ignored)


def _values(row: _Row, columns: list[int]) -> list[float]:
    values = []
    for column in columns:
        for item in _items(row.cells[column] if column < len(row.cells) else ""):
            if not _NUMBER.fullmatch(item):
                what = f"is {brief(item)}, not a number" if item else "is empty"
                raise ValueError(f"column {column + 1} {what}")
            values.append(float(item.replace(",", ".").replace("\u2212", "-")))
    return values


def _halves_are_ids_and_weights(table: Any, first: _Row) -> bool:
    topk, odd = divmod(table.shape[1], 2)
    if odd:
        return False
    right = table[:, topk:]
    # Weights of 1.0 beside ids that have no point.
    pointed = [bool(re.search("[.,]", cell)) for cell in first.cells if cell]
    spelt_so = pointed == [False] * topk + [True] * topk and ((right >= 0) & (right <= 1)).all()
    return bool(spelt_so or (right != right.round()).mean() > 0.5)


def _read(path: Path, texts: list[str]) -> Recording:
    rows = _split(texts, _separator(texts))
    sample = list(itertools.islice(rows, _SAMPLE_LINES))
    header, start = _find_start(sample)
    if start == len(sample):
        raise FileError(path, None, "has no row of numbers near its top")
    first = sample[start]
    columns = _choose_columns(path, header, first)
    top = header or first
    width, margin = len(top.cells), 0 if header else columns.ids[0]
    last_used = max(columns.ids + columns.weights)

    ids: list[list[float]] = []
    weights: list[list[float]] = []
    lines: list[int] = []
    for row in itertools.chain(sample[start:], rows):
        if row.is_comment or (header and row.cells == header.cells):  # Files were joined.
            continue
        try:
            if not last_used < len(row.cells) <= width:
                cause = f"it has {len(row.cells)} columns, but line {top.line} has {width}"
                is_cut = row.line == len(texts) and len(row.cells) < width
                raise ValueError(cause + "; is the file truncated?" * is_cut)
            if any(row.cells[:margin]):
                raise ValueError(f"it starts before column {margin + 1}, unlike line {first.line}")
            ids.append(_values(row, columns.ids))
            weights.append(_values(row, columns.weights))
            if len(ids[-1]) != len(ids[0]):
                raise ValueError(
                    f"it has {len(ids[-1])} ids, but line {first.line} has {len(ids[0])}"
                )
            if columns.weights and len(weights[-1]) != len(ids[0]):
                raise ValueError(f"it has {len(weights[-1])} weights for {len(ids[0])} ids")
        except ValueError as error:
            raise FileError(path, row.line, str(error)) from None
        lines.append(row.line)

    found = Recording(
        path, np.array(ids), np.array(weights) if columns.weights else None, None, lines
    )
    if start and any(
        _numbers(row) for row in sample[:start] if row is not header and not row.is_comment
    ):
        found.notes.append(f"took what is above line {top.line} for a title")
    if columns.ignored:
        found.notes.append(f"ignored the columns {', '.join(columns.ignored)}")
    if not columns.weights and _halves_are_ids_and_weights(found.ids, first):
        found.ids, found.weights = np.hsplit(found.ids, 2)
        found.notes.append(f"took the last {found.ids.shape[1]} columns for weights")
    if header is None:
        for what, numbers in (("row", found.ids[0]), ("column", found.ids[:, 0])):
            if len(numbers) > 3 and (numbers == np.arange(len(numbers))).all():
                found.notes.append(f"took the first {what} for ids, though it counts 0, 1, 2, …")
    return found


def read(path: Path, texts: list[str]) -> Recording:
    try:
        return _read(path, texts)
    except csv.Error as error:
        raise FileError(path, *error.args) from None
