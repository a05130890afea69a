"""The low-latency mode's handle and hook."""

from collections.abc import Callable
from typing import Any

import torch

from tilemoe.group import Group, LowLatencyHandle
from tilemoe.group.modes import may_finish_writing


class Routing(tuple[torch.Tensor, torch.Tensor, int, int, int]):
    """DeepEP's handle, (src_info, layout_range, M, H, E), which also carries the group's."""

    group: Group
    handle: LowLatencyHandle
    topk_shape: torch.Size


class Hook:
    """The receive of an exchange that has been sent. Only its first call launches anything.

    A group has one exchange in flight where DeepEP has two, so the next exchange calls this too.
    Every call orders the current stream after what has been launched.
    """

    def __init__(self, group: Group, then: Callable[[], None] | None) -> None:
        self._device = group.device
        self._module: Any = torch.get_device_module(group.device)
        self._stream = self._module.current_stream(group.device)
        then = then and may_finish_writing(then)
        self._work: tuple[Group, Callable[[], None] | None] | None = group, then

    @property
    def pending(self) -> bool:
        return self._work is not None

    def cancel(self) -> None:
        self._work = None

    def __call__(self) -> None:
        current = self._module.current_stream(self._device)
        if current != self._stream:
            current.wait_stream(self._stream)
        if self._work is not None:
            group, then = self._work
            group.receive()  # If this raises, it is still due.
            self._work, self._stream = None, current
            if then is not None:
                then()
