"""A table's rows as `csv` splits them, and where among them the tokens begin."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tilemoe.routing.columns import kind_of

MAX_LINE_CHARACTERS = 1 << 20  # A row may also hold a token's 32,768 hidden values.

# The separator, the title and the header are looked for in this corner of the table.
SAMPLE_LINES, _SAMPLE_CELLS, _SAMPLE_CHARACTERS = 100, 256, 1 << 13

# Python also takes nan and 1_000. A comma within a cell is a decimal one.
_NUMBER = re.compile(r"[-+\u2212]?(\d+([.,]\d+|\.)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]$|N/A$|#{3,}$)")  # But not a spreadsheet's error.


class Row(NamedTuple):
    line: int
    cells: list[str]  # Without the empty ones at its end.
    is_comment: bool

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def number(text: str) -> float | None:
    if not _NUMBER.fullmatch(text):
        return None
    return float(text.replace(",", ".").replace("\u2212", "-"))


def items(cell: str) -> list[str]:
    """A cell may hold a whole list, as pandas writes one."""
    is_tuple = cell.startswith("(") and cell.endswith(")") and "," in cell  # (1) can mean -1.
    if is_tuple or (cell.startswith("[") and cell.endswith("]")):
        return cell[1:-1].replace(",", " ").split() or [cell]
    return [cell]


def _numeric_cells(row: Row) -> list[list[str]]:
    cells = (items(cell)[:_SAMPLE_CELLS] for cell in row.cells[:_SAMPLE_CELLS])
    return [cell for cell in cells if all(map(_NUMBER.fullmatch, cell))]


def count_numbers(row: Row) -> int:
    """A list of numbers counts as one."""
    return len(_numeric_cells(row))


def _split(texts: Iterable[str], separator: str) -> Iterator[Row]:
    texts = (text.replace("\ufeff", "") for text in texts)  # Files may have been joined.
    if separator == " ":
        texts = (text.replace("\t", " ").strip() for text in texts)
    reader = csv.reader((text + "\n" for text in texts), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for raw in reader:
            cells = list(map(str.strip, raw))
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(line, cells, bool(_COMMENT.match(cells[0])))
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(line, f"{error}; is a quote left open?") from None


def split(texts: list[str]) -> Iterator[Row]:
    """The rows that are not blank, by the separator that yields most numbers.

    `csv.Sniffer` cannot choose it: a title, a single column or a decimal comma misleads it.
    """
    top = itertools.islice(filter(str.strip, texts), SAMPLE_LINES)
    sample = [text[:_SAMPLE_CHARACTERS] for text in top]

    def score(separator: str) -> int:
        try:
            return sum(
                len(cell) for row in _split(sample, separator) for cell in _numeric_cells(row)
            )
        except csv.Error:
            return 0

    scores = {separator: score(separator) for separator in "\t;|,"}
    best = max(scores, key=scores.__getitem__)
    in_use = 2 * sum(best in text for text in sample) >= len(sample) and scores[best]
    return _split(texts, best if in_use or scores[best] >= score(" ") else " ")


def _is_names(row: Row) -> bool:
    """Words; or the name of an index and then 0, 1, 2, as pandas writes them."""
    index, *others = row.cells[:_SAMPLE_CELLS]
    counting = [[str(first + i) for i in range(len(others))] for first in (0, 1)]
    is_index = kind_of(index) not in ("id", "weight", "unknown")
    is_numbered = others in counting and is_index and bool(others[1:] or not index)
    return is_numbered or not count_numbers(row)


def _heads(row: Row, below: Row) -> bool:
    """Whether it is a header, not a title: it is as wide as the data, or its names are known."""
    names = row.cells[:_SAMPLE_CELLS]
    known = sum(kind_of(name) != "unknown" for name in names if name)
    return (len(row.cells) == len(below.cells) or 2 * known > max(len(names), 2)) and _is_names(row)


def find_start(rows: Iterator[Row]) -> tuple[list[Row], Row | None, Iterator[Row]]:
    """The title's rows, the header, and the rows from the first token's on."""
    above: list[Row] = []
    row = next(rows, None)
    while row and len(above) < SAMPLE_LINES:
        after, numbers = next(rows, None), count_numbers(row)
        rest = itertools.chain([after] if after else [], rows)
        candidates = [other for other in above if not other.is_comment][-1:] + above[-1:]
        header = next((other for other in candidates if _heads(other, row)), None)
        is_named = header and any(kind_of(name) == "id" for name in header.cells[1:])
        # A header may have numbers for names, and must not be taken for a token.
        if not is_named and after and after.cells[0] and numbers and _heads(row, after):
            return above, row, rest
        filled = sum(map(bool, row.cells[:_SAMPLE_CELLS]))
        as_wide_as_data = after and len(after.cells) == len(row.cells) and count_numbers(after)
        if numbers and not row.is_comment and (2 * numbers > filled or as_wide_as_data or is_named):
            title = [other for other in above if other is not header]
            if header and header.cells[0] == "#" and len(header.cells) > len(row.cells):
                header = header._replace(cells=header.cells[1:])  # As numpy.savetxt writes it.
            return title, header, itertools.chain([row], rest)
        above.append(row)
        row = after
    return above, None, iter(())
