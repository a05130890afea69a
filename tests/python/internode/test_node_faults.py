"""A lost node or a cut link ends in an error on every survivor, within the deadline."""

import ctypes
import functools
import os
import shutil
import signal
import subprocess
import time

import pytest
import torch
import torch.distributed as dist
from processes import ends_of, exit_codes, interrupted, running
from round_trips import EXPERTS, HIDDEN, Trip, settings
from spanning import group_in_nodes_of

from tilemoe import LayerConfig, LocalGroup, MismatchError, MoELayer, RankTimeoutError
from tilemoe.group import gloo

TIMEOUT_S, SLACK_S = 4, 4
LAYERS = 4
PROXY_SLOTS = 2048  # NCCL's, of which each message in a replay would take one for good.
CLONE_NEWNET = 0x40000000


def _warm_group(device, mode, size=2, timeout_s=TIMEOUT_S):
    if device.type != "cpu":  # Starting CUDA and loading kernels can take longer than the timeout.
        with LocalGroup(1, **settings(device)) as alone:
            Trip(alone[0], 1, mode).run()
    dist.barrier()
    group = group_in_nodes_of(size, **settings(device, ll_combine_rows=None, timeout_s=timeout_s))
    dist.barrier()
    assert Trip(group, 1, mode).run() == 0
    return group


def _fails_in_time(group, step, message):
    start = time.monotonic()
    with pytest.raises(RankTimeoutError, match=f"{message}.*poisoned"):  # noqa: PT012
        step()
        torch.get_device_module(group.device).synchronize()
        group.check()
    assert time.monotonic() - start < TIMEOUT_S + SLACK_S
    assert group.status().poisoned
    with pytest.raises(RankTimeoutError, match=message):
        Trip(group, 1, "normal").dispatch()
    assert torch.ones(3, device=group.device).sum() == 3


def _before_the_rows_leave(act):
    """On the twin, once the next headers have been swapped. A GPU has enqueued both by then."""
    moves = [gloo._move]

    def move(*arguments):
        if not moves:
            act()
        (moves.pop() if moves else original)(*arguments)

    original, gloo._move = gloo._move, move


def _node_1_stops(mode, step, how, rank, device):
    group = _warm_group(device, mode)
    trip = Trip(group, 5, mode)
    if step == "combine":
        trip.dispatch()
        trip.compute()
    if rank // 2 == 1:
        stop = functools.partial(signal.raise_signal, how)  # So this thread gets no further.
        _before_the_rows_leave(stop) if device.type == "cpu" else stop()
    # A rank may adopt the fault of its node's other rank. NCCL takes its transfers in turn, so
    # there a survivor may be waiting for another.
    blamed = "rank [23] on node 1" if device.type == "cpu" else "on node"
    _fails_in_time(group, getattr(trip, step), blamed)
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
    """Its rail and its node name it, and the rest hear of it from their own node."""
    group = _warm_group(device, "normal")
    if rank != 3:
        cause = "rank 2 .* for rank 3" if rank == 2 else "rank 1 .* for rank 3 on node 1"
        _fails_in_time(group, Trip(group, 2, "normal").dispatch, cause)
        assert group.status().awaited == ((1,), (3,), (3,))[rank], group.status()
    dist.barrier()


def test_one_rank_is_absent(device, tmp_path):
    assert exit_codes(_one_rank_is_absent, 4, device, tmp_path) == [0] * 4


def _dies_between_the_halves(rank, device):
    """Its node's other rank must not use what was never delivered, such as indices."""
    torch._C._set_deterministic_algorithms(True)  # Fresh memory then holds no index in range.
    group = _warm_group(device, "packed", timeout_s=2 if device.type == "cpu" else TIMEOUT_S)
    trip = Trip(group, 5, "packed")
    got = group.ll_dispatch(trip.x, trip.ids, layout="packed", defer=True)
    torch.get_device_module(device).synchronize()
    dist.barrier()
    if rank == 1:
        signal.raise_signal(signal.SIGKILL)

    def the_rest():
        group.receive()
        group.ll_combine(got.x, got.handle, trip.weights)

    # Rank 2's peer on the rail is rank 0, which is held up.
    _fails_in_time(group, the_rest, "rank [01]" if rank >= 2 else "rank 1")


