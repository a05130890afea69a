"""Making a group or a Buffer ends on every rank: with the group, or in time with the cause."""

import contextlib
import os
import signal
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from exchange_golden import Tokens
from processes import CONTEXT, exit_codes, interrupted
from spanning import in_nodes_of

from tilemoe import Error, Group, InvalidArgumentError, MismatchError, RankTimeoutError
from tilemoe._window import Window
from tilemoe.compat.deep_ep import Buffer
from tilemoe.group.rendezvous import Rendezvous

CPU = torch.device("cpu")
SIZES = {"num_experts": 8, "hidden": 256, "max_tokens": 4, "device": "cpu", "timeout_s": 60}


@contextlib.contextmanager
def soon(error, message):
    """Well before the 60 s of SIZES."""
    start = time.monotonic()
    with pytest.raises(error, match=message):
        yield
    assert time.monotonic() - start < 20


def _a_group_works(rank, **more):
    tokens = Tokens([4, 3])
    with Group(**SIZES | more) as group:
        tokens.check_received(rank, group.dispatch(*tokens.of(rank, CPU)))


def _settings_differ(rank):
    for name, (first, second) in {
        "num_experts": (8, 16),
        "hidden": (8, 16),
        "max_tokens": (4, 5),
        "dtype": (torch.float16, torch.bfloat16),
        "max_topk": (2, 4),
        "max_scales": (1, 2),
        "blocks": (1, 2),
        "ll_max_tokens": (1, 2),
        "ll_combine_rows": (1, 2),
    }.items():
        words = f"on {name}: rank 0 has {first}, rank 1 has {second}$".replace("torch.", "")
        with soon(MismatchError, words):
            Group(**SIZES | {"ll_max_tokens": 2, name: (first, second)[rank]})
    _a_group_works(rank, max_scales=(None, 2)[rank], ll_combine_rows=(None, 5)[rank])


def _one_rank_is_refused(rank):
    for bad, error, message in [
        ({"max_tokens": 0}, InvalidArgumentError, "max_tokens is 0"),
        ({"device": "tpu"}, InvalidArgumentError, "device is 'tpu'"),
        ({"timeout_s": 1e30}, InvalidArgumentError, r"timeout_s is 1e\+30"),
        ({"tokens": 4}, (Error, TypeError)[rank], "keyword argument 'tokens'"),
    ]:
        with soon(error, message + (".*rank 1|rank 1.*" + message, "")[rank]):
            Group(**SIZES | (bad if rank == 1 else {}))
    _a_group_works(rank)


def _one_rank_is_late(rank):
    for comes_after_all in False, True:
        if rank == 0:
            with soon(RankTimeoutError, "rank 0 timed out after 0.2 s waiting for rank 1 to join"):
                Group(**SIZES | {"timeout_s": 0.2})
        dist.barrier()
        if rank == 1 and comes_after_all:
            with soon(RankTimeoutError, "waiting for rank 0"):
                Group(**SIZES | {"timeout_s": 0.2})
        dist.barrier()
        _a_group_works(rank)
    if rank == 0:
        with interrupted():
            Group(**SIZES)
    dist.barrier()
    _a_group_works(rank)


def _a_rail_does_not_connect(rank):
    stuck = mock.patch.object(dist, "ProcessGroupGloo", side_effect=lambda *_: time.sleep(60))
    failure = soon(RankTimeoutError, r"rank \d could not connect")
    with in_nodes_of(1), stuck if rank == 1 else contextlib.nullcontext(), failure:
        Group(**SIZES | {"timeout_s": 4})
    dist.barrier()


