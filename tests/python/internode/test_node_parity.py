"""Between nodes a fault raises what it raises on one node: the same words, on the same ranks."""

import gc
import re
import weakref

import pytest
import torch
import torch.distributed as dist
from exchange_golden import Tokens
from processes import exit_codes
from spanning import fail_fast_on_unequal_frames, group_in_nodes_of, timeout_for_a_mismatch

import tilemoe
from tilemoe import InvalidArgumentError, InvalidDataError, MismatchError, RankTimeoutError

RANKS, EXPERTS, MOST = 4, 7, 4
TOKENS = Tokens([MOST] * RANKS, experts=EXPERTS, topk=2, hidden=16)


def far_and_near(device, timeout_s):
    sizes = TOKENS.settings(device, ll_max_tokens=MOST, max_topk=3, timeout_s=timeout_s)
    return [group_in_nodes_of(size, **sizes) for size in (2, RANKS)]


def outcome(group, call):
    """What the call raises, or the check after it. The two kinds of group count calls apart, and
    divide a shared GPU's blocks among the ranks of a node."""
    try:
        call(group)
        if group.device.type != "cpu":
            torch.cuda.synchronize()
        group.check()
    except tilemoe.Error as error:
        return type(error), re.sub(r"(call|keep 1 to) \d+", r"\1", str(error))
    return None, ""


def shared_outcome(far, near, call):
    between, within = outcome(far, call), outcome(near, call)
    assert between == within, f"{between} between nodes, but {within} on one"
    return within


def _bad_arguments(far, near, x, ids, weights):
    """One rank alone makes these calls, so none may have sent anything."""
    got, slots, packed, regrouped = (
        {group: call(group) for group in (far, near)}
        for call in (
            lambda g: g.dispatch(x, ids, copy=True),
            lambda g: g.ll_dispatch(x, ids, copy=True),
            lambda g: g.ll_dispatch(x, ids, layout="packed"),
            lambda g: g.dispatch_by_expert(x, ids),
        )
    )
    if far.rank != 0:
        return
    before, twice, aliased = (
        far.network_bytes,
        (x.repeat(2, 1), ids.repeat(2, 1)),
        x[:1].expand_as(x),
    )
    room = x.new_zeros(MOST, 16)
    within = room.view(torch.float32)[:, :2]

    def combine(g, rows=None, **more):
        return g.combine(got[g].x if rows is None else rows, got[g].handle, **more)

    def ll_combine(g, rows=None, **more):
        return g.ll_combine(packed[g].x if rows is None else rows, packed[g].handle, **more)

    for words, call in [
        ("x has 8 tokens", lambda g: g.dispatch(*twice)),
        ("x has 8 tokens", lambda g: g.ll_dispatch(*twice)),
        ("x has 8 tokens", lambda g: g.dispatch_by_expert(*twice)),
        ("a dtype that no op takes", lambda g: g.dispatch(x.double(), ids)),
        ("64 bytes", lambda g: g.dispatch(x.float(), ids)),
        ("topk_ids is float32", lambda g: g.dispatch(x, weights)),
        ("top-k is 4", lambda g: g.ll_dispatch(x, ids.repeat(1, 2), layout="padded")),
        ("scales has 2 columns", lambda g: g.dispatch(x, ids, scales=weights)),
        ("capacity is 17", lambda g: g.dispatch(x, ids, capacity=17)),
        ("blocks is 9999", lambda g: g.dispatch(x, ids, blocks=9999)),
        ("needs topk_ids, or a handle", lambda g: g.dispatch(x)),
        ("layout is 'slots'", lambda g: g.dispatch_by_expert(x, ids, layout="slots")),
        ("0 dimensions", lambda g: g.dispatch_by_expert(x, ids[0, 0])),
        ("quantize is 'fp4'", lambda g: g.ll_dispatch(x, ids, quantize="fp4")),
        ("tokens_per_rank is", lambda g: g.count(ids.new_ones(7).int(), ids[0].int(), 1)),
        ("y is bfloat16", lambda g: combine(g, out=x[:1])),
        ("contiguous rows", lambda g: combine(g, out=x.new_empty(MOST, 32)[:, ::2])),
        ("overlap itself", lambda g: combine(g, out=aliased)),
        ("overlap itself", lambda g: ll_combine(g, out=aliased)),
        ("overlap", lambda g: combine(g, out=room, topk_weights=within)),
        ("overlap", lambda g: ll_combine(g, out=room, topk_weights=within)),
        ("overlap", lambda g: ll_combine(g, out=packed[g].x[0, 1 : 1 + MOST])),
        ("overlap", lambda g: g.combine_by_expert(*regrouped[g][::5], out=regrouped[g].x[0, :4])),
        ("dispatch delivered", lambda g: g.ll_combine(slots[g].x[:2], slots[g].handle)),
    ]:
        kind, message = shared_outcome(far, near, call)
        assert kind is InvalidArgumentError
        assert words in message, message

    for words, call in {
        "spans nodes cannot recover": far.recover,
        "has no buffer 'recv_x'": lambda: far.buffer("recv_x", (1,), torch.int8),
    }.items():
        with pytest.raises(InvalidArgumentError, match=words):
            call()
    assert far.network_bytes == before


