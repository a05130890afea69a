"""The layer in plain PyTorch, which knows nothing of ranks or kernels, to check results against."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch.nn import functional

from tilemoe.layer.config import LayerConfig
from tilemoe.layer.weights import (
    BLOCK_SIDES,
    NO_EXTRAS,
    SCALE_BLOCK,
    Experts,
    Extras,
    Weights,
    dequantized,
)
from tilemoe.quantization import PLAIN, Packing, Quantized

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda z: functional.gelu(z, approximate="tanh"),
    "relu2": lambda z: z.relu().square(),
}
_SCORES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "softmax": lambda z: z.softmax(1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda z: functional.softplus(z).sqrt(),
}
_NEAR_TIE = 1e-4  # Rounding in float32 may turn a closer call either way.
# How far h may lie from ours, relative to its size, when it is quantised. Hopper's tensor cores
# keep only about 13 bits of a sum of fp8 products.
_H_ERROR = {"cpu": 2**-14, "cuda": 2**-8}


def _capped(values: torch.Tensor, cap: float) -> torch.Tensor:
    return cap * (values / cap).tanh() if cap else values


def gated(
    gate: torch.Tensor,
    up: torch.Tensor,
    activation: str,
    alpha: float = 1.702,
    limit: float = 7.0,
    gate_cap: float = 0.0,
    up_cap: float = 0.0,
) -> torch.Tensor:
    """What lies between an expert's two products."""
    if activation in _ACTIVATIONS:
        return _ACTIVATIONS[activation](gate) * up
    if activation == "swiglu_softcap":
        return _capped(gate, gate_cap) * gate.sigmoid() * _capped(up, up_cap)
    held, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "clamped_swiglu":
        return held * (alpha * held).sigmoid() * (up + 1)
    if activation == "swiglu_limit":
        return functional.silu(held) * up
    return functional.silu(gate).clamp(max=limit) * up


def _logits(config: LayerConfig, weights: Weights, extras: Extras, x: torch.Tensor) -> torch.Tensor:
    rows = x.double()
    if extras.router_scale is not None and config.router_norm is not None:
        length = (rows.square().sum(1, keepdim=True) + config.hidden * config.router_norm).sqrt()
        rows = (rows / length * extras.router_scale).to(x.dtype).double()
    bias = 0 if extras.router_bias is None else extras.router_bias
    return _capped(rows @ weights.router.double().T + bias, config.logit_cap)


