"""Refuses data that has the shape of routing, but is not the experts of a token in each row."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tilemoe._files import FileError
from tilemoe.routing.columns import Columns, find_rivals, kind_of
from tilemoe.routing.recording import Recording
from tilemoe.routing.rows import number

Labels = Mapping[int, list[str]]  # The cells of a table's other columns.

_ADVICE = "give each token one row, with the ids of its experts side by side"
_FEWEST_ROWS = 4  # Fewer could follow a pattern by chance.
_MOST_BY_HAND = 8  # In so few rows, the first choices may well have been typed as 0, 1, 2, …


def _refuse(found: Recording, row: int, cause: str) -> FileError:
    return FileError(found.path, found.lines[row] if found.lines else None, f"{cause}; {_ADVICE}")


def _counts_up(values: Any, *, in_cycles: bool = False) -> bool:
    """Whether they read 0, 1, 2, … or 1, 2, 3, …"""
    if len(values) < _FEWEST_ROWS or values[0] not in (0, 1):
        return False
    period = max(values.max() - values[0] + 1, 2) if in_cycles else len(values)
    return bool((values == values[0] + np.arange(len(values)) % period).all())


def _refuse_totals(found: Recording, columns: Columns, labels: Labels) -> None:
    """A row for each expert, or for each choice of experts, with how often it was made."""
    first = found.ids[:, 0]
    are_distinct = len(np.unique(first)) == len(first)
    by_expert = found.ids.shape[1] == 1 and not columns.of_kind("token")
    for column in columns.of_kind("repeats", *(["load", "unknown"] if by_expert else [])):
        values = np.array([number(cell) for cell in labels.get(column, ())], float)
        name, kind = columns.names[column], columns.kinds[column]
        if np.isnan(values).all() or (column < min(columns.ids) and _counts_up(values)):
            continue
        is_constant = (values == values[0]).all()
        if kind == "unknown":
            is_ranking = (
                are_distinct and len(first) >= _FEWEST_ROWS and (np.diff(values) <= 0).all()
            )
            if not is_constant and (is_ranking or _counts_up(first, in_cycles=True)):
                raise _refuse(found, 0, f"it lists each expert in turn, with its {name!r}")
        elif kind == "repeats" or not is_constant or are_distinct:
            for row in np.flatnonzero((values != 1) & ~np.isnan(values))[:1]:
                cause = f"{name!r} is {labels[column][row]}, so this is a table of totals"
                raise _refuse(found, row, cause)


def _refuse_routes(found: Recording, columns: Columns, labels: Labels) -> None:
    """A row for each choice of each token."""
    if found.ids.shape[1] != 1:
        return
    for column in columns.of_kind("slot", "choice"):
        if len(set(labels[column])) > 1:
            raise _refuse(found, 0, f"it has a row for each {columns.names[column]!r} of a token")
    naming = columns.of_kind("token") or columns.of_kind("index")
    if not any(any(labels[column]) for column in naming):
        return
    within = columns.of_kind("layer", "batch")
    tokens = list(zip(*(labels[column] for column in naming + within), strict=True))
    routes = [(token, id) for token, id in zip(tokens, found.ids[:, 0], strict=True) if id >= 0]
    # The id of a word recurs too, but then often with the same expert.
    if 3 * len(set(tokens)) <= 2 * len(tokens) and len(set(routes)) == len(routes):
        firsts: dict[tuple[str, ...], int] = {}
        row = next(row for row, token in enumerate(tokens) if firsts.setdefault(token, row) != row)
        raise _refuse(found, row, f"token {tokens[row][0]} has a row for each of its experts")


def _refuse_transposed(found: Recording, columns: Columns, labels: Labels) -> None:
    names = labels.get(0, [])
    are_ids = (number(name) is None and kind_of(name) in ("id", "weight") for name in names)
    if len(names) == len(set(names)) > 1 and 0 not in columns.of_kind("layer") and all(are_ids):
        raise _refuse(found, 0, f"its rows are named like ids, as {names[0]!r}: it is transposed")


def _refuse_rivals(found: Recording, columns: Columns) -> None:
    has_unnamed_weights = found.weights is not None and not columns.weights
    names = [columns.names[column] for column in columns.ids]
    if not has_unnamed_weights and (rivals := find_rivals(names)):
        cause = (
            f"the columns {rivals[0]!r} and {rivals[1]!r} could both hold ids, but not as two "
            "choices of a token; rename or remove the one that holds something else"
        )
        raise FileError(found.path, None, cause)


def _refuse_index(found: Recording) -> None:
    """A column that numbers the rows or their tokens, in a table that does not name its ids."""
    ids = found.ids
    for column in range(ids.shape[1] if ids.shape[1] > 1 else 0):
        index, is_long = ids[:, column], len(ids) > _MOST_BY_HAND
        may_be_routes = is_long and column == 0 and ids.shape[1] == 2  # A token, and one expert.
        if not _counts_up(index[np.diff(index, prepend=np.nan) != 0] if may_be_routes else index):
            continue
        others = np.delete(ids, column, 1)
        is_round_robin = len(np.unique(np.diff(others, axis=0))) <= 2
        stands_out = index[-1] > others.max() or not is_round_robin
        is_margin = column == 0 and is_long and stands_out
        if is_margin or (others == index[:, None]).any() or index[-1] > 2 * others.max() + 1:
            cause = (
                f"column {column + 1} counts from {index[0]:g} to {index[-1]:g}, like an index; "
                "add a header such as token,expert_0,expert_1"
            )
            raise FileError(found.path, None, cause)


def _refuse_gap(found: Recording, columns: Columns, labels: Labels) -> None:
    """A first row of `,1` is either pandas' header, or a token whose first id is missing."""
    if list(columns.names) == ["", "1"]:
        index = np.array([number(cell) for cell in labels[0]], float)
        if (np.diff(index) <= 0).any():
            raise FileError(found.path, None, "column 1 of the first row is empty")


def check_table(found: Recording, columns: Columns, labels: Labels) -> None:
    _refuse_totals(found, columns, labels)
    _refuse_routes(found, columns, labels)
    _refuse_transposed(found, columns, labels)
    _refuse_gap(found, columns, labels)
    if not columns.are_ids_named:
        _refuse_index(found)
    if columns.names:
        _refuse_rivals(found, columns)
    else:
        for what, numbers in (("row", found.ids[0]), ("column", found.ids[:, 0])):
            if numbers[0] == 0 and _counts_up(numbers):
                found.notes.append(f"took the first {what} for ids, though it counts 0, 1, 2, …")


def check_ids(found: Recording, ids: Any) -> None:
    """Rows that differ and repeat values, yet all have one sum, hold counts or flags."""
    fewest = 2 if ids.max(initial=0) == 1 else _FEWEST_ROWS
    if ids.shape[1] < 3 or len(ids) < fewest or ids.min() < 0 or (ids == ids[0]).all():
        return
    if (ids.sum(1) == ids[0].sum()).all() and (np.diff(np.sort(ids)) == 0).any():
        cause = f"every row adds up to {ids[0].sum()}, so it holds a count or flag for each expert"
        raise _refuse(found, 0, cause)