def _buffers(rank):
    world = dist.group.WORLD
    for name, values in {
        "num_nvl_bytes": (1 << 20, 1 << 23),
        "low_latency_mode": (False, True),
        "enable_shrink": (False, True),
    }.items():
        with soon(MismatchError, f"Buffer: ranks disagree on {name}: rank 0 has {values[0]}"):
            Buffer(world, **{name: values[rank]})

    buffer = Buffer(world, num_rdma_bytes=rank, low_latency_mode=True)
    x, ids, _ = Tokens([2, 2]).of(rank, CPU)
    with soon(MismatchError, "disagree on ll_max_tokens: rank 0 has 4, rank 1 has 5"):
        buffer.low_latency_dispatch(x, ids, 4 + rank, 8)
    if rank == 0:
        with mock.patch.dict(os.environ, TILEMOE_TIMEOUT_S="0.2"):
            with soon(RankTimeoutError, "group: .* waiting for rank 1"):
                buffer.low_latency_dispatch(x, ids, 4, 8)
            with soon(RankTimeoutError, "Buffer: .* waiting for rank 1"):
                Buffer(world)
    dist.barrier()
    assert buffer.low_latency_dispatch(x, ids, 4, 8)[1].shape == (4,)


def _sharing_a_gpu(_rank, device):
    """On the twin, the library's answer is that of two processes on one GPU."""
    sizes = SIZES | {"device": device if device.type == "cpu" else "cuda:0"}
    two = mock.patch.object(Window, "fact", lambda _, name: 0 if name == "split" else 2)
    with two if device.type == "cpu" else contextlib.nullcontext(), warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        with mock.patch.dict(os.environ, TILEMOE_SHARE_DEVICE="0"):
            with pytest.warns(RuntimeWarning, match="2 processes share .*set_device") as caught:
                Group(**sizes).close()
            assert caught[0].filename == __file__
            Group(**sizes, share_device=True).close()
        with mock.patch.dict(os.environ, TILEMOE_SHARE_DEVICE="1"):
            Group(**sizes).close()


def test_processes_that_share_a_gpu_are_warned(device, tmp_path):
    assert exit_codes(_sharing_a_gpu, 2, device, tmp_path) == [0, 0]


def _every_way_to_fail(rank, _device):
    for size in 2, 1:
        with in_nodes_of(size):
            _settings_differ(rank)
            _one_rank_is_refused(rank)
    _one_rank_is_late(rank)
    _buffers(rank)
    with mock.patch.object(Rendezvous, "_store", None):  # As with MPI.
        _a_group_works(rank)
    _a_rail_does_not_connect(rank)


def test_every_way_to_fail(tmp_path):
    assert exit_codes(_every_way_to_fail, 2, CPU, tmp_path) == [0, 0]


def _as_two_users(rank, _device):
    _a_group_works(rank)  # It loads the libraries, which another user may be unable to read.
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    ports = [store.port]
    dist.broadcast_object_list(ports)
    os.seteuid(1000 + rank)
    with (
        mock.patch.object(Rendezvous, "_store", dist.TCPStore("127.0.0.1", ports[0])),
        pytest.warns(RuntimeWarning, match="cannot map each other.* nodes of 1.*TILEMOE_NODE"),
    ):
        _a_group_works(rank)
    os.seteuid(0)
    dist.barrier()


def test_ranks_that_cannot_map_each_other_become_nodes(tmp_path):
    if os.geteuid() != 0:
        pytest.skip("only root can run ranks as two users")
    assert exit_codes(_as_two_users, 2, CPU, tmp_path) == [0, 0]


def _serve(pipe):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    pipe.send(store.port)
    time.sleep(60)


def test_a_store_that_has_stopped_is_given_up():
    reader, writer = CONTEXT.Pipe(duplex=False)
    server = CONTEXT.Process(target=_serve, args=(writer,))
    server.start()
    try:
        store = dist.TCPStore("127.0.0.1", reader.recv())
        os.kill(server.pid, signal.SIGSTOP)
        with (
            mock.patch.multiple(Rendezvous, _store=store, rank=1, ranks=2),
            soon(RankTimeoutError, "rank 1 lost the process group's store"),
        ):
            Rendezvous("group", None).gather(None, 0.1)
        os.kill(server.pid, signal.SIGCONT)
        assert store.add("awake", 1) == 1  # The request that was given up has ended too.
    finally:
        server.kill()
