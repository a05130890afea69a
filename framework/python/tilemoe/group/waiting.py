"""A deadline and Ctrl-C for calls of torch.distributed, which heeds neither while it waits."""

import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

T = TypeVar("T")

_SIGNAL_CHECK_S = 0.1


def at_most(seconds: float, call: Callable[[], T]) -> T:
    """Runs `call` in a thread, which is left behind if this raises TimeoutError."""
    deadline = time.monotonic() + seconds
    outcome: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="tilemoe-wait", daemon=True).start()
    while not futures.wait([outcome], _SIGNAL_CHECK_S).done:
        if time.monotonic() >= deadline:
            raise TimeoutError(f"no answer in {seconds:.3g} s")
    return outcome.result()
