"""Routing in .npy, .npz and safetensors files."""

import io
import json
import math
import tokenize
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.torch

from tilemoe._files import MIB, FileError, brief
from tilemoe.routing.recording import EXPERTS, IDS, WEIGHTS, Recording, misspelling

MAX_BYTES = 256 * MIB  # Of a file, and of each array once decompressed.


def _check_names(path: Path, names: Collection[str]) -> list[str]:
    """Gives a note if some are left out."""
    if cause := misspelling(names, (IDS, WEIGHTS, EXPERTS)):
        raise FileError(path, None, cause)
    if IDS not in names:
        raise FileError(path, None, f"has no tensor {IDS}, only {brief(sorted(names))}")
    others = sorted(set(names) - {IDS, WEIGHTS, EXPERTS})
    return [f"ignored the tensors {brief(others)}"] if others else []


def _array(path: Path, name: str, file: IO[bytes]) -> Any:
    """The header is checked first, so that a small file cannot ask for a large allocation."""
    npy = np.lib.format
    try:
        first = npy.read_magic(file) == (1, 0)
        header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        shape, fortran_order, dtype = header(file)
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        raise FileError(path, None, f"{name} has no valid NumPy header: {error}") from None
    if dtype.kind not in "iuf" or min(shape, default=0) < 0:
        raise FileError(path, None, f"{name} is {dtype} {list(shape)}, not an array of numbers")
    if math.prod(max(size, 1) for size in shape) * dtype.itemsize > MAX_BYTES:
        cause = f"{name} is {dtype} {list(shape)}, over the limit of {MAX_BYTES // MIB} MiB"
        raise FileError(path, None, cause)
    size = math.prod(shape) * dtype.itemsize
    if len(data := file.read(size)) < size:
        cause = (
            f"is truncated: {name} is {dtype} {list(shape)}, but has {len(data)} of {size} bytes"
        )
        raise FileError(path, None, cause)
    if file.read(1):
        cause = f"has more data after {name}, {dtype} {list(shape)}; save all tokens as one array"
        raise FileError(path, None, cause)
    return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran_order else "C")


def read_npy(path: Path, data: bytes) -> Recording:
    return Recording(path, _array(path, IDS, io.BytesIO(data)))


def read_npz(path: Path, data: bytes) -> Recording:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = {name.removesuffix(".npy"): name for name in archive.namelist()}
            if "xl/workbook.xml" in members:
                raise FileError(path, None, "is a spreadsheet; save it as CSV")
            if set(members) in ({"arr_0"}, {"arr_0", "arr_1"}):  # Saved without names.
                members = dict(zip((IDS, WEIGHTS), sorted(members.values()), strict=False))
            notes = _check_names(path, members)
            ids, weights, experts = [
                _array(path, name, archive.open(members[name])) if name in members else None
                for name in (IDS, WEIGHTS, EXPERTS)
            ]
    except FileError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise FileError(path, None, f"is a truncated or damaged archive: {error}") from None
    return Recording(path, ids, weights, experts, notes=notes)


def read_safetensors(path: Path, data: bytes) -> Recording:
    try:
        tensors = safetensors.torch.load(data)
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise FileError(path, None, f"cannot be read as safetensors: {error}") from None
    notes = _check_names(path, tensors)
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])

    def array(name: str) -> Any:
        if (tensor := tensors.get(name)) is None:
            return None
        return (tensor.double() if tensor.is_floating_point() else tensor).numpy()

    declared = (header.get("__metadata__") or {}).get(EXPERTS, array(EXPERTS))
    return Recording(path, array(IDS), array(WEIGHTS), declared, notes=notes)
