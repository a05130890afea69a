"""Routing in JSON Lines: a record for each token, or for each batch of tokens."""

import functools
import itertools
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from tilemoe._files import MAX_DEPTH, TOO_DEEP, FileError, brief
from tilemoe.routing.columns import LAYER, letters
from tilemoe.routing.recording import (
    IDS,
    MAX_TOPK,
    WEIGHTS,
    Recording,
    Wanted,
    misspelling,
    too_wide,
)


@functools.lru_cache(256)
def _misspelling(keys: tuple[str, ...]) -> str | None:
    return misspelling(keys, (IDS, WEIGHTS))


@functools.lru_cache(256)
def _layer_key(keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if LAYER.fullmatch(letters(key))), None)


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        for name in (IDS, WEIGHTS):
            if sum(key == name for key, _ in pairs) > 1:
                raise ValueError(f"{name} is given twice")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_mapping)


def _parse(text: str, *, is_last: bool) -> Any:
    if text.count("[") + text.count("{") > MAX_DEPTH:
        tokens = re.finditer(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[][{}]', text)
        steps = ((found[0] in "[{") - (found[0] in "]}") for found in tokens)
        if any(depth > MAX_DEPTH for depth in itertools.accumulate(steps)):
            raise ValueError(TOO_DEEP)
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        if error.pos < len(text) and not error.msg.startswith("Unterminated"):
            raise ValueError(f"not JSON: {error.msg} (column {error.colno})") from None
        hint = "is the file truncated?" if is_last else "each record must be on one line"
        raise ValueError(f"the record ends early; {hint}") from None


def _rows(record: dict[str, Any], name: str) -> list[list[float]]:
    value = record[name]
    is_batch = isinstance(value, list) and all(isinstance(row, list) for row in value)
    rows = value if is_batch else [value]
    for row in rows:
        if name == IDS and isinstance(row, list) and len(row) > MAX_TOPK:
            raise ValueError(too_wide(len(row)))
        if not isinstance(row, list) or not row or any(type(v) not in (int, float) for v in row):
            raise ValueError(f"{name} is {brief(row)}, not a list of numbers")
    return [[float(number) for number in row] for row in rows]


def read(path: Path, texts: list[str], wanted: Wanted) -> Recording:
    ids: list[list[float]] = []
    weights: list[list[float]] = []
    lines: list[int] = []
    layers: list[str] = []
    skipped, keys, started = 0, set(), False
    numbered = [(line, text.strip()) for line, text in enumerate(texts, 1) if text.strip()]
    for line, text in numbered:
        started = started or text.startswith(("{", "[")) or IDS in text
        if not started or text.startswith(("#", "//")):  # A title, or a comment.
            continue
        try:
            record = _parse(text, is_last=line == numbered[-1][0])
            if isinstance(record, dict) and (cause := _misspelling(tuple(record))):
                raise ValueError(cause)
            if not isinstance(record, dict) or IDS not in record:
                skipped += 1
                keys |= set(record) if isinstance(record, dict) else set()
                continue
            rows = _rows(record, IDS)
            weighted = record.get(WEIGHTS) is not None
            if ids and rows and weighted != bool(weights):
                has, other = ("has", "none") if weighted else ("lacks", "them")
                raise ValueError(f"it {has} {WEIGHTS}, but line {lines[0]} has {other}")
            if weighted:
                own = _rows(record, WEIGHTS)
                if list(map(len, own)) != list(map(len, rows)):
                    sizes = f"{sum(map(len, own))} weights for {sum(map(len, rows))} ids"
                    raise ValueError(f"{WEIGHTS} is not shaped like {IDS}: it has {sizes}")
                weights += own
            for token, row in enumerate(rows, len(ids)):
                wanted.check_row(token, row)
            ids += rows
            layer = record.get(_layer_key(tuple(record)))
            layers += ["" if layer is None else str(layer)] * len(rows)
            lines += [line] * len(rows)
            if ragged := [len(row) for row in rows if len(row) != len(ids[0])]:
                raise ValueError(f"it has {ragged[0]} ids, but line {lines[0]} has {len(ids[0])}")
        except (ValueError, OverflowError) as error:
            raise FileError(path, line, str(error)) from None
    if not ids:
        found = f"; the keys are {brief(sorted(keys))}" if keys else ""
        raise FileError(path, None, f"no record has a token in {IDS}{found}")
    notes = [f"skipped {skipped} record{'s' * (skipped > 1)} without {IDS}"] if skipped else []
    weight_array = np.array(weights) if weights else None
    return Recording(path, np.array(ids), weight_array, None, lines, skipped, notes, layers)
