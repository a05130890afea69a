"""The layer out of ops that have gradients. It takes the arguments of `moe_layer`, which has none,
and rounds where that does, so the two give the same bits."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tilemoe import _graphs, onnx, ops
from tilemoe._autograd import advising, save, saved_in
from tilemoe.definitions import DEFINITIONS
from tilemoe.group import Group, find_group
from tilemoe.layer import routed, router

Named = dict[str, Any]  # Those of moe_layer's arguments that are in use.

_STACK = "w1", "w2", "w1_scale", "w2_scale", "w1_bias", "w2_bias", "weight_format", "group_size"
_GATE = "activation", "alpha", "limit", "gate_cap", "up_cap"
_OF_TOKENS = "x", "topk_weights"
_OWN_COLLECTIVES = "weight_on_input", "max_workspace", "overlap"  # They may change those it makes.


def is_trainable(name: str, parameter: Tensor) -> bool:
    """Not so are codes, their scales, and what only steers the choice of experts."""
    fixed = name == "correction_bias" or name.endswith(("w1_scale", "w2_scale"))
    return parameter.is_floating_point() and parameter.itemsize > 1 and not fixed


def wants_gradient(*values: Any) -> bool:
    if not torch.is_grad_enabled():
        return False
    if torch.compiler.is_compiling():
        wanted = any(isinstance(value, Tensor) and value.requires_grad for value in values)
        return wanted and not onnx.is_exporting()  # An ONNX graph has no backward pass.
    return bool(torch._C._any_requires_grad(*values))


def call_layer(group: Group | None, **named: Any) -> Tensor:
    """`moe_layer` itself, unless an argument wants a gradient. The routes must then be given."""
    if not wants_gradient(*named.values()):
        return routed.infer(group, named)
    wanted = [name for name, value in named.items() if wants_gradient(value)]
    layer = _Layer(named, group)
    # Inference quantises the tokens for 8-bit experts, which no gradient passes. And a frozen layer
    # makes the collectives of inference, as a peer's tokens may want no gradient.
    quantises = any(named.get(name) is not None for name in ("w1_scale", "shared_w1_scale"))
    frozen = all(name in _OF_TOKENS for name in wanted)
    in_parts = layer.returns_routes or any(named.get(name) for name in _OWN_COLLECTIVES)
    differs = group is not None and (in_parts or group.nodes > 1)
    if not (quantises or (frozen and differs)):
        y: Tensor = layer.run()
    else:
        y = _RECOMPUTED(**named, group="" if group is None else group.name)
    return y


def _named(arguments: Sequence[Any]) -> Named:
    """The dispatcher leaves out trailing arguments that have their default."""
    return dict(zip(DEFINITIONS["moe_layer"].parameters, arguments, strict=False))


def _without_group(named: Named) -> tuple[Group | None, Named]:
    name = named.pop("group", None)
    return (find_group(name), {"token_bound": 0} | named) if name else (None, named)


def _served(*arguments: Any) -> Tensor:
    with torch.no_grad():
        return routed.infer(*_without_group(_named(arguments)))


def _gradients(grad_y: Tensor, wanted: list[int], *arguments: Any) -> list[Tensor]:
    """Those of the arguments at the `wanted` places, from the forward pass of training."""
    keys, not_excluded = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        not_excluded(keys.AutogradFunctionality, False),  # An op's kernel runs below autograd.
        not_excluded(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        given = [
            value.detach().requires_grad_(i in wanted) if isinstance(value, Tensor) else value
            for i, value in enumerate(arguments)
        ]
        group, named = _without_group(_named(given))
        y = _Layer(named, group, keeps_bits=False).run()
        found = torch.autograd.grad(y, [given[i] for i in wanted], grad_y)
    return [gradient.contiguous() for gradient in found]


class _Recomputed(torch.autograd.Function):
    """The forward pass is that of inference, and the backward pass begins with that of training.
    Both are ops, as a tracer cannot follow a backward pass that runs autograd itself."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        tensors = {i: value for i, value in enumerate(arguments) if isinstance(value, Tensor)}
        ctx.call = [None if i in tensors else a for i, a in enumerate(arguments)], list(tensors)
        save(ctx, list(tensors.values()))
        with torch._C._AutoDispatchBelowAutograd():
            return _RECOMPUTED(*arguments)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Any:
        attributes, places = ctx.call
        tensors = dict(zip(places, saved_in(ctx), strict=True))
        arguments = [tensors.get(i, value) for i, value in enumerate(attributes)]
        wanted = [i for i in places if ctx.needs_input_grad[i]]
        found = dict(zip(wanted, _GRADIENTS(grad_y, wanted, *arguments), strict=True))
        return tuple(found.get(i) for i in range(len(arguments)))