def test_a_rank_dies_between_the_halves_of_a_dispatch_by_expert(device, tmp_path):
    assert exit_codes(_dies_between_the_halves, 4, device, tmp_path) == [0, -signal.SIGKILL, 0, 0]


def test_a_rank_that_was_only_slow_gets_an_error_and_no_sums():
    with LocalGroup(4, **settings("cpu", timeout_s=0.5, node_size=2)) as ranks:
        trips = [Trip(group, 5, "packed") for group in ranks]
        ranks.each(lambda group: (trips[group.rank].dispatch(), trips[group.rank].compute()))

        def combine(group):
            while group.rank == 3 and not all(ranks[r].status().poisoned for r in range(3)):
                time.sleep(0.01)
            _fails_in_time(group, trips[group.rank].combine, "ll_combine: rank")

        ranks.each(combine)


@pytest.mark.parametrize(
    ("words", "bounds", "invariant"),
    [("the token bound, which sizes the frames", (9, None), True), ("invariant", (9, 9), None)],
)
def test_what_sizes_the_frames_must_agree(words, bounds, invariant):
    def round_trip(group):
        trip, node = Trip(group, 5, "packed"), group.rank // 2
        with pytest.raises(MismatchError, match=f"disagree on {words}: rank"):  # noqa: PT012
            got = group.ll_dispatch(trip.x, trip.ids, layout="packed", max_tokens=bounds[node])
            group.ll_combine(got.x, got.handle, invariant=invariant or node == 1)
            group.check()

    with LocalGroup(4, **settings("cpu", ll_max_tokens=16, node_size=2)) as ranks:
        ranks.each(round_trip)


def _tiny_frames_differ(rank, device):
    group = _warm_group(device, "slots", 1)
    x, ids = torch.ones(1, 128, device=device), torch.zeros(1, 1, device=device).long()
    start = time.monotonic()
    group.ll_dispatch(x, ids, max_tokens=1 + rank)
    torch.cuda.synchronize()
    with pytest.raises(MismatchError, match="disagree on max_tokens"):
        group.check()
    assert time.monotonic() - start < TIMEOUT_S + SLACK_S
    dist.barrier()


def test_frames_that_leave_nccl_waiting_are_named_by_the_deadline(gpu, tmp_path):
    assert exit_codes(_tiny_frames_differ, 2, gpu, tmp_path) == [0] * 2


def _ctrl_c(rank, device):
    group = group_in_nodes_of(1, **settings(device, timeout_s=60))
    trip = Trip(group, 5, "normal")
    if rank == 0:
        with interrupted():
            trip.dispatch()
    dist.barrier()
    _fails_in_time(
        group, trip.dispatch, ("rank 0 was interrupted", "lost its link to rank 0")[rank]
    )
    group.close()


def test_ctrl_c_ends_a_wait_and_the_peers_hear_of_it(tmp_path):
    assert exit_codes(_ctrl_c, 2, torch.device("cpu"), tmp_path) == [0] * 2


def _replay_in_time(graph, times=1):
    start = time.monotonic()
    for _ in range(times):
        graph.replay()
    torch.cuda.synchronize()
    assert time.monotonic() - start < times * TIMEOUT_S / 2


def _kernels_of(graph):
    """Times say little on a shared GPU, but each of NCCL's kernels would take 12 ms."""
    on_device = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=on_device, acc_events=True) as profile:
        _replay_in_time(graph)
    return " ".join({event.name for event in profile.events()})


