"""Routed experts alone, for callers that have routed the tokens: on one rank, or on a group."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import torch

from tilemoe import _graphs, onnx, ops
from tilemoe.definitions import DEFINITIONS
from tilemoe.group import Group, find_group
from tilemoe.group.turns import busy
from tilemoe.layer.weights import DTYPES, Experts, form_of
from tilemoe.quantization import PLAIN, Packing

_MOE_LAYER = vars(ops)["moe_layer"]  # As an attribute, it crashes mypy 2.5.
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

    @property
    def options(self) -> dict[str, Any]:
        """The attributes that the expert ops and `moe_layer` have in common."""
        named = {"activation": self.activation, "invariant": self.invariant}
        return named | self.constants | self.packing.options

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
            out_dtype="float16" if self.dtype == torch.float16 else "bfloat16",
            **self.options,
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


def is_low_latency(group: Group, max_tokens: int) -> bool:
    return 0 < max_tokens <= (group.settings.ll_max_tokens or 0)


def on_group(
    compute: Compute,
    group: Group,
    max_tokens: int,
    x: torch.Tensor,
    weights: torch.Tensor,
    ids: torch.Tensor,
    layer_id: torch.Tensor | None = None,
    weight_on_input: bool = False,
) -> torch.Tensor:
    """`layer_id` is what all ranks hold alike for this layer, and for no other."""
    named = compute.options | {"weight_on_input": weight_on_input}
    named["num_experts"] = group.settings.num_experts
    named |= {"topk_ids": ids, "topk_weights": weights, "layer_id": layer_id}
    named |= {"w1_bias": compute.biases[0], "w2_bias": compute.biases[1]}
    return call_layer(group, max_tokens, x, **compute.experts._asdict(), **named)


def call_layer(group: Group, max_tokens: int, x: torch.Tensor, **named: Any) -> torch.Tensor:
    return infer(group, named | {"x": x, "token_bound": max_tokens})


def _eagerly(named: dict[str, Any]) -> torch.Tensor:
    """By the op's quick way in, unless a profiler or a test has wrapped the op."""
    op: Any = ops.moe_layer
    y: torch.Tensor = op._by_name(named) if op is _MOE_LAYER else op(**named)
    return y


def infer(group: Group | None, named: dict[str, Any]) -> torch.Tensor:
    """`moe_layer`, taking its turn among the calls of the group's own methods."""
    if torch.compiler.is_compiling():
        op: Any = ops.moe_layer if group is None or onnx.is_exporting() else _ON_A_GROUP
        traced: torch.Tensor = op(**named) if group is None else op(**named, group=group.name)
        return traced
    if group is None:
        return _eagerly(named)
    if not group._turn.acquire(False):  # As Group._round_trip, which would take 2 µs longer.
        raise busy("layer", group.rank)
    try:
        group._admit("layer")
        result = _eagerly(named | {"group": group.name})
        if result.is_cpu and group.status().poisoned:  # The twin's call has ended, and failed.
            group.check()
        return result
    finally:
        group._turn.release()


def _on_a_group(*arguments: Any) -> torch.Tensor:
    named = dict(zip(DEFINITIONS["moe_layer"].parameters, arguments, strict=False))
    with torch.no_grad():
        return call_layer(find_group(named.pop("group")), named.pop("token_bound", 0), **named)


def _define(name: str, parameters: str, function: Any) -> Any:
    """An op for graphs that runs Python, and so raises a group's faults as tilemoe's own errors."""
    overload = _graphs.define(
        f"{name}({parameters}) -> Tensor", function, lambda x, *_: x.new_empty(x.shape)
    )
    _graphs.refuse_gradient(overload, "MoELayer", _graphs.LIBRARY)
    return overload


_SCHEMA = str(torch.ops.tilemoe.moe_layer.default._schema)
PARAMETERS = _SCHEMA.partition("(")[2].rpartition(") -> ")[0]  # Those of moe_layer.
_ON_A_GROUP = _define("moe_layer", PARAMETERS, _on_a_group)


def _as_op(x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, *rest: Any) -> torch.Tensor:
    *experts, activation, invariant, group, max_tokens = rest
    compute = Compute(Experts(*experts), activation, invariant, x.dtype)
    with torch.no_grad():
        return on_group(compute, find_group(group), max_tokens, x, weights, ids)


# Programs that the first release exported hold this op in place of moe_layer.
_define(
    "routed_experts",
    "Tensor x, Tensor topk_weights, Tensor topk_ids, Tensor w1, Tensor w2, "
    "Tensor? w1_scale, Tensor? w2_scale, str activation, bool invariant, str group, "
    "SymInt max_tokens",
    _as_op,
)


def load_kernels(like: torch.Tensor) -> None:
    """Runs PyTorch's copy of strided tokens. A kernel's first launch waits for an idle device,
    which never comes if another rank of this process is waiting for this one."""
    for tokens, dtype in itertools.product((1, 3, 1024), DTYPES):
        like.new_zeros(tokens, like.shape[-1], dtype=dtype)[:, ::2].contiguous()
