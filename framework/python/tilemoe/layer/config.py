"""A layer's sizes, and how it routes."""

from dataclasses import dataclass, replace

import torch

from tilemoe.definitions import DEFINITIONS
from tilemoe.errors import InvalidArgumentError
from tilemoe.quantization import Packing

GATE_CONSTANTS = ("alpha", "limit", "gate_cap", "up_cap")


def _choices(op: str, name: str) -> list[str]:
    return list(next(attr["choices"] for attr in DEFINITIONS[op].attrs if attr["name"] == name))


_ACTIVATIONS = _choices("fused_experts", "activation")
WEIGHT_FORMATS = _choices("fused_experts", "weight_format")
_SCORINGS = _choices("topk_route", "scoring_func")


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    hidden: int
    intermediate: int  # Of one routed expert.
    num_experts: int  # On all ranks together.
    topk: int

    # The experts. The activation and its constants are those of `fused_experts`.
    activation: str = "silu"
    alpha: float | None = None
    limit: float | None = None
    gate_cap: float | None = None
    up_cap: float | None = None
    gated: bool = True  # Whether w1 has gate rows before its up rows.
    expert_bias: bool = False  # Whether both products of a routed expert have a bias.
    weight_on_input: bool = False  # Whether a route's weight multiplies the token, not the result.
    identity_experts: int = 0  # So many ids after the others' give the token back.
    latent: int = 0  # If set, routed experts take rows this wide, between two projections.
    latent_norm: float | None = None  # If set, the epsilon of an RMS norm before the second.
    weight_format: str = "plain"  # As `pack_weights` was given it,
    group_size: int = 0  # and this.

    # The router. `topk_route` says more.
    scoring: str = "softmax"  # Or "sigmoid", or "sqrt_softplus".
    correction_bias: bool = False  # Whether experts are chosen by their score plus a bias,
    bias_on_logits: bool = False  # or by their logit plus that bias.
    groups: int = 1  # Equal runs of experts,
    topk_groups: int = 1  # how many of them a token may choose from,
    group_best: int = 0  # and how many of its best experts rank a group.
    renormalize: bool = False  # Whether a token's weights are divided by their sum.
    routed_scale: float = 1.0  # Then multiplies them,
    expert_scale: bool = False  # as may a scale for each expert.
    router_bias: bool = False  # Whether the logits have a bias.
    router_norm: float | None = None  # If set, the epsilon of an RMS norm before the router.
    logit_cap: float = 0.0
    vocabulary: int = 0  # If set, a table gives the experts of each of so many token ids.

    shared_intermediate: int = 0  # Of all shared experts together.
    shared_gate: bool = False  # Whether their output is multiplied by a sigmoid of the token.
    shared_scale: float = 1.0  # Multiplies it.
    shared_activation: str | None = None  # If it is not that of the routed experts,
    shared_limit: float | None = None  # and its limit.
    shared_weight_format: str = "plain"
    shared_group_size: int = 0

    @property
    def choices(self) -> int:
        """The router's outputs."""
        return self.num_experts + self.identity_experts

    @property
    def expert_hidden(self) -> int:
        """The width of the rows that routed experts take and give, and ranks exchange."""
        return self.latent or self.hidden

    def w1_rows(self, intermediate: int) -> int:
        return 2 * intermediate if self.gated else intermediate

    def packing(self, shared: bool = False) -> Packing:
        if shared:
            return Packing(self.shared_weight_format, self.shared_group_size)
        return Packing(self.weight_format, self.group_size)

    def packed_as(self, packing: Packing, shared: bool = False) -> "LayerConfig":
        if shared:
            return replace(self, shared_weight_format=packing[0], shared_group_size=packing[1])
        return replace(self, **packing.options)

    def gate_function(self, shared: bool = False) -> tuple[str, dict[str, float]]:
        """The activation, and those of its constants that are set."""
        name, constants = self.activation, {name: getattr(self, name) for name in GATE_CONSTANTS}
        if shared and self.shared_activation is not None:
            name, constants = self.shared_activation, {"limit": self.shared_limit}
        return name, {key: float(value) for key, value in constants.items() if value is not None}

    def __post_init__(self) -> None:
        def require(holds: bool, cause: str) -> None:
            if not holds:
                raise InvalidArgumentError(f"layer: {cause}")

        sizes = ("hidden", "intermediate", "num_experts", "topk", "groups", "topk_groups")
        counts = ("shared_intermediate", "identity_experts", "latent", "vocabulary", "group_best")
        for name in (*sizes, *counts, "group_size", "shared_group_size"):
            value = getattr(self, name)
            require(hasattr(value, "__index__"), f"{name} is {value!r}, not an integer")
            require(value >= 1 or name not in sizes, f"{name} is {value}, not positive")
            require(value >= 0, f"{name} is {value}, a negative number")
        optional = (*GATE_CONSTANTS, "shared_limit", "router_norm", "latent_norm")
        for name in ("routed_scale", "shared_scale", "logit_cap", *optional):
            if (value := getattr(self, name)) is not None or name not in optional:
                require(
                    hasattr(value, "__float__") and abs(value) <= torch.finfo(torch.float32).max,
                    f"{name} is {value!r}, not a finite float32",
                )
        for name, value, allowed in (
            ("activation", self.activation, _ACTIVATIONS),
            ("shared_activation", self.shared_activation or self.activation, _ACTIVATIONS),
            ("scoring", self.scoring, _SCORINGS),
            ("weight_format", self.weight_format, WEIGHT_FORMATS),
            ("shared_weight_format", self.shared_weight_format, WEIGHT_FORMATS),
        ):
            require(
                value in allowed, f"{name} is {value!r}, but must be one of {', '.join(allowed)}"
            )
        for name, needed in (
            ("shared_gate", "shared_intermediate"),
            ("shared_limit", "shared_activation"),
            ("latent_norm", "latent"),
            ("bias_on_logits", "correction_bias"),
        ):
            require(getattr(self, needed) or not getattr(self, name), f"{name} needs a {needed}")
        for start in "", "shared_":
            kind, size = self.packing(shared=bool(start))
            cause = f"{start}group_size is {size}, but {start}weight_format is plain"
            require(kind != "plain" or size == 0, cause)
        require(
            not (self.weight_on_input and self.expert_bias),
            "weight_on_input cannot go with expert_bias",
        )
        experts = self.choices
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
