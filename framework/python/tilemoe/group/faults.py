"""What kernels report, as the library's struct. Bad data is raised once, and the group goes on."""

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar

from tilemoe import _native
from tilemoe._native import Fault
from tilemoe.errors import Error, InvalidDataError

T = TypeVar("T")


def last_fault() -> Fault:
    """The report behind the error that this thread has just caught."""
    fault = Fault()
    if not _native.lib.tilemoeLastFault(ctypes.byref(fault)):
        raise _native.last_error()
    return fault


def error_of(fault: Fault) -> Error:
    """A new error in the library's words. A kept one would hold the tensors of its callers."""
    _native.lib.tilemoeRaiseFault(ctypes.byref(fault))
    return _native.last_error()


def admit(check: Callable[[], None], call: str) -> None:
    """Begins a call of several launches. Only now can it be refused and then repeated."""
    try:
        check()
    except InvalidDataError as error:
        raise InvalidDataError(f"{error}. This {call} was not launched; call it again") from None


def despite_bad_data(
    keep: Callable[[Fault], None], call: Callable[..., T], /, *arguments: Any, **keywords: Any
) -> T:
    """A collective that peers count on. Earlier bad data, which would refuse it, goes to `keep`."""
    while True:
        try:
            return call(*arguments, **keywords)
        except InvalidDataError:
            keep(last_fault())
