"""What ranks compare before a call sends any row. The fields are those of a kernel's signature."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilemoe import _native
from tilemoe.definitions import DEFINITIONS

# In the library's numbering. No op has the first, so it says that a rank is closing.
_OPS = ["close", *(name for name, op in DEFINITIONS.items() if op.is_collective)]
_MATCHED_BY_ZERO = "bound", "layer", "dispatch"
_LAYER_SAMPLES = 4096


class CallSignature(NamedTuple):
    op: str
    variant: int = 0  # 1 with a handle or for push, and 2 more for ll_combine by expert.
    dtype: torch.dtype | None = None
    width: int = 0
    experts: int = 0
    topk: int = 0
    id_type: torch.dtype | None = None
    weights: bool = False
    scales: int = 0
    scale_type: torch.dtype | None = None
    blocks: int = 0
    bound: int = 0
    layer: int = 0  # A digest.
    dispatch: int = 0  # The number of the handle's call, plus 1.
    invariant: bool = False  # Only between nodes does it change what is sent.

    def encode(self) -> list[int]:
        return [_OPS.index(self.op), *map(_encode, self[1:])]


def _encode(value: object) -> int:
    if isinstance(value, torch.dtype):
        return _native.dtype_code(value)
    return -1 if value is None else int(value)  # type: ignore[call-overload]


def digest(layer_id: Tensor | None) -> int:
    """Of evenly spread elements. It is odd, as 0 stands for none."""
    if layer_id is None:
        return 0
    samples = layer_id.flatten()[:: layer_id.numel() // _LAYER_SAMPLES | 1].cpu().contiguous()
    return zlib.crc32(samples[:, None].view(torch.uint8).numpy().tobytes()) >> 1 | 1


def closing(by_rank: Sequence[Sequence[int]]) -> list[int]:
    return [rank for rank, codes in enumerate(by_rank) if codes[0] == _OPS.index("close")]


def first_difference(by_rank: Sequence[Sequence[int]]) -> _native.Fault | None:
    """Between all ranks' encoded signatures. The bound is first: a layer chooses its op by it."""
    fields = zip(CallSignature._fields, zip(*by_rank, strict=True), strict=True)
    for field, values in sorted(fields, key=lambda pair: pair[0] != "bound"):
        stated = [(r, v) for r, v in enumerate(values) if v or field not in _MATCHED_BY_ZERO]
        for peer, value in stated:
            reporter, first = stated[0]
            if value != first:
                sides = {"reporter": reporter, "limit": first, "peer": peer, "value": value}
                return _native.Fault(b"signature", field=field.encode(), **sides)
    return None
