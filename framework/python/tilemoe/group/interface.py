"""What a Group needs of an exchange. `IntraNode` and `InterNode` both have it.

The calls are Group's, which has checked what holds for both and filled in the defaults.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from tilemoe._window import Window
from tilemoe.group.buffers import Buffers
from tilemoe.group.results import (
    ByExpert,
    Counts,
    GroupStatus,
    Handle,
    LowLatencyHandle,
    Received,
    RegroupedHandle,
    Slots,
)
from tilemoe.group.settings import Settings

# Plain tuples, since a named one takes 0.3 µs to make.
Tokens = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]  # x, ids, weights, scales.
Identity = tuple[Tensor | None, int]  # layer_id, max_tokens or 0.
Encoding = tuple[str, torch.dtype]  # quantize, fp8.
Form = tuple[str, int, bool]  # layout, capacity or -1, transpose_scales.

Receive = Callable[[], object]  # The second half of a deferred call.


class Exchange(Protocol):
    settings: Settings
    name: str
    rank: int
    ranks: int
    window: Window  # It is shared with the ranks of this node alone.
    buffers: Buffers

    @property
    def network_bytes(self) -> int: ...

    def count(self, per_expert: Tensor, per_rank: Tensor, tokens: int) -> Counts: ...

    def dispatch(
        self,
        tokens: Tokens,
        identity: Identity,
        handle: Handle | None,
        capacity: int,
        copy: bool,
        blocks: int,
    ) -> Received:
        """A capacity of -1 gives exactly the rows that arrived."""

    def combine(
        self,
        x: Tensor,
        handle: Handle,
        weights: Tensor | None,
        push: bool,
        blocks: int,
        out: Tensor | None,
    ) -> Tensor: ...

    def dispatch_by_expert(
        self, tokens: Tokens, identity: Identity, form: Form, blocks: int
    ) -> tuple[Any, RegroupedHandle]:
        """Gives the outputs of convert_dispatch_output."""

    def combine_by_expert(
        self, x: Tensor, handle: RegroupedHandle, push: bool, blocks: int, out: Tensor | None
    ) -> Tensor: ...

    def ll_dispatch(
        self,
        tokens: Tokens,
        identity: Identity,
        encoding: Encoding,
        form: Form,
        copy: bool,
        defer: bool,
        blocks: int,
    ) -> tuple[Slots | ByExpert, Receive | None]: ...

    def ll_combine(
        self,
        x: Tensor,
        handle: LowLatencyHandle,
        weights: Tensor | None,
        slot_map: Tensor | None,
        recv_weights: Tensor | None,
        push: bool,
        invariant: bool,
        defer: bool,
        blocks: int,
        out: Tensor | None,
    ) -> tuple[Tensor, Receive | None]: ...

    def check(self) -> None: ...

    def status(self) -> GroupStatus: ...

    def recover(self, wait_s: float | None) -> "Exchange":
        """Gives the exchange that takes this one's place."""

    def abort(self) -> None:
        """Poisons the group and ends this rank's waits. Any thread may call it."""

    def close(self) -> None: ...
