"""Groups whose ranks act as several nodes, though they share a machine."""

import contextlib
import os
from unittest import mock

import torch.distributed as dist

import tilemoe


@contextlib.contextmanager
def on_node(name):
    """NCCL takes two ranks on one GPU only if it believes them to be on different hosts."""
    over_loopback = {"NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    names = {"TILEMOE_NODE": name, "NCCL_HOSTID": name}
    with mock.patch.dict(os.environ, over_loopback | names):
        yield


def in_nodes_of(size):
    return on_node(f"node{dist.get_rank() // size}")


def group_in_nodes_of(size, **settings):
    with in_nodes_of(size):
        return tilemoe.Group(**settings)
