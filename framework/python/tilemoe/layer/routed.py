"""The routed experts, on one rank or behind an exchange."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from tilemoe import _graphs, onnx, ops
from tilemoe.errors import InvalidArgumentError
from tilemoe.group import Group, find_group
from tilemoe.layer import router
from tilemoe.layer.config import GATE_CONSTANTS
from tilemoe.layer.weights import DTYPES, Experts, form_of
from tilemoe.quantization import PLAIN, Packing

_MAX_TOPK = 32  # Of any exchange.
_REHEARSED: set[tuple[Any, ...]] = set()


@dataclass
class Compute:
    """Experts, and how they are run."""

    experts: Experts
    activation: str
    invariant: bool
    dtype: torch.dtype  # Of the tokens.
    constants: dict[str, float] = field(default_factory=dict)  # The activation's.
    biases: tuple[torch.Tensor | None, torch.Tensor | None] = (None, None)
    packing: Packing = PLAIN

    def encode(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Tokens for 8-bit experts are quantised once, at home, and travel in half the bytes."""
        if self.experts.w1_scale is None:
            return x, None
        values, scales = ops.quantize(x, dtype=self.experts.w1.dtype, granularity="per_1x128")
        return values, scales

    def __call__(self, op: Any, x: torch.Tensor, scales: torch.Tensor | None, **rest: Any) -> Any:
        w1, w2, w1_scale, w2_scale = self.experts
        return op(
            x,
            w1,
            w2,
            w1_scale=w1_scale,
            w2_scale=w2_scale,
            x_scale=scales,
            w1_bias=self.biases[0],
            w2_bias=self.biases[1],
            activation=self.activation,
            invariant=self.invariant,
            out_dtype="float16" if self.dtype == torch.float16 else "bfloat16",
            weight_format=self.packing.weight_format,
            group_size=self.packing.group_size,
            **self.constants,
            **rest,
        )

    def rehearse(self) -> None:
        """Runs the experts on no tokens: they refuse now what they would after a dispatch."""
        w1, tensors = self.experts.w1, (*self.experts, *self.biases)
        form = form_of(tensors), self.activation, *self.constants.items(), self.dtype, self.packing
        if form in _REHEARSED or len(w1) == 0 or any(t.is_meta for t in tensors if t is not None):
            return
        x = w1.new_empty(0, self.experts.w2.shape[1], dtype=self.dtype)
        weights, ids = (w1.new_empty(0, 1, dtype=dtype) for dtype in (torch.float32, torch.int32))
        with torch.no_grad():
            on_one_rank(self, x, weights, ids)
        _REHEARSED.add(form)


def on_one_rank(
    compute: Compute,
    x: torch.Tensor,
    weights: torch.Tensor,
    ids: torch.Tensor,
    out: torch.Tensor | None = None,
    **options: Any,
) -> torch.Tensor:
    routes = {"topk_ids": ids, "topk_weights": weights, **options}
    y: torch.Tensor = compute(ops.fused_experts, *compute.encode(x), **routes, out=out)
    return y


def from_logits(
    compute: Compute, x: torch.Tensor, logits: torch.Tensor, **choice: Any
) -> torch.Tensor:
    rows, scales = compute.encode(x)
    y: torch.Tensor = compute(ops.fused_topk_experts, rows, scales, logits=logits, **choice)
    return y


Run = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]  # Of x, weights and ids.


