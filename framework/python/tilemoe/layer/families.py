"""What each family of models means by its config.json, which is what transformers takes it to."""

import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tilemoe._files import FileError, brief, suggest
from tilemoe.errors import InvalidArgumentError
from tilemoe.layer.config import LayerConfig
from tilemoe.layer.shards import read_mapping

# From the names of transformers to those of `fused_experts`.
ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}

_KINDS = {int: "an integer", float: "a number", bool: "true or false", str: "a string"}


class _Family(NamedTuple):
    settings: Callable[["ModelConfig"], dict[str, Any]]  # Those of LayerConfig that differ.
    experts: tuple[str, ...]  # The keys for their number. An alias overrides, so it comes first.
    defaults: dict[str, Any]  # Of the family's config class, for keys that are missing.


class ModelConfig:
    """A config.json."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "config.json"
        self.values = read_mapping(self.path)

    @property
    def _family(self) -> _Family:
        family: _Family = self.choose("model_type", _FAMILIES)
        return family

    def error(self, cause: str) -> FileError:
        return FileError(self.path, None, cause)

    def get(self, kind: type, *names: str, default: Any = None) -> Any:
        """The value of the first name that has one."""
        for name in names:
            if (value := self.values.get(name)) is not None:
                if kind is float and type(value) is int and abs(value) <= sys.float_info.max:
                    value = float(value)
                if type(value) is not kind:
                    raise self.error(f"{name} is {brief(value)}, not {_KINDS[kind]}")
                return value
        if default is None:
            raise self.error(f"has no {' or '.join(names)}")
        return default

    def setting(self, kind: type, *names: str, null: Any = None) -> Any:
        """A missing key has the family's default. One that is null means `null`, or is refused."""
        present = [name for name in names if name in self.values]
        if not present:
            return self.get(kind, *names, default=self._family.defaults.get(names[-1]))
        if null is None and all(self.values[name] is None for name in present):
            raise self.error(f"{present[0]} is null, not {_KINDS[kind]}")
        return self.get(kind, *names, default=null)

    def choose(self, name: str, meanings: dict[str, Any], default: str | None = None) -> Any:
        if (value := self.get(str, name, default=default)) not in meanings:
            cause = f"{name} is {value!r}, which tilemoe cannot load; {suggest(value, meanings)}"
            raise self.error(cause)
        return meanings[value]

    def layer(self) -> LayerConfig:
        family = self._family
        self._refuse_overrides({*family.defaults, *family.experts})
        own = family.settings(self)
        common = {
            "hidden": self.setting(int, "hidden_size"),
            "num_experts": self.setting(int, *family.experts),
            "topk": self.setting(int, "num_experts_per_tok"),
            "activation": self.choose("hidden_act", ACTIVATIONS, self.setting(str, "hidden_act")),
        }
        try:
            return LayerConfig(**common, **own)
        except InvalidArgumentError as error:
            raise self.error(str(error).removeprefix("layer: ")) from None

    def _refuse_overrides(self, names: set[str]) -> None:
        by_layer = self.values.get("per_layer_config")
        for layer, overrides in by_layer.items() if isinstance(by_layer, dict) else ():
            if isinstance(overrides, dict) and (found := names & overrides.keys()):
                raise self.error(
                    f"per_layer_config sets {min(found)} for layer {layer}, "
                    "but only settings of the whole model load"
                )

    def scale_block(self) -> tuple[int, int] | None:
        """The rows and columns that share a scale, if the checkpoint is quantised."""
        if (settings := self.values.get("quantization_config")) is None:
            return None
        method = settings.get("quant_method") if isinstance(settings, dict) else settings
        if method != "fp8" or not isinstance(settings, dict):
            raise self.error(f"quant_method is {brief(method)}, but only block-scaled fp8 loads")
        match settings.get("weight_block_size", [128, 128]):
            case [int(rows), int(columns)] if rows > 0 and columns > 0:
                return rows, columns
            case other:
                raise self.error(f"weight_block_size is {brief(other)}, not two positive sizes")


def _mixtral(model: ModelConfig) -> dict[str, Any]:
    """Also Granite, whose softmax over the chosen experts is the same thing."""
    return {"intermediate": model.setting(int, "intermediate_size"), "renormalize": True}


