"""Dispatch and combine between ranks, on one node or several."""

from tilemoe.group.group import Group, find_group
from tilemoe.group.local import LocalGroup
from tilemoe.group.results import (
    ByExpert,
    Counts,
    GroupStatus,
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