def with_weighted_input(run: Run) -> Run:
    """Each choice has rows of its own, which the token's rank weights before it sends them."""

    def weighted(x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        ones = weights.new_ones(len(x), 1, dtype=torch.float32)
        choices = zip(weights.float().split(1, 1), ids.split(1, 1), strict=True)
        first, *rest = [run((x.float() * w).to(x.dtype), ones, column) for w, column in choices]
        return sum((y.float() for y in rest), first.float()).to(x.dtype) if rest else first

    return weighted


def with_identity_experts(run: Run, first: int, count: int) -> Run:
    """Their routes never leave the token's rank."""

    def both(x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        identity = (ids >= first) & (ids < first + count)
        tokens = torch.arange(len(x), dtype=torch.int32, device=x.device)[:, None]
        slots = torch.where(identity, tokens, -1)
        own: torch.Tensor = ops.convert_combine_input(x[None], slots, None, weights.float())
        return run(x, weights, ids.masked_fill(identity, -1)) + own

    return both


def is_low_latency(group: Group, max_tokens: int) -> bool:
    return 0 < max_tokens <= (group.settings.ll_max_tokens or 0)


class _Exchange:
    """One call. On one node nothing waits on the host, so all sizes follow from the bound."""

    def __init__(
        self,
        compute: Compute,
        group: Group,
        max_tokens: int,
        layer_id: torch.Tensor | None,
        *,
        views: bool,
    ) -> None:
        self.compute, self.group, self.max_tokens, self.views = compute, group, max_tokens, views
        self.identity: dict[str, Any] = {"layer_id": layer_id, "max_tokens": max_tokens}
        self.held = compute.experts.w1.shape[0]
        self.collective = group._despite_bad_data  # Peers count on the whole round trip.

    def run(self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        rows, scales = self.compute.encode(x)
        weights = weights.float()
        if is_low_latency(self.group, self.max_tokens):
            return self._by_expert(rows, scales, weights, ids)
        if not self.compute.invariant:
            return self._by_rank(rows, scales, weights, ids)

        # An owner must not add two of a token's routes, so each choice has an exchange to itself.
        ones, slots = _unit_routes(ids, self.group.settings.num_experts)
        choices = [self._by_rank(rows, scales, ones, column) for column in ids.split(1, 1)]
        # This sum is that of the other paths, where 0 × Inf is NaN. moe_combine would skip the row.
        y: torch.Tensor = ops.convert_combine_input(_joined(choices)[None], slots, None, weights)
        return y

    def _by_rank(
        self, x: torch.Tensor, scales: torch.Tensor | None, weights: torch.Tensor, ids: torch.Tensor
    ) -> torch.Tensor:
        """A token goes to each of its ranks, and the weighted sum of its routes there returns."""
        group, dtype = self.group, self.compute.dtype
        # Between nodes the host knows the count anyway, and no buffer saves a copy.
        capacity = group.rank_size * self.max_tokens if group.nodes == 1 else None
        got = self.collective(
            group.dispatch,
            x,
            ids,
            weights,
            scales=scales,
            capacity=capacity,
            copy=not self.views,
            **self.identity,
        )
        out = group.buffer("combine_x", got.x.shape, dtype) if self.views and capacity else None
        routes = {"topk_ids": got.topk_ids, "topk_weights": got.topk_weights}
        expected = self.max_tokens * ids.shape[1]  # Most ids are of other ranks' experts.
        rows = self._experts(ops.fused_experts, got, out, **routes, expected_routes=expected)
        return self.collective(group.combine, rows, got.handle)

    def _by_expert(
        self, x: torch.Tensor, scales: torch.Tensor | None, weights: torch.Tensor, ids: torch.Tensor
    ) -> torch.Tensor:
        """A row returns for each route, and the origin sums them as one rank alone would."""
        group, routes = self.group, self.max_tokens * ids.shape[1]
        capacity = group.rank_size * routes
        got = self.collective(
            group.ll_dispatch,
            x,
            ids,
            scales=scales,
            layout="packed",
            capacity=capacity,
            **self.identity,
        )
        out = group.ll_combine_buffer(got.handle, self.compute.dtype) if self.views else None
        counts = {"count": got.count[: self.held], "expected_rows": routes}
        rows = self._experts(ops.fused_experts_by_expert, got, out, **counts)
        return self.collective(
            group.ll_combine,
            rows,
            got.handle,
            weights,
            push=False,
            invariant=self.compute.invariant,
        )

    def _experts(self, op: Any, got: Any, out: torch.Tensor | None, **routing: Any) -> Any:
        if self.held > 0:
            return self.compute(op, got.x, got.scales, out=out, **routing)
        return got.x.to(self.compute.dtype) if out is None else out  # No route ends here.


def _unit_routes(ids: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A weight of 1 for each token, and each route's row, or -1, when they lie choice by choice."""
    tokens, topk = ids.shape
    rows = torch.arange(tokens * topk, dtype=torch.int32, device=ids.device).view(topk, tokens).T
    slots = rows.masked_fill((ids < 0) | (ids >= experts), -1)
    return ids.new_ones(tokens, 1, dtype=torch.float32), slots


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    """With `out`, cat escapes autocast, which refuses the 16-bit dtype that is not its own."""
    rows, columns = parts[0].shape
    return torch.cat(parts, out=parts[0].new_empty(len(parts) * rows, columns))


def _checked(
    compute: Compute,
    group: Group,
    max_tokens: int,
    x: torch.Tensor,
    weights: torch.Tensor,
    ids: torch.Tensor,
    layer_id: torch.Tensor | None,
) -> torch.Tensor:
    """Refuses now whatever the combine would: by then, peers are a call ahead."""
    settings = group.settings
    most = max(settings.max_tokens, settings.ll_max_tokens or 0)
    if not 0 <= max_tokens <= most:
        raise InvalidArgumentError(f"layer: max_tokens is {max_tokens}, but the group holds {most}")
    if len(x) > max_tokens:
        raise InvalidArgumentError(f"layer: x has {len(x)} tokens, but max_tokens is {max_tokens}")
    row_bytes, room = x.shape[1] * x.itemsize, settings.hidden * settings.dtype.itemsize
    if row_bytes > room:
        raise InvalidArgumentError(
            f"layer: rows return as {x.shape[1]} {x.dtype}, "
            f"but the group's hidden and dtype are {settings.hidden} and {settings.dtype}"
        )
    if ids.dim() != 2 or weights.shape != ids.shape or weights.device != x.device:
        raise InvalidArgumentError(
            f"layer: routing has weights {list(weights.shape)} on {weights.device} and ids "
            f"{list(ids.shape)}, but both must be [{len(x)}, top-k] on {x.device}"
        )
    if ids.shape[1] > _MAX_TOPK:
        raise InvalidArgumentError(f"layer: top-k is {ids.shape[1]}, more than {_MAX_TOPK}")
    if compute.experts.w1.device != x.device:
        raise InvalidArgumentError(
            f"layer: x is on {x.device}, but the experts are on {compute.experts.w1.device}"
        )
    bound = max(max_tokens, 1)
    rows = group.rank_size * bound * ids.shape[1]
    fits = rows * row_bytes <= (settings.ll_combine_rows or rows) * room
    if is_low_latency(group, bound) and not fits:
        raise InvalidArgumentError(
            f"layer: {group.rank_size} ranks × {bound} tokens × top-{ids.shape[1]} need {rows} "
            f"rows, but the group's ll_combine_rows is {settings.ll_combine_rows}"
        )
    with group._round_trip("layer"):
        return _Exchange(compute, group, bound, layer_id, views=True).run(x, weights, ids)


def on_group(
    compute: Compute,
    group: Group,
    max_tokens: int,
    x: torch.Tensor,
    weights: torch.Tensor,
    ids: torch.Tensor,
    layer_id: torch.Tensor | None = None,
) -> torch.Tensor:
    """`layer_id` is what all ranks hold alike for this layer, and for no other."""
    if onnx.is_exporting():
        return _Exchange(compute, group, max_tokens, layer_id, views=False).run(x, weights, ids)
    tensors = (*compute.experts, *compute.biases)
    if torch.compiler.is_compiling() or torch._C._any_requires_grad(x, weights, *tensors):
        settings = (compute.activation, compute.invariant, group.name, max_tokens, layer_id)
        named = compute.constants | compute.packing.options
        y: torch.Tensor = _IN_GRAPHS(
            x, weights, ids, *compute.experts, *settings, *compute.biases, **named
        )
        return y
    return _checked(compute, group, max_tokens, x, weights, ids, layer_id)


_LATER_DEFAULTS: tuple[Any, ...] = (None,) * (3 + len(GATE_CONSTANTS)) + PLAIN


def _as_op(x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, *rest: Any) -> torch.Tensor:
    experts, (activation, invariant, group, max_tokens) = rest[:4], rest[4:8]
    # The dispatcher leaves out trailing defaults.
    layer_id, w1_bias, w2_bias, *values = rest[8:] + _LATER_DEFAULTS[len(rest) - 8 :]
    pairs = zip(GATE_CONSTANTS, values, strict=False)
    constants: dict[str, Any] = {name: value for name, value in pairs if value is not None}
    later = constants, (w1_bias, w2_bias), Packing(*values[len(GATE_CONSTANTS) :])
    compute = Compute(Experts(*experts), activation, invariant, x.dtype, *later)
    compute.rehearse()
    with torch.no_grad():
        return _checked(compute, find_group(group), max_tokens, x, weights, ids, layer_id)


# To a graph the whole round trip is one op, since no compiler knows how long a view of the window
# holds. That also leaves the choice of exchange to run time.
_graphs.LIBRARY.define(
    "routed_experts(Tensor x, Tensor topk_weights, Tensor topk_ids, Tensor w1, Tensor w2, "
    "Tensor? w1_scale, Tensor? w2_scale, str activation, bool invariant, str group, "
    "SymInt max_tokens, Tensor? layer_id=None, Tensor? w1_bias=None, Tensor? w2_bias=None, "
    f"{', '.join(f'float? {name}=None' for name in GATE_CONSTANTS)}, "
    'str weight_format="plain", int group_size=0) -> Tensor'
)
_IN_GRAPHS = torch.ops.tilemoe_graph.routed_experts.default
_graphs.LIBRARY.impl(_IN_GRAPHS, _as_op, "CompositeExplicitAutograd")
torch.library.register_fake(_IN_GRAPHS, lambda x, *_: x.new_empty(x.shape), lib=_graphs.LIBRARY)
_graphs.refuse_gradient(_IN_GRAPHS, "MoELayer", _graphs.LIBRARY)
_graphs.keep_in_order(_IN_GRAPHS)


def load_kernels(like: torch.Tensor) -> None:
    """Runs the few of PyTorch's kernels that a layer uses. A kernel's first launch waits for an
    idle device, which never comes if another rank of this process is waiting for this one."""
    for tokens, dtype in itertools.product((1, 3, 1024), DTYPES):
        rows = like.new_zeros(tokens, like.shape[-1], dtype=dtype)
        _joined([rows + rows] * 2)
        rows.float()  # For a caller's routing weights,
        rows[:, ::2].contiguous()  # and strided tokens.
        router.normed(rows, rows[0], 1.0)
    for tokens, topk, dtype in itertools.product((1, 3), (1, 2), (torch.int32, torch.int64)):
        ids = like.new_zeros(tokens, 2 * topk, dtype=dtype)[:, :topk]
        for layout in ids, ids.contiguous():
            ones, slots = _unit_routes(layout, 1)
            slots.contiguous()
            live = slots[:, :1].contiguous()
            for x in (like.new_zeros(tokens, like.shape[-1], dtype=dtype) for dtype in DTYPES):
                run = with_identity_experts(with_weighted_input(lambda x, *_: x), 1, 1)
                run(x, ones.expand(-1, topk).contiguous(), layout | live)
