"""The exchange between nodes: its calls, over a `Relay` that holds this node's `IntraNode`."""

from typing import NoReturn

from tilemoe.errors import InvalidArgumentError
from tilemoe.group.internode import by_expert, low_latency, normal
from tilemoe.group.internode.relay import Relay


class InterNode(Relay):
    count = normal.count
    dispatch = normal.dispatch
    combine = normal.combine
    dispatch_by_expert = by_expert.dispatch
    combine_by_expert = by_expert.combine
    ll_dispatch = low_latency.dispatch
    ll_combine = low_latency.combine

    def recover(self, wait_s: float | None) -> NoReturn:
        raise InvalidArgumentError("group: one that spans nodes cannot recover; make a new one")
