"""A rank's end of its group: the buffers that it views, and what its kernels report."""

import ctypes
import functools

import torch

from tilemoe import _native
from tilemoe._window import Window
from tilemoe.group.buffers import Buffers
from tilemoe.group.results import GroupStatus
from tilemoe.group.settings import Settings


def _buffer_between_nodes(window: Window, name: str) -> torch.Tensor:
    """Such a window holds only frames. The combine buffers are plain memory, and save no copy."""
    info = window.info
    rows = {"combine_x": info.rank_size * info.max_tokens, "ll_combine_x": info.ll_combine_rows}
    if name not in rows:
        return window.buffer(name)  # The library refuses it.
    return torch.empty(rows[name] * info.max_row_bytes, dtype=torch.uint8, device=window.device)


class Endpoint:
    def __init__(self, window: Window, settings: Settings) -> None:
        self.window, self.settings, self.name = window, settings, window.name
        self.rank: int = window.info.rank
        self.ranks: int = window.info.rank_size
        self.node_size = window.fact("node_size")
        self.spans_nodes = self.node_size < self.ranks
        between_nodes = functools.partial(_buffer_between_nodes, window)
        self.buffers = Buffers(between_nodes if self.spans_nodes else window.buffer)

    @property
    def network_bytes(self) -> int:
        return self.window.fact("network_bytes")

    def abort(self) -> None:
        _native.check(_native.lib.tilemoeGroupAbort(self.window.pointer))

    def check(self) -> None:
        _native.check(_native.lib.tilemoeGroupCheck(self.window.pointer))

    def status(self) -> GroupStatus:
        status = _native.GroupStatus()
        _native.check(_native.lib.tilemoeGroupGetStatus(self.window.pointer, ctypes.byref(status)))
        awaited = tuple(status.awaited[: status.awaited_count])
        return GroupStatus(status.op.decode() or None, status.epoch, awaited, status.poisoned)
