"""Refusing arguments, each in the name of the call that was given them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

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
