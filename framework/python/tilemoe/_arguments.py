"""Naming a bad argument. What should have been a tensor is sought only once a call has failed."""

import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

from torch import Tensor

from tilemoe.errors import InvalidArgumentError

P = ParamSpec("P")
T = TypeVar("T")

NOT_A_TENSOR = (AttributeError, LookupError, TypeError, ValueError)  # How using one as such fails.


def require_tensor(call: str, name: str, value: object, *, optional: bool = False) -> None:
    if isinstance(value, Tensor) or (optional and value is None):
        return
    kind = type(value)
    found = f"{kind.__module__}.{kind.__name__}".removeprefix("builtins.")
    found = "None" if value is None else f"of type {found}"
    raise InvalidArgumentError(f"{call}: {name} is {found}, but must be a torch.Tensor") from None


def capacity_of(call: str, capacity: int | None, default: int = -1) -> int:
    """To the ops by expert, -1 asks for their own default."""
    if capacity is None:
        return default
    if capacity < 0:
        raise InvalidArgumentError(f"{call}: capacity is {capacity}, a negative number")
    return capacity


def _check(call: str, name: str, value: object, hint: Any) -> None:
    """By its annotation: a tensor, or else perhaps None or a tuple of tensors."""
    kinds = typing.get_args(hint) or (hint,)
    if Tensor not in kinds:
        return
    parts = next((typing.get_args(k) for k in kinds if typing.get_origin(k) is tuple), None)
    if parts and isinstance(value, tuple):
        for index, (part, kind) in enumerate(zip(value, parts, strict=False)):
            _check(call, f"{name}[{index}]", part, kind)
    else:
        require_tensor(call, name, value, optional=type(None) in kinds)


def name_non_tensor(
    function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> None:
    hints = typing.get_type_hints(function)
    given = dict(zip(inspect.signature(function).parameters, arguments, strict=False))
    for name, value in {**given, **keywords}.items():
        _check(function.__name__, name, value, hints.get(name))


def takes_tensors(function: Callable[P, T]) -> Callable[P, T]:
    """A list or a NumPy array fails wherever it is first used. Only then is anything looked at."""

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return function(*arguments, **keywords)
        except NOT_A_TENSOR:
            name_non_tensor(function, arguments, keywords)
            raise

    return call
