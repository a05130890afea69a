"""Going on without a rank that is missing, killed or stopped.

TILEMOE_KILLS sets how many ranks are killed, four to a group: in exchanges, and as many again in
the middle of a layer.
"""

import functools
import gc
import os
import random
import re
import signal
import time
from pathlib import Path

import layer_trips
import pytest
import torch
import torch.distributed as dist
from processes import CONTEXT, ends_of, running
from round_trips import MODES, Trip, settings

import tilemoe
from tilemoe import LocalGroup, RankTimeoutError


def _step_by_step(ranks, living, seed, mode):
    trips = {rank: Trip(ranks[rank], seed, mode) for rank in living}
    for step in ("dispatch", "compute", "combine"):
        ranks.each(lambda g, step=step: g.rank in trips and getattr(trips[g.rank], step)())
        _wait(ranks, living)
    assert [int(trip.wrong()) for trip in trips.values()] == [0] * len(living)
    return trips


def _wait(ranks, living):
    if ranks.device.type != "cpu":
        torch.cuda.synchronize()
    for rank in living:
        ranks[rank].check()


def test_survivors_go_on_without_a_rank_that_never_calls(device):
    living = (0, 1, 3)
    with LocalGroup(4, **settings(device, timeout_s=1)) as ranks:
        names = [group.name for group in ranks]
        with pytest.raises(RankTimeoutError, match="waiting for rank 2"):
            _step_by_step(ranks, living, 0, "padded")
        assert ranks.each(lambda g: g.rank in living and g.recover()) == [(2,), (2,), False, (2,)]
        assert [group.name for group in ranks] == names

        affected = []
        for seed in range(12):
            trip = _step_by_step(ranks, living, seed, MODES[seed % len(MODES)])[0]
            expected = [any(6 <= e < 9 for e in ids) for ids in trip.ids.tolist()]
            assert ranks[0].affected_tokens(trip.ids).tolist() == expected
            affected += expected
        assert set(affected) == {False, True}

        counts = torch.arange(4, dtype=torch.int32, device=device)
        notify = functools.partial(tilemoe.ops.notify_dispatch, counts)
        got = ranks.each(lambda g: g.rank in living and notify(group=g).recv_data)
        assert got[3].tolist() == [3, 3, 0, 3]
        with pytest.raises(RankTimeoutError, match="rank 2 came too late"):
            ranks[2].recover()


def test_a_rank_that_recovers_unprompted_does_not_leave_the_others_waiting(device):
    """Rank 1 is waiting for rank 2 alone, with far more patience than rank 0 has for it."""
    with LocalGroup(3, **settings(device, timeout_s=60)) as ranks:
        counts = torch.zeros(3, dtype=torch.int32, device=device)
        tilemoe.ops.notify_dispatch(counts, group=ranks[0], phase="send")

        def go_on(group):
            if group.rank == 1:
                tilemoe.ops.notify_dispatch(counts, group=group)
                if device.type != "cpu":  # A copy that waits could hold up rank 0's recovery.
                    torch.cuda.current_stream().synchronize()
                with pytest.raises(RankTimeoutError, match="rank 0 has begun a recovery"):
                    group.check()
            return group.rank < 2 and group.recover(wait_s=1.5)

        assert ranks.each(go_on) == [(2,), (2,), False]


def test_a_recovery_with_everyone_present_loses_nobody_and_leaks_nothing():
    def windows():
        gc.collect()
        return Path("/proc/self/maps").read_text().count("tilemoe-window")

    with LocalGroup(2, **settings("cpu")) as ranks:
        ranks.each(lambda g: g.recover())  # Ranks of one process keep the windows before their own.
        before = windows()
        for _ in range(3):
            x = [torch.ones(1, 8 + 8 * rank) for rank in range(2)]
            ids = torch.zeros(1, 1, dtype=torch.int32)
            ranks.each(lambda g, x=x, ids=ids: g.ll_dispatch(x[g.rank], ids) and None)
            with pytest.raises(tilemoe.MismatchError, match="disagree on hidden"):
                ranks.check()
            assert ranks.each(lambda g: g.recover()) == [(), ()]
            _step_by_step(ranks, (0, 1), 1, "slots")
        assert windows() == before


def _recover(group, error):
    lost_before = set(group.failed_ranks)
    try:
        lost = set(group.recover(wait_s=3)) - lost_before
    except RankTimeoutError as eviction:
        os._exit(3 if f"rank {group.rank} came too late" in str(eviction) else 1)
    assert int(re.search(r"waiting for rank (\d+)", str(error))[1]) in lost


