"""Groups whose ranks act as several nodes, though they share a machine."""

import contextlib
import os
from unittest import mock

import torch.distributed as dist

import tilemoe


@contextlib.contextmanager
def on_node(name):
    """NCCL takes two ranks on one GPU only if it believes them to be on different hosts. It asks a
    process only once, however the ranks are grouped later."""
    over_loopback = {"NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    names = {"TILEMOE_NODE": name, "NCCL_HOSTID": f"process{os.getpid()}"}
    with mock.patch.dict(os.environ, over_loopback | names):
        yield


def timeout_for_a_mismatch(device):
    """On GPUs, a rank that NCCL leaves waiting for a frame finds the cause only at the deadline."""
    return 60 if device.type == "cpu" else 3


def fail_fast_on_unequal_frames():
    """For a process that has not yet used NCCL. In its protocol for tiny messages, a rank that gets
    fewer bytes than it expects would go on waiting."""
    os.environ["NCCL_P2P_LL_THRESHOLD"] = "0"


def in_nodes_of(size):
    return on_node(f"node{dist.get_rank() // size}")


def group_in_nodes_of(size, **settings):
    with in_nodes_of(size):
        return tilemoe.Group(**settings)
