"""ElasticBuffer's dispatch and combine. Both layouts travel by rank, in the normal mode."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilemoe.compat.deep_ep import _config, _expanded
from tilemoe.compat.deep_ep._checks import (
    biases_of,
    check_bound,
    check_counter,
    check_returning_weights,
    check_shape,
    require,
)
from tilemoe.compat.deep_ep._ep_handle import EPHandle
from tilemoe.compat.deep_ep._expanded import round_up
from tilemoe.compat.deep_ep._member import Member, Rows, as_given, with_biases
from tilemoe.compat.deep_ep._streams import EventHandle, EventOverlap
from tilemoe.errors import InvalidArgumentError
from tilemoe.group import Group, Received, faults
from tilemoe.group.turns import exclusive

NUM_SMS = 32  # The blocks of an exchange, unless a call says.
_MAX_ALIGNMENT = 1 << 16  # The conversion's, which would refuse more only after the exchange.
_SIZES = "num_experts", "num_max_tokens_per_rank", "expert_alignment"


class ElasticCalls(Member):
    num_max_tokens_per_rank: int
    allow_multiple_reduction: bool
    num_scaleup_ranks: int
    _hidden: int
    _dropped: dict[str, _expanded.DroppedRoutes]  # By group.

    @exclusive
    def dispatch(
        self,
        x: Rows,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:
        """Returns recv_x, recv_topk_idx, recv_topk_weights, the handle and an event."""
        call, stats = "dispatch", cumulative_local_expert_recv_stats
        rows, scales = x if isinstance(x, tuple) else (x, None)
        check_shape(call, "x", rows, "T", "H")
        self._begin(call)
        sizes = num_experts, num_max_tokens_per_rank, expert_alignment
        if handle is None:
            ids, experts, most, alignment = self._new_routing(rows, topk_idx, *sizes)
            group = self._normal_group(rows, experts, self._hidden)
        else:
            _check_handle(call, handle)
            require(call, topk_idx is None, "topk_idx cannot go with a handle")
            require(call, not do_cpu_sync, "do_cpu_sync cannot go with a handle")
            require(call, handle.do_expand or not do_expand, "do_expand needs an expanded handle")
            ids, experts, most, alignment = _cached_routing(handle, rows, *sizes)
            group = handle._group
        self._check_room(group, most)
        if stats is not None:
            check_counter(call, stats, group.experts_per_rank, rows)
        waits = handle is None and (do_cpu_sync is None or bool(do_cpu_sync))
        capacity = group.rank_size * most if handle is None else handle.num_recv_tokens
        by_column = use_tma_aligned_col_major_sf and scales is not None
        num_sms = num_sms or NUM_SMS
        self._admit(call, group)

        def work() -> tuple[Any, ...]:
            if previous_event_before_epilogue is not None:
                previous_event_before_epilogue.current_stream_wait()
            got = group._despite_bad_data(
                group.dispatch,
                rows,
                ids,
                topk_weights,
                scales=scales,
                handle=None if handle is None else handle._by_rank,
                capacity=None if waits else capacity,
                copy=not do_expand,
                blocks=min(num_sms, group.max_blocks),
                max_tokens=most,
            )
            counts, listed, slots = _counts(group, got, handle, alignment, waits)
            arrived: tuple[Rows, Tensor | None, Tensor | None]
            if do_expand:
                form = alignment, by_column, do_zero_padding
                arrived, out = _expanded.expand(group, got, slots, *form)
                if not waits and ids.shape[1] > group.experts_per_rank:
                    self._dropped[group.name].add(out.dropped)
            else:
                own_scales = _by_column(got.scales) if by_column else got.scales
                arrived, out = (as_given(got.x, own_scales), got.topk_ids, got.topk_weights), None
            if stats is not None:
                stats.add_(counts)
            routing = handle or EPHandle(
                do_expand=bool(do_expand),
                num_experts=experts,
                expert_alignment=alignment,
                num_max_tokens_per_rank=most,
                num_sms=num_sms,
                topk_idx=ids.clone() if do_handle_copy else ids,
                num_recv_tokens=len(got.x),
                num_expanded_tokens=slots,
                num_recv_tokens_per_expert_list=listed,
                num_unaligned_recv_tokens_per_expert=counts,
                psum_num_recv_tokens_per_scaleup_rank=self._source_ends(got.handle.rank_counts),
                psum_num_recv_tokens_per_expert=_expert_ends(counts, alignment, out),
                _group=group,
                _by_rank=got.handle,
                _src=got.src.clone() if do_expand else got.src,
                _slot_map=out and out.slot_map,
            )
            return (*arrived, routing), _tensors_of(routing)

        inputs = x, ids, topk_weights, stats
        order = previous_event, async_with_compute_stream, defer_epilogue
        return self._run(group, work, inputs, *order)

    @exclusive
    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor | None, Tensor | None] | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:
        """Returns combined_x, combined_topk_weights and an event. It applies no weights."""
        call = "combine"
        self._begin(call)
        _check_handle(call, handle)
        group, by_rank, slot_map = handle._group, handle._by_rank, handle._slot_map
        tokens, topk = handle.topk_idx.shape
        rows = handle.num_recv_tokens if slot_map is None else handle.num_expanded_tokens
        check_shape(call, "x", x, rows, "H")
        if topk_weights is not None:
            shape = (rows, topk) if slot_map is None else (rows,)
            check_shape(call, "topk_weights", topk_weights, *shape)
            check_returning_weights(topk_weights, x)
        biases = biases_of(bias, tokens, x)
        blocks = min(num_sms or handle.num_sms, group.max_blocks)
        self._admit(call, group)

        def by_rank_sum(rows: Tensor) -> Tensor:
            return group._despite_bad_data(group.combine, rows, by_rank, blocks=blocks)

        def work() -> tuple[Any, ...]:
            if previous_event_before_epilogue is not None:
                previous_event_before_epilogue.current_stream_wait()
            if slot_map is None:
                y = with_biases(by_rank_sum(x), biases)
            elif self.allow_multiple_reduction:
                y = with_biases(_expanded.combine(group, x, by_rank, slot_map, blocks), biases)
            else:
                y = _expanded.combine_singly(group, x, by_rank, slot_map, blocks, biases)
            weights = topk_weights
            if weights is not None and slot_map is not None:
                weights = _expanded.weights_by_route(weights, slot_map)
            return (y, None if weights is None else by_rank_sum(weights)), ()

        order = previous_event, async_with_compute_stream, defer_epilogue
        return self._run(group, work, (x, topk_weights, bias), *order)

    def _run(
        self,
        group: Group,
        work: Callable[[], tuple[Any, ...]],
        inputs: object,
        after: EventHandle | None,
        asynchronous: bool,
        deferred: bool,
    ) -> Any:
        """`work` returns the results, and the other tensors that the caller may read."""
        side = self._side_stream(group.device)
        previous = after if isinstance(after, EventOverlap) else EventOverlap(after)
        (results, _), event = side.run(work, inputs, previous, asynchronous or deferred)
        if not deferred:
            return *results, event
        event.register_hook_after_wait(lambda: results)
        return event

    def _new_routing(
        self, x: Tensor, ids: Tensor | None, experts: int | None, most: int | None, step: int | None
    ) -> tuple[Tensor, int, int, int]:
        """Checks what a dispatch without a handle needs, and fills in its defaults."""
        call = "dispatch"
        if ids is None or experts is None:
            raise InvalidArgumentError(
                f"{call}: without a handle it needs topk_idx and num_experts"
            )
        check_shape(call, "topk_idx", ids, len(x), "K")
        most = self.num_max_tokens_per_rank if most is None else most
        step = 1 if step is None else step
        check_bound(call, x, "num_max_tokens_per_rank", most)
        problem = f"expert_alignment is {step}, outside 1 to {_MAX_ALIGNMENT}"
        require(call, 1 <= step <= _MAX_ALIGNMENT, problem)
        return ids, experts, most, step

    def _check_room(self, group: Group, most: int) -> None:
        if most > (room := group.settings.max_tokens):
            row_bytes = group.settings.hidden * group.settings.dtype.itemsize
            needed = _config.normal_window_bytes(most, row_bytes, self.group_size)
            raise InvalidArgumentError(
                f"dispatch: num_bytes holds {room} tokens a rank; {most} need {needed} bytes"
            )

    def _admit(self, call: str, group: Group) -> None:
        if group.name not in self._dropped:
            self._dropped[group.name] = _expanded.DroppedRoutes(group.device)
        faults.admit(self._dropped[group.name].check, call)
        group._admit(call)

    def _source_ends(self, rank_counts: Tensor) -> Tensor:
        rows = rank_counts[:, self.rank]
        if self.num_scaleup_ranks < len(rows):
            rows = rows.view(-1, self.num_scaleup_ranks).sum(0)
        return rows.cumsum(0, dtype=torch.int32)


def _check_handle(call: str, handle: object) -> None:
    if not isinstance(handle, EPHandle):
        raise InvalidArgumentError(f"{call}: handle is a {type(handle).__name__}, not an EPHandle")


def _cached_routing(
    handle: EPHandle, x: Tensor, *given: int | None
) -> tuple[Tensor, int, int, int]:
    """The handle's ids and sizes. Any sizes that the call has as well must be the same."""
    check_shape("dispatch", "x", x, len(handle.topk_idx), "H")
    for name, value in zip(_SIZES, given, strict=True):
        held = getattr(handle, name)
        require("dispatch", value in (None, held), f"{name} is {value}, but the handle has {held}")
    experts, most, alignment = (getattr(handle, name) for name in _SIZES)
    return handle.topk_idx, experts, most, alignment


