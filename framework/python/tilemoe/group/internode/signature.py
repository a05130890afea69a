"""What ranks compare before a call sends any row, under the names that one node gives it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from tilemoe import _native
from tilemoe.definitions import DEFINITIONS
from tilemoe.errors import MismatchError, RankTimeoutError

_VARIANTS = ["a handle", "no handle", "push", "pull"]
_VARIANTS += [f"{way} by {rows}" for way in ("push", "pull") for rows in ("rank", "expert")]
# A value travels as its place here, counted back from -1, or else as the number that it is.
_WORDS = (None, "close", "them", *_VARIANTS, *DEFINITIONS, *_native.DTYPES)

_NAMES = {
    "op": "the op",
    "variant": "the variant",
    "experts": "num_experts",
    "topk": "top-k",
    "id_dtype": "the dtype of topk_ids",
    "weights": "topk_weights",
    "scales": "scales a row",
    "scale_dtype": "the dtype of scales",
    "dispatch": "the handle's dispatch",
}


class CallSignature(NamedTuple):
    op: str
    variant: str | None = None
    dtype: torch.dtype | None = None
    hidden: int = 0
    experts: int = 0
    topk: int = 0
    id_dtype: torch.dtype | None = None
    weights: str | None = None  # "them", if there are any.
    scales: int = 0
    scale_dtype: torch.dtype | None = None
    blocks: int = 0
    invariant: int = 0
    dispatch: int | None = None

    def encode(self) -> list[int]:
        return [value if type(value) is int else -1 - _WORDS.index(value) for value in self]


def compare(by_rank: Sequence[Sequence[int]], rank: int) -> None:
    """Takes every rank's encoded signature."""
    for field, codes in zip(CallSignature._fields, zip(*by_rank, strict=True), strict=True):
        values = [code if code >= 0 else _WORDS[-1 - code] for code in codes]
        if "close" in values:
            raise RankTimeoutError(f"rank {values.index('close')} has closed the group")
        for peer, theirs in enumerate(values):
            if theirs != values[rank]:
                raise MismatchError(
                    f"ranks disagree on {_NAMES.get(field, field)}: "
                    f"rank {rank} has {_spell(values[rank])}, rank {peer} has {_spell(theirs)}"
                )


def _spell(value: object) -> str:
    return "none" if value is None else str(value).removeprefix("torch.")
