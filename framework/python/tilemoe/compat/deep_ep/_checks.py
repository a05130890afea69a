"""Refusing arguments, each in the name of the call that was given them."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tilemoe.compat.deep_ep._config import WEIGHT_BYTES
from tilemoe.errors import InvalidArgumentError


def require(call: str, holds: bool, problem: str) -> None:
    if not holds:
        raise InvalidArgumentError(f"{call}: {problem}")


def refuse(call: str, **options: Any) -> None:
    """Options that tilemoe lacks must be off."""
    if wanted := [name for name, on in options.items() if on is not None and on is not False]:
        raise InvalidArgumentError(f"{call}: tilemoe does not support {', '.join(wanted)}")


def known(call: str, extras: Mapping[str, Any], names: set[str]) -> Mapping[str, Any]:
    if unknown := sorted(extras.keys() - names):
        raise TypeError(f"{call}() got an unexpected keyword argument {unknown[0]!r}")
    return extras


def check_device(call: str, name: str, tensor: Tensor, x: Tensor) -> None:
    if tensor.device != x.device:
        raise InvalidArgumentError(f"{call}: {name} is on {tensor.device}, but x is on {x.device}")


def check_shape(call: str, name: str, tensor: Tensor, *shape: int | str) -> None:
    """A size given by name may be anything."""
    if tensor.dim() != len(shape) or any(
        isinstance(size, int) and size != found
        for size, found in zip(shape, tensor.shape, strict=True)
    ):
        wanted = ", ".join(map(str, shape))
        raise InvalidArgumentError(
            f"{call}: {name} is {list(tensor.shape)}, but must be [{wanted}]"
        )


def check_bound(call: str, x: Tensor, name: str, most: int) -> None:
    if most < max(len(x), 1):
        raise InvalidArgumentError(f"{call}: x has {len(x)} tokens, but {name} is {most}")


def check_counter(call: str, stats: Tensor, experts: int, x: Tensor) -> None:
    check_shape(call, "cumulative_local_expert_recv_stats", stats, experts)
    check_device(call, "cumulative_local_expert_recv_stats", stats, x)


def check_returning_weights(weights: Tensor, x: Tensor) -> None:
    """They have a combine of their own, before which the rows have gone."""
    check_device("combine", "topk_weights", weights, x)
    is_row = weights.dtype in (torch.float32, torch.bfloat16, torch.float16)
    if not is_row or math.prod(weights.shape[1:]) * weights.itemsize > WEIGHT_BYTES:
        raise InvalidArgumentError(
            f"combine: topk_weights is {weights.dtype} {list(weights.shape)}, "
            "but must be float32, with a top-k of at most 32"
        )


def biases_of(bias: Any, tokens: int, x: Tensor) -> list[Tensor]:
    """Of a combine's `bias`: none, one or a pair."""
    biases = [each for each in (bias if isinstance(bias, tuple) else (bias,)) if each is not None]
    for each in biases:
        check_shape("combine", "bias", each, tokens, x.shape[1])
        check_device("combine", "bias", each, x)
    return biases
