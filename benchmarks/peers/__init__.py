"""The libraries that the experts are timed beside.

A peer's module has `load(experts)`, which returns a function for each setting worth trying. Only
the peer's own process imports it.
"""

import importlib.util
from dataclasses import dataclass

import torch

from tilemoe import devices

from ..experts_case import Case


@dataclass(frozen=True)
class Peer:
    module: str
    package: str
    forms: tuple[str, ...]
    platforms: tuple[str, ...] = ("cuda",)
    warms: bool = False  # Whether to compile all its cases beforehand, several at a time.

    def why_unavailable(self, device: torch.device) -> str | None:
        if (platform := devices.platform_of(device)) not in self.platforms:
            return f"it does not run on {platform}"
        return (
            None if importlib.util.find_spec(self.package) else f"{self.package} is not installed"
        )

    def takes(self, case: Case) -> bool:
        return case.form in self.forms and case.model.gated


PEERS = {
    "deep_gemm": Peer(f"{__name__}.deep_gemm", "deep_gemm", ("bf16", "fp8"), warms=True),
    "humming": Peer(f"{__name__}.humming", "humming", ("fp8",), warms=True),
    # Sonic times its own tiles at first use and stores the choice, so it needs a quiet card.
    "sonic": Peer(f"{__name__}.sonic", "sonicmoe", ("bf16",)),
    "torch": Peer(f"{__name__}.pytorch", "torch", ("bf16",), ("cpu", "cuda", "rocm")),
}
