"""The two ways in which a plugin enters an engine's objects."""

import functools
from collections.abc import Callable
from typing import Any


def follow(owner: Any, name: str, action: Callable[[Any], None]) -> None:
    """Has `action` see each result of a method."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def followed(*arguments: Any, **keywords: Any) -> Any:
        action(result := stock(*arguments, **keywords))
        return result

    setattr(owner, name, followed)


def mix_in(ours: type, instance: Any) -> None:
    """The class keeps its name, by which the engines' loaders tell weight formats apart."""
    instance.__class__ = _mixed(ours, instance.__class__)


@functools.cache
def _mixed(ours: type, stock: type) -> type:
    # As a second base, `ours` would change the layout, and Python refuse the assignment.
    members = {name: value for name, value in vars(ours).items() if not name.startswith("__")}
    return type(stock.__name__, (stock,), members)