_RECOMPUTED = _graphs.define(
    f"recomputed_layer({routed.PARAMETERS}) -> Tensor", _served, lambda x, *_: x.new_empty(x.shape)
)
_graphs.LIBRARY.impl(_RECOMPUTED, _Recomputed.apply, "Autograd")
_GRADIENTS = _graphs.define(
    f"layer_gradients(Tensor grad_y, int[] wanted, {routed.PARAMETERS}) -> Tensor[]",
    _gradients,
    lambda _grad_y, wanted, *given: [given[i].new_empty(given[i].shape) for i in wanted],
)
_graphs.refuse_gradient(_GRADIENTS, "the layer's backward", _graphs.LIBRARY)


class _Layer:
    """A pass that only serves gradients need not keep the bits of inference, and so has one
    exchange for all choices. The experts' backward then gives the gradient of the routes' weights,
    which a sum of returned rows would take from their rounding to 8 bits."""

    def __init__(self, named: Named, group: Group | None, keeps_bits: bool = True) -> None:
        self._named = {name: value for name, value in named.items() if value is not None}
        self._group, self._invariant = group, named.get("invariant", False)
        self._experts = self._only(*_STACK, *_GATE, "invariant", "max_cores")
        self._bound, self.returns_routes = 0, False
        if group is not None:
            self._bound = named.get("token_bound") or group.settings.max_tokens
            low_latency = self._bound <= (group.settings.ll_max_tokens or 0)
            self.returns_routes = keeps_bits and (self._invariant or low_latency)

    def _only(self, *names: str, prefix: str = "") -> Named:
        return {name: self._named[prefix + name] for name in names if prefix + name in self._named}

    def run(self) -> Any:
        named, x = self._named, self._named["x"]
        ids = self._unpadded(named["topk_ids"])
        with torch.autocast(x.device.type, enabled=False):
            y = self._latent(x, named["topk_weights"].float(), ids)
            return y + self._shared(x) if "shared_w1" in named else y

    def _unpadded(self, ids: Tensor) -> Tensor:
        return router.unpadded(ids, self._named.get("padding"), self._named.get("num_tokens"))

    def _linear(self, x: Tensor, name: str, out_dtype: str = "auto") -> Any:
        return ops.linear(x, self._named[name], None, out_dtype, self._invariant)

    def _shared(self, x: Tensor) -> Any:
        scale = self._named.get("shared_scale", 1.0)
        if "shared_gate" in self._named:
            logit = self._linear(x, "shared_gate", "float32")
            weights = ops.grouped_topk(logit, 1, 1, 1, False, "sigmoid", scale)[0]
        else:
            weights = x.new_full((x.shape[0], 1), scale, dtype=torch.float32)
        ids = self._unpadded(torch.zeros_like(weights, dtype=torch.int32))
        has_own_gate = self._named.get("shared_activation", "same") != "same"
        gate = self._only(*_GATE, prefix="shared_" if has_own_gate else "")
        stack = self._only(*_STACK, prefix="shared_") | gate | self._only("invariant", "max_cores")
        return ops.fused_experts(x, topk_ids=ids, topk_weights=weights, **stack)

    def _latent(self, x: Tensor, weights: Tensor, ids: Tensor) -> Any:
        if "latent_up" not in self._named:
            return self._routed(x, weights, ids)
        y = self._routed(self._linear(x, "latent_down"), weights, ids)
        if "latent_scale" in self._named:
            y = ops.rms_norm(y, self._named["latent_scale"], self._named.get("latent_norm", 0.0))
        return router.blanked(self._linear(y, "latent_up"), self._named)

    def _routed(self, x: Tensor, weights: Tensor, ids: Tensor) -> Any:
        """One rank's op weights its input and adds identity experts. Otherwise both are done
        around it, by the token's own rank."""
        on_input = self._named.get("weight_on_input", False)
        identities = self._named.get("identity_experts", 0)
        if self._group is None and not self._invariant:
            options = {"weight_first": on_input, "identity_experts": identities}
            return self._on_this_rank(x, weights, ids, **options)
        if not identities:
            return (self._with_weighted_input if on_input else self._sums)(x, weights, ids)
        first = self._named["num_experts"]
        identity = (ids >= first) & (ids < first + identities)
        own = ops.moe_combine(x, weights, _row_numbers(x).where(identity, -1))
        others = ids.masked_fill(identity, -1)
        return (self._with_weighted_input if on_input else self._sums)(x, weights, others) + own

    def _with_weighted_input(self, x: Tensor, weights: Tensor, ids: Tensor) -> Any:
        """Each choice has rows of its own."""
        rows = [ops.moe_combine(x, column, _row_numbers(x)) for column in weights.split(1, 1)]
        return ops.moe_sum(torch.stack(self._by_choice(rows, ids), 1))

    def _sums(self, x: Tensor, weights: Tensor, ids: Tensor) -> Any:
        if self._group is None or not self.returns_routes:
            return self._round_trips([(x, weights, ids)])[0]
        # An owner must not add two of a token's routes, so each choice has an exchange to itself.
        tokens, topk = ids.shape
        rows = torch.cat(self._by_choice([x] * topk, ids))
        places = _row_numbers(rows).view(topk, tokens).T
        sent = (ids >= 0) & (ids < self._group.settings.num_experts)
        return ops.moe_combine(rows, weights, places.where(sent, -1))

    def _by_choice(self, rows: list[Tensor], ids: Tensor) -> list[Tensor]:
        """The unweighted result of each choice's rows."""
        ones = ids.new_ones(ids.shape[0], 1, dtype=torch.float32)
        pairs = zip(rows, ids.split(1, 1), strict=True)
        return self._round_trips([(x, ones, column) for x, column in pairs])

    def _on_this_rank(self, x: Tensor, weights: Tensor, ids: Tensor, **options: Any) -> Any:
        if self._experts["w1"].shape[0] > 0:
            return ops.fused_experts(
                x, topk_ids=ids, topk_weights=weights, **self._experts, **options
            )
        # No route ends here, but the peers' gradients need this rank's backward collectives.
        used = [t for t in (weights, *self._experts.values()) if wants_gradient(t)]
        return sum((t.flatten()[:0].sum().to(x.dtype) for t in used), x)

    def _together(self, batches: list[Any], **options: Any) -> list[Tensor]:
        """Batches of rows, weights and ids, in one call: a weight's gradient is rounded once."""
        if len(batches) == 1:
            return [self._on_this_rank(*batches[0], **options)]
        y = self._on_this_rank(
            *(torch.cat(parts) for parts in zip(*batches, strict=True)), **options
        )
        return list(y.split([x.shape[0] for x, _, _ in batches]))

    def _round_trips(self, batches: list[Any]) -> list[Tensor]:
        """For each batch, every token's weighted sum."""
        if (group := self._group) is None:
            return self._together(batches)
        compiling = torch.compiler.is_compiling()
        # Waiting for the count of rows spares keeping the worst case's. A graph cannot wait.
        in_graph = compiling or (
            group.device.type != "cpu" and torch.cuda.is_current_stream_capturing()
        )
        capacity = (
            group.rank_size * min(self._bound, group.settings.max_tokens) if in_graph else None
        )
        options = {"capacity": capacity, "copy": True, "max_tokens": self._bound}
        options |= self._only("layer_id")

        def collective(method: Any, *arguments: Any, **keywords: Any) -> Any:
            if compiling:
                return method(*arguments, **keywords)
            return group._despite_bad_data(method, *arguments, **keywords)

        with contextlib.nullcontext() if compiling else _turn_of(group):
            arrivals = [collective(group.dispatch, x, ids, w, **options) for x, w, ids in batches]
            results = self._together(
                [(got.x, got.topk_weights, got.topk_ids) for got in arrivals],
                expected_routes=self._bound * self._named["topk_ids"].shape[1],
            )
            pairs = zip(results, arrivals, strict=True)
            return [collective(group.combine, rows, got.handle) for rows, got in pairs]


@contextlib.contextmanager
def _turn_of(group: Group) -> Iterator[None]:
    advice = "In training, all ranks must want gradients, and keep their routers equal"
    with advising(advice), group._round_trip("layer"):
        yield


def _row_numbers(rows: Tensor) -> Tensor:
    return torch.arange(rows.shape[0], dtype=torch.int32, device=rows.device)[:, None]
