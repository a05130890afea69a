"""Making a rank's exchange: on one node or between nodes, as the ranks lie."""

import os
import warnings
from typing import Any

from tilemoe.group.interface import Exchange
from tilemoe.group.internode.exchange import InterNode
from tilemoe.group.intranode.exchange import IntraNode
from tilemoe.group.rendezvous import Rendezvous
from tilemoe.group.settings import Settings
from tilemoe.group.topology import Topology


def join(process_group: Any, keywords: dict[str, Any]) -> Exchange:
    """If it fails on one rank, it fails on all."""
    with Rendezvous("group", process_group) as rendezvous:
        settings = Settings(**keywords)
        topology = Topology(rendezvous, settings)
        exchange: Exchange
        if topology.node_size == topology.ranks:
            exchange = IntraNode.join(topology.ranks, topology.rank, topology.gather, settings)
        else:
            exchange = InterNode(topology, settings)
        try:
            topology.gather(None)
        except BaseException:
            exchange.close()
            raise
    _warn_of_sharing(exchange)
    return exchange


def _warn_of_sharing(exchange: Exchange) -> None:
    """Without `torch.cuda.set_device`, every rank of a node lands on GPU 0."""
    processes = exchange.window.fact("processes_on_device")
    allowed = exchange.settings.share_device or os.environ.get("TILEMOE_SHARE_DEVICE") == "1"
    if processes > 1 and not allowed:
        warnings.warn(
            f"group: {processes} processes share {exchange.window.device} and take turns on it, so "
            "each exchange lasts milliseconds. Give each its own GPU, by torch.cuda.set_device or "
            "device=; or allow this with share_device=True or TILEMOE_SHARE_DEVICE=1",
            RuntimeWarning,
            stacklevel=4,
        )
