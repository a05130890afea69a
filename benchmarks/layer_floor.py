"""The least time that a layer could take."""

import functools
import statistics
from collections.abc import Sequence

import torch

from tilemoe.layer import LayerConfig
from tilemoe.timing import time_us

from .bench import Bench

_ITEMSIZE = 2


def rows_sent(config: LayerConfig, ids: torch.Tensor, ranks: int) -> int:
    """A dispatch sends a token once to each of its ranks."""
    owners = ids // -(-config.num_experts // ranks)
    return sum(int((owners == rank).any(1).sum()) for rank in range(ranks))


class Floor:
    def __init__(self, bench: Bench) -> None:
        self.bench = bench

    @functools.cached_property
    def _products_per_us(self) -> float:
        """Multiply-adds, at the rate of PyTorch's large dense product."""
        size, dtype = (8192, torch.bfloat16) if self.bench.on_gpu else (512, torch.float32)
        a, b = torch.randn(2, size, size, dtype=dtype, device=self.bench.device)
        torch.mm(a, b)
        return float(size**3 / time_us(lambda: torch.mm(a, b), self.bench.device))

    def of_layer(
        self, config: LayerConfig, batches: Sequence[torch.Tensor], ranks: int = 1
    ) -> float:
        """The mean over batches of ids: the sum of all ranks' floors, as they share one device."""
        return statistics.mean(self._of_batch(config, ids, ranks) for ids in batches)

    def _of_batch(self, config: LayerConfig, ids: torch.Tensor, ranks: int) -> float:
        """Weights in use are read once, or multiplied; and a row crosses to each rank and back."""
        expert = 3 * config.hidden * config.intermediate
        dense = config.hidden * (3 * config.shared_intermediate + config.num_experts)
        reading = self.bench.floor_us(_ITEMSIZE * (len(ids.unique()) * expert + ranks * dense))
        multiplying = (ids.numel() * expert + len(ids) * dense) / self._products_per_us
        if ranks == 1:
            return max(reading, multiplying)
        rows = len(ids) + rows_sent(config, ids, ranks)
        return max(reading, multiplying) + self.bench.floor_us(2 * rows * config.hidden * _ITEMSIZE)