def misrouted(
    config: LayerConfig,
    weights: Weights,
    x: torch.Tensor,
    routing: Sequence[torch.Tensor],
    extras: Extras = NO_EXTRAS,
) -> torch.Tensor:
    """Whether each token's weights and ids differ from those that float64 gives. In a hash layer
    only the weights are checked."""
    logits = _logits(config, weights, extras, x)
    scores = _SCORES[config.scoring](logits)
    counted = config.group_best or (2 if config.correction_bias else 1)
    if weights.correction_bias is None:
        keys = logits if counted == 1 else scores
    else:
        keys = (logits if config.bias_on_logits else scores) + weights.correction_bias

    def best(values: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        ranked = functional.pad(values, (0, 1), value=-torch.inf).topk(count + 1).values
        return values >= ranked[:, -2, None], ranked[:, -2] - ranked[:, -1] > _NEAR_TIE

    grouped = keys.unflatten(1, (config.groups, -1))
    counted = min(counted, grouped.shape[2])
    kept, groups_clear = best(grouped.topk(counted).values.sum(2), config.topk_groups)
    chosen, clear = best(grouped.masked_fill(~kept[..., None], -torch.inf).flatten(1), config.topk)
    if config.vocabulary:
        chosen = torch.zeros_like(chosen).scatter_(1, routing[1].long(), True)

    expected = scores * chosen
    if config.renormalize:
        expected /= expected.sum(1, keepdim=True)
    if extras.expert_scale is not None:
        expected *= extras.expert_scale
    actual = torch.zeros_like(expected).scatter_add_(1, routing[1].long(), routing[0].double())
    close = torch.isclose(actual, expected * config.routed_scale, rtol=1e-3, atol=1e-9)
    return ~close.all(1) & clear & groups_clear


class Expected(NamedTuple):
    y: torch.Tensor  # float32
    slack: torch.Tensor  # For each row, the distance from y that rounding can explain.

    def wrong(self, y: torch.Tensor) -> torch.Tensor:
        return torch.logical_not((y - self.y).norm(dim=1) <= self.slack)  # A NaN is wrong too.

    def error(self, y: torch.Tensor) -> float:
        """Of all rows together, relative to their norm."""
        return float((y - self.y).norm() / self.y.norm().clamp(min=1e-30))


def _block_scales(rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Each element's scale, which takes the largest of its 128 columns to the limit of `dtype`."""
    columns = rows.shape[1]
    blocks = functional.pad(rows.abs(), (0, -columns % SCALE_BLOCK)).unflatten(1, (-1, SCALE_BLOCK))
    # A tensor, as PyTorch's GPU kernels would multiply by a number's reciprocal, and break ties.
    limit = rows.new_tensor(torch.finfo(dtype).max if dtype.is_floating_point else 127)
    scales = (blocks.amax(2) / limit).clamp(min=torch.finfo(torch.float32).tiny)
    return torch.repeat_interleave(scales, SCALE_BLOCK, 1)[:, :columns]


def _rounded(rows: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    quotients = rows / scales
    return (quotients.to(dtype).float() if dtype.is_floating_point else quotients.round()) * scales


def _widened(
    values: torch.Tensor, scale: torch.Tensor | None, parts: int, packing: Packing
) -> torch.Tensor:
    """Each of the `parts`, a gate and an up, has its own blocks, whose count tells their size."""
    if packing != PLAIN:
        return Quantized.unpacked(values, packing).widened()
    if scale is None or scale.numel() == 1:
        return dequantized(values, scale)
    pairs = list(zip(values.chunk(parts), scale.chunk(parts), strict=True))
    high, wide = (
        next(side for side in (*BLOCK_SIDES, 1, size) if -(-size // side) == count)
        for size, count in zip(*(tensor.shape for tensor in pairs[0]), strict=True)
    )
    return torch.cat([dequantized(*pair, (high, wide)) for pair in pairs])


def _expert(
    config: LayerConfig, experts: Experts, extras: Extras | None, index: int, x: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """One expert's rows, and for each the distance that rounding can explain. Shared experts
    have no `extras`.

    With 8-bit weights x and h are quantised as the kernels do it. That is then no error, except
    where h lies so close to a tie that it may have been rounded the other way.
    """
    packing = config.packing(shared=extras is None)
    w1, w2 = (
        _widened(values[index], None if scale is None else scale[index], parts, packing)
        for values, scale, parts in (
            (experts.w1, experts.w1_scale, config.w1_rows(1)),
            (experts.w2, experts.w2_scale, 1),
        )
    )
    dtype, quantised = experts.w1.dtype, experts.w1_scale is not None
    rounding, inputs = torch.finfo(torch.bfloat16 if quantised else x.dtype).eps, x.float()
    if quantised:
        inputs = _rounded(inputs, _block_scales(inputs, dtype), dtype)
    biases = (None, None) if extras is None else (extras.w1_bias, extras.w2_bias)
    b1, b2 = (0 if bias is None else bias[index].float() for bias in biases)
    z = inputs @ w1.T + b1
    gate, up = z.chunk(2, 1) if config.gated else (z, torch.ones_like(z))
    activation, constants = config.gate_function(shared=extras is None)
    h = gated(gate, up, activation, **constants)
    ties = torch.zeros_like(h)
    if quantised:
        scales, error = _block_scales(h, dtype), _H_ERROR[x.device.type]
        low, h, high = (_rounded(h * f, scales, dtype) for f in (1 - error, 1, 1 + error))
        ties = 1.25 * (high - low)  # A tie that is turned moves h by the whole step.
    rows, reach = h @ w2.T + b2, w2.norm(dim=0)
    # A row is rounded, and so are the terms of its sums, which may have cancelled.
    size = rows.norm(dim=1) + (h * reach).norm(dim=1)
    return rows, torch.hypot(rounding * size, (ties * reach).norm(dim=1))


def forward(
    config: LayerConfig,
    ranks: Sequence[Weights],
    x: torch.Tensor,
    routing: Sequence[torch.Tensor],
    extras: Sequence[Extras] = (),
    summed: Callable[[torch.Tensor], torch.Tensor] = lambda part: part,
) -> Expected:
    """`ranks` are the weights of every rank, in order, and `extras` go with them. If other
    processes have the other experts, `summed` adds their parts of the routed experts' result."""
    with torch.autocast(x.device.type, enabled=False):
        return _forward(config, ranks, x, routing, extras or [NO_EXTRAS] * len(ranks), summed)


def _routed(
    config: LayerConfig,
    ranks: Sequence[tuple[Experts, Extras]],
    x: torch.Tensor,
    routing: Sequence[torch.Tensor],
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's sum, and its slack squared: the errors of its routes are independent."""
    weights, ids = routing
    identity = (ids >= config.num_experts) & (ids < config.choices)
    y = torch.where(identity.any(1, keepdim=True), x.float() * (weights * identity).sum(1, True), 0)
    squares = (torch.finfo(x.dtype).eps * y.norm(dim=1)).double().square()
    held = [(experts, extras, i) for experts, extras in ranks for i in range(len(experts.w1))]
    for number, expert in enumerate(held):
        tokens, choices = (ids == number).nonzero().T
        if len(tokens):
            inputs, factors = x[tokens], weights[tokens, choices].float()
            if config.weight_on_input:
                inputs, factors = (inputs * factors[:, None]).to(x.dtype), torch.ones_like(factors)
            rows, slack = _expert(config, *expert, inputs)
            y.index_add_(0, tokens, rows * factors[:, None])
            squares.index_add_(0, tokens, (slack * factors).double().square())
    return y, squares


def _forward(
    config: LayerConfig,
    ranks: Sequence[Weights],
    x: torch.Tensor,
    routing: Sequence[torch.Tensor],
    extras: Sequence[Extras],
    summed: Callable[[torch.Tensor], torch.Tensor],
) -> Expected:
    limits, exact = torch.finfo(x.dtype), x.float()
    stacks = [(rank.experts, own) for rank, own in zip(ranks, extras, strict=True)]
    down, up = extras[0].latent_down, extras[0].latent_up
    narrow = x if down is None else (exact @ down.float().T).to(x.dtype)
    y, squares = (summed(part).to(x.device) for part in _routed(config, stacks, narrow, routing))
    if up is not None:
        squares += (limits.eps * y.norm(dim=1)).double().square()
        if (scale := extras[0].latent_scale) is not None and config.latent_norm is not None:
            factors = (y.square().mean(1, keepdim=True) + config.latent_norm).rsqrt() * scale
            y, squares = y * factors, squares * factors.double().square().mean(1)
            squares += (limits.eps * y.norm(dim=1)).double().square()
        y, squares = y @ up.float().T, squares * up.double().square().sum() / config.latent
    if (shared := ranks[0].shared) is not None:
        gate = ranks[0].shared_gate
        factors = exact.new_ones(len(x)) if gate is None else (exact @ gate[0].float()).sigmoid()
        rows, slack = _expert(config, shared, None, 0, x)
        y += rows * config.shared_scale * factors[:, None]
        squares += (slack * config.shared_scale * factors).double().square()
    squares += (limits.eps * y.norm(dim=1)).double().square()  # The sum is rounded too.
    underflow = config.topk * config.hidden**0.5 * limits.tiny * limits.eps
    return Expected(y, squares.sqrt().float() + underflow)
