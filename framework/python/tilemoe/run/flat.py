"""The baseline: one all-to-all over all ranks, with a row for each token and rank."""

import torch
import torch.distributed as dist
from torch import Tensor

from tilemoe import ops
from tilemoe.group import Group


def first_of_each(owners: Tensor) -> Tensor:
    """In each row, -1 for a value that stands further left too."""
    return owners.masked_fill((owners[:, :, None] == owners[:, None, :]).tril(-1).any(2), -1)


class FlatExchange:
    """It packs and sums with the same kernels as the group, which gives it only its sizes."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self.network_bytes = 0

    def dispatch(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        ranks = self._group.rank_size
        owners = first_of_each(ids.div(self._group.experts_per_rank, rounding_mode="floor"))
        words = torch.cat([ids, weights.view(torch.int32)], 1)
        tokens = torch.arange(len(x), dtype=torch.int32, device=x.device)
        sizes = ranks, 1, self._group.settings.max_tokens
        packed = ops.convert_dispatch_output(x, words, owners, tokens, None, *sizes, "packed")
        self._slot_map = packed.slot_map
        self._received = self._swap(packed.count, [1] * ranks, [1] * ranks).tolist()
        self._sent = packed.count.tolist()
        self._swap(packed.packed_scales[0], self._sent, self._received)
        return self._swap(packed.packed_x[0], self._sent, self._received)

    def combine(self, x: Tensor) -> Tensor:
        landed = self._swap(x, self._received, self._sent)
        y: Tensor = ops.convert_combine_input(landed[None], self._slot_map)
        return y

    def _swap(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        rows, size = rows[: sum(sent)], self._group.local_rank_size
        out = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(out, rows, received, sent)
        for rank, part in enumerate(rows.split(sent)):
            if rank // size != self._group.rank // size:
                self.network_bytes += part.nbytes
        return out
