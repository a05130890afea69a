"""Dispatch and combine between ranks."""

import ctypes
from typing import Any

import torch

from tilemoe import _native, devices, ops
from tilemoe._arguments import capacity_of, takes_tensors
from tilemoe._window import Window
from tilemoe.definitions import DEFINITIONS
from tilemoe.errors import InvalidArgumentError
from tilemoe.group._member import GroupStatus
from tilemoe.group.internode import by_expert, normal
from tilemoe.group.internode.relay import Relay
from tilemoe.group.low_latency import LowLatency
from tilemoe.group.results import Counts, Handle, Received, Regrouped, RegroupedHandle
from tilemoe.group.settings import Settings
from tilemoe.group.topology import Gather, Topology

__all__ = [
    "Counts",
    "Group",
    "GroupStatus",
    "Handle",
    "Received",
    "Regrouped",
    "RegroupedHandle",
    "Settings",
]

_PUSH_KEYS = {
    (op, getattr(torch, key["name"].removeprefix("push_"))): key["key"]
    for op in ("combine", "combine_by_expert")
    for key in DEFINITIONS[op].keys
    if key["name"].startswith("push_")
}


def _join(ranks: int, rank: int, gather: Gather, settings: Settings) -> Window:
    failures: list[BaseException] = []

    def all_gather(mine: int, everyone: int, size: int, _user: int) -> int:
        try:
            ctypes.memmove(everyone, b"".join(gather(ctypes.string_at(mine, size))), size * ranks)
        except BaseException as error:  # It cannot pass through C.
            failures.append(error)
        return len(failures)

    device = devices.resolve(settings.device)
    config, pointer = settings.to_native(device, settings.name, ranks), ctypes.c_void_p()
    status = _native.lib.tilemoeGroupCreate(
        ctypes.byref(config),
        rank,
        ranks,
        _native.AllGather(all_gather),
        None,
        ctypes.byref(pointer),
    )
    if failures:
        raise failures[0]
    _native.check(status)
    return Window(pointer.value or 0, device)


def _check_handle(op: str, handle: object) -> None:
    if not isinstance(handle, tuple | list) or len(handle) != len(Handle._fields):
        raise InvalidArgumentError(
            f"{op}: handle is a {type(handle).__name__}, but must be the .handle of a dispatch"
        )


def _within_node(ranks: int, rank: int, gather: Gather, settings: Settings) -> "Group":
    group = Group.__new__(Group)
    group._attach(_join(ranks, rank, gather, settings), settings)
    return group


