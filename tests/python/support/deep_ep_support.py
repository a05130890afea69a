"""Tokens and checks that the tests of DeepEP's interface share."""

import pytest
import torch
import torch.distributed as dist
from exchange_golden import Tokens

from tilemoe import InvalidArgumentError
from tilemoe.compat.deep_ep import Buffer

RANKS, EXPERTS, LOCAL, MOST = 3, 9, 3, 7  # Sizes that DeepEP's lists lack.
MIB = 1 << 20


def batch(seed, counts=(5, 0, 7), hidden=40, topk=3):
    return Tokens(list(counts), experts=EXPERTS, topk=topk, hidden=hidden, seed=seed)


def same(got, wanted):
    return got.dtype == wanted.dtype and torch.equal(got.cpu().float(), wanted.float())


def refused(message, error=InvalidArgumentError):
    return pytest.raises(error, match=message)


def layer_output(tokens, rank):
    """If expert e multiplies by e + 1."""
    factors = (tokens.weights * (tokens.ids + 1)).sum(1, keepdim=True)
    return (tokens.x * factors).bfloat16().split(tokens.counts)[rank]


def layout_of(buffer, ids):
    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, EXPERTS)
    names = "num_tokens_per_rank", "num_tokens_per_expert", "is_token_in_rank"
    return dict(zip(names, (per_rank, per_expert, in_rank), strict=True))


def check_by_rank(tokens, rank, x, ids, weights, counts, alignment=1):
    here, sent = tokens.owners == rank, tokens.sent_to(rank)
    assert same(x, tokens.x[sent].to(x.dtype))
    assert same(ids, torch.where(here, tokens.ids % LOCAL, -1)[sent])
    assert same(weights, (tokens.weights * here)[sent])
    routes = [int((tokens.ids == rank * LOCAL + e).sum()) for e in range(LOCAL)]
    assert counts == [-(-count // alignment) * alignment for count in routes]


def check_by_expert(tokens, rank, x, count, handle, most=MOST):
    src_info, layout_range, *sizes = handle
    assert sizes == [most, tokens.x.shape[1], EXPERTS]
    assert x.shape == (LOCAL, RANKS * most, tokens.x.shape[1])
    assert (count.dtype, src_info.dtype, layout_range.dtype) == (*[torch.int32] * 2, torch.int64)
    for e in range(LOCAL):
        begin = 0
        for source in range(RANKS):
            rows, ids, _ = tokens.of(source, "cpu")
            chosen = (ids == rank * LOCAL + e).nonzero()[:, 0]
            end = begin + len(chosen)
            assert layout_range[e, source] == begin << 32 | len(chosen)
            assert src_info[e, begin:end].tolist() == chosen.tolist()
            assert same(x[e, begin:end], rows[chosen].to(x.dtype))
            begin = end
        assert count[e] == begin


def experts_by_expert(x, rank):
    return x * (torch.arange(LOCAL, device=x.device) + rank * LOCAL + 1)[:, None, None]


def low_latency_buffer(**options):
    hint = Buffer.get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank=MOST, hidden=40, num_ranks=RANKS, num_experts=EXPERTS
    )
    return Buffer(
        group=dist.group.WORLD,
        num_nvl_bytes=8 * MIB,
        num_rdma_bytes=hint,
        low_latency_mode=True,
        num_qps_per_rank=LOCAL,
        allow_nvlink_for_low_latency_mode=True,
        allow_mnnvl=False,
        explicitly_destroy=True,
        **options,
    )
