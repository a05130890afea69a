"""The layer in plain PyTorch, which knows nothing of ranks or kernels, to check results against."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch.nn import functional

from tilemoe.layer.config import LayerConfig
from tilemoe.layer.weights import SCALE_BLOCK, Experts, Weights, dequantized

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda z: functional.gelu(z, approximate="tanh"),
    "relu2": lambda z: z.relu().square(),
}
_NEAR_TIE = 1e-4  # Rounding in float32 may turn a closer call either way.
# How far h may lie from ours, relative to its size, when it is quantised. Hopper's tensor cores
# keep only about 13 bits of a sum of fp8 products.
_H_ERROR = {"cpu": 2**-14, "cuda": 2**-8}


def misrouted(
    config: LayerConfig, weights: Weights, x: torch.Tensor, routing: Sequence[torch.Tensor]
) -> torch.Tensor:
    """Whether each token's weights and ids differ from those that float64 gives."""
    logits = x.double() @ weights.router.double().T
    scores = logits.softmax(1) if config.scoring == "softmax" else logits.sigmoid()
    keys = logits if weights.correction_bias is None else scores + weights.correction_bias

    def best(values: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        ranked = functional.pad(values, (0, 1), value=-torch.inf).topk(count + 1).values
        return values >= ranked[:, -2, None], ranked[:, -2] - ranked[:, -1] > _NEAR_TIE

    grouped = keys.unflatten(1, (config.groups, -1))
    counted = min(2 if config.correction_bias else 1, grouped.shape[2])
    kept, groups_clear = best(grouped.topk(counted).values.sum(2), config.topk_groups)
    chosen, clear = best(grouped.masked_fill(~kept[..., None], -torch.inf).flatten(1), config.topk)

    expected = scores * chosen
    if config.renormalize:
        expected /= expected.sum(1, keepdim=True)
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


def _expert(
    activation: str, experts: Experts, index: int, x: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """One expert's rows, and for each the distance that rounding can explain.

    With 8-bit weights x and h are quantised as the kernels do it. That is then no error, except
    where h lies so close to a tie that it may have been rounded the other way.
    """
    w1, w2 = (
        dequantized(values[index], None if scale is None else scale[index])
        for values, scale in ((experts.w1, experts.w1_scale), (experts.w2, experts.w2_scale))
    )
    dtype, quantised = experts.w1.dtype, experts.w1_scale is not None
    rounding, inputs = torch.finfo(torch.bfloat16 if quantised else x.dtype).eps, x.float()
    if quantised:
        inputs = _rounded(inputs, _block_scales(inputs, dtype), dtype)
    gate, up = (inputs @ w1.T).chunk(2, 1)
    h = _ACTIVATIONS[activation](gate) * up
    ties = torch.zeros_like(h)
    if quantised:
        scales, error = _block_scales(h, dtype), _H_ERROR[x.device.type]
        low, h, high = (_rounded(h * f, scales, dtype) for f in (1 - error, 1, 1 + error))
        ties = 1.25 * (high - low)  # A tie that is turned moves h by the whole step.
    rows, reach = h @ w2.T, w2.norm(dim=0)
    # A row is rounded, and so are the terms of its sums, which may have cancelled.
    size = rows.norm(dim=1) + (h * reach).norm(dim=1)
    return rows, torch.hypot(rounding * size, (ties * reach).norm(dim=1))


def forward(
    config: LayerConfig, ranks: Sequence[Weights], x: torch.Tensor, routing: Sequence[torch.Tensor]
) -> Expected:
    """`ranks` are the weights of every rank, in order."""
    with torch.autocast(x.device.type, enabled=False):
        return _forward(config, ranks, x, routing)


def _forward(
    config: LayerConfig, ranks: Sequence[Weights], x: torch.Tensor, routing: Sequence[torch.Tensor]
) -> Expected:
    limits, exact = torch.finfo(x.dtype), x.float()
    y, squares = torch.zeros_like(exact), exact.new_zeros(len(x), dtype=torch.float64)

    def add(experts: Experts, index: int, tokens: torch.Tensor, factors: torch.Tensor) -> None:
        rows, slack = _expert(config.activation, experts, index, x[tokens])
        y.index_add_(0, tokens, rows * factors[:, None])
        squares.index_add_(0, tokens, (slack * factors).double().square())  # They are independent.

    held = [(rank.experts, index) for rank in ranks for index in range(len(rank.experts.w1))]
    for number, (experts, index) in enumerate(held):
        tokens, choices = (routing[1] == number).nonzero().T
        if len(tokens):
            add(experts, index, tokens, routing[0][tokens, choices])
    if (shared := ranks[0].shared) is not None:
        gate = ranks[0].shared_gate
        factors = exact.new_ones(len(x)) if gate is None else (exact @ gate[0].float()).sigmoid()
        add(shared, 0, torch.arange(len(x), device=x.device), factors)
    squares += (limits.eps * y.norm(dim=1)).double().square()  # The sum is rounded too.
    underflow = config.topk * config.hidden**0.5 * limits.tiny * limits.eps
    return Expected(y, squares.sqrt().float() + underflow)
