"""What a peer's grouped GEMMs need around them: sort, permute and quantise, activate, and sum.

Slow glue would flatter us. So each step makes one pass over its rows, skips padding, starts early
under PDL, and never waits for the host. Widths are multiples of 64, and in fp8 of 128.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import triton
from torch import Tensor

from . import glue_kernels as kernels

_GROUP, _CHUNK = 128, kernels.CHUNK.value
_TMA_ROWS = 4  # A column of float32 scales must be a multiple of 16 bytes.

# None for bfloat16. In fp8, whether a row's scales lie together or a group's.
Scales = Literal["by_row", "by_group"] | None


class Operand(NamedTuple):
    values: Tensor
    scales: Tensor | None  # [rows, groups], whatever the strides.


@dataclass(frozen=True)
class Sorted:
    """Routes in rows, by expert. Each expert's rows start at a multiple of the alignment."""

    rows: int  # Enough for any routing.
    places: Tensor  # [tokens, top-k]: each route's row, or -1.
    offsets: Tensor  # [experts + 1]: where each expert's rows start, and where the padding ends.
    ends: Tensor  # [experts]: where each expert's rows end, before the padding.
    labels: Tensor  # [rows]: see `sort`.
    block_experts: Tensor  # With labels by route, the expert of each `alignment` rows.


def _launch(
    kernel: Any, blocks: int, first: Tensor, /, *others: object, pdl: bool = True, **options: Any
) -> None:
    on_nvidia = first.is_cuda and not torch.version.hip
    pdl = pdl and on_nvidia and torch.cuda.get_device_capability(first.device) >= (9, 0)
    kernel[(blocks,)](first, *others, PDL=pdl, **options, **({"launch_pdl": True} if pdl else {}))


def _by_tiles(kernel: Any, rows: int, width: int, tile: int, *arguments: Any, **more: Any) -> None:
    """A block takes as many values as `tile` whole groups have."""
    group = math.gcd(width, _GROUP)
    blocks = triton.cdiv(rows * width, tile * _GROUP)
    _launch(
        kernel, blocks, *arguments, WIDTH=width, GROUP=group, TILE=tile * _GROUP // group, **more
    )


def sort(
    ids: Tensor,
    experts: int,
    alignment: int = 1,
    label: Literal["expert", "route", "token"] | None = None,
    pdl: bool = True,
) -> Sorted:
    """Labels each row with its expert (-1 if it has none), its route (`ids.numel()` in padding),
    or its token (padding is not written). Without `pdl` the next kernel cannot start beside it."""

    def integers(*shape: int) -> Tensor:
        return ids.new_empty(shape, dtype=torch.int32)

    routes = ids.numel()
    blocks = (routes + min(routes, experts) * (alignment - 1)) // alignment
    rows = triton.cdiv(blocks * alignment, _TMA_ROWS) * _TMA_ROWS
    chunks, bins = triton.cdiv(routes, _CHUNK), max(triton.next_power_of_2(experts), 32)
    counts = integers(chunks, bins) if chunks > 1 else None
    if counts is not None:
        _launch(kernels.count, chunks, ids, counts, routes, BINS=bins, num_warps=8)
    places, ends, offsets = integers(*ids.shape), integers(bins), integers(bins + 1)
    labels, block_experts = integers(rows), integers(blocks)
    tensors = ids, counts, integers(chunks, bins), places, ends, offsets, labels, block_experts
    options: dict[str, Any] = {"TOPK": ids.shape[1], "LABEL": label, "BINS": bins, "num_warps": 8}
    _launch(kernels.place, chunks, *tensors, routes, rows, alignment, pdl=pdl, **options)
    return Sorted(rows, places, offsets[: experts + 1], ends[:experts], labels, block_experts)


def _operand(
    like: Tensor, rows: int, width: int, scales: Scales
) -> tuple[Operand, tuple[int, ...]]:
    """An empty one, and the strides of its scales."""
    if scales is None:
        return Operand(like.new_empty(rows, width), None), (0, 0)
    strides = (width // _GROUP, 1) if scales == "by_row" else (1, rows)
    factors = like.new_empty_strided((rows, width // _GROUP), strides, dtype=torch.float32)
    return Operand(like.new_empty(rows, width, dtype=torch.float8_e4m3fn), factors), strides


def permute(x: Tensor, order: Sorted | None, scales: Scales = None) -> Operand:
    """Each route's token in its row. With no order, the tokens are only quantised."""
    tokens, width = x.shape
    out, strides = _operand(x, order.rows if order else tokens, width, scales)
    places, copies = (order.places, order.places.shape[1]) if order else (None, 1)
    _by_tiles(kernels.permute, tokens, width, 16, x, places, *out, tokens, *strides, COPIES=copies)
    return out


def activate(gate_up: Tensor, order: Sorted | None, scales: Scales = None) -> Operand:
    """SwiGLU of the routes' rows, or with no order of every row."""
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out, strides = _operand(gate_up, rows, width, scales)
    places, routes = (order.places, order.places.numel()) if order else (None, rows)
    _by_tiles(kernels.activate, routes, width, 16, gate_up, places, *out, routes, *strides)
    return out


def weighted_sum(rows: Tensor, order: Sorted, weights: Tensor, by_route: bool = False) -> Tensor:
    """With `by_route`, route i's result is row i, and not at its place."""
    (tokens, topk), width = weights.shape, rows.shape[1]
    y = rows.new_empty(tokens, width)
    arguments = rows, order.places, weights, y, tokens
    _by_tiles(kernels.weighted_sum, tokens, width, 8, *arguments, BY_ROUTE=by_route, TOPK=topk)
    return y
