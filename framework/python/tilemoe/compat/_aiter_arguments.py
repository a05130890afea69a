"""AITER has renamed and inserted arguments. The functions keep their first signatures, and these
decorators let them take today's too."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from tilemoe.errors import InvalidArgumentError

T = TypeVar("T")


def also_named(**names: str) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Each keyword is today's name for the argument that its value names."""

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> T:
            for today, first in names.items():
                if today in keywords:
                    if first in keywords:
                        raise TypeError(f"{function.__name__}() got both {first} and {today}")
                    keywords[first] = keywords.pop(today)
            return function(*arguments, **keywords)

        return call

    return decorate


def kernel_name_at(position: int) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Drops `kernelName`, which today's callers put before the optional arguments."""

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(function)
        def call(*arguments: Any, kernelName: str | None = None, **keywords: Any) -> T:
            if _starts_with_kernel_name(function.__name__, arguments[position:]):
                arguments = *arguments[:position], *arguments[position + 1 :]
            return function(*arguments, **keywords)

        return call

    return decorate


def _starts_with_kernel_name(function: str, optional: tuple[Any, ...]) -> bool:
    """None is a kernel's name too, unless it is an fc2_smooth_scale that an activation follows."""
    match optional:
        case (str(), *_):
            return True
        case (None, int(), *_):
            return function == "fmoe_fp8_blockscale_g1u1"
        case (None, *_):
            return True
    return False


def refuse(function: str, **given: bool) -> None:
    """Each keyword says whether that argument, which tilemoe lacks, was given."""
    if names := [name for name, is_given in given.items() if is_given]:
        raise InvalidArgumentError(f"{function}: tilemoe does not support {', '.join(names)}")
