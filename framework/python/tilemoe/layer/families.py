"""A config.json: which family it is of, and the LayerConfig that it then means."""

import dataclasses
import math
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tilemoe._files import FileError, brief, suggest
from tilemoe.errors import InvalidArgumentError
from tilemoe.layer.catalog import ACTIVATIONS, FAMILIES, V3
from tilemoe.layer.config import LayerConfig
from tilemoe.layer.family import Family, Key
from tilemoe.layer.shards import read_mapping
from tilemoe.layer.sources import Folder, as_source

__all__ = ["ACTIVATIONS", "ModelConfig"]

_KINDS = {int: "an integer", float: "a number", bool: "true or false", str: "a string"}
_FIELD_KINDS = {
    field.name: next(kind for kind in _KINDS if field.type in (kind, kind | None))
    for field in dataclasses.fields(LayerConfig)
}
_EVERY_DEFAULT = {"hidden_act": "silu"}
_NESTED = ("thinker_config", "text_config", "llm_config", "language_config")

# In a model that only renames a family, a key like these must be one that the family reads,
_OF_EXPERTS = re.compile(r"expert|moe|rout|top_?k|scor(e|ing)|swiglu|^(mlp|ffn)_|^n_group$")
# or one that only training, attention or the placement of the blocks depends on.
_WITHOUT_EFFECT = re.compile(
    r"aux_loss|z_loss|jitter|output_router_logits|^index|_implementation"
    r"|^(moe_layer_freq|mlp_only_layers|mlp_layer_types|mlp_bias)$"
)


def _stem(name: str) -> str:
    """What a model_type and its classes have in common: qwen3_moe and Qwen3MoeForCausalLM."""
    return re.sub(r"(For[A-Z]\w*|(Text)?Model|_text)$", "", name).replace("_", "").lower()