def _replays(how, rank, device):
    group = _warm_group(device, "packed")
    config = LayerConfig(hidden=HIDDEN, intermediate=16, num_experts=EXPERTS, topk=2)
    layer, alone = (
        MoELayer.from_seed(config, invariant=True, **where)
        for where in ({"group": group}, {"device": device})
    )
    x, graph = torch.randn(5, HIDDEN, device=device).bfloat16(), torch.cuda.CUDAGraph()
    with torch.no_grad():
        alone(x)
        dist.barrier()
        layer(x, 5)
        with torch.cuda.graph(graph):
            ys = [layer(x, 5) for _ in range(LAYERS)]
        for _ in range(3):  # Each time with new routing.
            x.normal_()
            graph.replay()
            assert all(torch.equal(y, alone(x)) for y in ys)
        if rank < 2:  # One node may capture what the other does not.
            graph.replay()
        else:
            ys = [layer(x, 5) for _ in ys]
        assert all(torch.equal(y, alone(x)) for y in ys)
    dist.barrier()
    if rank == 3:
        before = group.status().epoch
        graph.replay()
        while group.status().epoch < before + 2:
            time.sleep(0)
        os.kill(os.getpid(), how)
    # A stopped process's GPU goes on for as long as it needs no host node.
    _fails_in_time(group, lambda: (graph.replay(), graph.replay()), "rank")
    time.sleep(0.1)  # The watchdog has now seen the poison.
    messages = LAYERS * 3 * 4  # A layer has three swaps.
    _replay_in_time(graph, PROXY_SLOTS // messages + 2 if rank == 1 else 1)
    if rank == 1 and not torch.version.hip:
        kernels = _kernels_of(graph)
        assert "tilemoe" in kernels
        assert "nccl" not in kernels, kernels


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_graph_replays_and_outlives_a_peer(how, gpu, tmp_path):
    with running(functools.partial(_replays, how), 4, gpu, tmp_path) as processes:
        assert ends_of(processes[:3]) == [0] * 3


def _blocked_in_cuda(rank, device):
    group = _warm_group(device, "packed", 1)
    blockers = torch.cuda.Stream, torch.cuda.empty_cache, lambda: torch.special.i0(trip.x).cpu()
    for blocker in blockers:
        trip = Trip(group, 1, "packed")
        torch.empty(1 << 26, device=device)  # For empty_cache to free.
        dist.barrier()
        time.sleep(0.2 * rank)
        for step in trip.steps:
            step()
        blocker()
        assert trip.wrong() == 0
    group.check()
    dist.barrier()


def test_transfers_go_on_while_the_caller_is_blocked_in_cuda(gpu, tmp_path):
    assert exit_codes(_blocked_in_cuda, 2, gpu, tmp_path) == [0] * 2


def _deferred(rank, device):
    timeout_s = 1 if device.type == "cpu" else TIMEOUT_S
    group = _warm_group(device, "packed", 1, timeout_s)
    trip = Trip(group, 5, "packed")

    def round_trip(wait_s=0):
        got = group.ll_dispatch(trip.x, trip.ids, layout="packed", defer=True)
        time.sleep(wait_s)
        group.receive()
        y = group.ll_combine(got.x, got.handle, invariant=True, defer=True)
        time.sleep(wait_s if rank == 1 else 0)
        group.receive()
        return y

    def is_right(y):
        return torch.equal(y, trip.x * (trip.ids >= 0).sum(1, keepdim=True))

    dist.barrier()
    assert is_right(round_trip(timeout_s + 0.2))
    if device.type != "cpu":
        dist.barrier()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = round_trip()
        trip.x.neg_()
        dist.barrier()
        graph.replay()
        assert is_right(y)
    group.check()
    dist.barrier()


def test_a_deferred_call_has_no_deadline_once_its_frames_have_come(device, tmp_path):
    assert exit_codes(_deferred, 2, device, tmp_path) == [0] * 2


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

    trip = Trip(group, 5, "normal")
    trip.dispatch()
    trip.compute()

    def cut():
        dist.barrier()
        if rank == 0:
            ip("link", "set", "wire", "down")
        dist.barrier()

    _before_the_rows_leave(cut)
    _fails_in_time(group, trip.combine, f"combine: rank .* on node {1 - rank // 2}")


def test_the_link_is_cut(namespaces, tmp_path):
    work = functools.partial(_partitioned, namespaces)
    assert exit_codes(work, 4, torch.device("cpu"), tmp_path) == [0] * 4
