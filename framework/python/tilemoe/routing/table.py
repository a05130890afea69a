"""Routing in CSV and TSV: a row for each token, perhaps under a header and a title."""

import csv
import itertools
import re
from pathlib import Path
from typing import Any

import numpy as np

from tilemoe._files import FileError, brief
from tilemoe.routing import layers, lookalikes, rows
from tilemoe.routing.columns import MAX_ID_COLUMNS, Columns, by_names, layer_of
from tilemoe.routing.recording import MAX_TOPK, Recording, Wanted, too_wide
from tilemoe.routing.rows import MAX_LINE_CHARACTERS, SAMPLE_LINES, Row


def _values(row: Row, columns: list[int]) -> list[float]:
    values = []
    for column in columns:
        for item in rows.items(row.cell(column)):
            if (value := rows.number(item)) is None:
                what = f"is {brief(item)}, not a number" if item else "is empty"
                raise ValueError(f"column {column + 1} {what}")
            values.append(value)
    return values


def _halves_are_ids_and_weights(table: Any, first: Row) -> bool:
    topk, odd = divmod(table.shape[1], 2)
    if odd:
        return False
    right = table[:, topk:]
    # Weights of 1.0 beside ids that have no point.
    pointed = [bool(re.search("[.,]", cell)) for cell in first.cells if cell]
    spelt_so = pointed == [False] * topk + [True] * topk and ((right >= 0) & (right <= 1)).all()
    return bool(spelt_so or (right != right.round()).mean() > 0.5)


def _choose_columns(
    path: Path, header: Row | None, first: Row, layer: int | None
) -> tuple[Columns, int | None]:
    """Also gives the layer that was chosen, if the columns are named by layer."""
    if header is None:
        margin = next(i for i, cell in enumerate(first.cells) if cell)
        if len(first.cells) - margin > MAX_ID_COLUMNS:
            raise FileError(path, first.line, too_wide(len(first.cells) - margin))
        return Columns(list(range(margin, len(first.cells)))), None
    owners = [layer_of(name) for name in header.cells]
    held = {owner for owner in owners if owner is not None}
    layer = layers.pick(path, held, layer) if held else None
    names = [
        n if owner in (None, layer) else "" for n, owner in zip(header.cells, owners, strict=True)
    ]
    try:
        return by_names(names), layer
    except ValueError as error:
        raise FileError(path, header.line, str(error)) from None


class _Table:
    """Takes the tokens' rows one by one, and refuses a bad one at once."""

    def __init__(self, path: Path, header: Row | None, first: Row, wanted: Wanted) -> None:
        self.path, self.header, self.first, self.wanted = path, header, first, wanted
        self.top = header or first
        self.columns, self.layer = _choose_columns(path, header, first, wanted.layer)
        self.margin = 0 if header else self.columns.ids[0]
        self.last_used = max(self.columns.ids + self.columns.weights)
        self.ids: list[list[float]] = []
        self.weights: list[list[float]] = []
        self.lines: list[int] = []
        self.labels: dict[int, list[str]] = {column: [] for column in self.columns.labels()}

    def add(self, row: Row, *, is_last: bool) -> None:
        width, columns = len(self.top.cells), self.columns
        if not self.last_used < len(row.cells) <= width:
            cause = f"it has {len(row.cells)} columns, but line {self.top.line} has {width}"
            is_cut = is_last and len(row.cells) < width
            raise ValueError(cause + "; is the file truncated?" * is_cut)
        if any(row.cells[: self.margin]):
            raise ValueError(
                f"it starts before column {self.margin + 1}, unlike line {self.first.line}"
            )
        ids, weights = _values(row, columns.ids), _values(row, columns.weights)
        self.ids.append(ids)
        self.weights.append(weights)
        self.lines.append(row.line)
        if len(ids) != len(self.ids[0]):
            raise ValueError(
                f"it has {len(ids)} ids, but line {self.first.line} has {len(self.ids[0])}"
            )
        if columns.weights and len(weights) != len(ids):
            raise ValueError(f"it has {len(weights)} weights for {len(ids)} ids")
        if len(ids) > MAX_TOPK and not self._may_end_in_weights():
            raise ValueError(too_wide(len(ids)))
        self.wanted.check_row(len(self.ids) - 1, ids)
        for column, cells in self.labels.items():
            cells.append(row.cell(column))

    def _may_end_in_weights(self) -> bool:
        if self.columns.weights or len(self.ids[0]) > MAX_ID_COLUMNS:
            return False
        return len(self.ids) != SAMPLE_LINES or _halves_are_ids_and_weights(
            np.array(self.ids), self.first
        )

    def recording(self, title: list[Row]) -> Recording:
        columns = self.columns
        weights = np.array(self.weights) if columns.weights else None
        found = Recording(
            self.path, np.array(self.ids), weights, None, self.lines, layer=self.layer
        )
        if layer_columns := columns.of_kind("layer"):
            found.layers = self.labels[layer_columns[0]]
        if any(rows.count_numbers(row) for row in title if not row.is_comment):
            found.notes.append(f"took what is above line {self.top.line} for a title")
        if ignored := columns.ignored():
            found.notes.append(f"ignored the columns {', '.join(ignored)}")
        if self.header and not columns.are_ids_named:
            names = ", ".join(columns.names[column] for column in columns.ids)
            found.notes.append(f"took the columns {names} for ids")
        if not columns.weights and _halves_are_ids_and_weights(found.ids, self.first):
            found.ids, found.weights = np.hsplit(found.ids, 2)
            found.notes.append(f"took the last {found.ids.shape[1]} columns for weights")
        lookalikes.check_table(found, columns, self.labels)
        return found


def _read(path: Path, texts: list[str], wanted: Wanted) -> Recording:
    title, header, body = rows.find_start(rows.split(texts))
    if (first := next(body, None)) is None:
        raise FileError(path, None, "has no row of numbers near its top")
    table = _Table(path, header, first, wanted)
    for row in itertools.chain([first], body):
        if row.is_comment or (header and row.cells == header.cells):  # Files were joined.
            continue
        try:
            table.add(row, is_last=row.line == len(texts))
        except ValueError as error:
            raise FileError(path, row.line, str(error)) from None
    if not table.lines:
        raise FileError(path, None, "has no row of numbers near its top")
    return table.recording(title)


def read(path: Path, texts: list[str], wanted: Wanted) -> Recording:
    if len(longest := max(texts, key=len)) > MAX_LINE_CHARACTERS:
        cause = (
            f"it has {len(longest)} characters, over the limit of {MAX_LINE_CHARACTERS}; "
            f"give each token its own row, with at most {MAX_TOPK} ids"
        )
        raise FileError(path, texts.index(longest) + 1, cause)
    try:
        return _read(path, texts, wanted)
    except csv.Error as error:
        raise FileError(path, *error.args) from None
