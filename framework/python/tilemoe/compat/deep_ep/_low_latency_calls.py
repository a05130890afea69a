"""Buffer's low-latency mode and its masks. It runs on the caller's stream."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilemoe.compat.deep_ep import _config, _low_latency
from tilemoe.compat.deep_ep._base import Base
from tilemoe.compat.deep_ep._checks import (
    check_bound,
    check_counter,
    check_shape,
    known,
    refuse,
    require,
)
from tilemoe.compat.deep_ep._low_latency import Hook
from tilemoe.compat.deep_ep._member import Rows, as_given, synchronize
from tilemoe.compat.deep_ep._streams import (
    EventHandle,
    EventOverlap,
    current_device,
    is_capturing,
)
from tilemoe.errors import InvalidArgumentError
from tilemoe.group import Group
from tilemoe.group.turns import exclusive

# Keywords of DeepEP's branches and forks, which engines pass to some builds.
_DISPATCH_EXTRAS = {"use_nvfp4", "x_global_scale"}
_COMBINE_EXTRAS = {"overlap", "src_signals", "src_signal_expect_value", "packed_recv_count"}
_COMBINE_EXTRAS |= {"comp_signal", "block_m", "threshold", "num_sms"}


class LowLatencyCalls(Base):
    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Flags carry an epoch, so there is nothing to clean."""

    @exclusive
    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        **extras: Any,
    ) -> tuple[Rows, Tensor, Any, EventOverlap, Hook | None]:
        call, most = "low_latency_dispatch", num_max_dispatch_tokens_per_rank
        stats = cumulative_local_expert_recv_stats
        refuse(
            call,
            dispatch_wait_recv_cost_stats=dispatch_wait_recv_cost_stats,
            **known(call, extras, _DISPATCH_EXTRAS),
        )
        require(call, round_scale or not (use_fp8 and use_ue8m0), "use_ue8m0 needs round_scale")
        check_shape(call, "x", x, "T", "H")
        check_bound(call, x, "num_max_dispatch_tokens_per_rank", most)
        if stats is not None:
            check_counter(call, stats, -(-num_experts // self.group_size), x)
        self._begin_low_latency(call, x, async_finish, return_recv_hook)
        group = self._low_latency_group(x, most, num_experts)

        fp8 = "fp8_ue8m0" if use_ue8m0 else "fp8_pow2" if round_scale else "fp8"
        got = group.ll_dispatch(
            x,
            topk_idx,
            layout="padded",
            quantize=fp8 if use_fp8 else None,
            transpose_scales=use_fp8,
            capacity=self.group_size * most,
            defer=return_recv_hook,
            max_tokens=most,
        )

        def then() -> None:
            got.src.remainder_(_room(group))  # DeepEP gives the token alone.
            if stats is not None:
                stats.add_(got.count)

        routing = _low_latency.Routing((got.src, got.layout_range, most, x.shape[1], num_experts))
        routing.group, routing.handle, routing.topk_shape = group, got.handle, topk_idx.shape
        recv_x = as_given(got.x, got.scales)
        return recv_x, got.count, routing, *self._end(group, async_finish, return_recv_hook, then)

    @exclusive
    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: Any,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        **extras: Any,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        call = "low_latency_combine"
        refuse(
            call,
            use_logfmt=use_logfmt,
            combine_wait_recv_cost_stats=combine_wait_recv_cost_stats,
            **known(call, extras, _COMBINE_EXTRAS),
        )
        routing = _low_latency_routing(call, handle)
        check_shape(call, "x", x, *routing[0].shape, routing[3])
        check_shape(call, "topk_idx", topk_idx, *routing.topk_shape)
        self._begin_low_latency(call, x, async_finish, return_recv_hook)
        group = routing.group
        if zero_copy:
            x = group.ll_combine_buffer(routing.handle)
        y = group.ll_combine(x, routing.handle, topk_weights, out=out, defer=return_recv_hook)
        return y, *self._end(group, async_finish, return_recv_hook)

    @exclusive
    def get_next_low_latency_combine_buffer(self, handle: Any) -> Tensor:
        routing = _low_latency_routing("get_next_low_latency_combine_buffer", handle)
        self._receive()  # Peers may be reading the buffer until then.
        return routing.group.ll_combine_buffer(routing.handle)

    # Masks. A rank is masked once the survivors have agreed that it failed.

    @exclusive
    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Waits for the calls so far. If one timed out, the survivors agree here on who failed."""
        call = "low_latency_query_mask_buffer"
        check_shape(call, "mask_status", mask_status, self.group_size)
        groups = self._settled_groups(call)
        if poisoned := [group for group in groups if group.status().poisoned]:
            if self._captured:  # A graph would go on using the old windows, unasked.
                poisoned[0].check()
            for group in groups:
                group.recover()
        failed = self._failed_ranks()
        masks = [rank in failed for rank in range(self.group_size)]
        mask_status.copy_(torch.tensor(masks, device="cpu"))

    @exclusive
    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """All survivors mask a rank together, and recapture their graphs afterwards."""
        call, rank = "low_latency_update_mask_buffer", rank_to_mask
        require(call, 0 <= rank < self.group_size, f"there is no rank {rank}")
        groups = self._settled_groups(call)
        if (rank in self._failed_ranks()) == bool(mask):
            return
        require(call, mask, f"rank {rank} has failed, and can only rejoin in a new Buffer")
        require(call, rank != self.rank, f"rank {rank} cannot mask itself")
        require(call, bool(groups), "no rank can be masked before the first low-latency dispatch")
        for group in groups:
            group.recover()
        self._captured = False
        require(call, rank in self._failed_ranks(), f"rank {rank} is still taking part")

    @exclusive
    def low_latency_clean_mask_buffer(self) -> None:
        call = "low_latency_clean_mask_buffer"
        for group in self._settled_groups(call):
            group.check()
        failed = sorted(self._failed_ranks())
        require(
            call, not failed, f"ranks {failed} have failed, and can only rejoin in a new Buffer"
        )

    def _settled_groups(self, call: str) -> list[Group]:
        require(call, self.enable_shrink, "the Buffer was made without enable_shrink")
        require(call, not is_capturing(current_device()), "it cannot be captured in a graph")
        groups = self._all_low_latency_groups()
        synchronize(groups)
        if self._hook is not None and any(group.status().poisoned for group in groups):
            self._hook.cancel()
        self._begin(call)
        synchronize(groups)
        return groups

    def _begin_low_latency(self, call: str, x: Tensor, async_finish: bool, hook: bool) -> None:
        require(call, self.low_latency_mode, "the Buffer was made without low_latency_mode")
        require(call, not (async_finish and hook), "async_finish excludes return_recv_hook")
        self._begin(call)
        self._captured = self._captured or is_capturing(x.device)

    def _end(
        self, group: Group, async_finish: bool, hook: bool, then: Callable[[], None] | None = None
    ) -> tuple[EventOverlap, Hook | None]:
        self._hook = Hook(group, then) if hook else None
        if not hook and then is not None:
            then()
        return EventOverlap(EventHandle(group.device) if async_finish else None), self._hook

    def _low_latency_group(self, x: Tensor, tokens: int, experts: int) -> Group:
        """One window serves every bound that fits num_rdma_bytes. A larger bound replaces it."""
        key, ranks = (x.device, experts, x.shape[1], x.dtype), self.group_size
        held = self._low_latency_groups.get(key)
        if held is not None and tokens <= _room(held):
            return held
        self._admit_new_sizes(x.device)
        if latest := held or next(reversed(self._low_latency_groups.values()), None):
            _compare_bounds(latest, tokens)
        row_bytes = x.shape[1] * x.itemsize
        room = max(
            tokens,
            _config.low_latency_tokens_in(self._low_latency_bytes, row_bytes, ranks, experts),
        )
        group = self._low_latency_groups[key] = Group(
            self.group,
            device=x.device,
            num_experts=experts,
            hidden=x.shape[1],
            dtype=x.dtype,
            max_tokens=1,
            ll_max_tokens=room,
            ll_combine_rows=-(-experts // ranks) * ranks * room,
        )
        if held is not None and self._captured:  # Otherwise it goes with its last handle.
            self._outgrown.append(held)
        return group


def _room(group: Group) -> int:
    return group.settings.ll_max_tokens or 0


def _compare_bounds(group: Group, tokens: int) -> None:
    """Peers that have kept this group's bound are in its kernels, and hear only of a call there."""
    if group.status().poisoned:
        return
    x = torch.empty(0, group.settings.hidden, dtype=group.settings.dtype, device=group.device)
    group.ll_dispatch(x, x.new_empty(0, 1, dtype=torch.int32), max_tokens=tokens)
    synchronize([group])
    group.check()


def _low_latency_routing(call: str, handle: object) -> _low_latency.Routing:
    if not isinstance(handle, _low_latency.Routing):
        raise InvalidArgumentError(
            f"{call}: handle is a {type(handle).__name__}, not low_latency_dispatch's own"
        )
    return handle
