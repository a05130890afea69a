"""A Group's dispatch, when its tokens or their weights need a gradient."""

from typing import Any

import torch
from torch import Tensor

from tilemoe._autograd import gradient_of
from tilemoe.group.arguments import Identity, Tokens
from tilemoe.group.exchange import Exchange
from tilemoe.group.results import Handle, Received

_ARGUMENTS = "x", "topk_ids", "topk_weights", "scales"
_RESULTS = "recv_x", "recv_topk_ids", "recv_topk_weights", "recv_scales"


def are_wanted(x: Tensor, topk_weights: Tensor | None) -> bool:
    wanted = x.requires_grad or (topk_weights is not None and topk_weights.requires_grad)
    return wanted and torch.is_grad_enabled()


def _named(handle: Handle | None, suffix: str = "") -> dict[str, Tensor | None]:
    tensors = *(handle or (None, None)), getattr(handle, "dispatch_id", None)
    names = (name + suffix for name in (*Handle._fields, "dispatch_id"))
    return dict(zip(names, tensors, strict=True))


def dispatch(
    exchange: Exchange,
    tokens: Tokens,
    identity: Identity,
    handle: Handle | None,
    capacity: int,
    blocks: int,
    exact: bool,
) -> Received:
    """The results are never views of the window, as autograd may keep them."""
    if capacity >= 0:  # They are the op's own outputs.
        return exchange.dispatch(tokens, identity, handle, capacity, True, blocks, exact)

    # The rows are cut to those that arrived before autograd sees them, so no gradient is larger.
    def run() -> dict[str, Any]:
        got = exchange.dispatch(tokens, identity, handle, capacity, True, blocks, exact)
        delivered.append(got)
        # Autograd forbids writing to a result that is a slice.
        rows = (t.detach() if isinstance(t, Tensor) else t for t in got)
        return dict(zip(_RESULTS, rows, strict=False)) | _named(got.handle, "_out")

    delivered: list[Received] = []
    arguments = dict(zip(_ARGUMENTS, tokens, strict=True)) | _named(handle)
    settings = {"group": exchange.name, "num_experts": exchange.settings.num_experts}
    sizes = {"blocks": blocks, "token_bound": identity[1], "exact": exact}
    results = gradient_of("dispatch").record(arguments | settings | sizes, run)
    return Received._make((*(results[name] for name in _RESULTS), *delivered[0][len(_RESULTS) :]))
