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
    is_single = found.ids.shape[1] == 1
    has_tokens = bool(columns.of_kind("token"))
    for column in columns.of_kind("repeats", *(["load"] if is_single and not has_tokens else [])):
        for row, cell in enumerate(labels[column]):
            if number(cell) not in (None, 1):
                cause = f"{columns.names[column]!r} is {cell}, so this is a table of totals"
                raise _refuse(found, row, cause)
    figures = columns.of_kind("unknown")
    if is_single and figures and not has_tokens and _counts_up(found.ids[:, 0], in_cycles=True):
        cause = f"it lists each expert in turn, with its {columns.names[figures[0]]!r}"
        raise _refuse(found, 0, cause)


def _refuse_routes(found: Recording, columns: Columns, labels: Labels) -> None:
    """A row for each choice of each token."""
    if found.ids.shape[1] != 1:
        return
    for column in columns.of_kind("slot"):
        if len(set(labels[column])) > 1:
            raise _refuse(found, 0, f"it has a row for each {columns.names[column]!r} of a token")
    if not (naming := columns.of_kind("token") or columns.of_kind("index")):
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
    if len(names) > 1 and all(are_ids):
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
    """A column that numbers the rows, in a table that does not name its ids."""
    ids = found.ids
    for column in range(ids.shape[1] if ids.shape[1] > 1 else 0):
        if not _counts_up(index := ids[:, column]):
            continue
        others = np.delete(ids, column, 1)
        if (others == index[:, None]).any() or index[-1] > others.max():
            cause = (
                f"column {column + 1} counts from {index[0]:g} to {index[-1]:g}, like an index; "
                "add a header such as token,expert_0,expert_1"
            )
            raise FileError(found.path, None, cause)


def check_table(found: Recording, columns: Columns, labels: Labels) -> None:
    _refuse_totals(found, columns, labels)
    _refuse_routes(found, columns, labels)
    _refuse_transposed(found, columns, labels)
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
