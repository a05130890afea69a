"""Dispatch and combine between ranks."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import Tensor

from tilemoe import devices
from tilemoe._arguments import capacity_of, takes_tensors
from tilemoe._native import Fault
from tilemoe._window import Window
from tilemoe.errors import InvalidArgumentError, MismatchError, RankTimeoutError
from tilemoe.group import faults, gradients, waiting
from tilemoe.group.arguments import Identity, Receive
from tilemoe.group.exchange import Exchange
from tilemoe.group.joining import join, peers_in
from tilemoe.group.results import (
    Counts,
    GroupStatus,
    Handle,
    LowLatencyHandle,
    Received,
    Regrouped,
    RegroupedHandle,
)
from tilemoe.group.turns import busy, exclusive

T = TypeVar("T")

_LAYOUTS = ("slots", "padded", "packed")
_BY_NAME: weakref.WeakValueDictionary[str, "Group"] = weakref.WeakValueDictionary()


def find_group(name: str) -> "Group":
    """The Group of that name, which is all that a graph holds of it."""
    if (group := _BY_NAME.get(name)) is None:
        raise InvalidArgumentError(f"there is no open group named {name!r}")
    return group


def _not_a_handle(op: str, handle: object, of: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{op}: handle is a {type(handle).__name__}, but must be the .handle of {of}"
    )


def _check_handle(op: str, handle: object) -> None:
    if not isinstance(handle, (tuple, list)) or len(handle) != len(Handle._fields):
        raise _not_a_handle(op, handle, "a dispatch")


def _identity(layer_id: Tensor | None, max_tokens: int | None) -> Identity:
    if layer_id is not None and layer_id.requires_grad:  # Nothing is computed from it.
        layer_id = layer_id.detach()
    return layer_id, max_tokens or 0


class _Closed:
    """Takes the place of a closed group's exchange, and refuses every use."""

    def __init__(self, exchange: Exchange) -> None:
        self.name, self.network_bytes = exchange.name, exchange.network_bytes

    def close(self) -> None:
        """Closing again is no error."""

    abort = close

    def __getattr__(self, _name: str) -> Any:
        raise InvalidArgumentError(f"group {self.name!r} is closed")