def _counts(
    group: Group, got: Received, handle: EPHandle | None, alignment: int, waits: bool
) -> tuple[Tensor, list[int], int]:
    """The experts' routes on the device, the same aligned on the host, and their expanded rows."""
    if handle is not None:
        return handle.num_unaligned_recv_tokens_per_expert, [], handle.num_expanded_tokens
    assert got.tokens_per_expert is not None
    assert got.topk_ids is not None
    if not waits:
        rows, topk = got.topk_ids.shape
        return got.tokens_per_expert, [], _expanded.worst_case(group, rows, topk, alignment)
    listed = [round_up(count, alignment) for count in got.tokens_per_expert.tolist()]
    return got.tokens_per_expert, listed, sum(listed)


def _expert_ends(counts: Tensor, alignment: int, expanded: Any) -> Tensor:
    if expanded is not None:
        return _expanded.run_ends(expanded.layout_range)
    if alignment > 1:
        counts = counts + -counts % alignment
    return counts.cumsum(0, dtype=torch.int32)


def _by_column(scales: Any) -> Tensor:
    rows, columns = scales.shape
    padded: Tensor = scales.new_empty(columns, round_up(rows, _expanded.SCALE_ROWS))
    return padded.T[:rows].copy_(scales)


def _tensors_of(handle: EPHandle) -> tuple[Any, ...]:
    return tuple(vars(handle).values())
