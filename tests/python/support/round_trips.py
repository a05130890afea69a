"""A round trip in any mode of the exchange, where expert e multiplies by e + 1."""

import random

import torch
from exchange_golden import Tokens

MODES = ("normal", "slots", "padded", "packed", "regrouped")
EXPERTS, HIDDEN, MAX_TOKENS = 12, 264, 9


def settings(device, **more):
    return {
        "num_experts": EXPERTS,
        "hidden": HIDDEN,
        "dtype": torch.float32,
        "max_tokens": MAX_TOKENS,
        "ll_max_tokens": MAX_TOKENS,
        "ll_combine_rows": 3 * EXPERTS * MAX_TOKENS * 2,
        "max_topk": 4,
        "device": device,
        "timeout_s": 20,
    } | more


class Trip:
    """One rank's part in a seeded round trip. Its steps never wait for the device."""

    def __init__(self, group, seed, mode=None):
        rng = random.Random(seed)
        self.group, self.mode = group, mode or rng.choice(MODES)
        self.pull, self.copy, self.defer, self.twice = (rng.random() < 0.5 for _ in range(4))
        counts = [rng.choice([0, 1, rng.randint(2, MAX_TOKENS)]) for _ in range(group.rank_size)]
        shape = {"topk": rng.randint(1, 4), "hidden": rng.choice([7, 128, HIDDEN])}
        tokens = Tokens(counts, experts=EXPERTS, dtype=torch.float32, seed=seed, **shape)
        self.x, self.ids, self.weights = tokens.of(group.rank, group.device)
        self.other = torch.full_like(self.x, torch.nan)

        live = (tokens.ids >= 0) & ~torch.isin(tokens.owners, torch.tensor(group.failed_ranks))
        factors = (tokens.weights * (tokens.ids + 1) * live).sum(1, keepdim=True)
        self.expected = (tokens.x * factors).split(counts)[group.rank].to(group.device)

    @property
    def steps(self):
        return self.dispatch, self.compute, self.combine

    def dispatch(self):
        if self.twice:  # With no combine between.
            self._dispatch(self.other)
        self.got = self._dispatch(self.x)

    def _dispatch(self, x):
        group, weights = self.group, self.weights if self.mode in MODES[:2] else None
        if self.mode == "normal":
            return group.dispatch(x, self.ids, weights, capacity=group.max_rows, copy=self.copy)
        if self.mode == "regrouped":
            return group.dispatch_by_expert(x, self.ids, self.weights, layout="packed")
        # Ids may repeat, so an expert may get more rows than there are tokens.
        more = {"copy": self.copy} if self.mode == "slots" else {"capacity": 2 * group.max_rows}
        more = {} if self.mode == "packed" else more
        got = group.ll_dispatch(x, self.ids, weights, layout=self.mode, defer=self.defer, **more)
        group.receive()
        return got

    def compute(self):
        group, got = self.group, self.got
        first = group.rank * group.experts_per_rank + 1
        if self.mode in MODES[:2]:
            factors = (got.topk_weights * (got.topk_ids + first) * (got.topk_ids >= 0)).sum(-1)
        elif self.mode == "padded":
            factors = torch.arange(len(got.count), device=group.device)[:, None] + first
        else:
            rows = torch.arange(got.x.shape[1], device=group.device)
            factors = (rows[:, None] >= got.count.cumsum(0)).sum(1) + first
        name = "combine_x" if self.mode == "normal" else "ll_combine_x"
        in_place = self.pull and self.mode != "regrouped"
        out = group.buffer(name, got.x.shape, torch.float32) if in_place else None
        self.rows = torch.mul(got.x, factors[..., None], out=out)

    def combine(self):
        group, handle = self.group, self.got.handle
        if self.mode in ("normal", "regrouped"):
            combine = group.combine if self.mode == "normal" else group.combine_by_expert
            self.y = combine(self.rows, handle, push=not self.pull)
            return
        weights = None if self.mode == "slots" else self.weights
        self.y = group.ll_combine(self.rows, handle, weights, defer=self.defer)
        group.receive()

    def wrong(self):
        return (self.y != self.expected).sum()

    def run(self, pause=lambda: None):
        """Returns the number of wrong elements."""
        for step in self.steps:
            pause()
            step()
        return self.wrong()
