"""The whole layer: router, top-k, dispatch, experts, combine and shared experts."""

from tilemoe.layer.catalog import FAMILIES
from tilemoe.layer.config import PRESETS, LayerConfig
from tilemoe.layer.data_parallel import expert_parameters
from tilemoe.layer.family import Family, Key, Layout, Names
from tilemoe.layer.module import MoELayer
from tilemoe.layer.replay import Routes
from tilemoe.layer.weights import Experts, Extras, Weights

__all__ = [
    "FAMILIES",
    "PRESETS",
    "Experts",
    "Extras",
    "Family",
    "Key",
    "LayerConfig",
    "Layout",
    "MoELayer",
    "Names",
    "Routes",
    "Weights",
    "expert_parameters",
]