def _renormalizes(model: ModelConfig) -> dict[str, Any]:
    return {"renormalize": model.setting(bool, "norm_topk_prob", null=False)}


def _olmoe(model: ModelConfig) -> dict[str, Any]:
    return _mixtral(model) | _renormalizes(model)


def _qwen3(model: ModelConfig) -> dict[str, Any]:
    return {"intermediate": model.setting(int, "moe_intermediate_size")} | _renormalizes(model)


def _qwen2(model: ModelConfig) -> dict[str, Any]:
    shared = model.setting(int, "shared_expert_intermediate_size")
    return _qwen3(model) | {"shared_intermediate": shared, "shared_gate": shared > 0}


def _deepseek(model: ModelConfig, *, grouped: bool) -> dict[str, Any]:
    intermediate = model.setting(int, "moe_intermediate_size")
    if not math.isfinite(scale := model.setting(float, "routed_scaling_factor")):
        raise model.error(f"routed_scaling_factor is {scale}, not a finite number")
    return {
        "intermediate": intermediate,
        "groups": model.setting(int, "n_group") if grouped else 1,
        "topk_groups": model.setting(int, "topk_group") if grouped else 1,
        "routed_scale": scale,
        "shared_intermediate": intermediate * model.setting(int, "n_shared_experts", null=0),
    }


def _deepseek_v2(model: ModelConfig) -> dict[str, Any]:
    """As in transformers, norm_topk_prob means nothing to this family."""
    methods = {"greedy": False, "group_limited_greedy": True}
    grouped = model.choose("topk_method", methods, model.setting(str, "topk_method"))
    model.choose("scoring_func", {"softmax": None}, "softmax")
    return _deepseek(model, grouped=grouped)


def _deepseek_v3(model: ModelConfig) -> dict[str, Any]:
    model.choose("topk_method", {"noaux_tc": None}, "noaux_tc")
    model.choose("scoring_func", {"sigmoid": None}, "sigmoid")
    own = {"scoring": "sigmoid", "correction_bias": True}
    return _deepseek(model, grouped=True) | _renormalizes(model) | own


def _defaults(hidden: int, layers: int, topk: int | None, **own: Any) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "num_experts_per_tok": topk}
    return sizes | {"hidden_act": "silu"} | own


_FAMILIES = {
    "mixtral": _Family(
        _mixtral,
        ("num_experts", "num_local_experts"),
        _defaults(4096, 32, 2, num_local_experts=8, intermediate_size=14336),
    ),
    "qwen2_moe": _Family(
        _qwen2,
        ("num_experts",),
        _defaults(
            2048, 24, 4, num_experts=60, moe_intermediate_size=1408, norm_topk_prob=False,
            shared_expert_intermediate_size=5632,
        ),
    ),
    "qwen3_moe": _Family(
        _qwen3,
        ("num_local_experts", "num_experts"),
        _defaults(2048, 24, 8, num_experts=128, moe_intermediate_size=768, norm_topk_prob=False),
    ),
    "olmoe": _Family(
        _olmoe,
        ("num_local_experts", "num_experts"),
        _defaults(2048, 16, 8, num_experts=64, intermediate_size=2048, norm_topk_prob=False),
    ),
    "granitemoe": _Family(
        _mixtral,
        ("num_local_experts",),
        _defaults(4096, 32, 2, num_local_experts=8, intermediate_size=11008),
    ),
    "deepseek_v2": _Family(
        _deepseek_v2,
        ("num_experts", "n_routed_experts"),
        _defaults(
            4096, 32, None, n_routed_experts=64, moe_intermediate_size=1407, n_shared_experts=2,
            topk_method="greedy", n_group=None, topk_group=None, routed_scaling_factor=1.0,
        ),
    ),
    "deepseek_v3": _Family(
        _deepseek_v3,
        ("num_local_experts", "n_routed_experts"),
        _defaults(
            7168, 61, 8, n_routed_experts=256, moe_intermediate_size=2048, n_shared_experts=1,
            n_group=8, topk_group=4, routed_scaling_factor=2.5, norm_topk_prob=True,
        ),
    ),
}  # fmt: skip
