"""A layer's sizes, and how it routes."""

from dataclasses import dataclass

import torch

from tilemoe.definitions import DEFINITIONS
from tilemoe.errors import InvalidArgumentError

_ACTIVATIONS = next(
    attr["choices"] for attr in DEFINITIONS["fused_experts"].attrs if attr["name"] == "activation"
)


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    hidden: int
    intermediate: int  # Of one routed expert.
    num_experts: int  # On all ranks together.
    topk: int
    activation: str = "silu"  # As `fused_experts` names it.
    scoring: str = "softmax"  # Or "sigmoid".
    correction_bias: bool = False  # Whether experts are chosen by sigmoid plus a bias.
    groups: int = 1  # Equal runs of experts,
    topk_groups: int = 1  # and how many of them a token may choose from.
    renormalize: bool = False  # Whether a token's weights are divided by their sum.
    routed_scale: float = 1.0  # Then multiplies them.
    shared_intermediate: int = 0  # Of all shared experts together.
    shared_gate: bool = False  # Whether their output is multiplied by a sigmoid of the token.

    def __post_init__(self) -> None:
        def require(holds: bool, cause: str) -> None:
            if not holds:
                raise InvalidArgumentError(f"layer: {cause}")

        sizes = ("hidden", "intermediate", "num_experts", "topk", "groups", "topk_groups")
        for name in (*sizes, "shared_intermediate"):
            value = getattr(self, name)
            require(hasattr(value, "__index__"), f"{name} is {value!r}, not an integer")
            require(value >= 1 or name not in sizes, f"{name} is {value}, not positive")
        require(
            self.activation in _ACTIVATIONS,
            f"activation is {self.activation!r}, but must be one of {', '.join(_ACTIVATIONS)}",
        )
        require(
            hasattr(self.routed_scale, "__float__")
            and abs(self.routed_scale) <= torch.finfo(torch.float32).max,
            f"routed_scale is {self.routed_scale!r}, not a finite float32",
        )
        shared, experts = self.shared_intermediate, self.num_experts
        require(shared >= 0, f"shared_intermediate is {shared}, a negative number")
        require(shared > 0 or not self.shared_gate, "shared_gate needs a shared_intermediate")
        require(
            self.scoring in ("softmax", "sigmoid"),
            f"scoring is {self.scoring!r}, but must be softmax or sigmoid",
        )
        require(
            self.scoring == "sigmoid" or not self.correction_bias,
            "correction_bias needs sigmoid scoring",
        )
        require(experts % self.groups == 0, f"{self.groups} groups do not divide {experts} experts")
        require(
            self.topk_groups <= self.groups,
            f"topk_groups is {self.topk_groups}, but there are {self.groups} groups",
        )
        choices = experts // self.groups * self.topk_groups
        require(self.topk <= choices, f"topk is {self.topk}, but a token has {choices} experts")


# DeepSeek-V3, Qwen3-30B-A3B and Mixtral-8x7B.
PRESETS = {
    "deepseek-v3": LayerConfig(
        hidden=7168,
        intermediate=2048,
        num_experts=256,
        topk=8,
        scoring="sigmoid",
        correction_bias=True,
        groups=8,
        topk_groups=4,
        renormalize=True,
        routed_scale=2.5,
        shared_intermediate=2048,
    ),
    "qwen3": LayerConfig(hidden=2048, intermediate=768, num_experts=128, topk=8, renormalize=True),
    "mixtral": LayerConfig(
        hidden=4096, intermediate=14336, num_experts=8, topk=2, renormalize=True
    ),
}