def _out_counts_its_writes(far, x, ids):
    got, packed = far.dispatch(x, ids, blocks=far.max_blocks), far.ll_dispatch(x, ids)
    regrouped = far.dispatch_by_expert(x, ids)
    for combine, rows in (
        (far.combine, got),
        (far.ll_combine, packed),
        (far.combine_by_expert, regrouped),
    ):
        out = torch.empty_like(x)
        assert combine(rows.x, rows.handle, out=out) is out
        assert out._version > 0


def _bad_data(far, near, x, ids):
    rank, wrong = far.rank, ids.clone()
    if rank == 2:
        wrong[1, 1] = EXPERTS  # The last rank has room for it.
    # Rank 0 gets a route of every token. Of rank 3's, whose relay is rank 1, the last is dropped.
    crowded, room = torch.zeros_like(ids[:, :1]), RANKS * MOST - 1

    def round_trip(g):
        got = g.ll_dispatch(x, crowded, layout="packed", capacity=room)
        told = outcome(g, lambda _: None)
        assert (told[0] is InvalidDataError) == (rank == 0)
        y = g.ll_combine(got.x, got.handle)
        assert torch.equal(y[:-1], x[:-1])
        assert torch.equal(y[-1], x[-1] * (rank != 3))

    for told, words, call in [
        (2, "token 1 of rank 2 has expert id 7", lambda g: g.dispatch(x, wrong)),
        (2, "expert id 7", lambda g: g.ll_dispatch(x, wrong)),
        (2, "expert id 7", lambda g: g.ll_dispatch(x, wrong, layout="packed")),
        (2, "expert id 7", lambda g: g.dispatch_by_expert(x, wrong, layout="packed")),
        (0, "capacity is 15", lambda g: g.dispatch(x, crowded, capacity=room)),
        (0, "room for 15", lambda g: g.dispatch_by_expert(x, crowded, capacity=room)),
        (0, "room for 15", lambda g: g.ll_dispatch(x, crowded, layout="padded", capacity=room)),
        (3, "token 3 of rank 3 has slot 3 on rank 0", round_trip),
    ]:
        kind, message = shared_outcome(far, near, call)
        assert (kind is InvalidDataError and words in message) if rank == told else kind is None

    with group_in_nodes_of(
        1, **TOKENS.settings(far.device, ll_max_tokens=MOST, num_experts=4)
    ) as g:
        assert ("token 3 of rank 3" in outcome(g, round_trip)[1]) == (rank == 3)

    for group in far, near:
        group.dispatch(x, wrong)
        if rank == 2:
            message = outcome(group, lambda g: g.dispatch(x, ids))[1]
            assert message.endswith("This dispatch was not launched; call it again")
        group.ll_dispatch(x, ids, defer=True)
        assert outcome(group, lambda g: g.dispatch(x, ids))[0] is InvalidArgumentError
        group.receive()


def _keeps_no_tensor(group, x, ids):
    def request():
        rows = x.clone()
        assert outcome(group, lambda g: g.dispatch(rows, ids))[0] is not None
        return weakref.ref(rows)

    inputs = [request() for _ in range(3)]
    gc.collect()
    assert [ref() for ref in inputs] == [None] * 3


