"""Routing to drive the exchange with: recorded in a file, or made from a seed."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tilemoe._files import FileError, brief
from tilemoe.errors import InvalidArgumentError
from tilemoe.routing import formats, layers, lookalikes
from tilemoe.routing.recording import MAX_EXPERTS, MAX_TOPK, Recording, Wanted

__all__ = ["MAX_EXPERTS", "MAX_TOPK", "Routing", "generate", "load"]


@dataclass(frozen=True)
class Routing:
    topk_ids: torch.Tensor  # int32 [T, K]; -1 is unrouted.
    topk_weights: torch.Tensor  # float32 [T, K]
    num_experts: int
    skipped_records: int = 0  # Of a JSON Lines file: those without topk_ids.
    notes: tuple[str, ...] = ()  # What reading a file left out or assumed.
    layer: int | None = None  # The one that was read, of a file that names its layers.


def generate(tokens: int, experts: int, topk: int, *, skew: float, seed: int) -> Routing:
    """Distinct experts for each token. Their popularity is log-normal with deviation `skew`."""
    if not 1 <= topk <= experts:
        raise InvalidArgumentError(f"top-k is {topk}, outside 1 to the {experts} experts")
    generator = torch.Generator().manual_seed(seed)
    empty = functools.partial(torch.empty, dtype=torch.float32, device="cpu")
    popularity = skew * empty(experts).normal_(generator=generator)
    gumbel = -empty(tokens, experts).exponential_(generator=generator).log()
    logits, ids = (popularity + gumbel).topk(topk)
    return Routing(ids.int(), logits.softmax(1), experts)


def load(path: Path | str, num_experts: int | None = None, layer: int | None = None) -> Routing:
    """Reads safetensors, .npy, .npz, CSV, TSV or JSON Lines, as docs/cli.md describes them.

    Of a file that holds several layers, `layer` chooses one.
    """
    path = Path(path)
    found = layers.choose(formats.read(path, Wanted(num_experts, layer)), layer)
    ids, weights = found.ids, found.weights
    if ids.ndim != 2 or not 1 <= ids.shape[1] <= MAX_TOPK or ids.dtype.kind not in "iuf":
        cause = f"topk_ids is {list(ids.shape)}, not integers [tokens, top-k of 1 to {MAX_TOPK}]"
        raise FileError(path, found.lines[0] if found.lines else None, cause)
    if weights is None:
        weights = np.full(ids.shape, 1 / ids.shape[1], np.float32)
    if weights.shape != ids.shape or weights.dtype.kind not in "iuf":
        cause = f"topk_weights is {list(weights.shape)}, not numbers {list(ids.shape)} like the ids"
        raise FileError(path, None, cause)
    if num_experts is None and found.num_experts is not None:
        num_experts = _declared_experts(found)

    def refuse_any(bad: Any, values: Any, cause: str) -> None:
        if bad.any():
            token, k = np.unravel_index(bad.argmax(), bad.shape)
            raise found.error(int(token), cause.format(f"{values[token, k]:.15g}"))

    limit = num_experts or MAX_EXPERTS
    if ids.dtype.kind == "f":
        refuse_any(ids != np.floor(ids), ids, "has expert {}, which is not an integer")
    refuse_any((ids < -1) | (ids >= limit), ids, f"has expert {{}}, outside -1 to {limit - 1}")
    with np.errstate(over="ignore"):
        narrowed = weights.astype(np.float32, order="C")
    refuse_any(~np.isfinite(narrowed), weights, "has weight {}, but topk_weights must be finite")

    ids = ids.astype(np.int32, order="C")
    lookalikes.check_ids(found, ids)
    experts = num_experts or int(ids.max(initial=0)) + 1
    tensors = torch.from_numpy(ids), torch.from_numpy(narrowed)
    return Routing(*tensors, experts, found.skipped_records, tuple(found.notes), found.layer)


def _declared_experts(found: Recording) -> int:
    declared = np.squeeze(found.num_experts)
    try:
        if declared.ndim == 0 and float(declared) in range(1, MAX_EXPERTS + 1):
            return int(float(declared))
    except ValueError:
        pass
    cause = f"num_experts is {brief(declared.tolist())}, not a number from 1 to {MAX_EXPERTS}"
    raise FileError(found.path, None, cause)
