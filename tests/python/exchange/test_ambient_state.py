"""PyTorch's ambient state changes no result of a group's: on one node, between nodes, in DeepEP."""

import ambient
import torch
import torch.distributed as dist
from deep_ep_support import EXPERTS, MOST, RANKS, batch, layout_of, low_latency_buffer, same
from processes import exit_codes
from round_trips import MODES, Trip, settings
from spanning import in_nodes_of

from tilemoe import Group, LocalGroup

CPU = torch.device("cpu")


def test_round_trips_in_one_process():
    with torch.inference_mode(), torch.device("meta"):
        ranks = LocalGroup(2, **settings(CPU))
    with ranks:
        for name, state in ambient.states(CPU).items():
            for seed, mode in enumerate(MODES):
                trips = [Trip(group, seed, mode) for group in ranks]
                with state():
                    wrong = ranks.each(lambda group, trips=trips: trips[group.rank].run())
                assert wrong == [0, 0], (name, mode)


def test_views_that_a_warm_up_made_stay_writable(device):
    x, ids = torch.ones(3, 8, device=device).bfloat16(), torch.zeros(3, 1, device=device).int()

    def step(group):
        got = group.dispatch(x, ids)
        y = group.combine(got.x.mul_(2), got.handle)
        slots = group.ll_dispatch(y, ids)
        rows = group.ll_combine_buffer(slots.handle)
        rows[0] = slots.x.mul_(3)[0]
        return group.ll_combine(rows, slots.handle)

    sizes = {"num_experts": 1, "hidden": 8, "max_tokens": 3, "ll_max_tokens": 3}
    with LocalGroup(1, **sizes, device=device) as (group,):
        with torch.inference_mode():
            assert torch.equal(step(group), 6 * x)
        assert torch.equal(step(group), 6 * x)


def test_each_runs_in_the_callers_modes():
    def modes(_group=None):
        cast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        made = torch.empty(0)
        return made.is_inference(), made.device, made.dtype, torch.is_grad_enabled(), cast

    with LocalGroup(2, **settings(CPU)) as ranks:
        for state in *ambient.states(CPU).values(), torch.no_grad:
            with state():
                assert ranks.each(modes) == [modes()] * 2


def _received_in_another_mode(group):
    trip = Trip(group, 7, "packed")
    for first_half in torch.inference_mode, torch.no_grad:
        x = trip.x.clone().requires_grad_()
        with first_half():
            trip.got = group.ll_dispatch(x, trip.ids, layout="packed", defer=True)
        group.receive()
        trip.compute()
        with first_half():
            trip.y = group.ll_combine(trip.rows, trip.got.handle, trip.weights, defer=True)
        group.receive()
        assert trip.wrong() == 0


def _groups(device):
    states = ambient.states(device)
    for size in RANKS, 1:
        with in_nodes_of(size), torch.inference_mode(), torch.device("meta"):
            group = Group(**settings(device, timeout_s=60))
        with group:
            for name, state in states.items():
                for trip in [Trip(group, seed, mode) for seed, mode in enumerate(MODES)]:
                    with state():
                        assert trip.run() == 0, (name, trip.mode)
            _received_in_another_mode(group)


def _buffer(rank, device):
    tokens = batch(1)
    x, ids, weights = tokens.of(rank, device)
    weighted = (x * (weights * (ids >= 0)).sum(1, keepdim=True)).bfloat16().cpu()
    buffer = low_latency_buffer(enable_shrink=True)
    buffer.num_nvl_bytes = 1  # A token a round.
    mask = torch.ones(RANKS, dtype=torch.int32, device=device)
    for name, state in ambient.states(device).items():
        with state():
            rows, *_, handle, _ = buffer.dispatch(x, topk_idx=ids, **layout_of(buffer, ids))
            y, _, _ = buffer.combine(rows, handle, bias=x)
            buffer.low_latency_query_mask_buffer(mask)
            rows, _, handle, _, hook = buffer.low_latency_dispatch(
                x, ids, MOST, EXPERTS, use_fp8=False, return_recv_hook=True
            )
        hook()
        with state():
            buffer.get_next_low_latency_combine_buffer(handle)[:] = rows
            z, _, _ = buffer.low_latency_combine(rows, ids, weights, handle, zero_copy=True)
        assert same(y, tokens.sums(rank) + x.cpu()), name
        assert same(z, weighted), name
        assert mask.tolist() == [0] * RANKS
    dist.barrier()
    buffer.destroy()


def _in_processes(rank, device):
    _groups(device)
    _buffer(rank, device)


def test_in_processes_between_nodes_and_in_deep_ep(device, tmp_path):
    assert exit_codes(_in_processes, RANKS, device, tmp_path) == [0] * RANKS