def _disagreements(device, x, ids):
    odd = dist.get_rank() >= 2  # A whole node, which its own kernels would not notice.

    def combine(g, rows=None, **more):
        got = g.dispatch(x, torch.zeros_like(ids))
        return g.combine(got.x[:rows], got.handle, **more)

    for words, call in {
        "on hidden": lambda g: g.dispatch(x[:, : 8 + odd], ids),
        "on dtype": lambda g: g.ll_dispatch(x, ids, quantize="int8" if odd else None),
        "on the op": lambda g: (g.dispatch_by_expert if odd else g.dispatch)(x, ids),
        "on the variant": lambda g: combine(g, push=odd),
        "on blocks": lambda g: g.ll_dispatch(x, ids, blocks=1 + odd),
        "x has 3 rows on rank 0, but dispatch delivered 16": lambda g: combine(g, 3),
    }.items():
        forms = set()
        for group in far_and_near(device, timeout_s=timeout_for_a_mismatch(device)):
            with group:
                kind, message = outcome(group, call)
                assert (kind, group.status().poisoned) == (MismatchError, True)
                assert words in message, message
                # Which two ranks are named, and in which order, is up to who notices first.
                cause = re.sub(r"rank \d", "rank", message.partition(": ")[2])
                forms.add(frozenset(re.split("[:,(] ?", cause.replace(" (", "("))))
                _keeps_no_tensor(group, x, ids)
                dist.barrier()
        assert len(forms) == 1, forms


def test_bad_data_on_the_way_back_names_its_call_and_hides_no_later_one():
    def reports(group):
        x, ids, _ = TOKENS.of(group.rank, "cpu")
        got = group.ll_dispatch(x, torch.zeros_like(ids[:, :1]), layout="packed", capacity=15)
        found = []
        for call in (
            lambda: None,
            lambda: group.ll_combine(got.x, got.handle),
            lambda: group.dispatch(x, ids.where(torch.arange(2 * MOST).view_as(ids) != 3, 99)),
        ):
            try:
                call()
                group.check()
            except InvalidDataError as error:
                found.append(str(error))
        return found

    sizes = TOKENS.settings("cpu", ll_max_tokens=MOST)
    with tilemoe.LocalGroup(RANKS, **sizes, node_size=2) as far:
        between = far.each(reports)
    with tilemoe.LocalGroup(RANKS, **sizes) as near:
        assert between == near.each(reports)
    assert list(map(len, between)) == [2, 1, 1, 2]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.int32])
def test_notify_dispatch_gives_and_reports_the_same(dtype):
    def notify(group):
        counts = torch.arange(EXPERTS, dtype=torch.int32) + group.rank
        counts[5] = 257 if group.rank == 1 else 0  # bfloat16 cannot hold it.
        sent, per_rank = torch.empty(24, dtype=dtype), counts[:RANKS]
        heard = tilemoe.ops.notify_dispatch(sent, counts, per_rank, group, 4)
        return outcome(group, lambda _: None)[0], sent.tolist(), [t.tolist() for t in heard]

    with tilemoe.LocalGroup(RANKS, **TOKENS.settings("cpu"), node_size=2) as far:
        between = far.each(notify)
    with tilemoe.LocalGroup(RANKS, **TOKENS.settings("cpu")) as near:
        assert between == near.each(notify)
    assert (between[2][0] is InvalidDataError) == (dtype == torch.bfloat16)


def _all(rank, device):
    fail_fast_on_unequal_frames()
    far, near = far_and_near(device, timeout_s=30 if device.type == "cpu" else 10)
    x, ids, weights = TOKENS.of(rank, device)
    _bad_arguments(far, near, x, ids, weights)
    dist.barrier()
    _out_counts_its_writes(far, x, ids)
    for call in far.dispatch, far.ll_dispatch, far.dispatch_by_expert:  # Strides are no fault.
        call(x.T.contiguous().T, ids.T.contiguous().T)
    _bad_data(far, near, x, ids)
    _disagreements(device, x, ids)

    dist.barrier()
    if rank < 2:  # On one node, too, a peer that has closed is late.
        assert outcome(far, lambda g: g.dispatch(x, ids))[0] is RankTimeoutError
    far.close()
    dist.barrier()


def test_faults_are_those_of_one_node(device, tmp_path):
    assert exit_codes(_all, RANKS, device, tmp_path) == [0] * RANKS
