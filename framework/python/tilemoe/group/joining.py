"""Making a rank's exchange, and warning of what will make it slow."""

import os
import warnings
from typing import Any

import torch.distributed as dist

from tilemoe.group.exchange import Exchange
from tilemoe.group.rendezvous import Rendezvous
from tilemoe.group.settings import Settings


def join(process_group: Any, keywords: dict[str, Any]) -> Exchange:
    """If it fails on one rank, it fails on all."""
    with Rendezvous("group", process_group) as rendezvous:
        exchange = Exchange.join(rendezvous, Settings(**keywords))
        try:
            rendezvous.gather(None, exchange.window.info.timeout_s)
        except BaseException:
            exchange.close()
            raise
    _warn_of_sharing(exchange)
    _warn_of_splitting(exchange)
    return exchange


def peers_in(process_group: Any) -> frozenset[int]:
    """The global ranks of its other processes."""
    ranks = dist.get_process_group_ranks(process_group or dist.group.WORLD)
    return frozenset(ranks) - {dist.get_rank()}


def _warn_of_splitting(exchange: Exchange) -> None:
    if exchange.window.fact("split"):
        warnings.warn(
            "group: ranks of one machine cannot map each other's windows, so they are nodes of "
            f"{exchange.node_size}, whose rows go by the network. To map them they need one user, "
            "one PID namespace and /dev/shm, and GPUs that are visible and have peer access; "
            "or state the nodes with node_size= or TILEMOE_NODE",
            RuntimeWarning,
            stacklevel=4,
        )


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
