"""The libraries that the experts are timed beside.

A peer's module has `load(experts)`, which returns a function for each setting worth trying, and if
it trains, `load_training(experts)`. Only the peer's own process imports it.
"""

import importlib.util
from dataclasses import dataclass

import torch

from tilemoe import devices

from ..experts_case import TRAIN, Case
from ..quantised import FORMATS


@dataclass(frozen=True)
class Peer:
    module: str
    package: str
    forms: tuple[str, ...]
    platforms: tuple[str, ...] = ("cuda",)
    warms: bool = False  # Whether to compile all its cases beforehand, several at a time.
    settings: int = 1  # How many cores may share a case's compiles, if there are few cases.
    copies: int = 1  # Of the weights, while it loads them.

    def why_unavailable(self, device: torch.device) -> str | None:
        if (platform := devices.platform_of(device)) not in self.platforms:
            return f"it does not run on {platform}"
        return (
            None if importlib.util.find_spec(self.package) else f"{self.package} is not installed"
        )

    def takes(self, case: Case) -> bool:
        return case.form in self.forms and case.model.gated and not case.portable


_SYMMETRIC = [name for name, form in FORMATS.items() if form.name != "uint4"]

PEERS = {
    "deep_gemm": Peer(
        f"{__name__}.deep_gemm", "deep_gemm", ("bf16", "fp8"), warms=True, settings=4
    ),
    "humming": Peer(
        f"{__name__}.humming", "humming", ("fp8", *_SYMMETRIC), warms=True, settings=4, copies=3
    ),
    # Sonic times its own tiles at first use and stores the choice, so it needs a quiet card.
    "sonic": Peer(f"{__name__}.sonic", "sonicmoe", ("bf16", TRAIN)),
    "torch": Peer(f"{__name__}.pytorch", "torch", ("bf16", TRAIN), ("cpu", "cuda", "rocm")),
}
