"""Dispatch and combine between ranks: one `Group`, over `IntraNode` or `InterNode`."""

from tilemoe.group._member import GroupStatus, find_group
from tilemoe.group.group import Group
from tilemoe.group.local import LocalGroup
from tilemoe.group.results import (
    ByExpert,
    Counts,
    Handle,
    LowLatencyHandle,
    Received,
    Regrouped,
    RegroupedHandle,
    Slots,
)
from tilemoe.group.settings import Settings

__all__ = [
    "ByExpert",
    "Counts",
    "Group",
    "GroupStatus",
    "Handle",
    "LocalGroup",
    "LowLatencyHandle",
    "Received",
    "Regrouped",
    "RegroupedHandle",
    "Settings",
    "Slots",
    "find_group",
]
