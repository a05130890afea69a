"""The low-latency mode of a group: one launch a call, and no count ever read by the host."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from tilemoe import devices, ops
from tilemoe._arguments import capacity_of, takes_tensors
from tilemoe.definitions import DEFINITIONS
from tilemoe.errors import InvalidArgumentError
from tilemoe.group._member import Member
from tilemoe.group.internode import low_latency as across
from tilemoe.group.internode.relay import Relay
from tilemoe.group.results import ByExpert, LowLatencyHandle, Slots

__all__ = ["ByExpert", "LowLatency", "LowLatencyHandle", "Slots"]

T = TypeVar("T")

_LAYOUTS = ("slots", "padded", "packed")
_COMBINE_KEYS = {key["name"]: key["key"] for key in DEFINITIONS["ll_combine"].keys}
_SLOT_VIEWS = ("recv_x", "recv_topk_ids", "recv_topk_weights", "recv_scales", "recv_src")


def _check_handle(op: str, handle: object) -> None:
    if not isinstance(handle, LowLatencyHandle | across.InterNodeHandle):
        raise InvalidArgumentError(
            f"{op}: handle is a {type(handle).__name__}, but must be the .handle of an ll_dispatch"
        )


class LowLatency(Member):
    @takes_tensors
    def ll_dispatch(
        self,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor | None = None,
        *,
        layout: str = "slots",
        quantize: str | None = None,
        fp8: torch.dtype | None = None,
        scales: torch.Tensor | None = None,
        transpose_scales: bool = False,
        capacity: int | None = None,
        copy: bool = False,
        defer: bool = False,
        blocks: int = 0,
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
        rows = capacity_of("ll_dispatch", capacity)
        fp8 = fp8 or devices.native_fp8(self.device)
        if not isinstance(fp8, torch.dtype):
            raise InvalidArgumentError(
                f"ll_dispatch: fp8 is {fp8!r}, not a torch.dtype; to quantise, give quantize='fp8'"
            )
        shared: dict[str, Any] = {"scales": scales, "quantize": quantize or "none", "fp8": fp8}
        if relay := self._span:
            form = layout, capacity, transpose_scales
            sent = across.dispatch(relay, x, topk_ids, topk_weights, shared, *form, blocks)
            return self._finish(relay, *sent, defer)
        name, experts = self._window.name, self.settings.num_experts
        shared |= {"group": name, "num_experts": experts, "blocks": blocks}

        if layout == "slots":
            call = functools.partial(ops.ll_dispatch, x, topk_ids, topk_weights, **shared)
            views = None if copy else self._slot_views(call)
            got = self._launch(call, views, defer)
            handle = LowLatencyHandle(got.token_slots, got.recv_rows, None, None, got.recv_x.shape)
            return Slots._make((*got[:6], handle))

        shared |= {"layout": layout, "transpose_scales": transpose_scales, "capacity": rows}
        call = functools.partial(ops.ll_dispatch_by_expert, x, topk_ids, **shared)
        got = self._launch(call, None, defer)
        scales = got.recv_scales
        if scales is not None and transpose_scales:
            scales = scales.mT
        handle = LowLatencyHandle._make((*got[4:], got.recv_x.shape))
        return ByExpert(got.recv_x, scales, got.count, got.src_info, got.layout_range, handle)

    def _slot_views(self, call: "functools.partial[Any]") -> dict[str, torch.Tensor | None]:
        """The window's buffers, shaped as this call's outputs."""
        (x, ids, weights), settings = call.args, call.keywords
        if x.dim() != 2 or ids.dim() != 2:  # The op will say so.
            return {}
        hidden, scales, quantize = x.shape[1], settings["scales"], settings["quantize"]
        dtype, sent = x.dtype, None if scales is None else (scales.shape[1:], scales.dtype)
        if quantize == "int8":
            dtype, sent = torch.int8, ((1,), torch.float32)
        elif quantize == "fp8_ue8m0":
            dtype, sent = settings["fp8"], ((-(-hidden // 512),), torch.int32)
        elif quantize != "none":
            dtype, sent = settings["fp8"], ((-(-hidden // 128),), torch.float32)
        rows = (
            ((hidden,), dtype),
            (ids.shape[1:], ids.dtype),
            None if weights is None else (ids.shape[1:], torch.float32),
            sent,
            ((), torch.int32),
        )
        slots = (self.rank_size, self.settings.ll_max_tokens or 0)
        return {
            name: self._view(f"ll_{name}", (*slots, *row[0]), row[1])
            for name, row in zip(_SLOT_VIEWS, rows, strict=True)
            if row is not None and slots[1] > 0
        }

    @takes_tensors
    def ll_combine(
        self,
        x: torch.Tensor,
        handle: LowLatencyHandle,
        topk_weights: torch.Tensor | None = None,
        *,
        slot_map: torch.Tensor | None = None,
        recv_topk_weights: torch.Tensor | None = None,
        push: bool | None = None,
        invariant: bool = False,
        defer: bool = False,
        blocks: int = 0,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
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
        if relay := self._span:
            more = slot_map, recv_topk_weights, push, invariant, blocks, out
            sent = across.combine(relay, x, handle, topk_weights, *more)
            return self._finish(relay, *sent, defer)
        _check_handle("ll_combine", handle)
        if slot_map is not None and handle.slot_map is not None:
            raise InvalidArgumentError(
                "ll_combine: slot_map was given, but the handle is by expert"
            )
        if slot_map is None and x.shape[:-1] != handle.shape[:-1]:
            raise InvalidArgumentError(
                f"ll_combine: x is {list(x.shape)}, but the dispatch delivered {list(handle.shape)}"
            )
        if push is None:
            buffer = self._bytes("ll_combine_x").data_ptr()
            push = x.untyped_storage().data_ptr() != buffer or bool(x.storage_offset())
        # For a dtype that has no key, the op names the dtype.
        key = f"{'push' if push else 'pull'}_{str(x.dtype).removeprefix('torch.')}"
        call = functools.partial(
            ops.ll_combine,
            x,
            handle.token_slots,
            handle.recv_counts,
            handle.slot_map if slot_map is None else slot_map,
            handle.layout_range,
            topk_weights,
            recv_topk_weights,
            self._window.name,
            blocks,
            tiling_key=_COMBINE_KEYS.get(key, -1),
        )
        y: torch.Tensor = self._launch(call, out, defer)
        return y

    def ll_combine_buffer(
        self, handle: LowLatencyHandle, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """Where experts should write their output, so that ll_combine moves each row only once."""
        _check_handle("ll_combine_buffer", handle)
        return self.buffer("ll_combine_x", handle.shape, dtype or self.settings.dtype)

    def receive(self) -> None:
        """Launches the second half of the call that was deferred, if there is one."""
        if self._deferred is not None:
            self._deferred()  # If this raises bad data of an earlier step, it is still due.
            self._deferred = None

    def _finish(self, relay: Relay, results: T, receive: Callable[[], None], defer: bool) -> T:
        self._deferred = relay.defer(receive)
        if not defer:
            self.receive()
        return results

    def _launch(self, call: Callable[..., Any], out: Any, defer: bool) -> Any:
        if not defer:
            return call(out=out)
        results = call(phase="send", out=out)
        self._deferred = functools.partial(call, phase="receive", out=results)
        return results