class ModelConfig:
    """Of a multimodal model, its language model's. Without a `family`, one is found."""

    def __init__(self, folder: Path | Folder, family: Family | None = None) -> None:
        source = as_source(folder)
        self.path = source.path / "config.json"
        self.values = self._whole = read_mapping(source.fetch("config.json"))
        self.index = 0  # The layer whose settings are being read.
        if family is not None and not isinstance(family, Family):
            raise InvalidArgumentError(
                f"layer: family is {brief(family)}, but must be a Family, such as those in FAMILIES"
            )
        self.family, self.renamed = family or V3, False
        self._asked: set[str] = set()

        outer = self.values.get("model_type")
        for name in _NESTED:
            if isinstance(inner := self.values.get(name), dict):
                self.values = {"model_type": f"{outer}_text"} | inner
        if family is None:
            self._find_family()

    def _find_family(self) -> None:
        """An unknown model_type is taken for the class that `architectures` names. Failing that it
        may be DeepSeek-V3, whose keys and correction bias no other router has."""
        name = self.get(str, "model_type")
        if name in FAMILIES:
            self.family = FAMILIES[name]
            return
        self.renamed = True
        if f"{name}_text" in FAMILIES:
            raise self.unknown("it has no text_config")
        classes = self.values.get("architectures")
        named = str(classes[0]) if isinstance(classes, list) and classes else ""
        if family := {_stem(known): family for known, family in FAMILIES.items()}.get(_stem(named)):
            self.family = family
        elif not self.values.keys() >= {"n_group", "topk_group", "routed_scaling_factor"}:
            raise self.unknown("tilemoe.layer.FAMILIES has those that it can, and takes more")

    def error(self, cause: str) -> FileError:
        return FileError(self.path, None, cause)

    def unknown(self, why: str) -> FileError:
        name = self.values["model_type"]
        return self.error(f"model_type is {name!r}, which tilemoe cannot load; {why}")

    def anywhere(self, name: str) -> Any:
        """A key of the language model, or else of the whole."""
        return self.values.get(name) or self._whole.get(name)

    def _checked(self, kind: type, name: str, value: Any) -> Any:
        if kind is float and type(value) is int and abs(value) <= sys.float_info.max:
            value = float(value)
        if type(value) is not kind:
            raise self.error(f"{name} is {brief(value)}, not {_KINDS[kind]}")
        if isinstance(value, float) and not math.isfinite(value):
            raise self.error(f"{name} is {value}, not a finite number")
        return value

    def get(self, kind: type, *names: str, default: Any = None) -> Any:
        """The value of the first name that has one."""
        self._asked.update(names)
        for name in names:
            if (value := self.values.get(name)) is not None:
                return self._checked(kind, name, value)
        if default is None:
            raise self.error(f"has no {' or '.join(names)}")
        return default

    def setting(self, kind: type, *names: str, null: Any = None) -> Any:
        """A missing key has the family's default. One that is null means `null`, or is refused."""
        present = [name for name in names if name in self.values]
        if not present:
            defaults = {**_EVERY_DEFAULT, **self.family.defaults}
            return self.get(kind, *names, default=defaults.get(names[-1]))
        if null is None and all(self.values[name] is None for name in present):
            raise self.error(f"{present[0]} is null, not {_KINDS[kind]}")
        return self.get(kind, *names, default=null)

    def of_layer(self, kind: type, *names: str) -> Any:
        """A setting that may be a list with an entry for each layer. None if there is none."""
        self._asked.update(names)
        name = next((name for name in names if self.values.get(name) is not None), names[0])
        value = self.values.get(name)
        if isinstance(value, list):
            if not 0 <= self.index < len(value):
                raise self.error(f"{name} has {len(value)} entries, none for layer {self.index}")
            value = value[self.index]
        return None if value is None else self._checked(kind, name, value)

    def choose(self, name: str, meanings: Mapping[str, Any], default: str | None = None) -> Any:
        return self._meaning(name, self.get(str, name, default=default), meanings)

    def _meaning(self, name: str, value: str, meanings: Mapping[str, Any]) -> Any:
        if value not in meanings:
            cause = f"{name} is {value!r}, which tilemoe cannot load; {suggest(value, meanings)}"
            raise self.error(cause)
        return meanings[value]

    def value(self, setting: Any, kind: type = str) -> Any:
        """What one of a family's settings comes to."""
        if not isinstance(setting, Key):
            return setting(self) if callable(setting) else setting
        if setting.meanings is None:
            return self.setting(kind, *setting.names, null=setting.null)
        return self._meaning(setting.names[-1], self.setting(str, *setting.names), setting.meanings)

    def layer(self, index: int = 0) -> LayerConfig:
        self.index, settings = index, self.family.settings
        if unknown := settings.keys() - _FIELD_KINDS.keys():
            raise InvalidArgumentError(f"layer: the family sets {min(unknown)}, which no layer has")
        if missing := {"hidden", "intermediate", "num_experts", "topk"} - settings.keys():
            raise InvalidArgumentError(f"layer: the family does not set {min(missing)}")
        for name, allowed in self.family.fixed.items():
            if (value := self.values.get(name)) is not None and value not in allowed:
                only = " or ".join(map(repr, allowed))
                raise self.error(f"{name} is {brief(value)}, but this family loads with {only}")
        values = {name: self.value(rule, _FIELD_KINDS[name]) for name, rule in settings.items()}
        self._refuse_overrides()
        if self.renamed:
            self._refuse_unread(self.values.keys() - self._asked - self.family.fixed.keys())
        try:
            return LayerConfig(**values)
        except InvalidArgumentError as error:
            raise self.error(str(error).removeprefix("layer: ")) from None

    def _refuse_unread(self, names: Iterable[str]) -> None:
        for name in sorted(names):
            if _OF_EXPERTS.search(name) and not _WITHOUT_EFFECT.search(name):
                raise self.unknown(f"the family that it resembles has no {name}")

    def _refuse_overrides(self) -> None:
        by_layer = self.values.get("per_layer_config")
        for layer, overrides in by_layer.items() if isinstance(by_layer, dict) else ():
            if isinstance(overrides, dict) and (found := self._asked & overrides.keys()):
                raise self.error(
                    f"per_layer_config sets {min(found)} for layer {layer}, "
                    "but only settings of the whole model load"
                )

    def quantization(self) -> dict[str, Any] | None:
        settings = self.anywhere("quantization_config")
        if settings is not None and not isinstance(settings, dict):
            raise self.error(f"quantization_config is {brief(settings)}, not a mapping")
        return settings

    def scale_block(self) -> tuple[int, int] | None:
        """The rows and columns that share a scale, in those tensors that are scaled by blocks."""
        settings = self.quantization() or {}
        method = settings.get("quant_method")
        default = {"fp8": [128, 128], "w4afp8": [128, 128], "mxfp8": [1, 32]}.get(str(method))
        block = settings.get("weight_block_size", default)
        groups = settings.get("config_groups")
        for group in groups.values() if isinstance(groups, dict) else ():
            match group:
                case {"weights": {"num_bits": 8, "block_structure": [_, _] as structure}}:
                    block = structure
                case {"weights": {"num_bits": 8, "group_size": int(size)}} if size > 0:
                    block = [1, size]
        match block:
            case None:
                return None
            case [int(rows), int(columns)] if rows > 0 and columns > 0:
                return rows, columns
        raise self.error(f"weight_block_size is {brief(block)}, not two positive sizes")
