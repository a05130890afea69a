"""ElasticBuffer's expanded layout: a row for each route, packed by expert, each expert aligned."""

import functools
from typing import Any

import torch
from torch import Tensor

from tilemoe import ops
from tilemoe.compat.deep_ep._member import Rows, as_given
from tilemoe.errors import InvalidDataError
from tilemoe.group import Group, Handle, Received
from tilemoe.group.results import RegroupedHandle

SCALE_ROWS = 4  # A column of scales starts on 16 bytes, for TMA.


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def worst_case(group: Group, rows: int, topk: int, alignment: int) -> int:
    """The slots that so many received rows can need, if no token names an expert twice."""
    experts = group.experts_per_rank
    return round_up(rows * min(topk, experts) + (alignment - 1) * experts, alignment)


def expand(
    group: Group, got: Received, slots: int, alignment: int, by_column: bool, zeroed: bool
) -> tuple[tuple[Rows, None, Tensor | None], Any]:
    """The rows, no ids and the weights, in `slots` slots; and all that the conversion gave."""
    capacity, out = round_up(slots, SCALE_ROWS) if by_column else slots, {}
    if zeroed:
        out["packed_x"] = got.x.new_zeros(1, capacity, got.x.shape[1])
    if zeroed and got.scales is not None:
        shape = capacity, got.scales.shape[1]
        out["packed_scales"] = got.scales.new_zeros(1, *(shape[::-1] if by_column else shape))
    inputs = got.x, got.scales, got.topk_ids, got.src, got.rows
    sizes = group.experts_per_rank, group.rank_size, group.settings.max_tokens
    form = "packed", capacity, by_column, alignment
    packed = ops.convert_dispatch_output(*inputs, *sizes, *form, out=out or None)

    scales, weights = packed.packed_scales, got.topk_weights
    if scales is not None:
        scales = (scales[0].T if by_column else scales[0])[:slots]
    if weights is not None:  # A route with no slot writes to a spare element at the end.
        weights = weights.new_zeros(capacity + 1).index_put_((packed.slot_map,), weights)[:slots]
    return (as_given(packed.packed_x[0, :slots], scales), None, weights), packed


def run_ends(layout_range: Tensor) -> Tensor:
    """Each expert's first slot plus its routes, which is where its last source's run ends."""
    return layout_range.view(torch.int32)[:, -2:].sum(1, dtype=torch.int32)


def weights_by_route(by_slot: Tensor, slot_map: Tensor) -> Tensor:
    return torch.nn.functional.pad(by_slot, (0, 1))[slot_map]


def combine(group: Group, x: Tensor, by_rank: Handle, slot_map: Tensor, blocks: int) -> Tensor:
    """Owners sum a token's routes and round, and its origin sums those."""
    handle = RegroupedHandle(by_rank, slot_map, None, (1, *x.shape))
    return group._despite_bad_data(group.combine_by_expert, x[None], handle, blocks=blocks)


def combine_singly(
    group: Group, x: Tensor, by_rank: Handle, slot_map: Tensor, blocks: int, biases: list[Tensor]
) -> Tensor:
    """The origin sums the biases and then a token's rows in top-k order, and rounds once. A sum of
    one term is exact, so each choice has a combine to itself."""
    y = sum(biases, x.new_zeros(len(by_rank.token_slots), x.shape[1], dtype=torch.float32))
    for chosen in torch.eye(slot_map.shape[1], dtype=torch.bool, device=x.device):
        # The origin need not fetch the other ranks' zeros.
        handle = Handle(by_rank.token_slots.where(chosen[:, None], -1), by_rank.rank_counts)
        vars(handle).update(vars(by_rank))
        y += combine(group, x, handle, slot_map.where(chosen, -1), blocks)
    return y.to(x.dtype)


class DroppedRoutes:
    """Tokens that repeat an expert can overflow the worst case. The count reaches the host unasked,
    in graph replay too, and the next call raises it."""

    def __init__(self, device: torch.device) -> None:
        zero = functools.partial(torch.zeros, 1, dtype=torch.int32)
        with torch.inference_mode(False):
            self._total = zero(device=device)
            self._on_host = zero(device="cpu", pin_memory=device.type != "cpu")
        self._raised = 0

    def add(self, dropped: Tensor) -> None:
        self._on_host.copy_(self._total.add_(dropped), non_blocking=True)

    def check(self) -> None:
        if new := int(self._on_host) - self._raised:
            self._raised += new
            raise InvalidDataError(
                f"dispatch: {new} routes were dropped, as tokens name an expert more than once"
            )
