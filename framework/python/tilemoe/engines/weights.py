"""The engines' expert weights, in the form that the ops take.

Both engines load a layer into parameters named w13_* (gate and up) and w2_*, as checkpoints store
them. A `Format` turns those into operands under the same names. Nothing derived is kept anywhere
else, since the engines move experts between ranks and reload weights by rewriting parameters.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from tilemoe import devices
from tilemoe.engines.report import decline_if
from tilemoe.layer.formats import to_fnuz
from tilemoe.layer.weights import Experts
from tilemoe.quantization import PLAIN, Packing, Quantized, layouts

MATRICES = ("w13", "w2")


class Format:
    """16 bits, which are used as they are."""

    packing = PLAIN

    def __str__(self) -> str:
        return "16-bit"

    def replaces(self, layer: Any) -> bool:
        """Whether `convert` will put new tensors in place of those that the engine loads."""
        return False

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
        return "fp8"

    def replaces(self, layer: Any) -> bool:
        values, scale = layer.w13_weight, getattr(layer, f"w13_{self.scales}")
        return bool(scale.dim() < 3 or values.dtype != devices.native_fp8(values.device))

    def convert(self, layer: Any) -> None:
        for matrix in MATRICES:
            values, scale = (getattr(layer, f"{matrix}_{n}") for n in ("weight", self.scales))
            if scale.dim() < 3:  # For each expert, or for each of its gate and up halves.
                parts = scale.data.reshape(len(values), -1, 1)
                scale.data = parts.repeat_interleave(values.shape[1] // parts.shape[1], 1)
            if values.dtype != devices.native_fp8(values.device):
                values.data, scale.data = to_fnuz(values.data, scale.data)

    def experts(self, layer: Any) -> Experts:
        scales = (getattr(layer, f"{matrix}_{self.scales}") for matrix in MATRICES)
        return Experts(layer.w13_weight, layer.w2_weight, *scales)


class Packed(Format):
    """Weights for 16-bit tokens. `read` takes the parameters of those `names`, of which the first
    then holds the packed matrix. The others are removed."""

    def __init__(self, packing: Packing, read: Callable[..., Quantized], *names: str) -> None:
        self.packing, self._read, self._names = packing, read, names

    def __str__(self) -> str:
        return str(self.packing)

    def replaces(self, layer: Any) -> bool:
        return True

    def convert(self, layer: Any) -> None:
        for matrix in MATRICES:
            first, *others = names = [f"{matrix}_{name}" for name in self._names]
            if getattr(layer, others[0]) is not None:  # Or it is packed already.
                stored = self._read(*(getattr(layer, name).data for name in names))
                getattr(layer, first).data = stored.packed()
                for name in others:
                    setattr(layer, name, None)

    def experts(self, layer: Any) -> Experts:
        return Experts(*(getattr(layer, f"{matrix}_{self._names[0]}") for matrix in MATRICES))


MXFP4 = Packed(Packing("mxfp4"), layouts.mxfp4, "weight", "weight_scale")
MODELOPT_NVFP4 = Packed(
    Packing("nvfp4"),
    partial(layouts.nvfp4, divides=False),
    "weight",
    "weight_scale",
    "weight_scale_2",
)
COMPRESSED_NVFP4 = Packed(
    Packing("nvfp4"),
    partial(layouts.nvfp4, divides=True),
    "weight_packed",
    "weight_scale",
    "weight_global_scale",
)


def compressed_integers(
    bits: int, group: int | None, symmetric: bool, reordered: bool, *, transposed: bool = False
) -> Format:
    """Those of compressed-tensors, which an engine may have `transposed` as it loaded them."""
    group_size = max(group or 0, 0)
    decline_if(
        {
            f"its weights have {bits} bits": bits not in (4, 8),
            "its 8-bit weights have zero points": bits == 8 and not symmetric,
            "its weights' groups are reordered": reordered,
        }
    )

    def read(*stored: Tensor) -> Quantized:
        words, scales, *zeros = (tensor.mT if transposed else tensor for tensor in stored)
        return layouts.pack_quantized(words, scales, zeros[0] if zeros else None, group_size, bits)

    names = ["weight_packed", "weight_scale"] + ([] if symmetric else ["weight_zero_point"])
    return Packed(Packing(f"int{bits}" if symmetric else "uint4", group_size), read, *names)


def gptq(bits: int, group: int, symmetric: bool, reordered: bool) -> Format:
    group_size = max(group, 0)
    decline_if(
        {
            "its GPTQ weights have zero points": not symmetric,
            "its weights' groups are reordered": reordered,
        }
    )

    def read(words: Tensor, scales: Tensor, _constant_zeros: Tensor) -> Quantized:
        return layouts.gptq(words, scales, None, group_size, bits)

    return Packed(Packing(f"int{bits}", group_size), read, "qweight", "scales", "qzeros")


def awq(group: int, zero_points: bool) -> Format:
    decline_if({"its AWQ weights have no zero points": not zero_points})
    read = partial(layouts.awq, group_size=group)
    return Packed(Packing("uint4", max(group, 0)), read, "qweight", "scales", "qzeros")
