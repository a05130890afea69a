"""The expert functions of tilemoe.compat.aiter that take sorted routes."""

import enum
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilemoe import ops
from tilemoe._arguments import takes_tensors
from tilemoe.compat._aiter_arguments import kernel_name_at
from tilemoe.compat._aiter_shuffle import INT4
from tilemoe.errors import InvalidArgumentError

_BLOCK = 128
_FOUR_BITS = torch.int32, torch.uint32, torch.uint8, INT4, torch.float4_e2m1fn_x2

Arguments = dict[str, Any]  # Of an op.
Activation = int | None


class ActivationType(enum.IntEnum):
    No = -1
    Silu = 0
    Gelu = 1
    Swiglu = 2
    Situv2 = 3


class QuantType(enum.IntEnum):
    No = 0
    per_Tensor = 1
    per_Token = 2
    per_1x32 = 3
    per_1x128 = 4
    per_128x128 = 5
    per_256x128 = 6
    per_1024x128 = 7


BY_BLOCKS = (QuantType.per_1x128, QuantType.per_128x128)


def name_of(kind: type[enum.IntEnum], value: int | None) -> str:
    return next((member.name for member in kind if member == value), repr(value))


class Call:
    """Puts AITER's arguments as the ops take them. `first` is the weights of the first layer."""

    def __init__(self, op: str, first: Tensor) -> None:
        self.op = op
        if first.dim() != 3:
            raise self.refusal(f"the weights are {list(first.shape)}, but must be [E, N, D]")
        self.experts, self.rows, self.hidden = first.shape

    def require_plain(self, weights: Tensor) -> None:
        if weights.dtype in _FOUR_BITS:
            raise self.refusal(
                f"the weights are {weights.dtype}: packed int4 is not supported, nor is fp4, "
                "except by fused_moe with per_1x32"
            )

    def activation(self, kind: Activation) -> str:
        if kind not in (None, ActivationType.Silu, ActivationType.Gelu):
            name = name_of(ActivationType, kind)
            raise self.refusal(f"activation is {name}, but must be Silu or Gelu")
        return "gelu" if kind == ActivationType.Gelu else "silu"

    def refusal(self, message: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{self.op}: {message}")

    def scale(self, name: str, scale: Tensor | None, *shape: int) -> Tensor | None:
        """Callers may add unit dimensions, and flatten all or each expert's; nothing else."""
        if scale is None:
            return None
        forms = (shape, (shape[0], math.prod(shape[1:])), (math.prod(shape),))
        if [n for n in scale.shape if n != 1] not in [[n for n in f if n != 1] for f in forms]:
            raise self.refusal(f"{name} is {list(scale.shape)}, but must be {list(shape)}")
        return scale.reshape(shape)

    def by_expert(self, down: Tensor, **scales: Tensor | None) -> Arguments:
        widths = {
            "fc1_scale": self.rows,
            "fc2_scale": self.hidden,
            "fc1_smooth_scale": self.hidden,
            "fc2_smooth_scale": down.shape[-1],
        }
        return {name: self.scale(name, s, self.experts, widths[name]) for name, s in scales.items()}

    def quantised(self, input: Tensor, input_scale: Tensor) -> Arguments:
        """A row for each route may come as [topk, T, D]."""
        scale = self.scale("input_scale", input_scale, *input.shape[:-1])
        return {
            "input": input.flatten(0, -2),
            "input_scale": None if scale is None else scale.flatten(),
        }

    def by_blocks(self, name: str, scale: Tensor | None, rows: int, columns: int) -> Tensor | None:
        return self.scale(name, scale, self.experts, blocks_of(rows), blocks_of(columns))


def blocks_of(size: int) -> int:
    return -(-size // _BLOCK)


def _fmoe(own: Callable[..., Arguments], name: str = "", required: str = "") -> Callable[..., None]:
    """The function for the op of that name. All seven start with the same nine arguments, and
    `own(call, input, down, ...)` declares and converts the rest. `required` loses its default."""
    name = name or own.__name__

    def function(
        out: Tensor,
        input: Tensor,
        gate: Tensor,
        down: Tensor,
        sorted_token_ids: Tensor,
        sorted_weights: Tensor,
        sorted_expert_ids: Tensor,
        num_valid_ids: Tensor,
        topk: int,
        *rest: Any,
        **named: Any,
    ) -> None:
        call = Call(name, gate)
        call.require_plain(gate)
        getattr(ops, name)(
            gate=gate,
            down=down,
            sorted_token_ids=sorted_token_ids,
            sorted_weights=sorted_weights,
            sorted_expert_ids=sorted_expert_ids,
            num_valid_ids=num_valid_ids,
            topk=topk,
            **own(call, input, down, *rest, **named),
            shuffled=True,
            out=out,
        )

    first, later = ([*inspect.signature(each).parameters.values()] for each in (function, own))
    later = [p.replace(default=p.empty) if p.name == required else p for p in later]
    signature = inspect.Signature(first[:-2] + later[3:], return_annotation=None)
    function.__signature__ = signature  # type: ignore[attr-defined]
    function.__annotations__ = {p.name: p.annotation for p in signature.parameters.values()}
    function.__name__ = function.__qualname__ = name
    return takes_tensors(function)


@_fmoe
def fmoe(
    call: Call, input: Tensor, down: Tensor, activation: Activation = ActivationType.Gelu
) -> Arguments:
    return {"input": input, "activation": call.activation(activation)}


def _by_token(
    call: Call,
    input: Tensor,
    down: Tensor,
    input_scale: Tensor,
    fc1_scale: Tensor,
    fc2_scale: Tensor,
    fc2_smooth_scale: Tensor | None = None,
    activation: Activation = ActivationType.Silu,
) -> Arguments:
    scales = {"fc1_scale": fc1_scale, "fc2_scale": fc2_scale}
    if fc2_smooth_scale is not None:
        if call.op == "fmoe_g1u1_tkw1":
            raise call.refusal("fc2_smooth_scale is not supported")
        scales["fc2_smooth_scale"] = fc2_smooth_scale
    rows = call.quantised(input, input_scale)
    return rows | call.by_expert(down, **scales) | {"activation": call.activation(activation)}


def _smoothed_inside(
    call: Call,
    input: Tensor,
    down: Tensor,
    fc1_scale: Tensor,
    fc2_scale: Tensor,
    fc1_smooth_scale: Tensor,
    fc2_smooth_scale: Tensor,
    activation: Activation = ActivationType.Silu,
) -> Arguments:
    smoothing = {"fc1_smooth_scale": fc1_smooth_scale, "fc2_smooth_scale": fc2_smooth_scale}
    scales = call.by_expert(down, fc1_scale=fc1_scale, fc2_scale=fc2_scale, **smoothing)
    return {"input": input, "activation": call.activation(activation), **scales}


fmoe_int8_g1u0 = _fmoe(_by_token, "fmoe_int8_g1u0", required="fc2_smooth_scale")
fmoe_g1u1 = kernel_name_at(12)(_fmoe(_by_token, "fmoe_g1u1"))
fmoe_g1u1_tkw1 = kernel_name_at(12)(_fmoe(_by_token, "fmoe_g1u1_tkw1"))
fmoe_int8_g1u0_a16 = _fmoe(_smoothed_inside, "fmoe_int8_g1u0_a16")
fmoe_g1u1_a16 = _fmoe(_smoothed_inside, "fmoe_g1u1_a16")


@kernel_name_at(12)
@_fmoe
def fmoe_fp8_blockscale_g1u1(
    call: Call,
    input: Tensor,
    down: Tensor,
    input_scale: Tensor,
    fc1_scale: Tensor,
    fc2_scale: Tensor,
    fc_scale_blkn: int = 128,
    fc_scale_blkk: int = 128,
    fc2_smooth_scale: Tensor | None = None,
    activation: Activation = ActivationType.Silu,
    block_size_M: int = 32,
) -> Arguments:
    if (fc_scale_blkn, fc_scale_blkk) != (_BLOCK, _BLOCK):
        raise call.refusal(
            f"fc_scale_blkn is {fc_scale_blkn} and fc_scale_blkk is {fc_scale_blkk}, "
            "but both must be 128"
        )
    return call.by_expert(down, fc2_smooth_scale=fc2_smooth_scale) | {
        "input": input,
        "input_scale": call.scale("input_scale", input_scale, blocks_of(call.hidden), len(input)),
        "fc1_scale": call.by_blocks("fc1_scale", fc1_scale, call.rows, call.hidden),
        "fc2_scale": call.by_blocks("fc2_scale", fc2_scale, call.hidden, down.shape[-1]),
        "activation": call.activation(activation),
        "block_size": block_size_M,
    }


def _rows_then_scales(call: Call, out: Tensor, input: Tensor) -> tuple[Tensor, Tensor]:
    """The two outputs that share AITER's block-scaled buffer."""
    routes, columns = (len(input), out.shape[1]), call.rows // 2
    size = math.prod(routes) * columns
    end = size + math.prod(routes) * (columns // _BLOCK) * 4
    if columns % _BLOCK or out.itemsize != 1 or not out.is_contiguous() or out.numel() < end:
        raise call.refusal(
            f"out is {out.dtype}{list(out.shape)}, but must be {end} contiguous bytes or more: "
            f"rows of {columns}, which must be a multiple of 128, and then their scales"
        )
    flat = out.flatten()
    scales = flat[size:end].view(torch.float32).view(*routes, columns // _BLOCK)
    return flat[:size].view(input.dtype).view(*routes, columns), scales


@takes_tensors
def moe_stage1_g1u1(
    input: Tensor,
    w1: Tensor,
    w2: Tensor,
    sorted_token_ids: Tensor,
    sorted_expert_ids: Tensor,
    num_valid_ids: Tensor,
    out: Tensor,
    inter_dim: int,
    kernelName: str | None,
    block_m: int,
    ksplit: int = 0,
    activation: ActivationType = ActivationType.Silu,
    quant_type: QuantType = QuantType.No,
    a1_scale: Tensor | None = None,
    w1_scale: Tensor | None = None,
    sorted_weights: Tensor | None = None,
) -> None:
    """w2 and kernelName are not used: w1 gives the sizes, and tiling chooses the kernel."""
    call = Call("moe_stage1_g1u1", w1)
    call.require_plain(w1)
    blocks = quant_type in BY_BLOCKS
    if not blocks and quant_type != QuantType.per_Token:
        name = name_of(QuantType, quant_type)
        raise call.refusal(f"quant_type is {name}, but must be per_Token or per_128x128")
    if a1_scale is None or w1_scale is None:
        raise call.refusal("a1_scale and w1_scale are required")
    if 2 * inter_dim != call.rows:
        raise call.refusal(f"inter_dim is {inter_dim}, but w1 has {call.rows} rows an expert")
    if out.dim() != 3:
        raise call.refusal(f"out is {list(out.shape)}, but must be [T, topk, inter_dim]")

    outputs: tuple[Tensor, Tensor | None] = out, None
    if ksplit > 0:
        outputs = out.view(torch.float32), None
    elif blocks:
        outputs = _rows_then_scales(call, out, input)
    rows, groups = (blocks_of(call.rows), blocks_of(call.hidden)) if blocks else (call.rows, 1)
    ops.moe_stage1_g1u1(
        input,
        w1,
        sorted_token_ids,
        sorted_expert_ids,
        num_valid_ids,
        call.scale("a1_scale", a1_scale, groups, len(input)),
        call.scale("w1_scale", w1_scale, call.experts, rows, groups),
        sorted_weights,
        topk=out.shape[1],
        activation=call.activation(activation),
        quant_type="per_128x128" if blocks else "per_token",
        block_m=block_m,
        ksplit=ksplit,
        shuffled=True,
        out=outputs,
    )
