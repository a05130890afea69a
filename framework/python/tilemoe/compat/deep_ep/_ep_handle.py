"""ElasticBuffer's handle, whose counts engines read."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tilemoe.group import Group, Handle


@dataclass(eq=False, repr=False, kw_only=True)
class EPHandle:
    """The public fields are DeepEP's. A is `expert_alignment`."""

    do_expand: bool
    num_experts: int
    expert_alignment: int
    num_max_tokens_per_rank: int
    num_sms: int
    topk_idx: Tensor
    num_recv_tokens: int  # This and the next are worst cases if the host did not wait.
    num_expanded_tokens: int
    num_recv_tokens_per_expert_list: list[int]  # Rounded up to A. Empty if the host did not wait.
    num_unaligned_recv_tokens_per_expert: Tensor
    psum_num_recv_tokens_per_scaleup_rank: Tensor  # Inclusive, by the source's place in its node.
    # Inclusive, of counts rounded up to A. If expanded, each expert's first row plus its count.
    psum_num_recv_tokens_per_expert: Tensor

    _group: Group
    _by_rank: Handle
    _src: Tensor  # Each received row's origin, by the window's bound and not the call's.
    _slot_map: Tensor | None  # If expanded.

    @property
    def recv_src_metadata(self) -> Tensor:
        """For each received token: rank × num_max_tokens_per_rank + token, that rank, and then each
        route's expanded row or -1."""
        room, topk = self._group.settings.max_tokens, self.topk_idx.shape[1]
        ranks, tokens = self._src[:, None] // room, self._src[:, None] % room
        slots = ranks.new_full((len(ranks), topk), -1) if self._slot_map is None else self._slot_map
        return torch.cat([ranks * self.num_max_tokens_per_rank + tokens, ranks, slots], 1)

    @property
    def dst_buffer_slot_idx(self) -> Tensor:
        """For each route, its token's place among those that this rank sent to the same rank."""
        return self._by_rank.token_slots[:, :, 1]
