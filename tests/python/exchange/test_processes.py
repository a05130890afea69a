"""Group, with ranks as processes that bootstrap over gloo."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from exchange_golden import Tokens
from processes import CONTEXT, exit_codes

import tilemoe


def _round_trips(rank, device):
    with pytest.raises(tilemoe.MismatchError, match="max_tokens: rank 0 has 4, rank 1 has 8"):
        tilemoe.Group(num_experts=8, hidden=8, max_tokens=8 if rank else 4, device=device)

    with tilemoe.Group(**Tokens([40] * 3, hidden=300).settings(device)) as group:
        for seed in range(12):
            tokens = Tokens([seed, 40, 0], hidden=300, topk=3, seed=seed)
            received = group.dispatch(*tokens.of(rank, device), copy=seed % 3 == 0)
            rows = torch.mul(received.x, rank + 1, out=group.combine_buffer(len(received.x)))
            y = group.combine(rows, received.handle, push=seed % 2 == 0)
            tokens.check_received(rank, received)
            assert torch.equal(y.cpu(), tokens.sums(rank, lambda r: r + 1))

        x, ids, _ = tokens.of(rank, device)
        with pytest.raises(tilemoe.MismatchError, match="disagree on hidden"):
            group.dispatch(x[:, : 100 if rank == 1 else 300], ids)
    dist.barrier()


def test_round_trips_and_disagreements(device, tmp_path):
    assert exit_codes(_round_trips, 3, device, tmp_path) == [0, 0, 0]


def _killed_mid_call(rank, device):
    tokens = Tokens([3, 3, 3, 3])
    group = tilemoe.Group(**tokens.settings(device, timeout_s=2))
    x, ids, _ = tokens.of(rank, device)
    dist.barrier()
    if rank == 2:
        tilemoe.ops.dispatch(x, ids, group=group, num_experts=8, phase="announce")
        x.cpu()  # Waits for the letters to go out.
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)
    start = time.monotonic()
    with pytest.raises(tilemoe.RankTimeoutError, match=r"dispatch: .* waiting for rank 2"):
        group.dispatch(x, ids)
    assert time.monotonic() - start < 10
    assert torch.ones(3, device=device).sum() == 3


def test_a_killed_rank_is_named_and_leaves_no_shared_memory(device, tmp_path):
    CONTEXT.Process(target=int).start()  # The fork server makes files of its own.
    before = set(Path("/dev/shm").iterdir())
    assert exit_codes(_killed_mid_call, 4, device, tmp_path) == [0, 0, -signal.SIGKILL, 0]
    if device.type == "cpu":
        assert set(Path("/dev/shm").iterdir()) <= before


def test_a_closed_group_holds_no_mapping_or_file():
    def windows():
        files = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        return (Path("/proc/self/maps").read_text() + "".join(files)).count("tilemoe-window")

    before = windows()
    with tilemoe.LocalGroup(2, num_experts=2, hidden=8, max_tokens=2, device="cpu"):
        assert windows() == before + 4
    assert windows() == before
