"""Ranks that differ in the layer, the bound or the handle's dispatch all get a MismatchError."""

import contextlib
import functools
import re

import pytest
import torch
import torch.distributed as dist
from deep_ep_support import EXPERTS, MOST, RANKS, batch, layout_of, low_latency_buffer
from processes import exit_codes
from spanning import fail_fast_on_unequal_frames, group_in_nodes_of, timeout_for_a_mismatch

from tilemoe import Handle, InvalidArgumentError, LocalGroup, MismatchError

SIZES = {"num_experts": RANKS, "hidden": 8, "max_tokens": 4, "ll_max_tokens": 4, "timeout_s": 60}
# Each mode's dispatch, with its options, and its combine.
MODES = {
    "normal": ("dispatch", {"copy": True}, "combine"),
    "regrouped": ("dispatch_by_expert", {}, "combine_by_expert"),
    "slots": ("ll_dispatch", {"copy": True}, "ll_combine"),
    "deferred": ("ll_dispatch", {"layout": "packed", "defer": True}, "ll_combine"),
}


class Rank:
    """Every token goes to every rank, so the counts cannot tell one dispatch from another."""

    def __init__(self, group, mode):
        self.group, (self.op, self.options, self.combine_op) = group, MODES[mode]
        self.x = torch.ones(2, 8, device=group.device).bfloat16()
        self.ids = torch.arange(RANKS, device=group.device).repeat(2, 1)
        routers = torch.randn(2, RANKS, 8, generator=torch.Generator().manual_seed(0))
        self.routers = routers.bfloat16().float().to(group.device).requires_grad_()
        self.last = group.rank == RANKS - 1

    def dispatch(self, x=None, **identity):
        x = self.x if x is None else x
        got = getattr(self.group, self.op)(x, self.ids, **self.options, **identity)
        self.group.receive()
        return got

    def combine(self, got):
        return getattr(self.group, self.combine_op)(got.x, got.handle)

    def another_layer(self):
        """Rank 0 states none, and must still hear of it."""
        self.dispatch(layer_id=self.routers[int(self.last)] if self.group.rank else None)

    def another_bound(self):
        self.dispatch(max_tokens=2 + self.last)

    def another_handle(self):
        both = self.dispatch(), self.dispatch()
        self.combine(both[self.last])

    def agreeing(self):
        identity = {"layer_id": self.routers[0], "max_tokens": 3} if self.group.rank else {}
        if self.group.nodes > 1:  # The bound sizes the frames.
            identity["max_tokens"] = 3
        first, _ = self.dispatch(**identity), self.dispatch(-self.x)
        return self.combine(first)

    def failure(self, fault):
        with pytest.raises(MismatchError) as caught:  # noqa: PT012
            getattr(self, fault)()
            if self.x.is_cuda:
                torch.cuda.current_stream().synchronize()
            self.group.check()
        return str(caught.value)


FAULTS = {
    "another_layer": "the layer: rank 1 has weights with .*, rank 2 has weights with .* skipped",
    "another_bound": "max_tokens: rank 0 has 2, rank 2 has 3",
    "another_handle": r"the handle: rank 0 has that of call \d, rank 2 has that of call \d",
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("fault", FAULTS)
def test_on_one_node(fault, mode, device):
    with LocalGroup(RANKS, **SIZES, device=device) as groups:
        ranks = [Rank(group, mode) for group in groups]
        sums = groups.each(lambda group: ranks[group.rank].agreeing())
        assert all(torch.equal(y, RANKS * ranks[0].x) for y in sums)
        for message in groups.each(lambda group: ranks[group.rank].failure(fault)):
            assert re.search(FAULTS[fault], message)


def test_a_handle_without_its_id_matches_any_and_a_second_dispatch_compares_it():
    def work(group):
        rank = Rank(group, "normal")
        both = rank.dispatch(), rank.dispatch(-rank.x)
        plain = Handle(*both[1].handle)
        assert (len(plain), plain.dispatch_id) == (2, None)
        y = group.combine(both[0].x, plain if rank.last else both[0].handle)
        assert torch.equal(y, RANKS * rank.x)
        with pytest.raises(MismatchError, match="disagree on the handle"):
            group.dispatch(rank.x, handle=both[rank.last].handle)

    with LocalGroup(RANKS, **SIZES, device="cpu") as groups:
        groups.each(work)


@pytest.mark.parametrize("mode", ["normal", "regrouped", "slots"])
def test_the_id_is_kept_under_autograd_and_in_compiled_code(mode):
    with LocalGroup(1, **SIZES, device="cpu") as (group,):
        rank = Rank(group, mode)
        rank.options = rank.options | ({"capacity": 4} if mode == "normal" else {})

        def named(x):
            handle = rank.dispatch(x).handle
            return getattr(handle, "by_rank", handle).dispatch_id

        compiled = torch.compile(named, fullgraph=True, backend="aot_eager")
        ids = named(rank.x), named(rank.x.clone().requires_grad_()), compiled(rank.x)
        assert torch.cat(ids).diff().tolist() == [1, 1]
        with pytest.raises(InvalidArgumentError, match="is 1, but x has 2 tokens"):
            rank.dispatch(max_tokens=1)


def _deep_ep(rank, device):
    x, ids, weights = batch(0, [3] * RANKS).of(rank, device)

    def normal(buffer):
        both = [buffer.dispatch(x, topk_idx=ids, **layout_of(buffer, ids)) for _ in range(2)]
        rows, *_, handle, _ = both[rank == 2]
        return functools.partial(buffer.combine, rows, handle)

    def low_latency(buffer):
        both = [buffer.low_latency_dispatch(x, ids, MOST, EXPERTS, use_fp8=False) for _ in range(2)]
        rows, _, handle, _, _ = both[rank == 2]
        return functools.partial(buffer.low_latency_combine, rows, ids, weights, handle)

    for mode in normal, low_latency:
        combine = mode(low_latency_buffer())
        with contextlib.suppress(MismatchError):
            combine()
        torch.get_device_module(device).synchronize()
        with pytest.raises(MismatchError, match=FAULTS["another_handle"]):
            combine()
        dist.barrier()


def _in_processes(rank, device):
    fail_fast_on_unequal_frames()
    for mode in MODES:
        for fault, words in FAULTS.items():
            with group_in_nodes_of(1, **SIZES, device=device) as group:
                mine = Rank(group, mode)
                if fault == "another_layer":
                    assert torch.equal(mine.agreeing(), RANKS * mine.x)
                assert re.search(words, mine.failure(fault))
                dist.barrier()
    sizes = SIZES | {"timeout_s": timeout_for_a_mismatch(device)}
    with group_in_nodes_of(1, **sizes, device=device) as group:
        mine = Rank(group, "slots" if rank == 2 else "normal")  # As a layer would choose.
        message = mine.failure("another_bound")  # A rank that gave up waiting names itself first.
        named = "disagree on max_tokens", "rank [01] has 2", "rank 2 has 3"
        assert all(re.search(words, message) for words in named), message
        dist.barrier()
    _deep_ep(rank, device)


def test_between_nodes_and_in_deep_ep(device, tmp_path):
    assert exit_codes(_in_processes, RANKS, device, tmp_path) == [0] * RANKS
