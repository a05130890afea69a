"""AITER's per_1x32 weights, in the packed order that fused_experts reads."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from tilemoe import ops
from tilemoe._arguments import takes_tensors
from tilemoe.compat import _aiter_shuffle
from tilemoe.compat._aiter_experts import Call
from tilemoe.quantization import Packing, empty_stack

_FORMATS = {
    torch.float4_e2m1fn_x2: "mxfp4",
    torch.uint8: "mxfp4",
    torch.float8_e4m3fn: "mxfp8",
    _aiter_shuffle.INT4: "int4",
}
_REPACKED = (
    "fused_moe packs per_1x32 weights anew in each call, which is slow; "
    "give it what tilemoe.compat.aiter.pack_per_1x32 returns"
)


@takes_tensors
def pack_per_1x32(
    w1: Tensor, w2: Tensor, w1_scale: Tensor, w2_scale: Tensor, gate_mode: str | None = "separated"
) -> tuple[Tensor, Tensor]:
    """Not one of AITER's. Gives copies of w1 and w2 that hold their scales, and that `fused_moe`
    takes without packing them in each call."""
    call = Call("pack_per_1x32", w1)
    if gate_mode not in (None, "", "separated", "interleave"):
        raise call.refusal(f"gate_mode is {gate_mode!r}, but must be 'separated' or 'interleave'")
    return _pack(call, w1, w2, w1_scale, w2_scale, gate_mode == "interleave")


def packed_weights(
    call: Call,
    hidden: int,
    w1: Tensor,
    w2: Tensor,
    scale1: Tensor | None,
    scale2: Tensor | None,
    paired: bool,
) -> dict[str, Any]:
    """The arguments of fused_experts. A kept copy would miss writes through `.data`."""
    weight_format = _formats_by_width(hidden).get(w1.shape[2]) if w1.dtype == torch.uint8 else None
    if weight_format is None:
        given, (w1, w2) = w1.dtype, _pack(call, w1, w2, scale1, scale2, paired)
        weight_format = _FORMATS[given]
        if not torch.compiler.is_compiling():
            warnings.warn(_REPACKED, stacklevel=1)
    return {"w1": w1, "w2": w2} | Packing(weight_format, _aiter_shuffle.GROUP).options


@functools.cache
def _formats_by_width(columns: int) -> dict[int, str]:
    """A packed row's size tells its format, and is never that of a row as AITER keeps it."""
    meta, names = torch.device("meta"), set(_FORMATS.values()) if columns % 32 == 0 else ()
    packings = (Packing(name, _aiter_shuffle.GROUP) for name in names)
    return {
        empty_stack(1, 1, columns, each, meta).shape[2]: each.weight_format for each in packings
    }


def _pack(
    call: Call, w1: Tensor, w2: Tensor, scale1: Tensor | None, scale2: Tensor | None, paired: bool
) -> tuple[Tensor, Tensor]:
    weight_format = _FORMATS.get(w1.dtype)
    if weight_format is None or w2.dtype != w1.dtype or w2.dim() != 3:
        raise call.refusal(
            f"per_1x32 takes MXFP4, MXFP8 or int4, but the weights are {w1.dtype} and "
            f"{w2.dtype}{list(w2.shape)}"
        )
    if scale1 is None or scale2 is None:
        raise call.refusal("per_1x32 needs w1_scale and w2_scale")
    is_int4 = weight_format == "int4"
    if is_int4 and paired:
        raise call.refusal("gate_mode is 'interleave', but int4 weights must be 'separated'")
    # Some of AITER's MXFP4 kernels take plain rows if the mark is missing, and others do not.
    marked = any(getattr(w, "is_shuffled", False) for w in (w1, w2))
    if weight_format == "mxfp4" and not (marked or paired):
        raise call.refusal("MXFP4 weights must come from shuffle_weight, and keep its is_shuffled")

    def packed(name: str, w: Tensor, scale: Tensor) -> Tensor:
        columns = w.shape[2] * (1 if weight_format == "mxfp8" else 2)
        if w.shape[1] % 32 or columns % 32:
            raise call.refusal(f"{name} has {w.shape[1]} × {columns}, not multiples of 32")
        given = f"{call.op}: {name}_scale", w, scale, columns
        if is_int4:
            codes, scales = _aiter_shuffle.int4_parts(*given)
        else:
            codes, scales = _aiter_shuffle.mx_parts(*given, paired and name == "w1")
        codes = codes.view(w.dtype) if weight_format == "mxfp8" else codes
        rows: Tensor = ops.pack_weights(
            codes, scales, weight_format=weight_format, group_size=_aiter_shuffle.GROUP
        )
        return rows

    return packed("w1", w1, scale1), packed("w2", w2, scale2)
