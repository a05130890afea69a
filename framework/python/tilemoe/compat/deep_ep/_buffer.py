"""DeepEP's Buffer: both modes, its size hints and its end."""

import torch
from torch import Tensor

from tilemoe.compat.deep_ep import _config
from tilemoe.compat.deep_ep._checks import require
from tilemoe.compat.deep_ep._config import Config
from tilemoe.compat.deep_ep._low_latency_calls import LowLatencyCalls
from tilemoe.compat.deep_ep._normal_calls import NormalCalls
from tilemoe.compat.deep_ep._streams import (
    EventHandle,
    EventOverlap,
    current_device,
)
from tilemoe.group.turns import exclusive


class Buffer(NormalCalls, LowLatencyCalls):
    """One rank's end of both modes. docs/deep_ep.md lists where it differs from DeepEP's.

    Making it is collective over `group`. A window is made by the first call that needs it, which
    is therefore collective on the host too, and cannot be captured.
    """

    @exclusive
    def destroy(self) -> None:
        try:
            self._receive()
        finally:
            self._close(self._all_low_latency_groups())
            self._low_latency_groups.clear()
            self._outgrown.clear()

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Callers ask in order to learn whether fp8 rows work, and they do on every device."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        require("set_num_sms", new_num_sms >= 1, f"new_num_sms is {new_num_sms}, not positive")
        Buffer.num_sms = new_num_sms

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        return _config.low_latency_window_bytes(
            num_max_dispatch_tokens_per_rank, 2 * hidden, num_ranks, num_experts
        )

    @exclusive
    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: torch.Size | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> Tensor:
        """The rows of the latest group's combine buffer, which are safe to overwrite."""
        self._receive()
        groups = self._low_latency_groups if use_rdma_buffer else self._normal_groups
        whole = torch.empty(0, dtype=torch.uint8, device=current_device())
        if group := next(reversed(groups.values()), None):
            settings = group.settings
            name, rows = "combine_x", group.max_rows
            if use_rdma_buffer:
                name, rows = "ll_combine_x", settings.ll_combine_rows or 0
            row_bytes = settings.hidden * settings.dtype.itemsize
            whole = group.buffer(name, (rows * row_bytes,), torch.uint8)
        found = whole[: len(whole) - len(whole) % dtype.itemsize].view(dtype)
        end = len(found) if size is None else offset + size.numel()
        require(
            "get_local_buffer_tensor",
            0 <= offset <= end <= len(found),
            f"elements {offset} to {end} were asked for, but there are {len(found)}",
        )
        return found[offset:end].view((end - offset,) if size is None else size)
