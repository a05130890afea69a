"""How many ranks share a node, for an interface that must say so before it has a group."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tilemoe.group.rendezvous import Rendezvous

Gather = Callable[[Any], list[Any]]

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Topology:
    """Making it is collective. A group's nodes are smaller if its ranks cannot map each other."""

    def __init__(self, rendezvous: Rendezvous, timeout_s: float) -> None:
        self._rendezvous, self._timeout_s = rendezvous, timeout_s
        boot = _BOOT_ID.read_text() if _BOOT_ID.exists() else os.uname().nodename
        nodes = self.gather((boot, os.environ.get("TILEMOE_NODE")))
        self.node_size = nodes.count(nodes[0])

    def gather(self, mine: Any) -> list[Any]:
        return self._rendezvous.gather(mine, self._timeout_s)
