"""Round-to-nearest quantisation. It needs no data, and loses more than a calibrated method."""

import torch
from torch import Tensor
from torch.nn import functional

from tilemoe._arguments import require_tensor
from tilemoe.errors import InvalidArgumentError
from tilemoe.quantization.matrix import (
    PANEL_ROWS,
    ZERO_POINT,
    Packing,
    Quantized,
    as_numbers,
    check_packing,
    paired,
)

_FP8 = torch.float8_e4m3fn
_E4M3_MAX, _E2M1_MAX = 448, 6
# The quotient that a group's largest weight becomes; for uint4, its whole range.
_REACH = {
    "mxfp4": _E2M1_MAX,
    "nvfp4": _E2M1_MAX,
    "int4": 7.5,
    "uint4": 15,
    "int8": 127,
    "fp8": _E4M3_MAX,
    "mxfp8": _E4M3_MAX,
}


def _ratio(values: Tensor, steps: Tensor) -> Tensor:
    return torch.where(steps > 0, values / steps, 0)


def _e2m1(values: Tensor) -> Tensor:
    """Its steps are 0.5 up to 2, then 1 up to 4, and then 2. A tie goes to the even code."""
    size = values.abs()
    upper = torch.where(size < 4, size.round() + 2, (size / 2).round().clamp(max=3) + 4)
    return (torch.where(size < 2, (2 * size).round(), upper) + 8 * (values < 0)).to(torch.uint8)


def _e8m0(steps: Tensor) -> Tensor:
    """The next power of two, so that no weight is clipped."""
    fraction, exponent = torch.frexp(steps)
    biased = (exponent + 127 - (fraction == 0.5).int()).clamp(0, 254) * (steps > 0)
    return torch.where(steps.isfinite(), biased, 255).to(torch.uint8)


def empty_stack(
    count: int, rows: int, columns: int, packing: Packing, device: torch.device
) -> Tensor:
    """Room for packed matrices. `pack_weights` sizes it, or refuses the sizes."""
    panel = round_to_nearest(torch.zeros(PANEL_ROWS, columns, device="cpu"), packing).packed()
    return torch.empty(count, rows, panel.shape[1], dtype=torch.uint8, device=device)


def round_to_nearest(weights: Tensor, packing: Packing) -> Quantized:
    """A matrix or a stack. It works on a few copies in float32."""
    require_tensor("round_to_nearest", "weights", weights)
    check_packing("round_to_nearest", packing)
    if not weights.is_floating_point() or weights.itemsize < 2 or weights.dim() < 2:
        raise InvalidArgumentError(  # Codes mean nothing without their scales.
            f"round_to_nearest: weights is {weights.dtype} {list(weights.shape)}, "
            "but must be a matrix or a stack of floats in 16 bits or more"
        )
    kind, columns = packing.weight_format, weights.shape[-1]
    if kind not in _REACH:
        raise InvalidArgumentError(
            f"round_to_nearest: weight_format is {kind!r}, but must be one of {', '.join(_REACH)}"
        )
    if packing.group_size < 0 or columns * packing.bits % 8:
        raise InvalidArgumentError(f"round_to_nearest: {columns} columns cannot be {packing}")
    size = packing.group(columns)
    groups = functional.pad(weights.float(), (0, -columns % size)).unflatten(-1, (-1, size))
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    steps = (high - low if kind == "uint4" else torch.maximum(high, -low)) / _REACH[kind]

    row_scale = None
    if kind == "nvfp4":
        row_scale = steps.amax(-1) / _E4M3_MAX
        scales = _ratio(steps, row_scale[..., None]).clamp(max=_E4M3_MAX).to(_FP8)
        steps = scales.float() * row_scale[..., None]
    else:
        scales = _e8m0(steps) if kind.startswith("mx") else steps.bfloat16()
        steps = as_numbers(scales)

    values, zeros = _ratio(groups, steps[..., None]), None
    if kind == "uint4":
        zeros = _ratio(-low, steps).round().clamp(0, 15).to(torch.uint8)
    if kind.endswith("fp4"):
        codes = _e2m1(values)
    elif kind.endswith("int4"):
        offsets = ZERO_POINT if zeros is None else zeros[..., None]
        codes = (values.round() + offsets).clamp(0, 15).to(torch.uint8)
    else:
        values = values.clamp(-_REACH[kind], _REACH[kind])
        codes = values.round().to(torch.int8) if kind == "int8" else values.to(_FP8)
    codes = codes.flatten(-2)[..., :columns]
    return Quantized(
        packing, paired(codes) if packing.bits == 4 else codes, scales, zeros, row_scale
    )
