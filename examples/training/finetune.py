"""Fine-tunes a tiny language model, whose experts are spread over the ranks, to count in sevens.

torchrun --standalone --nproc-per-node 2 examples/training/finetune.py
"""

import os

import torch
import torch.distributed as dist
from torch.nn import functional

import tilemoe

WORDS, TOKENS, STEPS = 32, 48, 20
CONFIG = tilemoe.LayerConfig(hidden=32, intermediate=32, num_experts=4, topk=2, renormalize=True)


class Model(torch.nn.Module):
    def __init__(self, group: tilemoe.Group) -> None:
        super().__init__()
        torch.manual_seed(0)
        # Frozen, so that the layer does all the learning.
        self.words = torch.nn.Embedding(WORDS, CONFIG.hidden).requires_grad_(False)
        self.moe = tilemoe.MoELayer.from_seed(CONFIG, 0, group).requires_grad_()

    def forward(self, words: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The next word's logits, and a loss that is 1 if the experts are used evenly."""
        y, routes = self.moe(self.words(words).bfloat16(), return_routes=True)
        shares = routes.counts / routes.ids.numel()
        imbalance = CONFIG.num_experts * (shares * routes.logits.softmax(1).mean(0)).sum()
        return functional.linear(y.float(), self.words.weight), imbalance


def main() -> None:
    dist.init_process_group("gloo")
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())

    sizes = {"num_experts": CONFIG.num_experts, "hidden": CONFIG.hidden, "max_tokens": TOKENS}
    with tilemoe.Group(**sizes) as group:
        model = Model(group).to(group.device)
        optimizer = torch.optim.AdamW(model.moe.parameters(), lr=0.01)
        torch.manual_seed(1 + group.rank)
        for step in range(STEPS + 1):
            words = torch.randint(WORDS, (TOKENS,)).to(group.device)
            logits, imbalance = model(words)
            loss = functional.cross_entropy(logits, (words + 7) % WORDS)
            optimizer.zero_grad()
            ((loss + 0.01 * imbalance) / group.rank_size).backward()
            # An expert has seen every rank's tokens, but each copy of the router only its own.
            assert model.moe.router.grad is not None
            dist.all_reduce(model.moe.router.grad)
            value = loss.item()  # Waits for the device, so that a fault is raised before the step.
            group.check()
            optimizer.step()
            if step % 10 == 0:
                print(f"rank {group.rank}, step {step}: loss {value:.3f}\n", end="")
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