class Group(LowLatency):
    """One rank of an expert-parallel group. Expert e lives on rank e // ceil(E / R).

    Making it is collective over `process_group`, which may use any backend; the keyword arguments
    are those of `Settings`. Every rank then makes the same calls in the same order, each on the
    current stream and ordered after its last one. A rank with no tokens still calls.

    If the ranks are on several nodes, every call waits on the host, and gives no views.
    """

    def __init__(self, process_group: Any = None, **settings: Any) -> None:
        parsed = Settings(**settings)
        topology = Topology(process_group, parsed)
        if topology.node_size == topology.ranks:
            self._attach(_join(topology.ranks, topology.rank, topology.gather, parsed), parsed)
        else:
            relay = Relay(topology, parsed, _within_node)
            self._attach(relay.local._window, parsed, relay)

    @takes_tensors
    def count(
        self, tokens_per_expert: torch.Tensor, tokens_per_rank: torch.Tensor, tokens: int
    ) -> Counts:
        """Exchanges the counts that `ops.dispatch_layout` gives for this rank's `tokens`."""
        if relay := self._span:
            return normal.count(relay, tokens_per_expert, tokens_per_rank, tokens)
        triples = tokens_per_expert.new_empty(3 * self.experts_per_rank * self.rank_size)
        heard = ops.notify_dispatch(triples, tokens_per_expert, tokens_per_rank, self, tokens)
        routes, _, batches = heard.recv_data.view(self.rank_size, -1, 3).unbind(2)
        return Counts(routes, batches[:, 0], heard.rank_counts)

    @takes_tensors
    def dispatch(
        self,
        x: torch.Tensor,
        topk_ids: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        *,
        scales: torch.Tensor | None = None,
        handle: Handle | None = None,
        capacity: int | None = None,
        copy: bool = False,
        blocks: int = 0,
    ) -> Received:
        """Sends each token of `x` to the ranks that hold its experts, or as `handle` routes it.

        By default this waits for the device, and returns exactly the rows that arrived. With a
        `capacity` the results have that many rows and nothing waits, so the call can be captured
        in a graph; `max_rows` always suffices.

        The results are views of the window, which hold until this rank's next dispatch starts.
        With `copy` they are the caller's own.
        """
        rows = capacity_of("dispatch", capacity, self.max_rows)
        if handle is not None:
            _check_handle("dispatch", handle)
        if relay := self._span:
            return normal.dispatch(
                relay, x, topk_ids, topk_weights, scales, handle, capacity, blocks
            )
        exact = capacity is None
        sources = {
            "recv_x": x,
            "recv_topk_ids": topk_ids,
            "recv_topk_weights": topk_weights,
            "recv_scales": scales,
        }
        views = None
        if exact or not copy:
            views = {
                name: self._view(name, (rows, *like.shape[1:]), like.dtype)
                for name, like in sources.items()
                if like is not None
            }
            views["recv_src"] = self._view("recv_src", (rows,), torch.int32)

        out = ops.dispatch(
            x,
            topk_ids,
            topk_weights,
            scales,
            *(handle or (None, None)),
            self._window.name,
            self.settings.num_experts,
            rows,
            blocks,
            out=views,
        )
        by_row = out[:5]
        if exact:
            count = int(out.recv_rows)
            if self.status().poisoned:  # Bad data is raised later: the peers expect a combine.
                self.check()
            by_row = [t if t is None else t[:count].clone() if copy else t[:count] for t in by_row]
        handle = handle or Handle(out.token_slots_out, out.rank_counts_out)
        return Received._make((*by_row, out.recv_rows, out.recv_tokens_per_expert, handle))

    @takes_tensors
    def combine(
        self,
        x: torch.Tensor,
        handle: Handle,
        topk_weights: torch.Tensor | None = None,
        *,
        push: bool = False,
        blocks: int = 0,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Returns the rows of `x` to their tokens' ranks, and gives the sum for each local token.

        With `topk_weights`, those of this rank's own tokens, each row is first multiplied by the
        sum of the weights of its token's routes to that row's rank. Origins read their rows from
        `combine_buffer()`, to which `x` is copied unless it is there already; with `push`, owners
        write them instead. Nothing waits on the host, so a fault is raised by a later call.
        """
        _check_handle("combine", handle)
        if relay := self._span:
            return normal.combine(relay, x, handle, topk_weights, push, blocks, out)
        # For a dtype that has no key, the op names the dtype.
        key = _PUSH_KEYS.get(("combine", x.dtype), -1) if push else -1
        name = self._window.name
        y: torch.Tensor = ops.combine(
            x, *handle, topk_weights, name, blocks, out=out, tiling_key=key
        )
        return y

    @takes_tensors
    def dispatch_by_expert(
        self,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor | None = None,
        *,
        layout: str = "padded",
        scales: torch.Tensor | None = None,
        transpose_scales: bool = False,
        capacity: int | None = None,
        blocks: int = 0,
    ) -> Regrouped:
        """`dispatch` and `ops.convert_dispatch_output` in one launch, with no wait on the host.

        `layout` is "padded" or "packed", `capacity` is the rows of a group, and `transpose_scales`
        makes a row's scales a column in memory. The results are the caller's own, and the views of
        an earlier dispatch are overwritten.
        """
        inputs = x, topk_ids, topk_weights, scales
        form = layout, capacity_of("dispatch_by_expert", capacity), transpose_scales
        if relay := self._span:
            out, handle = by_expert.dispatch(relay, *inputs, *form, blocks)
        else:
            name, experts = self._window.name, self.settings.num_experts
            out = ops.dispatch_by_expert(*inputs, name, experts, *form, blocks)
            by_rank = Handle(out.token_slots, out.rank_counts)
            handle = RegroupedHandle(
                by_rank, out.slot_map, out.recv_topk_weights, out.packed_x.shape
            )
        scales = out.packed_scales
        if scales is not None and transpose_scales:
            scales = scales.mT
        return Regrouped(out.packed_x, scales, out.count, out.src_info, out.layout_range, handle)

    @takes_tensors
    def combine_by_expert(
        self,
        x: torch.Tensor,
        handle: RegroupedHandle,
        *,
        push: bool = False,
        blocks: int = 0,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`ops.convert_combine_input` and `combine` in one launch, on rows that lie by expert.

        Each row is multiplied by the weight that was dispatched with its route, if any was. Owners
        leave their sums in `combine_buffer()` to be read, or with `push` write them to the origins.
        """
        if not isinstance(handle, RegroupedHandle):
            raise InvalidArgumentError(
                f"combine_by_expert: handle is a {type(handle).__name__}, "
                "but must be the .handle of a dispatch_by_expert"
            )
        if x.shape[:-1] != handle.shape[:-1]:
            raise InvalidArgumentError(
                f"combine_by_expert: x is {list(x.shape)}, "
                f"but the dispatch delivered {list(handle.shape)}"
            )
        if relay := self._span:
            return by_expert.combine(relay, x, handle, push, blocks, out)
        key = _PUSH_KEYS.get(("combine_by_expert", x.dtype), -1) if push else -1
        inputs = x, handle.slot_map, *handle.by_rank, handle.topk_weights
        y: torch.Tensor = ops.combine_by_expert(
            *inputs, self._window.name, blocks, out=out, tiling_key=key
        )
        return y

    def combine_buffer(self, rows: int | None = None) -> torch.Tensor:
        """Where experts should write their output, so that combine need not copy it."""
        shape = (self.max_rows if rows is None else rows, self.settings.hidden)
        return self.buffer("combine_x", shape, self.settings.dtype)
