"""What Buffer and ElasticBuffer share: a rank's place, its stream and its normal mode's groups."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilemoe.compat.deep_ep import _config
from tilemoe.compat.deep_ep._checks import require
from tilemoe.compat.deep_ep._streams import SideStream, current_device, is_capturing
from tilemoe.group import Group

Rows = Tensor | tuple[Tensor, Tensor]  # Alone, or with their scales.


class Member:
    """A window is made by the first call that needs it, since only a call names the experts."""

    def __init__(self, group: Any, window_bytes: int, timeout_s: float | None = None) -> None:
        self.group = group
        self.rank: int = dist.get_rank(group)
        self.group_size: int = dist.get_world_size(group)
        self._window_bytes, self._timeout_s = window_bytes, timeout_s
        self._turn = threading.RLock()  # Held by the thread that is in a call.
        self._normal_groups: dict[tuple[Any, ...], Group] = {}
        self._streams: dict[torch.device, SideStream] = {}
        self._destroyed = False

    def get_comm_stream(self) -> Any:
        return self._side_stream(current_device()).stream

    def _begin(self, call: str) -> None:
        require(call, not self._destroyed, f"the {type(self).__name__} has been destroyed")

    def _close(self, other_groups: Sequence[Group] = ()) -> None:
        groups = [*self._normal_groups.values(), *other_groups]
        self._destroyed = True
        synchronize(groups)
        for group in groups:
            group.close()
        self._normal_groups.clear()

    def _side_stream(self, device: torch.device) -> SideStream:
        if device not in self._streams:
            self._streams[device] = SideStream(device)
        return self._streams[device]

    def _admit_new_sizes(self, device: torch.device) -> None:
        problem = "run these sizes once before capturing them"
        require(type(self).__name__, not is_capturing(device), problem)

    def _normal_group(self, x: Tensor, experts: int, least_hidden: int = 0) -> Group:
        row_bytes = _config.row_bytes(max(x.shape[1], least_hidden), x.itemsize)
        key = x.device, experts, row_bytes
        if key not in self._normal_groups:
            self._admit_new_sizes(x.device)
            self._normal_groups[key] = Group(
                self.group,
                device=x.device,
                num_experts=experts,
                hidden=row_bytes // 2,
                max_scales=_config.max_scales(row_bytes),
                max_tokens=_config.tokens_in(self._window_bytes, row_bytes, self.group_size),
                timeout_s=self._timeout_s,
            )
        return self._normal_groups[key]


def synchronize(groups: list[Group]) -> None:
    for device in {group.device for group in groups}:
        torch.get_device_module(device).synchronize(device)


def as_given(x: Tensor, scales: Tensor | None) -> Rows:
    return x if scales is None else (x, scales)


def with_biases(y: Tensor, biases: list[Tensor]) -> Tensor:
    return sum(biases, y.float()).to(y.dtype) if biases else y