def _serve(kind, progress, calling, finished, rank, device):
    """Checked round trips until told to stop. `progress` has the ranks lost as of the last one."""
    group = tilemoe.Group(**layer_trips.settings(device, timeout_s=2, blocks=2))
    dist.barrier()
    seed = 0
    while True:
        try:
            trip = kind(group, seed)
            calling[rank] = True
            try:
                wrong = int(trip.run())
            finally:
                calling[rank] = False
            group.check()
            assert wrong == 0
            stop = torch.full((group.rank_size,), finished.value, dtype=torch.int32, device=device)
            stops = tilemoe.ops.notify_dispatch(stop, group=group).recv_data.tolist()
            group.check()
        except RankTimeoutError as error:
            _recover(group, error)
            seed = 1000 * len(group.failed_ranks)
            continue
        if any(stops):
            return
        progress[rank] = len(group.failed_ranks)
        seed += 1


class Service:
    def __init__(self, ranks, kind=Trip):
        self.progress, self.finished = CONTEXT.RawArray("i", [-1] * ranks), CONTEXT.RawValue("i", 0)
        self.calling = CONTEXT.RawArray("b", ranks)
        self.work = functools.partial(_serve, kind, self.progress, self.calling, self.finished)
        self.living = list(range(ranks))

    def await_a_round_trip(self, processes):
        for rank in self.living:
            self.progress[rank] = -1
        deadline, lost = time.monotonic() + 60, len(processes) - len(self.living)
        while any(self.progress[rank] != lost for rank in self.living):
            assert time.monotonic() < deadline
            assert all(processes[rank].is_alive() for rank in self.living)
            time.sleep(0.01)

    def kill_in_a_call(self, process, rank):
        """The rank is stopped first, so that it cannot leave the call before it dies."""
        deadline = time.monotonic() + 60
        while True:
            os.kill(process.pid, signal.SIGSTOP)
            while Path(f"/proc/{process.pid}/stat").read_text().rpartition(") ")[2][0] != "T":
                assert time.monotonic() < deadline
                time.sleep(0.001)
            if self.calling[rank]:
                return process.kill()
            os.kill(process.pid, signal.SIGCONT)
            assert time.monotonic() < deadline
            time.sleep(0.005)


@pytest.mark.parametrize("seed", range(int(os.environ.get("TILEMOE_KILLS", "4")) // 4))
@pytest.mark.parametrize(
    "kind",
    [pytest.param(Trip, marks=pytest.mark.slow), layer_trips.LayerTrip],
    ids=["exchanges", "layers"],
)
def test_ranks_killed_at_random_moments(kind, seed, tmp_path):
    rng, service = random.Random(seed), Service(6, kind)
    with running(service.work, 6, torch.device("cpu"), tmp_path) as processes:
        service.await_a_round_trip(processes)
        for kill in range(4):
            # Even rank 0, which made the memory for the rendezvous, may die.
            victim = 0 if seed == kill == 0 else rng.choice(service.living)
            if kind is Trip:
                time.sleep(rng.random() * 0.05)
                processes[victim].kill()
            else:
                time.sleep(rng.random())  # Time for a few layers, which differ in their mode.
                service.kill_in_a_call(processes[victim], victim)
            service.living.remove(victim)
            if kill == 1:  # The next dies about when the others find out.
                time.sleep(1.97)
            else:
                service.await_a_round_trip(processes)
        service.finished.value = 1
        expected = [0 if rank in service.living else -signal.SIGKILL for rank in range(6)]
        assert ends_of(processes) == expected


def test_a_rank_killed_among_layers_on_a_gpu(gpu, tmp_path):
    service = Service(3, layer_trips.LayerTrip)
    with running(service.work, 3, gpu, tmp_path) as processes:
        service.await_a_round_trip(processes)
        service.kill_in_a_call(processes[1], 1)
        service.living.remove(1)
        service.await_a_round_trip(processes)
        service.finished.value = 1
        assert ends_of(processes) == [0, -signal.SIGKILL, 0]


def test_a_stopped_rank_corrupts_nothing_when_it_wakes(device, tmp_path):
    service = Service(3)
    with running(service.work, 3, device, tmp_path) as processes:
        service.await_a_round_trip(processes)
        os.kill(processes[1].pid, signal.SIGSTOP)
        service.living.remove(1)
        service.await_a_round_trip(processes)
        os.kill(processes[1].pid, signal.SIGCONT)
        assert ends_of(processes[1:2]) == [3]
        service.await_a_round_trip(processes)
        service.finished.value = 1
        assert ends_of(processes) == [0, 3, 0]
