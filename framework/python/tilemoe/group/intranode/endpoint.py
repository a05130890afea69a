"""A rank's end of its node's windows: the buffers that it views, and what its kernels report."""

import ctypes

from tilemoe import _native
from tilemoe._window import SPANNING, Window
from tilemoe.errors import InvalidArgumentError
from tilemoe.group.buffers import Buffers
from tilemoe.group.results import GroupStatus
from tilemoe.group.settings import Settings


class Endpoint:
    network_bytes = 0

    def __init__(self, window: Window, settings: Settings) -> None:
        if window.name in SPANNING:
            window.withdraw()
            raise InvalidArgumentError(
                f"a group named {window.name!r} already exists in this process"
            )
        self.window, self.settings, self.name = window, settings, window.name
        self.rank: int = window.info.rank
        self.ranks: int = window.info.rank_size
        self.buffers = Buffers(window.buffer)

    def abort(self) -> None:
        _native.check(_native.lib.tilemoeGroupAbort(self.window.pointer))

    def check(self) -> None:
        _native.check(_native.lib.tilemoeGroupCheck(self.window.pointer))

    def status(self) -> GroupStatus:
        status = _native.GroupStatus()
        _native.check(_native.lib.tilemoeGroupGetStatus(self.window.pointer, ctypes.byref(status)))
        awaited = tuple(status.awaited[: status.awaited_count])
        return GroupStatus(status.op.decode() or None, status.epoch, awaited, status.poisoned)
