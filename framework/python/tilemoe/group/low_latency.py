"""The low-latency mode: one op a call, and no count ever read by the host."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilemoe import _outputs, ops
from tilemoe.definitions import DEFINITIONS, DTYPES_BY_NAME
from tilemoe.group.arguments import Encoding, Form, Identity, Receive, Tokens
from tilemoe.group.endpoint import Endpoint
from tilemoe.group.results import ByExpert, LowLatencyHandle, Slots

_DISPATCH = DEFINITIONS["ll_dispatch"]
_SLOT_VIEWS = [(output["name"], f"ll_{output['name']}") for output in _DISPATCH.outputs[:5]]
_COMBINE_KEYS: dict[tuple[str, torch.dtype], int] = {
    (way, DTYPES_BY_NAME[dtype]): key["key"]
    for key in DEFINITIONS["ll_combine"].keys
    for way, dtype in [key["name"].split("_")]
}


def dispatch(
    endpoint: Endpoint,
    tokens: Tokens,
    identity: Identity,
    encoding: Encoding,
    form: Form,
    copy: bool,
    defer: bool,
    blocks: int,
) -> tuple[Slots | ByExpert, Receive | None]:
    layout, capacity, transpose_scales = form
    group = endpoint.name, endpoint.settings.num_experts
    dispatch_id = tokens[0].new_empty(1, dtype=torch.int32)
    given: dict[str, Tensor | None] = {"dispatch_id": dispatch_id}
    if layout == "slots":
        arguments: tuple[Any, ...] = (*tokens, *group, *encoding, blocks)
        if not copy and not endpoint.spans_nodes:
            _add_slot_views(endpoint, (*arguments, "all", None, 0), given)
        got, receive = _launch(ops.ll_dispatch, arguments, identity, given, defer)
        handle = LowLatencyHandle(got.token_slots, got.recv_rows, None, None, got.recv_x.shape)
        handle.dispatch_id, handle.token_bound = dispatch_id, identity[1]
        return Slots._make((*got[:6], handle)), receive

    x, ids, _, scales = tokens
    arguments = (x, ids, scales, *group, layout, capacity, *encoding, transpose_scales, blocks)
    got, receive = _launch(ops.ll_dispatch_by_expert, arguments, identity, given, defer)
    scales = got.recv_scales
    if scales is not None and transpose_scales:
        scales = scales.mT
    handle = LowLatencyHandle(
        got.token_slots, got.recv_tokens, got.slot_map, got.layout_range, got.recv_x.shape
    )
    handle.dispatch_id, handle.token_bound = dispatch_id, identity[1]
    return ByExpert(got.recv_x, scales, got.count, got.src_info, got.layout_range, handle), receive


def _add_slot_views(
    endpoint: Endpoint, arguments: tuple[Any, ...], out: dict[str, Tensor | None]
) -> None:
    """The window's buffers, shaped as this call's outputs."""
    try:
        specs = _outputs.infer(_DISPATCH, arguments, remember=True)
    except (AttributeError, LookupError, TypeError):  # The op will name the bad argument.
        return
    for (name, buffer), spec in zip(_SLOT_VIEWS, specs, strict=False):
        if spec is not None:
            out[name] = endpoint.buffers.view(buffer, spec.shape, spec.dtype)


def combine_key(dtype: torch.dtype, push: bool) -> int:
    """For a dtype that has no key, the op names the dtype."""
    return _COMBINE_KEYS.get(("push" if push else "pull", dtype), -1)


def combine(
    endpoint: Endpoint,
    x: Tensor,
    handle: LowLatencyHandle,
    weights: Tensor | None,
    slot_map: Tensor | None,
    recv_weights: Tensor | None,
    push: bool,
    invariant: bool,
    defer: bool,
    blocks: int,
    out: Tensor | None,
) -> tuple[Tensor, Receive | None]:
    arguments = (
        x,
        handle.token_slots,
        handle.recv_counts,
        handle.slot_map if slot_map is None else slot_map,
        handle.layout_range,
        weights,
        recv_weights,
        endpoint.name,
        blocks,
    )
    key = combine_key(x.dtype, push)
    after = handle.dispatch_id, handle.token_bound, bool(invariant)
    return _launch(ops.ll_combine, arguments, after, out, defer, key)


def _launch(
    op: Callable[..., Any],
    before: tuple[Any, ...],
    after: tuple[Any, ...],
    out: Any,
    defer: bool,
    key: int = -1,
) -> tuple[Any, Receive | None]:
    """The op's arguments come `before` and `after` its phase."""
    results = op(*before, "send" if defer else "all", *after, out=out, tiling_key=key)
    if not defer:
        return results, None
    receive = functools.partial(op, *before, "receive", *after, out=results, tiling_key=key)
    return results, receive if torch.is_grad_enabled() else functools.partial(_no_grad, receive)


def _no_grad(receive: Receive) -> None:
    """As in the first half, the inputs may require a gradient."""
    with torch.set_grad_enabled(False):
        receive()
