"""A deadline and Ctrl-C for waits that heed neither: torch.distributed's, and other threads'."""

import math
import threading
import time
from collections.abc import Callable, Collection
from concurrent import futures
from typing import TypeVar

T = TypeVar("T")

_SIGNAL_CHECK_S = 0.1
_ABORT_S = 10.0  # For an aborted call to return, which may first have to finish computing.


def at_most(seconds: float, call: Callable[[], T]) -> T:
    """Runs `call` in a thread, which is left behind if this raises TimeoutError."""
    outcome: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="tilemoe-wait", daemon=True).start()
    until_done([outcome], seconds)
    return outcome.result()


def until_done(outcomes: Collection["futures.Future[T]"], seconds: float = math.inf) -> None:
    """In short waits, since a signal that another thread has taken would not end a long one."""
    deadline = time.monotonic() + seconds
    while futures.wait(outcomes, _SIGNAL_CHECK_S).not_done:
        if time.monotonic() >= deadline:
            raise TimeoutError(f"no answer in {seconds:.3g} s")


def abort_until(abort: Callable[[], None], ends_within: Callable[[float], bool]) -> bool:
    """Gives whether the call ended. It aborts repeatedly, as a recovery forgets earlier aborts."""
    deadline = time.monotonic() + _ABORT_S
    while time.monotonic() < deadline:
        abort()
        if ends_within(_SIGNAL_CHECK_S):
            return True
    return False
