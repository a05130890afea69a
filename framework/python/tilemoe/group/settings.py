"""What a group is made from."""

import ctypes
from dataclasses import dataclass
from typing import Any

import torch

from tilemoe import _native, devices
from tilemoe.errors import InvalidArgumentError


def timeout_of(timeout_s: float | None) -> float:
    """With the library's default for None."""
    config, seconds = _native.GroupConfig(timeout_s=timeout_s or 0), ctypes.c_double()
    _native.check(_native.lib.tilemoeGroupGetTimeout(ctypes.byref(config), ctypes.byref(seconds)))
    return seconds.value


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keyword arguments of Group and LocalGroup. All but the last four are equal on all."""

    num_experts: int
    hidden: int  # With `dtype`, the widest row that is sent. For 8-bit rows give combine's dtype.
    max_tokens: int  # The most that a rank dispatches in a call.
    dtype: torch.dtype = torch.bfloat16
    max_topk: int = 32
    max_scales: int | None = None  # A row's scales. Default: one for each 128 columns.
    # For an exchange. Default: the rank's share of the cores, at most 32, or 80 on AMD.
    blocks: int | None = None
    ll_max_tokens: int | None = None  # The bound for the low-latency mode. Default: no such mode.
    ll_combine_rows: int | None = None  # Of its combine buffer. Default: enough for any layout.
    node_size: int | None = None  # Default: the ranks that can map each other's windows.
    frame_bytes: int | None = None  # Between nodes, the window's room for frames.
    device: str | torch.device = "auto"
    timeout_s: float | None = None  # For each wait. Default: TILEMOE_TIMEOUT_S, or else 100.
    name: str | None = None  # How torch.ops and graphs refer to the group.
    share_device: bool = False  # Processes may share a GPU unwarned. Or set TILEMOE_SHARE_DEVICE=1.

    def __post_init__(self) -> None:
        # The library knows the upper limits, but reads 0 as a default, and ctypes would wrap.
        optional: tuple[str, ...] = ("max_scales", "blocks", "ll_max_tokens", "ll_combine_rows")
        optional += ("node_size", "frame_bytes")
        for name in ("num_experts", "hidden", "max_tokens", "max_topk", *optional):
            value = getattr(self, name)
            if value is None and name in optional:
                continue
            if not hasattr(value, "__index__") or not 1 <= value < 2**63:
                raise InvalidArgumentError(f"group: {name} is {value!r}, not a possible count")
        if not isinstance(self.dtype, torch.dtype):
            raise InvalidArgumentError(f"group: dtype is {self.dtype!r}, not a torch.dtype")
        if self.timeout_s is not None and not self.timeout_s > 0:
            raise InvalidArgumentError(f"group: timeout_s is {self.timeout_s}, not positive")

    def experts_per_rank(self, ranks: int) -> int:
        return -(-self.num_experts // ranks)

    def combine_rows(self, ranks: int) -> int:
        """Those of the low-latency mode's combine buffer."""
        rows_a_token = max(self.experts_per_rank(ranks), min(self.max_topk, self.num_experts))
        return self.ll_combine_rows or ranks * (self.ll_max_tokens or 0) * rows_a_token

    def native_options(self, transport: _native.Transport | None = None) -> Any:
        names = "num_experts", "node_size", "frame_bytes"
        return _native.group_options({name: getattr(self, name) or 0 for name in names}, transport)

    def to_native(self, device: torch.device, name: str | None, ranks: int) -> _native.GroupConfig:
        return _native.GroupConfig(
            device=devices.to_native(device),
            dtype=_native.dtype_code(self.dtype),
            hidden=self.hidden,
            max_tokens=self.max_tokens,
            max_topk=self.max_topk,
            max_scales=self.max_scales or 0,
            blocks=self.blocks or 0,
            timeout_s=self.timeout_s or 0,
            name=name.encode() if name else None,
            ll_max_tokens=self.ll_max_tokens or 0,
            ll_combine_rows=self.combine_rows(ranks),
        )
