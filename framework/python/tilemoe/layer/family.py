"""A family of models: what its config.json means, and what its tensors are called."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


class Key:
    """A setting that config.json holds. Of several `names`, the first that is there counts.

    `null` is what a null means; otherwise one is refused. `meanings` translates a string.
    """

    def __init__(
        self, *names: str, null: Any = None, meanings: Mapping[str, Any] | None = None
    ) -> None:
        self.names, self.null, self.meanings = names, null, meanings


class Layout:
    """The names of an expert's matrices: those whose rows make w1, and then w2.

    With `{}` for its number, each expert is stored by itself. Otherwise routed experts are stacked,
    and their shapes tell whether they are transposed. `interleaved` gate and up rows alternate.
    """

    def __init__(self, *names: str, interleaved: bool = False) -> None:
        self.names, self.interleaved = names, interleaved


def projections(prefix: str, names: str = "gate_proj up_proj down_proj") -> Layout:
    return Layout(*(f"{prefix}.{name}.weight" for name in names.split()))


@dataclass(frozen=True)
class Names:
    """The spellings of each tensor, within a block; or after a slash, within the layer. The first
    that a checkpoint has is read. transformers may have renamed and stacked what it saved."""

    blocks: tuple[str, ...] = ("mlp", "block_sparse_moe", "feed_forward")
    router: tuple[str, ...] = (
        "gate.weight",
        "router.layer.weight",
        "router.weight",
        "router.gate.weight",
    )
    correction_bias: tuple[str, ...] = (
        "gate.e_score_correction_bias",
        "e_score_correction_bias",
        "gate.expert_bias",
        "expert_bias",
    )
    experts: tuple[Layout, ...] = (
        projections("experts.{}"),
        projections("experts.{}", "w1 w3 w2"),
        Layout("experts.gate_up_proj", "experts.down_proj"),
        Layout("input_linear.weight", "output_linear.weight"),
    )
    shared: tuple[Layout, ...] = (
        projections("shared_experts"),
        projections("shared_expert"),
        projections("shared_mlp"),
        projections("shared_experts", "w1 w3 w2"),
        projections("shared_experts", "gate_up_proj down_proj"),
    )
    shared_gate: tuple[str, ...] = ("shared_expert_gate.weight",)
    router_bias: tuple[str, ...] = ("router.bias",)
    router_scale: tuple[str, ...] = ("router.scale",)
    expert_scale: tuple[str, ...] = ("router.per_expert_scale",)
    token_experts: tuple[str, ...] = ("gate.tid2eid",)
    latent_down: tuple[str, ...] = ("fc1_latent_proj.weight", "routed_expert_down_proj.weight")
    latent_up: tuple[str, ...] = ("fc2_latent_proj.weight", "routed_expert_up_proj.weight")
    latent_scale: tuple[str, ...] = ("routed_expert_norm.weight",)

    def __post_init__(self) -> None:
        for name, spellings in vars(self).items():
            if isinstance(spellings, str | Layout):
                object.__setattr__(self, name, (spellings,))

    def also(self, **spellings: Any) -> "Names":
        """With one more spelling of some tensors, which is tried first."""
        more: Any = {name: (new, *getattr(self, name)) for name, new in spellings.items()}
        return dataclasses.replace(self, **more)


@dataclass(frozen=True)
class Family:
    """`settings` are fields of LayerConfig. Each is a value, a Key, or a function of the
    ModelConfig. `defaults` are for keys that config.json lacks; without one, it is refused.
    `fixed` keys, if they are there at all, must have one of the given values."""

    settings: Mapping[str, Any]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    names: Names = field(default_factory=Names)

    def but(
        self,
        *,
        defaults: Mapping[str, Any] | None = None,
        fixed: Mapping[str, tuple[Any, ...]] | None = None,
        names: Names | None = None,
        **settings: Key | Callable[[Any], Any] | str | float | None,
    ) -> "Family":
        """A relative. It inherits no defaults, since those differ from class to class."""
        fixed = {**self.fixed, **(fixed or {})}
        return Family({**self.settings, **settings}, defaults or {}, fixed, names or self.names)
