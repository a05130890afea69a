"""A rank makes one call at a time: a second thread is refused, and disturbs nothing."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from exchange_golden import Tokens
from processes import exit_codes, interrupted
from spanning import group_in_nodes_of

from tilemoe import InvalidArgumentError, LayerConfig, LocalGroup, MoELayer, RankTimeoutError
from tilemoe.compat.deep_ep import Buffer

CPU = torch.device("cpu")
TOKENS = Tokens([4, 3])
SETTINGS = TOKENS.settings(CPU, ll_max_tokens=4, timeout_s=20)


def refused(call):
    return pytest.raises(InvalidArgumentError, match=f"^{call}: another thread is in a call")


def until_waiting(group, first):
    while group.status().awaited != (1,) and not first.done():
        time.sleep(0.01)


def _second_thread(group, let_peer_go):
    x, ids, weights = TOKENS.of(0, CPU)
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(group.dispatch, x, ids, weights)
        until_waiting(group, first)
        for call in group.dispatch, group.dispatch_by_expert, group.ll_dispatch:
            with refused(call.__name__):
                call(-x, ids)
        for call in group.receive, group.recover:
            with refused(call.__name__):
                call()
        let_peer_go()
        TOKENS.check_received(0, first.result())


def _closed_by_a_second_thread(group):
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(group.dispatch, *TOKENS.of(0, CPU))
        until_waiting(group, first)
        group.close()
        assert isinstance(first.exception(timeout=10), RankTimeoutError)


def _peer(group):
    TOKENS.check_received(1, group.dispatch(*TOKENS.of(1, CPU)))


def test_on_one_node():
    with LocalGroup(2, **SETTINGS) as ranks:
        _second_thread(ranks[0], lambda: _peer(ranks[1]))
        _closed_by_a_second_thread(ranks[0])


def test_within_a_layer():
    config = LayerConfig(hidden=32, intermediate=16, num_experts=8, topk=2)
    x, ids, _ = TOKENS.of(0, CPU)
    with LocalGroup(2, **SETTINGS) as ranks, ThreadPoolExecutor(1) as thread:
        layers = [MoELayer.from_seed(config, group=group) for group in ranks]
        wanted = ranks.each(lambda group: layers[group.rank](x))[0]
        first = thread.submit(layers[0], x)
        until_waiting(ranks[0], first)
        with refused("dispatch"):
            ranks[0].dispatch(x, ids)
        with refused("layer"):
            layers[0](-x)
        layers[1](x)
        assert torch.equal(first.result(), wanted)


def _in_processes(rank, _device):
    with group_in_nodes_of(1, **SETTINGS) as group:
        if rank == 0:
            _second_thread(group, dist.barrier)
            _closed_by_a_second_thread(group)
        else:
            dist.barrier()
            _peer(group)
        dist.barrier()

    buffer, (x, ids, _) = Buffer(dist.group.WORLD, low_latency_mode=True), TOKENS.of(rank, CPU)
    decode = x, ids, 4, TOKENS.experts
    _, wanted, handle, _, _ = buffer.low_latency_dispatch(*decode)
    with ThreadPoolExecutor(1) as thread:
        if rank == 1:
            dist.barrier()
        first = thread.submit(buffer.low_latency_dispatch, *decode)
        if rank == 0:
            until_waiting(handle.group, first)
            with refused("low_latency_dispatch"):  # It would make another window.
                buffer.low_latency_dispatch(x, ids, 5, TOKENS.experts)
            with refused("destroy"):
                buffer.destroy()
            dist.barrier()
        assert torch.equal(first.result()[1], wanted)


def test_between_nodes_and_in_deep_ep(tmp_path):
    assert exit_codes(_in_processes, 2, CPU, tmp_path) == [0, 0]


@pytest.mark.parametrize("through_each", [False, True])
def test_ctrl_c_ends_a_wait_and_poisons_the_group(through_each):
    def rank_0_alone(group):
        return group.rank == 0 and group.dispatch(*TOKENS.of(0, CPU))

    with LocalGroup(2, **SETTINGS) as ranks:
        with interrupted():
            ranks.each(rank_0_alone) if through_each else rank_0_alone(ranks[0])
        for group in ranks:
            with pytest.raises(RankTimeoutError, match="was interrupted"):
                group.dispatch(*TOKENS.of(group.rank, CPU))


def test_a_recovery_in_another_thread_ends_with_ctrl_c_or_close():
    with LocalGroup(2, **SETTINGS) as ranks, interrupted():
        ranks.each(lambda group: group.rank == 0 and group.recover())
    with LocalGroup(2, **SETTINGS) as ranks, ThreadPoolExecutor(1) as thread:
        recovery = thread.submit(ranks[0].recover)
        ranks[1].dispatch(*TOKENS.of(1, CPU), capacity=8)  # It ends when the recovery has begun.
        ranks[0].close()
        assert "rank 0 was interrupted" in str(recovery.exception(timeout=1))


def test_an_interrupted_group_recovers():
    with LocalGroup(2, **SETTINGS) as ranks:
        with interrupted():
            ranks.each(lambda group: group.rank == 0 and group.dispatch(*TOKENS.of(0, CPU)))
        assert ranks.each(lambda group: group.recover()) == [(), ()]
        ranks.each(lambda g: TOKENS.check_received(g.rank, g.dispatch(*TOKENS.of(g.rank, CPU))))
