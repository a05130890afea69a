"""An expert-parallel MoE layer, checked against the same layer on one rank.

torchrun --standalone --nproc-per-node 4 examples/torchrun/exchange.py
"""

import os

import torch
import torch.distributed as dist

import tilemoe

TOKENS, HIDDEN, EXPERTS, TOPK = 128, 256, 16, 4


def run_experts(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, experts: torch.Tensor
) -> torch.Tensor:
    """For each row, the weighted sum of its experts' outputs. An id of -1 matches no expert."""
    y = torch.zeros_like(x)
    for index, matrix in enumerate(experts):
        rows, k = torch.where(ids == index)
        y.index_add_(0, rows, x[rows] @ matrix * weights[rows, k, None])
    return y


def main() -> None:
    # torch.distributed only introduces the ranks to each other, so any backend will do.
    dist.init_process_group("gloo")
    if torch.cuda.is_available():  # A group takes the current GPU, and warns if ranks share one.
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())

    with tilemoe.Group(
        num_experts=EXPERTS, hidden=HIDDEN, max_tokens=TOKENS, dtype=torch.float32
    ) as group:
        torch.manual_seed(0)
        experts = torch.randn(EXPERTS, HIDDEN, HIDDEN, device=group.device) / HIDDEN**0.5
        mine = experts[group.rank * group.experts_per_rank :][: group.experts_per_rank]

        torch.manual_seed(1 + group.rank)
        x = torch.randn(TOKENS, HIDDEN, device=group.device)
        weights, ids = torch.randn(TOKENS, EXPERTS, device=group.device).softmax(1).topk(TOPK)

        received = group.dispatch(x, ids, weights)
        assert received.topk_ids is not None
        assert received.topk_weights is not None
        rows = run_experts(received.x, received.topk_ids, received.topk_weights, mine)
        y = group.combine(rows, received.handle)

        torch.testing.assert_close(y, run_experts(x, ids, weights, experts))
        group.check()
        print(f"rank {group.rank} on {group.device}: received {len(rows)} rows, output is right")
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
