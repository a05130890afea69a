"""A lost node or a cut link ends in an error on every survivor, within the deadline."""

import ctypes
import functools
import os
import shutil
import signal
import subprocess
import time
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from processes import ends_of, exit_codes, interrupted, running
from round_trips import Trip, settings
from spanning import group_in_nodes_of

from tilemoe import RankTimeoutError, ops
from tilemoe.group.internode import rail

TIMEOUT_S, SLACK_S = 4, 4
CLONE_NEWNET = 0x40000000


def _warm_group(device, mode):
    group = group_in_nodes_of(2, **settings(device, ll_combine_rows=None, timeout_s=TIMEOUT_S))
    dist.barrier()
    assert Trip(group, 1, mode).run() == 0
    return group


def _fails_in_time(group, step, message):
    start = time.monotonic()
    with pytest.raises(RankTimeoutError, match=f"{message}.*poisoned"):
        step()
    assert time.monotonic() - start < TIMEOUT_S + SLACK_S
    assert group.status().poisoned
    with pytest.raises(RankTimeoutError, match=message):
        Trip(group, 1, "normal").dispatch()
    assert torch.ones(3, device=group.device).sum() == 3


def _node_1_stops(mode, step, how, rank, device):
    """It takes part in the agreement, and stops when its first rows are due."""
    group = _warm_group(device, mode)
    trip = Trip(group, 5, mode)
    if step == "combine":
        trip.dispatch()
        trip.compute()
    if rank // 2 == 1:
        relay = group._exchange
        relay.send_to_nodes = relay.reduce_from_nodes = lambda *_: os.kill(os.getpid(), how)
    if device.type == "cpu":
        _fails_in_time(group, getattr(trip, step), f"rank {rank} .* rank {2 + rank % 2} on node 1")
        assert group.status().awaited == (2 + rank % 2,)
    else:  # NCCL takes its transfers in turn, so a survivor may be waiting for another.
        _fails_in_time(group, getattr(trip, step), f"rank {rank} .* on node")
    group.close()


@pytest.mark.parametrize(
    ("nodes", "mode", "step", "how"),
    [(2, "slots", "combine", signal.SIGKILL), (4, "padded", "dispatch", signal.SIGSTOP)],
)
def test_a_node_stops_midway(nodes, mode, step, how, device, tmp_path):
    work = functools.partial(_node_1_stops, mode, step, how)
    with running(work, 2 * nodes, device, tmp_path) as processes:
        assert ends_of(processes[:2] + processes[4:]) == [0] * (2 * nodes - 2)


def _one_rank_is_absent(rank, device):
    """Its rail names it. Its node's other ranks do too, and the rest name whom they await."""
    group = _warm_group(device, "normal")
    if rank != 3:
        awaited = {0: "rank 0 .* for rank 1", 1: "rank 3 on node 1", 2: "rank 2 .* for rank 3"}
        _fails_in_time(group, Trip(group, 2, "normal").dispatch, awaited[rank])
    dist.barrier()


def test_one_rank_is_absent(device, tmp_path):
    assert exit_codes(_one_rank_is_absent, 4, device, tmp_path) == [0] * 4


def _dies_between_its_relays(rank, device):
    """What its node's other rank then holds of the last relay is no index."""
    group = _warm_group(device, "packed")
    trip = Trip(group, 5, "packed")
    torch.use_deterministic_algorithms(True)  # New memory is then out of range.
    group.ll_dispatch(trip.x, trip.ids, layout="packed", defer=True)
    if rank == 1:
        first = [ops.ll_dispatch]
        ops.ll_dispatch = lambda *a, **k: first.pop()(*a, **k) if first else os._exit(0)
    if rank == 0:
        _fails_in_time(group, group.receive, "rank 0 timed out .* waiting for rank 1")
    else:
        group.receive()


def test_a_rank_dies_between_its_relays(device, tmp_path):
    assert exit_codes(_dies_between_its_relays, 4, device, tmp_path) == [0] * 4


def _ctrl_c(rank, device):
    group = group_in_nodes_of(1, **settings(device, timeout_s=60))
    trip = Trip(group, 5, "normal")
    if rank == 0:
        with interrupted():
            trip.dispatch()
    dist.barrier()
    _fails_in_time(group, trip.dispatch, ("KeyboardInterrupt", "lost its link to rank 0")[rank])
    group.close()


