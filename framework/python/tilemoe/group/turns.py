"""A rank makes one call at a time. A second thread is refused before it touches anything."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from torch.compiler import is_compiling

from tilemoe._arguments import NOT_A_TENSOR, name_non_tensor
from tilemoe.errors import InvalidArgumentError

P = ParamSpec("P")
T = TypeVar("T")


def busy(call: str, rank: int) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{call}: another thread is in a call on rank {rank}, and a rank makes one at a time"
    )


def exclusive(method: Callable[P, T]) -> Callable[P, T]:
    """For a method of an object with a `rank`, and an RLock in `_turn`.

    It also does the work of `takes_tensors`, which as a second wrapper would cost each call 0.3 µs.
    """

    @functools.wraps(method)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            if is_compiling():  # A graph cannot hold a lock. Its launches refuse a second thread.
                return method(*arguments, **keywords)
            owner: Any = arguments[0] if arguments else keywords["self"]
            if not owner._turn.acquire(False):
                raise busy(method.__name__, owner.rank)
            try:
                return method(*arguments, **keywords)
            finally:
                owner._turn.release()
        except NOT_A_TENSOR:
            name_non_tensor(method, arguments, keywords)
            raise

    return call
