"""Lets Ctrl-C end a wait inside the library, which asks the waiting thread now and then.

Python runs signal handlers as soon as it has control, which is before a function's first `try`.
So the library resumes a generator, which is inside one already.
"""

import ctypes
from collections.abc import Iterator

_raised: list[BaseException] = []


def _run_handlers() -> Iterator[bool]:
    interrupted = False
    while True:
        try:
            yield interrupted
            while True:
                ctypes.pythonapi.PyErr_CheckSignals()
                yield False
        except GeneratorExit:
            return
        except BaseException as error:  # It cannot pass through C.
            _raised[:], interrupted = [error], True


_handlers = _run_handlers()
next(_handlers)
CHECK = ctypes.CFUNCTYPE(ctypes.c_bool)(_handlers.__next__)


def take() -> BaseException:
    """What the signal handler raised that ended the wait."""
    return _raised.pop() if _raised else KeyboardInterrupt()