class Group:
    """One rank of an expert-parallel group. Expert e lives on rank e // ceil(E / R).

    Making it is collective over `process_group`, which may use any backend; the keyword arguments
    are those of `Settings`. Every rank then makes the same calls in the same order, each on the
    current stream and ordered after its last one. A rank with no tokens still calls.

    If the ranks are on several nodes, the results of every call are the caller's own, not views.
    """

    def __init__(self, process_group: Any = None, **settings: Any) -> None:
        joined = isinstance(process_group, Exchange)  # A LocalGroup makes all its ranks at once.
        exchange: Exchange = process_group if joined else join(process_group, settings)
        self._exchange = exchange
        self._peers = frozenset() if joined else peers_in(process_group)
        self._turn = threading.RLock()  # Held by the thread that is in a call.
        self._deferred: Receive | None = None  # The receive that is due.
        self._bad_data: Fault | None = None  # What `_despite_bad_data` has held back.

        node = exchange.window.info
        self.settings, self.name = exchange.settings, exchange.name
        self.device = exchange.window.device
        self.rank, self.rank_size = exchange.rank, exchange.ranks
        self.local_rank, self.local_rank_size = self.rank % exchange.node_size, exchange.node_size
        self.nodes = self.rank_size // self.local_rank_size
        self.max_rows = self.rank_size * self.settings.max_tokens  # The most a rank can receive.
        self.blocks: int = node.blocks
        self.max_blocks: int = node.max_blocks
        self.window_bytes: int = node.window_bytes
        self.experts_per_rank = self.settings.experts_per_rank(self.rank_size)
        self.failed_ranks: tuple[int, ...] = ()
        _BY_NAME[self.name] = self

    # The normal mode.

    @exclusive
    def count(self, tokens_per_expert: Tensor, tokens_per_rank: Tensor, tokens: int) -> Counts:
        """Exchanges the counts that `ops.dispatch_layout` gives for this rank's `tokens`."""
        return self._exchange.count(tokens_per_expert, tokens_per_rank, tokens)

    @exclusive
    def dispatch(
        self,
        x: Tensor,
        topk_ids: Tensor | None = None,
        topk_weights: Tensor | None = None,
        *,
        scales: Tensor | None = None,
        handle: Handle | None = None,
        capacity: int | None = None,
        copy: bool = False,
        blocks: int = 0,
        layer_id: Tensor | None = None,
        max_tokens: int | None = None,
        exact: bool | None = None,
    ) -> Received:
        """Sends each token of `x` to the ranks that hold its experts, or as `handle` routes it.

        By default this waits for the device, and returns exactly the rows that arrived. With a
        `capacity` the results have that many rows and nothing waits, so the call can be captured
        in a graph; `max_rows` always suffices.

        The results are views of the window, which hold until this rank's next dispatch starts.
        With `copy`, or if they need a gradient, they are the caller's own.

        `layer_id` is a matrix that all ranks hold alike for this layer, such as its router's
        weights, and `max_tokens` is the caller's bound on any rank's tokens. Ranks that give
        different ones all get a MismatchError. On one node, a rank that gives none matches any.

        Between nodes, frames have room for `max_tokens`, which all ranks must give or none. With
        `exact`, the default unless there is a `capacity`, this call and its combine wait for the
        device and send no padding.
        """
        rows = capacity_of("dispatch", capacity)
        if handle is not None:
            _check_handle("dispatch", handle)
        tokens, identity = (x, topk_ids, topk_weights, scales), _identity(layer_id, max_tokens)
        exact = capacity is None if exact is None else exact
        if gradients.are_wanted(x, topk_weights):
            return gradients.dispatch(self._exchange, tokens, identity, handle, rows, blocks, exact)
        return self._exchange.dispatch(tokens, identity, handle, rows, copy, blocks, exact)

    @exclusive
    def combine(
        self,
        x: Tensor,
        handle: Handle,
        topk_weights: Tensor | None = None,
        *,
        push: bool = False,
        blocks: int = 0,
        out: Tensor | None = None,
    ) -> Tensor:
        """Returns the rows of `x` to their tokens' ranks, and gives the sum for each local token.

        With `topk_weights`, those of this rank's own tokens, each row is first multiplied by the
        sum of the weights of its token's routes to that row's rank. Origins read their rows from
        `combine_buffer()`, to which `x` is copied unless it is there already; with `push`, owners
        write them instead. Nothing waits on the host, so a fault is raised by a later call.
        """
        _check_handle("combine", handle)
        return self._exchange.combine(x, handle, topk_weights, push, blocks, out)

    @exclusive
    def dispatch_by_expert(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor | None = None,
        *,
        layout: str = "padded",
        scales: Tensor | None = None,
        transpose_scales: bool = False,
        capacity: int | None = None,
        blocks: int = 0,
        layer_id: Tensor | None = None,
        max_tokens: int | None = None,
    ) -> Regrouped:
        """`dispatch` and `ops.convert_dispatch_output` in one launch, with no wait on the host.

        `layout` is "padded" or "packed", `capacity` is the rows of a group, and `transpose_scales`
        makes a row's scales a column in memory. The results are the caller's own, and the views of
        an earlier dispatch are overwritten.
        """
        tokens, identity = (x, topk_ids, topk_weights, scales), _identity(layer_id, max_tokens)
        form = layout, capacity_of("dispatch_by_expert", capacity), transpose_scales
        out, handle = self._exchange.dispatch_by_expert(tokens, identity, form, blocks)
        scales = out.packed_scales
        if scales is not None and transpose_scales:
            scales = scales.mT
        return Regrouped(out.packed_x, scales, out.count, out.src_info, out.layout_range, handle)

    @exclusive
    def combine_by_expert(
        self,
        x: Tensor,
        handle: RegroupedHandle,
        *,
        push: bool = False,
        blocks: int = 0,
        out: Tensor | None = None,
    ) -> Tensor:
        """`ops.convert_combine_input` and `combine` in one launch, on rows that lie by expert.

        Each row is multiplied by the weight that was dispatched with its route, if any was. Owners
        leave their sums in `combine_buffer()` to be read, or with `push` write them to the origins.
        """
        if not isinstance(handle, RegroupedHandle):
            raise _not_a_handle("combine_by_expert", handle, "a dispatch_by_expert")
        if x.shape[:-1] != handle.shape[:-1]:
            raise InvalidArgumentError(
                f"combine_by_expert: x is {list(x.shape)}, "
                f"but the dispatch delivered {list(handle.shape)}"
            )
        return self._exchange.combine_by_expert(x, handle, push, blocks, out)

    # The low-latency mode.

    @exclusive
    def ll_dispatch(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor | None = None,
        *,
        layout: str = "slots",
        quantize: str | None = None,
        fp8: torch.dtype | None = None,
        scales: Tensor | None = None,
        transpose_scales: bool = False,
        capacity: int | None = None,
        copy: bool = False,
        defer: bool = False,
        blocks: int = 0,
        layer_id: Tensor | None = None,
        max_tokens: int | None = None,
    ) -> Any:
        """Sends up to `ll_max_tokens` tokens to the ranks that hold their experts.

        The layout "slots" gives `Slots`. Those are views of the window, which hold until this
        rank's next call on the group has read its inputs, or with `copy` the caller's own. "padded"
        and "packed" give `ByExpert`, which is always the caller's own; `capacity` is the rows of a
        group, and `transpose_scales` makes a row's scales a column in memory.

        `quantize` is "fp8", "fp8_pow2", "fp8_ue8m0" or "int8"; `fp8` is the flavour, by default the
        device's. With `defer` this only sends, and the results are due after `receive()`.
        """
        if layout not in _LAYOUTS:
            raise InvalidArgumentError(f"ll_dispatch: layout is {layout!r}, not one of {_LAYOUTS}")
        if layout == "slots" and (transpose_scales or capacity is not None):
            raise InvalidArgumentError(
                "ll_dispatch: transpose_scales and capacity are for the by-expert layouts"
            )
        if layout != "slots" and topk_weights is not None:
            raise InvalidArgumentError(
                "ll_dispatch: by expert, topk_weights stay at their origin; give them to ll_combine"
            )
        form = layout, capacity_of("ll_dispatch", capacity), transpose_scales
        fp8 = fp8 or devices.native_fp8(self.device)
        if not isinstance(fp8, torch.dtype):
            raise InvalidArgumentError(
                f"ll_dispatch: fp8 is {fp8!r}, not a torch.dtype; to quantise, give quantize='fp8'"
            )
        tokens, encoding = (x, topk_ids, topk_weights, scales), (quantize or "none", fp8)
        got, self._deferred = self._exchange.ll_dispatch(
            tokens, _identity(layer_id, max_tokens), encoding, form, copy, defer, blocks
        )
        return got

    @exclusive
    def ll_combine(
        self,
        x: Tensor,
        handle: LowLatencyHandle,
        topk_weights: Tensor | None = None,
        *,
        slot_map: Tensor | None = None,
        recv_topk_weights: Tensor | None = None,
        push: bool | None = None,
        invariant: bool = False,
        defer: bool = False,
        blocks: int = 0,
        out: Tensor | None = None,
    ) -> Tensor:
        """Returns rows that lie as ll_dispatch delivered them, and sums those of each local token.

        `topk_weights` are those of this rank's own tokens. By expert, each row is multiplied by its
        route's; in slots, by the sum of those of its token's routes to that row's rank. If the
        slots went through convert_dispatch_output, give its `slot_map`, `x` by expert and the
        `recv_topk_weights` that came with the slots.

        If `x` is `ll_combine_buffer()`, origins read it; otherwise owners write it to them. All
        ranks must do the same, or say which with `push`.

        By expert, the bits on one node are the same for any number of ranks. `invariant` keeps
        them between nodes too, where it sends a row for each route and not each node's sum.
        """
        if not isinstance(handle, LowLatencyHandle):
            raise _not_a_handle("ll_combine", handle, "an ll_dispatch")
        if slot_map is not None and handle.slot_map is not None:
            raise InvalidArgumentError(
                "ll_combine: slot_map was given, but the handle is by expert"
            )
        if slot_map is None and x.shape[:-1] != handle.shape[:-1]:
            raise InvalidArgumentError(
                f"ll_combine: x is {list(x.shape)}, but the dispatch delivered {list(handle.shape)}"
            )
        if push is None:
            lies_in_buffer = self.nodes == 1 and self._exchange.buffers.holds("ll_combine_x", x)
            push = not lies_in_buffer or bool(x.storage_offset())
        y, self._deferred = self._exchange.ll_combine(
            x,
            handle,
            topk_weights,
            slot_map,
            recv_topk_weights,
            push,
            invariant,
            defer,
            blocks,
            out,
        )
        return y

    @exclusive
    def receive(self) -> None:
        """Launches the second half of the call that was deferred, if there is one."""
        if self._deferred is None:
            return
        try:
            self._deferred()  # If this raises bad data of an earlier step, it is still due.
        except (RankTimeoutError, MismatchError):
            self._deferred = self._exchange.check  # It raises the same, and holds no tensor.
            raise
        self._deferred = None

    # Buffers.

    def buffer(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A view of "combine_x", or of the buffer for one of dispatch's "recv_" outputs.

        With "ll_" before them, the names are those of the low-latency mode's buffers.
        """
        view = self._exchange.buffers.view(name, shape, dtype)
        if view is None:
            room = self._exchange.buffers.bytes(name).numel()
            setting = "ll_max_tokens" if name.startswith("ll_") else "max_tokens"
            setting = "ll_combine_rows" if name == "ll_combine_x" else setting
            raise InvalidArgumentError(
                f"{dtype} {list(shape)} does not fit {name}'s {room} bytes; "
                f"the group's {setting} sets its rows"
            )
        return view

    def combine_buffer(self, rows: int | None = None) -> Tensor:
        """Where experts should write their output, so that combine need not copy it."""
        shape = (self.max_rows if rows is None else rows, self.settings.hidden)
        return self.buffer("combine_x", shape, self.settings.dtype)

    def ll_combine_buffer(
        self, handle: LowLatencyHandle, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Where experts should write their output, so that ll_combine moves each row only once."""
        if not isinstance(handle, LowLatencyHandle):
            raise _not_a_handle("ll_combine_buffer", handle, "an ll_dispatch")
        return self.buffer("ll_combine_x", handle.shape, dtype or self.settings.dtype)

    @property
    def _window(self) -> Window:
        return self._exchange.window

    @property
    def network_bytes(self) -> int:
        """All that this rank has sent to other nodes, but in replays of a graph."""
        return self._exchange.network_bytes

    # Faults.

    def check(self) -> None:
        """Raises what finished calls have found on the device. It does not synchronise."""
        self._exchange.check()
        found, self._bad_data = self._bad_data, None
        if found is not None:
            raise faults.error_of(found)

    def _admit(self, call: str) -> None:
        """Begins a call of several collectives. Only now can it be refused and then repeated."""
        faults.admit(self.check, call)

    @contextlib.contextmanager
    def _round_trip(self, call: str) -> Iterator[None]:
        """Admits such a call, and keeps other threads from coming between its collectives."""
        if not self._turn.acquire(False):
            raise busy(call, self.rank)
        try:
            self._admit(call)
            yield
        finally:
            self._turn.release()

    def _despite_bad_data(self, call: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
        """One of those collectives. What would refuse it is kept for the next `check`."""
        return faults.despite_bad_data(self._hold_back, call, *arguments, **keywords)

    def _hold_back(self, fault: Fault) -> None:
        self._bad_data = self._bad_data or fault

    def status(self) -> GroupStatus:
        """What the device is doing. Any thread may ask, while kernels run and graphs replay."""
        return self._exchange.status()

    @exclusive
    def recover(self, wait_s: float | None = None) -> tuple[int, ...]:
        """Goes on after a fault, without the ranks that have failed, and returns all of those.

        Every rank that can calls this. Those that do within `wait_s` of the first (default: the
        group's timeout) move to fresh windows; a later one gets RankTimeoutError. Ranks and experts
        keep their numbers, and a failed rank's experts contribute zero. Earlier handles and views
        are void, and graphs must be captured again.
        """
        self._exchange = self._exchange.recover(wait_s)
        self._deferred = self._bad_data = None
        failed = self._window.info.failed
        self.failed_ranks = tuple(rank for rank in range(self.rank_size) if failed[rank])
        return self.failed_ranks

    @takes_tensors
    def affected_tokens(self, topk_ids: Tensor) -> Tensor:
        """Whether each token has a route to a failed rank, and so lacks part of its sum."""
        owners = topk_ids.div(self.experts_per_rank, rounding_mode="floor")
        affected = owners.new_zeros(len(owners), dtype=torch.bool)
        for rank in self.failed_ranks:
            affected |= (owners == rank).any(1)
        return affected

    def close(self) -> None:
        """Leaves the group. The name is free at once, and the window with the last view of it.

        A graph that holds the group's calls must not be replayed afterwards. If another thread is
        in a call, that call is aborted.
        """
        if not self._turn.acquire(False) and not waiting.abort_until(
            self._abort, lambda seconds: self._turn.acquire(timeout=seconds)
        ):
            raise busy("close", self.rank)
        try:
            exchange = self._exchange
            self._exchange, self._deferred = cast(Exchange, _Closed(exchange)), None
            exchange.close()
        finally:
            self._turn.release()

    def _abort(self) -> None:
        self._exchange.abort()

    def __getstate__(self) -> NoReturn:
        raise InvalidArgumentError(
            f"group {self.name!r} cannot be copied or pickled; of a layer, save the state_dict()"
        )

    def __enter__(self: T) -> T:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
