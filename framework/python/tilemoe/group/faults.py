"""Bad data, which is raised once and lets the group go on."""

from collections.abc import Callable
from typing import Any, TypeVar

from tilemoe.errors import InvalidDataError

T = TypeVar("T")


def admit(check: Callable[[], None], call: str) -> None:
    """Begins a call of several launches. Only now can it be refused and then repeated."""
    try:
        check()
    except InvalidDataError as error:
        raise InvalidDataError(f"{error}. This {call} was not launched; call it again") from None


def despite_bad_data(
    keep: Callable[[str], None], call: Callable[..., T], /, *arguments: Any, **keywords: Any
) -> T:
    """A collective that peers count on. Earlier bad data, which would refuse it, goes to `keep`."""
    while True:
        try:
            return call(*arguments, **keywords)
        except InvalidDataError as error:
            keep(str(error).partition(". This ")[0])  # Without the advice to call it again.
