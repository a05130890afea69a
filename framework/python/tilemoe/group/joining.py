"""Making a rank's exchange: on one node or between nodes, as the ranks lie."""

from typing import Any

from tilemoe.group.interface import Exchange
from tilemoe.group.internode.exchange import InterNode
from tilemoe.group.intranode.exchange import IntraNode
from tilemoe.group.settings import Settings
from tilemoe.group.topology import Topology


def join(process_group: Any, keywords: dict[str, Any]) -> Exchange:
    settings = Settings(**keywords)
    topology = Topology(process_group, settings)
    if topology.node_size == topology.ranks:
        return IntraNode.join(topology.ranks, topology.rank, topology.gather, settings)
    return InterNode(topology, settings)
