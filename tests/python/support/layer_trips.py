"""A whole layer with skewed routing, on the group of round_trips.py.

Expert e squares the positive part of a token's first columns, and turns them round by e places.
All values are small integers, so the result is exact however the layer orders and rounds its sums.
"""

import itertools
import random
import re

import pytest
import round_trips
import torch
from round_trips import EXPERTS, MAX_TOKENS

from tilemoe import InvalidArgumentError, ops

WIDTH = 16  # An expert's intermediate size.
BOUNDS = {"low_latency": MAX_TOKENS, "normal": MAX_TOKENS + 3, "in_rounds": MAX_TOKENS + 3}
KINDS = tuple(itertools.product(BOUNDS, ({}, {"invariant": True}, {"overlap": True})))
ROUTES_A_ROUND = 16


def settings(device, **more):
    return round_trips.settings(device, max_tokens=BOUNDS["normal"], **more)


def _columns(expert, hidden):
    """For each column of the expert's result, the column of the token that it comes from."""
    return (torch.arange(hidden) + expert) % WIDTH


def _weights(experts, hidden):
    w2 = torch.stack([torch.eye(WIDTH)[_columns(expert, hidden)] for expert in experts])
    return torch.eye(WIDTH, hidden).repeat(len(experts), 1, 1).bfloat16(), w2.bfloat16()


def _result(x, expert):
    return x.relu().square()[:, _columns(expert, x.shape[1])]


class LayerTrip:
    """One rank's part in a seeded call. It never waits for the device."""

    def __init__(self, group, seed):
        rng, own = random.Random(seed), torch.Generator().manual_seed(1000 * seed + group.rank)
        mode, options = KINDS[seed % len(KINDS)]
        bound, hidden, topk = BOUNDS[mode], rng.choice([WIDTH, 72]), rng.randint(2, 4)
        counts = [rng.choice([0, rng.randint(1, bound), bound]) for _ in range(group.rank_size)]
        x = torch.randint(-1, 4, (counts[group.rank], hidden), generator=own).float()
        held = range(group.rank * group.experts_per_rank, EXPERTS)[: group.experts_per_rank]
        named = dict(zip(("w1", "w2"), _weights(held, hidden), strict=True), x=x.bfloat16())

        if rng.random() < 0.25:  # A router that sends every token to the same experts.
            bias = torch.tensor(rng.sample(range(EXPERTS), EXPERTS), dtype=torch.float32)
            ids, weights = bias.topk(topk).indices.expand(len(x), topk), torch.ones(len(x), topk)
            named |= {"router": torch.zeros(EXPERTS, hidden).bfloat16(), "correction_bias": bias}
            named |= {"topk": topk, "scoring_func": "sigmoid", "routed_scaling_factor": 2.0}
        else:  # Routes to one expert, to a few neighbours, or to all; some are unrouted.
            first, spread = rng.randrange(EXPERTS), rng.choice([1, 3, EXPERTS])
            ids = (first + torch.randint(spread, (len(x), topk), generator=own)) % EXPERTS
            ids[torch.rand(ids.shape, generator=own) < rng.choice([0, 0.2])] = -1
            weights = torch.randint(1, 4, ids.shape, generator=own).float()
            named |= {"topk_ids": ids, "topk_weights": weights}

        expected = torch.zeros_like(x)
        for expert in range(EXPERTS):
            if expert // group.experts_per_rank not in group.failed_ranks:
                expected += (weights * (ids == expert)).sum(1, keepdim=True) * _result(x, expert)
        if mode != "in_rounds" and rng.random() < 0.5:
            named["shared_w1"], named["shared_w2"] = _weights([EXPERTS], hidden)
            expected += _result(x, EXPERTS)

        self.expected = expected.to(group.device, torch.bfloat16)
        self.named = {k: v.to(group.device) if torch.is_tensor(v) else v for k, v in named.items()}
        self.named |= {"group": group, "token_bound": bound, **options}
        self.named |= {"num_experts": EXPERTS, "activation": "relu2"}
        if mode == "in_rounds":
            route_bytes = 2 * (hidden + WIDTH)
            self.named["max_workspace"] = self._least_workspace() + ROUTES_A_ROUND * route_bytes
        self.steps = (self.call,)

    def _least_workspace(self):
        with pytest.raises(InvalidArgumentError, match="max_workspace is 1 ") as refusal:
            ops.moe_layer(**self.named, max_workspace=1)
        return int(re.search(r"needs (\d+)", str(refusal.value))[1])

    def call(self):
        self.y = ops.moe_layer(**self.named)

    def wrong(self):
        return (self.y != self.expected).sum()

    def run(self, pause=lambda: None):
        """Returns the number of wrong elements."""
        pause()
        self.call()
        return self.wrong()
