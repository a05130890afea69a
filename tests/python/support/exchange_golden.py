"""Seeded tokens for every rank, and what the exchange must make of them, in plain PyTorch."""

import torch


class Tokens:
    def __init__(self, counts, *, experts=8, topk=2, hidden=32, dtype=torch.bfloat16, seed=0):
        generator = torch.Generator().manual_seed(seed)
        total = sum(counts)
        self.counts, self.experts = counts, experts
        self.local_experts = -(-experts // len(counts))
        # Small integers, so that every sum is exact in any dtype.
        self.x = torch.randint(-8, 9, (total, hidden), generator=generator).to(dtype)
        self.ids = torch.randint(-1, experts, (total, topk), generator=generator)
        self.weights = torch.randint(1, 3, (total, topk), generator=generator) / 2
        self.owners = self.ids // self.local_experts

    def settings(self, device, **more):
        return {
            "num_experts": self.experts,
            "hidden": self.x.shape[1],
            "max_tokens": max(*self.counts, 1),
            "device": device,
            "timeout_s": 20,
        } | more

    def of(self, rank, device):
        return [t.split(self.counts)[rank].to(device) for t in (self.x, self.ids, self.weights)]

    def sent_to(self, rank):
        return (self.owners == rank).any(1)

    def check_received(self, rank, received):
        here, sent = self.owners == rank, self.sent_to(rank)
        rows = int(sent.sum())
        assert received.rows.tolist() == [rows]
        assert torch.equal(received.x[:rows].cpu().float(), self.x[sent].float())
        if received.topk_ids is not None:
            ids = received.topk_ids.cpu()
            assert torch.equal(
                ids[:rows], torch.where(here, self.ids % self.local_experts, -1)[sent]
            )
            assert (ids[rows:] == -1).all()
            assert torch.equal(received.topk_weights[:rows].cpu(), (self.weights * here)[sent])

    def sums(self, rank, factor_of_rank=lambda rank: 1):
        """What comes back if each rank multiplies its rows by its factor."""
        factors = sum(self.sent_to(r) * factor_of_rank(r) for r in range(len(self.counts)))
        return (self.x * factors[:, None]).split(self.counts)[rank]
