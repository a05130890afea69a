"""What both modes of a Buffer share: its settings, its groups and its pending receive."""

import threading
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilemoe.compat.deep_ep._checks import require
from tilemoe.compat.deep_ep._low_latency import Hook
from tilemoe.compat.deep_ep._streams import (
    SideStream,
    is_capturing,
)
from tilemoe.group import Group
from tilemoe.group.rendezvous import Rendezvous, require_equal
from tilemoe.group.settings import timeout_of

Rows = Tensor | tuple[Tensor, Tensor]  # Alone, or with their scales.


class Base:
    num_sms: int = 20

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
    ) -> None:
        require("Buffer", group is not None, "group is None, and tilemoe does not support comm")
        with Rendezvous("Buffer", group) as rendezvous:
            require(
                "Buffer",
                allow_nvlink_for_low_latency_mode or not low_latency_mode,
                "allow_nvlink_for_low_latency_mode is false, but tilemoe has no other link",
            )
            shared = {
                "num_nvl_bytes": num_nvl_bytes,
                "low_latency_mode": bool(low_latency_mode),
                "enable_shrink": bool(enable_shrink),
            }
            by_rank = rendezvous.gather((shared, num_rdma_bytes), timeout_of(None))
            require_equal("Buffer", [settings for settings, _ in by_rank])
        self.group = group
        self.rank: int = dist.get_rank(group)
        self.group_size: int = dist.get_world_size(group)
        self.num_nvl_bytes = num_nvl_bytes
        self.num_rdma_bytes = num_rdma_bytes
        self.low_latency_mode = low_latency_mode
        self.explicitly_destroy = explicitly_destroy
        self.enable_shrink = enable_shrink

        self._turn = threading.RLock()  # Held by the thread that is in a call.
        self._normal_groups: dict[tuple[Any, ...], Group] = {}
        self._low_latency_groups: dict[tuple[Any, ...], Group] = {}
        self._low_latency_bytes: int = min(theirs for _, theirs in by_rank)
        self._outgrown: list[Group] = []  # Low-latency groups that a graph may still use.
        self._sound_forms: set[tuple[Any, ...]] = set()  # Of dispatch's arguments.
        self._streams: dict[torch.device, SideStream] = {}
        self._hook: Hook | None = None  # The latest.
        self._captured = False  # Whether a graph holds low-latency calls.
        self._destroyed = False

    def _receive(self) -> None:
        if self._hook is not None and self._hook.pending:
            self._hook()

    def _begin(self, call: str) -> None:
        require(call, not self._destroyed, "the Buffer has been destroyed")
        self._receive()

    def _side_stream(self, device: torch.device) -> SideStream:
        if device not in self._streams:
            self._streams[device] = SideStream(device)
        return self._streams[device]

    def _admit_new_sizes(self, device: torch.device) -> None:
        call = "Buffer"
        require(call, not is_capturing(device), "run these sizes once before capturing them")
        failed = sorted(self._failed_ranks())
        require(call, not failed, f"new sizes need all ranks, but {failed} have failed")

    def _all_low_latency_groups(self) -> list[Group]:
        return [*self._low_latency_groups.values(), *self._outgrown]

    def _failed_ranks(self) -> set[int]:
        return {rank for group in self._low_latency_groups.values() for rank in group.failed_ranks}


def synchronize(groups: list[Group]) -> None:
    for device in {group.device for group in groups}:
        torch.get_device_module(device).synchronize(device)


def as_given(x: Tensor, scales: Tensor | None) -> Rows:
    return x if scales is None else (x, scales)
