"""A layer's config and parameters under the names that `moe_layer` gives them."""

from typing import Any

from tilemoe.definitions import DEFINITIONS
from tilemoe.layer.config import LayerConfig

_DEFAULTS = DEFINITIONS["moe_layer"].defaults

# The parameters that a call takes, under their own names, however the tokens are routed.
EXPERT_TENSORS = frozenset(
    tensor["name"]
    for tensor in DEFINITIONS["moe_layer"].inputs
    if tensor["name"].startswith(("w1", "w2", "shared_", "latent_"))
)
WITH_ROUTER = EXPERT_TENSORS | {"router", "router_bias", "router_scale"}


class Attributes:
    """Those that differ from the op's defaults. Floats are kept as text, which torch.compile holds
    constant. It would take the floats themselves for inputs."""

    def __init__(self, **values: Any) -> None:
        given = {name: value for name, value in values.items() if value is not None}
        real = {name for name in given if isinstance(_DEFAULTS[name], float)}
        given = {name: value for name, value in given.items() if value != _DEFAULTS[name]}
        self._texts = {name: str(float(value)) for name, value in given.items() if name in real}
        self._others = {name: value for name, value in given.items() if name not in real}

    def named(self) -> dict[str, Any]:
        if not self._texts:
            return self._others.copy()
        return {name: float(text) for name, text in self._texts.items()} | self._others


def of_choice(config: LayerConfig) -> Attributes:
    """`topk_route` has the same."""
    return Attributes(
        topk=config.topk,
        renormalize=bool(config.renormalize),
        scoring_func=config.scoring,
        num_expert_group=config.groups,
        topk_group=config.topk_groups,
        routed_scaling_factor=config.routed_scale,
        group_best=config.group_best,
        bias_on_logits=bool(config.bias_on_logits),
        logit_cap=config.logit_cap,
    )


def of_experts(config: LayerConfig) -> Attributes:
    activation, constants = config.gate_function()
    shared = {
        "shared_scale": config.shared_scale,
        "shared_activation": config.shared_activation,
        "shared_limit": config.shared_limit,
        "shared_weight_format": config.shared_weight_format,
        "shared_group_size": config.shared_group_size,
    }
    return Attributes(
        num_experts=config.num_experts,
        activation=activation,
        **constants,
        **config.packing().options,
        identity_experts=config.identity_experts,
        weight_on_input=bool(config.weight_on_input),
        latent_norm=config.latent_norm,
        **(shared if config.shared_intermediate else {}),
    )
