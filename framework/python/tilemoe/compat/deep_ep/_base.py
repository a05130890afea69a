"""What both modes of a Buffer share: its settings, its groups and its pending receive."""

from typing import Any

import torch

from tilemoe.compat.deep_ep._checks import require
from tilemoe.compat.deep_ep._low_latency import Hook
from tilemoe.compat.deep_ep._member import Member
from tilemoe.group import Group
from tilemoe.group.rendezvous import Rendezvous, require_equal
from tilemoe.group.settings import timeout_of


class Base(Member):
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
        use_fabric: bool = False,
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
        super().__init__(group, num_nvl_bytes)
        self.num_nvl_bytes = num_nvl_bytes
        self.num_rdma_bytes = num_rdma_bytes
        self.low_latency_mode = low_latency_mode
        self.explicitly_destroy = explicitly_destroy
        self.enable_shrink = enable_shrink

        self._low_latency_groups: dict[tuple[Any, ...], Group] = {}
        self._low_latency_bytes: int = min(theirs for _, theirs in by_rank)
        self._outgrown: list[Group] = []  # Low-latency groups that a graph may still use.
        self._sound_forms: set[tuple[Any, ...]] = set()  # Of dispatch's arguments.
        self._hook: Hook | None = None  # The latest.
        self._captured = False  # Whether a graph holds low-latency calls.

    def _receive(self) -> None:
        if self._hook is not None and self._hook.pending:
            self._hook()

    def _begin(self, call: str) -> None:
        super()._begin(call)
        self._receive()

    def _admit_new_sizes(self, device: torch.device) -> None:
        super()._admit_new_sizes(device)
        failed = sorted(self._failed_ranks())
        require("Buffer", not failed, f"new sizes need all ranks, but {failed} have failed")

    def _all_low_latency_groups(self) -> list[Group]:
        return [*self._low_latency_groups.values(), *self._outgrown]

    def _failed_ranks(self) -> set[int]:
        return {rank for group in self._low_latency_groups.values() for rank in group.failed_ranks}
