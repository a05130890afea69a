"""The engines' expert weights, in the form that the ops take.

Both engines load a layer into parameters named w13_* (gate and up) and w2_*, as checkpoints store
them. A `Format` turns those into operands under the same names. Nothing derived is kept anywhere
else, since the engines move experts between ranks and reload weights by rewriting parameters.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilemoe import devices, ops
from tilemoe.layer.formats import to_fnuz
from tilemoe.layer.weights import Experts

MATRICES = ("w13", "w2")


class Format:
    """16 bits, which are used as they are."""

    def __str__(self) -> str:
        return "16-bit weights"

    @property
    def options(self) -> dict[str, Any]:
        """For the expert ops."""
        return {}

    def convert(self, layer: Any) -> None:
        """After each loading."""

    def experts(self, layer: Any) -> Experts:
        return Experts(layer.w13_weight, layer.w2_weight)


@dataclass(frozen=True)
class Fp8(Format):
    """With a scale for each block, row or matrix. Tokens are quantised by their own values, so a
    checkpoint's input scales are not used."""

    scales: str = "weight_scale"

    def __str__(self) -> str:
        return "fp8 weights"

    def convert(self, layer: Any) -> None:
        for matrix in MATRICES:
            names = f"{matrix}_weight", f"{matrix}_{self.scales}"
            values, scale = (getattr(layer, name).data for name in names)
            if scale.dim() < 3:
                _replace(layer, names[1], scale := _by_row(scale, values)[..., None])
            if values.dtype != devices.native_fp8(values.device):
                for name, tensor in zip(names, to_fnuz(values, scale), strict=True):
                    _replace(layer, name, tensor)

    def experts(self, layer: Any) -> Experts:
        scales = (getattr(layer, f"{matrix}_{self.scales}") for matrix in MATRICES)
        return Experts(layer.w13_weight, layer.w2_weight, *scales)


@dataclass(frozen=True)
class Packed(Format):
    """4 bits, low nibble first. `pack_weights` puts the codes and their scales in one tensor."""

    weight_format: str
    group_size: int  # Or 0, for a scale a row.
    codes: str = "weight"
    global_scale: str | None = None  # NVFP4's, for each of gate, up and down,
    divides: bool = False  # which some checkpoints store as its reciprocal.

    def __str__(self) -> str:
        return f"{self.weight_format} weights"

    @property
    def options(self) -> dict[str, Any]:
        return {"weight_format": self.weight_format, "group_size": self.group_size}

    def convert(self, layer: Any) -> None:
        for matrix in MATRICES:
            if (scales := getattr(layer, f"{matrix}_weight_scale")) is None:
                continue  # It is packed already.
            codes, factors = getattr(layer, f"{matrix}_{self.codes}").data.view(torch.uint8), None
            if self.global_scale:
                factors = _by_row(getattr(layer, f"{matrix}_{self.global_scale}").data, codes)
                factors = factors.reciprocal() if self.divides else factors
            packed = ops.pack_weights(codes, scales.data, row_scale=factors, **self.options)
            _replace(layer, f"{matrix}_{self.codes}", packed)
            _replace(layer, f"{matrix}_weight_scale", None)

    def experts(self, layer: Any) -> Experts:
        return Experts(*(getattr(layer, f"{matrix}_{self.codes}") for matrix in MATRICES))


def _by_row(scale: Tensor, values: Tensor) -> Tensor:
    """[E, rows], from a scale for each expert, or for each of its gate and up halves."""
    parts = scale.reshape(len(values), -1)
    return parts.repeat_interleave(values.shape[1] // parts.shape[1], 1)


def _replace(layer: Any, name: str, tensor: Tensor | None) -> None:
    """The parameter stays, with the loader that the engine has hung on it."""
    if tensor is None:
        setattr(layer, name, None)
    else:
        getattr(layer, name).data = tensor
