"""The layer on a group that spans nodes, whose exchange is no op that `moe_layer` could call."""

from collections.abc import Callable
from typing import Any

import torch

from tilemoe import ops
from tilemoe.errors import InvalidArgumentError
from tilemoe.group import Group

Run = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]  # Of x, weights and ids.


def forward(
    layer: Any, run: Run, x: torch.Tensor, routing: Any, marks: dict[str, torch.Tensor]
) -> torch.Tensor:
    """A MoELayer without its shared experts. `run` is its routed experts on the group."""
    config, extras = layer.config, layer.extras
    padding = {name: tensor for name, tensor in marks.items() if name != "input_ids"}

    def unpadded(factors: torch.Tensor, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if padding:
            ids = ids | ops.topk_route(x.new_zeros(x.shape[0], 1), topk=1, **padding)[1]  # 0 or -1
        return factors, ids

    experts: Run = with_weighted_input(run) if config.weight_on_input else run
    if config.identity_experts:
        experts = _with_identity_experts(experts, config.num_experts, config.identity_experts)
    rows = ops.linear(x, extras.latent_down, invariant=layer.invariant) if config.latent else x
    y = experts(rows, *(layer.route(x, **marks) if routing is None else unpadded(*routing)))
    if config.latent_norm is not None:
        y = ops.rms_norm(y, extras.latent_scale, layer._of_experts.named().get("latent_norm", 0.0))
    return ops.linear(y, extras.latent_up, invariant=layer.invariant) if config.latent else y


def with_weighted_input(run: Run) -> Run:
    """Each choice has rows of its own, which the token's rank weights before it sends them."""

    def weighted(x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        ones = weights.new_ones(len(x), 1, dtype=torch.float32)
        choices = zip(weights.float().split(1, 1), ids.split(1, 1), strict=True)
        first, *rest = [run((x.float() * w).to(x.dtype), ones, column) for w, column in choices]
        return sum((y.float() for y in rest), first.float()).to(x.dtype) if rest else first

    return weighted


def _with_identity_experts(run: Run, first: int, count: int) -> Run:
    """Their routes never leave the token's rank."""

    def both(x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        identity = (ids >= first) & (ids < first + count)
        tokens = torch.arange(len(x), dtype=torch.int32, device=x.device)[:, None]
        slots = torch.where(identity, tokens, -1)
        own: torch.Tensor = ops.convert_combine_input(x[None], slots, None, weights.float())
        return run(x, weights, ids.masked_fill(identity, -1)) + own

    return both


def exchanged(
    compute: Any,
    group: Group,
    bound: int,
    x: torch.Tensor,
    weights: torch.Tensor,
    ids: torch.Tensor,
    layer_id: torch.Tensor | None,
) -> torch.Tensor:
    """Refuses now whatever the combine would: by then, peers are a call ahead."""
    most = max(group.settings.max_tokens, group.settings.ll_max_tokens or 0)
    if not 0 <= bound <= most:
        raise InvalidArgumentError(f"layer: max_tokens is {bound}, but the group holds {most}")
    if len(x) > bound:
        raise InvalidArgumentError(f"layer: x has {len(x)} tokens, but max_tokens is {bound}")
    if ids.dim() != 2 or weights.shape != ids.shape:
        raise InvalidArgumentError(
            f"layer: routing has weights {list(weights.shape)} and ids {list(ids.shape)}"
        )
    identity: dict[str, Any] = {"layer_id": layer_id, "max_tokens": max(bound, 1)}
    collective = group._despite_bad_data  # Peers count on the whole round trip.
    held, own_routes = len(compute.experts.w1), max(bound, 1) * ids.shape[1]

    def experts(op: Any, got: Any, **routing: Any) -> Any:
        return compute(op, got.x, got.scales, **routing) if held else got.x.to(x.dtype)

    def by_rank(factors: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        got = collective(group.dispatch, rows, chosen, factors, scales=scales, **identity)
        routes = {"topk_ids": got.topk_ids, "topk_weights": got.topk_weights}
        sums = experts(ops.fused_experts, got, **routes, expected_routes=own_routes)
        return collective(group.combine, sums, got.handle)

    with group._round_trip("layer"):
        (rows, scales), weights = compute.encode(x), weights.float()
        if max(bound, 1) <= (group.settings.ll_max_tokens or 0):
            form: Any = {"layout": "packed", "capacity": group.rank_size * own_routes}
            got: Any = collective(group.ll_dispatch, rows, ids, scales=scales, **form, **identity)
            counts = {"count": got.count[:held], "expected_rows": own_routes}
            back = experts(ops.fused_experts_by_expert, got, **counts), got.handle, weights
            return collective(group.ll_combine, *back, push=False, invariant=compute.invariant)
        if not compute.invariant:
            return by_rank(weights, ids)

        # An owner must not add two of a token's routes, so each choice has an exchange to itself.
        ones = weights.new_ones(len(x), 1)
        parts = x.new_empty(*ids.shape, x.shape[1])
        for k, column in enumerate(ids.split(1, 1)):
            parts[:, k] = by_rank(ones, column)
        slots = torch.arange(ids.numel(), dtype=torch.int32, device=x.device).view(ids.shape)
        slots = slots.masked_fill((ids < 0) | (ids >= group.settings.num_experts), -1)
        y: torch.Tensor = ops.convert_combine_input(parts, slots, None, weights)
        return y
