"""Lets Ctrl-C end a wait inside the library, which asks the waiting thread now and then.

Python runs signal handlers as soon as it has control, which is before a function's first `try`.
So the library resumes a generator, which is inside one already.
"""

import ctypes
from collections.abc import Iterator

_raised: list[BaseException] = []
_held: list[BaseException] = []


def _run_handlers() -> Iterator[bool]:
    interrupted = False
    while True:
        try:
            yield interrupted
            while True:
                if _held:
                    raise _held.pop()
                ctypes.pythonapi.PyErr_CheckSignals()
                yield False
        except GeneratorExit:
            return
        except BaseException as error:  # It cannot pass through C.
            _raised[:], interrupted = [error], True


_handlers = _run_handlers()
next(_handlers)
CHECK = ctypes.CFUNCTYPE(ctypes.c_bool)(_handlers.__next__)


def hold(error: BaseException) -> None:
    """For a callback in which a handler has raised. The next check then ends the call."""
    _held[:] = [error]


def take() -> BaseException:
    """What the signal handler raised that ended the wait."""
    return _raised.pop() if _raised else KeyboardInterrupt()
