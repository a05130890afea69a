"""Finding out which ranks share a node."""

import dataclasses
import itertools
import os
import socket
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tilemoe import _native, devices
from tilemoe.errors import InvalidArgumentError
from tilemoe.group.rendezvous import Rendezvous, require_equal
from tilemoe.group.settings import Settings, timeout_of

Gather = Callable[[Any], list[Any]]

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


@dataclasses.dataclass(frozen=True)
class _RankInfo:
    node: tuple[str, str | None]
    label: str = dataclasses.field(compare=False)
    settings: dict[str, Any] = dataclasses.field(compare=False)
    key: str = dataclasses.field(compare=False)


class Topology:
    """Making it is collective. Every rank hears the same, and so raises the same error."""

    def __init__(self, rendezvous: Rendezvous, settings: Settings) -> None:
        self.rendezvous, self.timeout_s = rendezvous, timeout_of(settings.timeout_s)
        self.rank, self.ranks = rendezvous.rank, rendezvous.ranks
        self.device = devices.resolve(settings.device)

        named = os.environ.get("TILEMOE_NODE")
        boot = _BOOT_ID.read_text() if _BOOT_ID.exists() else socket.gethostname()
        shared = {"the platform": devices.platform_of(self.device)} | settings.shared(self.ranks)
        label = named or socket.gethostname()
        infos = self.gather(_RankInfo((boot, named), label, shared, uuid.uuid4().hex))

        runs = [list(run) for _, run in itertools.groupby(infos)]
        self.key: str = infos[0].key  # No other group has it.
        self.node_size = len(runs[0])
        self.node, self.local_rank = divmod(self.rank, self.node_size)
        if len(runs) > 1:  # On one node the library compares the settings.
            _check_nodes(runs)
            require_equal("group", [info.settings for info in infos])

    def gather(self, mine: Any) -> list[Any]:
        return self.rendezvous.gather(mine, self.timeout_s)

    def gather_on_node(self, mine: Any) -> list[Any]:
        """All nodes call it together."""
        return self.gather(mine)[self.node * self.node_size :][: self.node_size]


def _check_nodes(runs: list[list[_RankInfo]]) -> None:
    firsts = list(itertools.accumulate(map(len, runs), initial=0))
    if firsts[-1] > _native.MAX_RANKS:
        raise InvalidArgumentError(f"group: {firsts[-1]} ranks are more than {_native.MAX_RANKS}")
    nodes = [run[0] for run in runs]
    for index, node in enumerate(nodes):
        if (earlier := nodes.index(node)) < index:
            raise InvalidArgumentError(
                f"group: a node's ranks must be consecutive, but {node.label!r} has ranks "
                f"{firsts[earlier]} and {firsts[index]}, and not rank {firsts[index] - 1}"
            )
    for node, run in zip(nodes, runs, strict=True):
        if len(run) != len(runs[0]):
            raise InvalidArgumentError(
                f"group: nodes must be of equal size, but {nodes[0].label!r} has "
                f"{len(runs[0])} ranks and {node.label!r} has {len(run)}"
            )
