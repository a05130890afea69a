"""What the calls of a group return."""

from dataclasses import dataclass
from typing import NamedTuple

import torch


@dataclass(frozen=True)
class GroupStatus:
    op: str | None  # The latest call to start on the device,
    epoch: int  # its number,
    awaited: tuple[int, ...]  # and the ranks that it has awaited for over 1 ms, or gave up on.
    poisoned: bool


class _Routing(NamedTuple):
    token_slots: torch.Tensor
    rank_counts: torch.Tensor  # Rows, by source and destination rank.


class Handle(_Routing):
    """A dispatch's routing, for combine or to dispatch again. It stays valid across calls.

    Ranks compare `dispatch_id`, which is no field of the tuple. A handle without it matches any.
    """

    dispatch_id: torch.Tensor | None = None
    # How the dispatch sized its frames between nodes, which the combine does alike.
    token_bound: int = 0
    exact: bool = False


class Received(NamedTuple):
    """What a dispatch delivers: a row for each token and rank, by source rank and then token."""

    x: torch.Tensor
    topk_ids: torch.Tensor | None  # Local expert ids; -1 for others' experts and surplus rows.
    topk_weights: torch.Tensor | None
    scales: torch.Tensor | None
    src: torch.Tensor  # Each row's origin, as rank × max_tokens + token.
    rows: torch.Tensor  # How many arrived: int32 [1], on the device.
    tokens_per_expert: torch.Tensor | None  # None when a handle was followed.
    handle: Handle


class RegroupedHandle(NamedTuple):
    """A dispatch_by_expert's routing, for combine_by_expert. It stays valid across calls."""

    by_rank: Handle
    slot_map: torch.Tensor  # For each token that arrived and each k, its row; or -1.
    topk_weights: torch.Tensor | None  # Of those routes.
    shape: tuple[int, ...]  # Of the rows that were delivered.


class Regrouped(NamedTuple):
    """What a dispatch_by_expert delivers. The tensors are those of `ByExpert`."""

    x: torch.Tensor
    scales: torch.Tensor | None
    count: torch.Tensor  # type: ignore[assignment]
    src: torch.Tensor
    layout_range: torch.Tensor
    handle: RegroupedHandle


class Counts(NamedTuple):
    """What a dispatch would bring, by source rank."""

    routes: torch.Tensor  # To each local expert: [R, L].
    tokens: torch.Tensor  # In each rank's batch.
    rank_counts: torch.Tensor  # Rows, by source and destination rank.


class _LowLatencyRouting(NamedTuple):
    token_slots: torch.Tensor
    recv_counts: torch.Tensor
    slot_map: torch.Tensor | None  # This and the next are for the by-expert layouts.
    layout_range: torch.Tensor | None
    shape: tuple[int, ...]  # Of the rows that were delivered.


class LowLatencyHandle(_LowLatencyRouting):
    """An ll_dispatch's routing, for ll_combine. It stays valid across calls."""

    dispatch_id: torch.Tensor | None = None  # These two are as in `Handle`.
    token_bound: int = 0


class Slots(NamedTuple):
    """A row for each token and rank, as [R, M, ...]. Each source fills its first slots in order."""

    x: torch.Tensor
    topk_ids: torch.Tensor  # Local expert ids; -1 for others' experts and in unused slots.
    topk_weights: torch.Tensor | None
    scales: torch.Tensor | None
    src: torch.Tensor  # Each row's origin, as rank × M + token.
    rows: torch.Tensor  # The slots that each source filled.
    handle: LowLatencyHandle


class ByExpert(NamedTuple):
    """A row for each route, by expert, source rank and token: [L, R·M, H], or [1, C, H] packed."""

    x: torch.Tensor
    scales: torch.Tensor | None
    count: torch.Tensor  # type: ignore[assignment]  # The rows of each local expert.
    src: torch.Tensor  # Each row's origin, as rank × M + token.
    layout_range: torch.Tensor  # For each expert and source, first index × 2³² + rows.
    handle: LowLatencyHandle
