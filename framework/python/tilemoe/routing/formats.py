"""Reads recorded routing. The format is told from the content, whatever the file is called."""

from pathlib import Path

from tilemoe._files import MIB, FileError, decode, read_bytes
from tilemoe.routing import arrays, records, table
from tilemoe.routing.recording import Recording, Wanted

MAX_TEXT_BYTES = 64 * MIB


def read(path: Path, wanted: Wanted) -> Recording:
    suffix = path.suffix.lower()
    is_text = suffix in (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json")
    data = read_bytes(path, MAX_TEXT_BYTES if is_text else arrays.MAX_BYTES)
    if not data:
        raise FileError(path, None, "is empty")
    if data.startswith(b"PK\3\4"):
        return arrays.read_npz(path, data)
    if data.startswith(b"\x93NUMPY") or suffix in (".npy", ".npz"):
        return arrays.read_npy(path, data)
    # A safetensors file starts with the length of its JSON header, in 64 bits.
    if data[4:9] == b"\0\0\0\0{" or suffix == ".safetensors":
        return arrays.read_safetensors(path, data)

    if len(data) > MAX_TEXT_BYTES:
        raise FileError(path, None, f"is over the limit of {MAX_TEXT_BYTES // MIB} MiB for text")
    lines = decode(path, data).split("\n")
    if suffix in (".jsonl", ".ndjson") or any(s.lstrip().startswith("{") for s in lines[:20]):
        return records.read(path, lines, wanted)
    return table.read(path, lines, wanted)
