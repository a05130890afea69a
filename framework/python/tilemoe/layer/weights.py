"""One rank's weights."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple

import torch

from tilemoe.errors import InvalidArgumentError
from tilemoe.group import Group
from tilemoe.layer.config import LayerConfig

DTYPES = (torch.bfloat16, torch.float16)  # Of the tokens.
SCALE_BLOCK = 128


class Experts(NamedTuple):
    """In 16 bits; or in 8, with a scale for each block of 128 × 128."""

    w1: torch.Tensor  # [experts, 2 × intermediate, hidden]: the gate's rows, then the up rows.
    w2: torch.Tensor  # [experts, hidden, intermediate]
    w1_scale: torch.Tensor | None = None
    w2_scale: torch.Tensor | None = None


class Weights(NamedTuple):
    router: torch.Tensor  # [all experts, hidden], in the dtype of the tokens.
    experts: Experts  # This rank's.
    correction_bias: torch.Tensor | None = None  # float32 [all experts]
    shared: Experts | None = None  # All shared experts, side by side as one.
    shared_gate: torch.Tensor | None = None  # [1, hidden]


def local_experts(config: LayerConfig, group: Group | None) -> range:
    """Those that the rank holds. The last ranks may have fewer than the others, or none."""
    if group is None:
        return range(config.num_experts)
    if not isinstance(group, Group):
        raise InvalidArgumentError(
            f"layer: group is a {type(group).__name__}, but must be one rank's tilemoe.Group"
        )
    if group.settings.num_experts != config.num_experts:
        raise InvalidArgumentError(
            f"layer: it has {config.num_experts} experts, "
            f"but the group's num_experts is {group.settings.num_experts}"
        )
    first = group.rank * group.experts_per_rank
    return range(config.num_experts)[first : first + group.experts_per_rank]


def form_of(tensors: Iterable[torch.Tensor | None]) -> tuple[Any, ...]:
    """All that a check of the tensors can depend on."""
    return tuple([None if t is None else (t.shape, t.dtype, t.device) for t in tensors])


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise InvalidArgumentError(
            f"layer: its dtype is {dtype!r}, not torch.bfloat16 or torch.float16"
        )


def check(weights: Weights, config: LayerConfig, experts: int) -> None:
    def expect(name: str, tensor: torch.Tensor | None, shape: list[int], wanted: object) -> None:
        found = "missing" if tensor is None else list(tensor.shape)
        if found != (shape if wanted else "missing"):
            needed = shape if wanted else "None"
            raise InvalidArgumentError(f"layer: {name} is {found}, but must be {needed}")

    check_dtype(weights.router.dtype)
    hidden = config.hidden
    expect("router", weights.router, [config.num_experts, hidden], True)
    expect("correction_bias", weights.correction_bias, [config.num_experts], config.correction_bias)
    expect("shared_gate", weights.shared_gate, [1, hidden], config.shared_gate)
    for name, stack, count, width in (
        ("experts", weights.experts, experts, config.intermediate),
        ("shared", weights.shared, 1, config.shared_intermediate),
    ):
        expect(f"{name}.w1", stack and stack.w1, [count, 2 * width, hidden], width)
        expect(f"{name}.w2", stack and stack.w2, [count, hidden, width], width)


def seeded(
    config: LayerConfig, experts: range, seed: int, dtype: torch.dtype, device: torch.device
) -> Weights:
    """Normal, and scaled to keep the size of a token. An expert is the same on whichever rank."""
    check_dtype(dtype)
    if not isinstance(seed, Integral):
        raise InvalidArgumentError(f"layer: seed is a {type(seed).__name__}, not an integer")
    generator = torch.Generator("cpu" if device.type == "meta" else device)

    def normal(part: int, *shape: int) -> torch.Tensor:
        generator.manual_seed((seed * 1_000_003 + part) % 2**63)
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device=device)
        return values.mul_(shape[-1] ** -0.5)

    def stack(numbers: range, width: int) -> Experts:
        w1 = torch.empty(len(numbers), 2 * width, config.hidden, dtype=dtype, device=device)
        w2 = w1.new_empty(len(numbers), config.hidden, width)
        for place, number in enumerate(numbers):
            w1[place] = normal(4 + 2 * number, *w1.shape[1:])
            w2[place] = normal(5 + 2 * number, *w2.shape[1:])
        return Experts(w1, w2)

    total, shared = config.num_experts, config.shared_intermediate
    return Weights(
        router=normal(1, total, config.hidden).to(dtype),
        experts=stack(experts, config.intermediate),
        correction_bias=normal(2, total) if config.correction_bias else None,
        shared=stack(range(total, total + 1), shared) if shared else None,
        shared_gate=normal(3, 1, config.hidden).to(dtype) if config.shared_gate else None,
    )


def dequantized(
    values: torch.Tensor, scale: torch.Tensor | None, block: tuple[int, int] = (SCALE_BLOCK,) * 2
) -> torch.Tensor:
    """A matrix in float32."""
    if scale is None:
        return values.float()
    rows, columns = values.shape
    factors = scale.repeat_interleave(block[0], 0)[:rows].repeat_interleave(block[1], 1)
    return values.float() * factors[:, :columns]