def test_ctrl_c_ends_a_wait_and_the_peers_hear_of_it(tmp_path):
    assert exit_codes(_ctrl_c, 2, torch.device("cpu"), tmp_path) == [0] * 2


def test_a_transfer_that_nccls_watchdog_aborted_is_not_taken_for_done(monkeypatch):
    """PyTorch's work then completes, and its wait raises nothing."""
    states = torch._C._distributed_c10d.ErrorType
    backend, work = mock.Mock(), mock.Mock()
    backend.get_error.side_effect = [states.SUCCESS, states.COMM_ERROR]
    monkeypatch.setattr(rail, "_connect", lambda *_: backend)
    place = {"rank": 0, "ranks": 2, "node": 0, "node_size": 1, "local_rank": 0}
    link = rail.Rail(types.SimpleNamespace(**place, device=torch.device("cuda")), 1)
    link.wait(rail.Transfer([(work, [1])], []))
    with pytest.raises(RankTimeoutError, match="rank 0 lost its link to rank 1 on node 1"):
        link.wait(rail.Transfer([(work, [1])], []))
    link.close()
    backend.abort.assert_called_once()


def test_an_overdue_transfer_is_aborted_while_the_caller_is_stuck_elsewhere(monkeypatch):
    backend, done, stuck = mock.Mock(), mock.Mock(), mock.Mock()
    backend.get_error.return_value = torch._C._distributed_c10d.ErrorType.SUCCESS
    stuck.is_completed.side_effect = lambda: backend.abort.called
    monkeypatch.setattr(rail, "_connect", lambda *_: backend)
    monkeypatch.setattr(rail.Rail, "_together", mock.Mock(side_effect=[done, stuck]))
    place = {"rank": 0, "ranks": 3, "node": 0, "node_size": 1, "local_rank": 0}
    link = rail.Rail(types.SimpleNamespace(**place, device=torch.device("cuda")), 0.1)
    transfers = [link.post([(node, torch.ones(1))], []) for node in (1, 2)]
    deadline = time.monotonic() + 10
    while not backend.abort.called and time.monotonic() < deadline:
        time.sleep(0.01)
    with pytest.raises(RankTimeoutError, match=r"timed out after 0\.1 s waiting for rank 2 on"):
        link.wait(transfers[1])
    backend.abort.assert_called_once()


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, text=True)


@pytest.fixture
def namespaces():
    """Two network namespaces, joined by a link that is `wire` in both, and to nothing else."""
    if shutil.which("ip") is None:
        pytest.skip("iproute2 is not installed")
    names, made = [f"tilemoe-{os.getpid()}-{node}" for node in range(2)], []
    try:
        try:
            for name in names:
                ip("netns", "add", name)
                made.append(name)
            peer = "peer", "name", "wire", "netns", names[1]
            ip("-n", names[0], "link", "add", "wire", "type", "veth", *peer)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"may not make network namespaces: {error.stderr.strip()}")
        for node, name in enumerate(names):
            ip("-n", name, "address", "add", f"192.0.2.{node + 1}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
        yield names
    finally:
        for name in made:
            ip("netns", "delete", name)


def _partitioned(names, rank, device):
    # The default process group has its sockets already, and stays outside.
    with open(f"/run/netns/{names[rank // 2]}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
    os.environ["GLOO_SOCKET_IFNAME"] = "wire"
    group = _warm_group(device, "normal")

    trip, relay = Trip(group, 5, "normal"), group._exchange
    trip.dispatch()
    trip.compute()
    reduce_from_nodes = relay.reduce_from_nodes

    def cut_first(*arguments):
        dist.barrier()
        if rank == 0:
            ip("link", "set", "wire", "down")
        dist.barrier()
        return reduce_from_nodes(*arguments)

    relay.reduce_from_nodes = cut_first
    _fails_in_time(group, trip.combine, f"combine: rank {rank} .* on node {1 - rank // 2}")


def test_the_link_is_cut(namespaces, tmp_path):
    work = functools.partial(_partitioned, namespaces)
    assert exit_codes(work, 4, torch.device("cpu"), tmp_path) == [0] * 4
