"""Finding out which ranks share a node."""

import dataclasses
import itertools
import os
import socket
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from tilemoe import _native, devices
from tilemoe.errors import Error, InvalidArgumentError, MismatchError
from tilemoe.group.settings import Settings

T = TypeVar("T")
Gather = Callable[[Any], list[Any]]

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_OWN_SETTINGS = ("device", "timeout_s", "name")


@dataclasses.dataclass(frozen=True)
class _RankInfo:
    node: tuple[str, str | None]
    label: str = dataclasses.field(compare=False)
    settings: dict[str, Any] = dataclasses.field(compare=False)
    key: str = dataclasses.field(compare=False)


class Topology:
    """Making it is collective. Every rank sees the same infos, and so raises the same error."""

    def __init__(self, process_group: Any, settings: Settings) -> None:
        if not dist.is_initialized():
            raise InvalidArgumentError(
                "group: torch.distributed is not initialised; "
                "for ranks in one process use LocalGroup"
            )
        self.process_group: Any = process_group or dist.group.WORLD
        self.rank, self.ranks = dist.get_rank(process_group), dist.get_world_size(process_group)
        self.device = devices.resolve(settings.device)

        named = os.environ.get("TILEMOE_NODE")
        boot = _BOOT_ID.read_text() if _BOOT_ID.exists() else socket.gethostname()
        shared = {k: v for k, v in vars(settings).items() if k not in _OWN_SETTINGS}
        shared["the platform"] = devices.platform_of(self.device)
        label = named or socket.gethostname()
        infos = self.gather(_RankInfo((boot, named), label, shared, uuid.uuid4().hex))

        runs = [list(run) for _, run in itertools.groupby(infos)]
        self.key: str = infos[0].key  # No other group has it.
        self.node_size = len(runs[0])
        self.node, self.local_rank = divmod(self.rank, self.node_size)
        if len(runs) > 1:
            _check_nodes(runs)
            _check_settings(infos)

    def gather(self, mine: Any) -> list[Any]:
        parts = [None] * self.ranks
        dist.all_gather_object(parts, mine, group=self.process_group)
        return parts

    def on_each_node(self, make: Callable[[Gather], T]) -> T:
        """Gives `make` an all-gather among this node's ranks. If it fails anywhere, all raise."""
        heard: list[Error] = []

        def gather(mine: Any) -> list[Any]:
            parts = self.gather(mine)
            heard.extend(part for part in parts if isinstance(part, Error))
            if heard:
                raise heard[0]
            return parts[self.node * self.node_size :][: self.node_size]

        try:
            made = make(gather)
        except Error as error:
            if not heard:  # The other nodes are waiting in their next all-gather.
                gather(type(error)(f"{error} (on node {self.node}, by its local ranks)"))
            raise
        gather(None)
        return made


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


def _check_settings(infos: list[_RankInfo]) -> None:
    for rank, info in enumerate(infos):
        for name, value in info.settings.items():
            if value != (first := infos[0].settings[name]):
                raise MismatchError(
                    f"group: ranks disagree on {name}: rank 0 has {first}, rank {rank} has {value}"
                )
