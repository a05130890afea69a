"""From the layouts in which checkpoints store a projection of N rows and K columns.

Each function takes one matrix or a stack, on any device, and changes no weight's value. G is the
number of groups in a row, and a `group_size` of 0 or -1 is one group. Words are int32.
"""

from numbers import Integral

import torch
from torch import Tensor

from tilemoe._arguments import require_tensor
from tilemoe.errors import InvalidArgumentError
from tilemoe.quantization.matrix import ZERO_POINT, Packing, Quantized, as_bytes, nibbles, paired

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # The nibble of a word that holds each of its eight values.
_WORDS = (torch.int32, torch.uint32)
_BYTES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def _expect(
    call: str, dtypes: tuple[torch.dtype, ...], dims: int = 2, /, **tensors: Tensor
) -> None:
    """Tensors are read as bytes, so one of another dtype would give other weights."""
    for name, tensor in tensors.items():
        require_tensor(call, name, tensor)
        if tensor.dtype not in dtypes or tensor.dim() < dims:
            raise InvalidArgumentError(
                f"{call}: {name} is {tensor.dtype} {list(tensor.shape)}, but must be "
                f"{' or '.join(map(str, dtypes))}{f', in at least {dims} dimensions' * (dims > 1)}"
            )


def _given(**tensors: Tensor | None) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def _check_bits(call: str, bits: int) -> None:
    if bits not in (4, 8):
        raise InvalidArgumentError(f"{call}: bits is {bits!r}, but must be 4 or 8")


def _packing(weight_format: str, group_size: int) -> Packing:
    if not isinstance(group_size, Integral) or group_size < -1:
        raise InvalidArgumentError(f"layouts: group_size is {group_size!r}, not a count of columns")
    return Packing(weight_format, max(group_size, 0))


def _awq_nibbles(words: Tensor) -> Tensor:
    values: Tensor = nibbles(words).unflatten(-1, (-1, 8))
    return values[..., _AWQ_PLACES].flatten(-2)


def _integers(codes: Tensor, scales: Tensor, zeros: Tensor | None, group_size: int) -> Quantized:
    packing = _packing("int4" if zeros is None else "uint4", group_size)
    return Quantized(packing, codes, scales, zeros)


def _offset_bytes(words: Tensor, scales: Tensor, group_size: int) -> Quantized:
    codes = (as_bytes(words) ^ 0x80).view(torch.int8)
    return Quantized(_packing("int8", group_size), codes, scales)


def mxfp4(codes: Tensor, scales: Tensor) -> Quantized:
    """Bytes [N, K/2], or GPT-OSS's blocks [N, K/32, 16], and E8M0 scales [N, K/32]."""
    _expect("mxfp4", _BYTES, codes=codes)
    _expect("mxfp4", (torch.uint8, torch.float8_e8m0fnu), scales=scales)
    if codes.dim() < scales.dim():
        raise InvalidArgumentError(
            f"mxfp4: codes is {list(codes.shape)}, but scales is {list(scales.shape)}"
        )
    codes = codes.flatten(scales.dim() - 1)
    return Quantized(Packing("mxfp4"), as_bytes(codes), as_bytes(scales))


def nvfp4(codes: Tensor, scales: Tensor, global_scale: Tensor, *, divides: bool) -> Quantized:
    """Bytes [N, K/2], E4M3 scales [N, K/16], and a global scale for each matrix or for each of its
    gate and up halves. ModelOpt's multiplies the weights, and compressed-tensors' `divides`."""
    _expect("nvfp4", _BYTES, codes=codes)
    _expect("nvfp4", (torch.float8_e4m3fn,), scales=scales)
    _expect("nvfp4", (*_FLOATS, torch.float64), 0, global_scale=global_scale)
    stack, count = codes.shape[:-2], global_scale.numel()
    if count not in (stack.numel(), 2 * stack.numel()):
        raise InvalidArgumentError(
            f"nvfp4: global_scale is {list(global_scale.shape)}, "
            f"but codes {list(codes.shape)} need {list(stack)} or {[*stack, 2]}"
        )
    parts = global_scale.float().reshape(*stack, 2 if count > stack.numel() else 1)
    factors = parts.reciprocal() if divides else parts
    row_scale = factors.repeat_interleave(codes.shape[-2] // parts.shape[-1], -1)
    return Quantized(Packing("nvfp4"), as_bytes(codes), scales, None, row_scale)


def pack_quantized(
    words: Tensor, scales: Tensor, zero_words: Tensor | None, group_size: int, bits: int = 4
) -> Quantized:
    """compressed-tensors: words [N, K × bits/32], scales [N, G], and in 4 bits perhaps zero points
    [N/8, G]."""
    _check_bits("pack_quantized", bits)
    _expect("pack_quantized", _WORDS, words=words, **_given(zero_words=zero_words))
    _expect("pack_quantized", _FLOATS, scales=scales)
    if bits == 8:
        if zero_words is not None:
            raise InvalidArgumentError("pack_quantized: bits is 8, which cannot have zero_words")
        return _offset_bytes(words, scales, group_size)
    zeros = None if zero_words is None else nibbles(zero_words.mT).mT[..., : words.shape[-2], :]
    return _integers(as_bytes(words), scales, zeros, group_size)


def gptq_zero_points(qzeros: Tensor, bits: int = 4, *, v2: bool = False) -> Tensor:
    """uint8 [N, G], from words [G, N × bits/32]. Before version 2 each is stored less one, and one
    of 0 then borrows from its neighbour."""
    _check_bits("gptq_zero_points", bits)
    _expect("gptq_zero_points", (torch.int32,), qzeros=qzeros)
    words = qzeros if v2 else qzeros + (0x11111111 if bits == 4 else 0x01010101)
    return (nibbles(words) if bits == 4 else as_bytes(words)).mT


def gptq(
    qweight: Tensor, scales: Tensor, zero_points: Tensor | None, group_size: int, bits: int = 4
) -> Quantized:
    """Words [K × bits/32, N], scales [G, N], and in 4 bits perhaps `gptq_zero_points`."""
    _check_bits("gptq", bits)
    _expect("gptq", _WORDS, qweight=qweight)
    _expect("gptq", _FLOATS, scales=scales)
    _expect("gptq", (torch.uint8,), **_given(zero_points=zero_points))
    if bits == 8:
        if zero_points is not None and len(others := zero_points[zero_points != 128]):
            raise InvalidArgumentError(
                f"gptq: zero_points holds {int(others[0])}, but in 8 bits all must be 128"
            )
        return _offset_bytes(qweight.mT, scales.mT, group_size)
    return _integers(as_bytes(qweight.mT), scales.mT, zero_points, group_size)


def awq(qweight: Tensor, scales: Tensor, qzeros: Tensor | None, group_size: int) -> Quantized:
    """Its GEMM version: words [K, N/8], scales [G, N] and zero points [G, N/8]."""
    _expect("awq", _WORDS, qweight=qweight, **_given(qzeros=qzeros))
    _expect("awq", _FLOATS, scales=scales)
    zeros = None if qzeros is None else _awq_nibbles(qzeros).mT
    return _integers(paired(_awq_nibbles(qweight).mT), scales.mT, zeros, group_size)


def w4afp8(codes: Tensor, scales: Tensor, group_size: int) -> Quantized:
    """Bytes [N, K/2] of nibbles in two's complement, and scales [N, G]."""
    _expect("w4afp8", _BYTES, codes=codes)
    _expect("w4afp8", _FLOATS, scales=scales)
    return _integers(as_bytes(codes) ^ 0x88, scales, None, group_size)


def quark(
    words: Tensor,
    scales: Tensor,
    zero_words: Tensor | None,
    group_size: int,
    *,
    signed: bool,
    reordered: bool = True,
) -> Quantized:
    """By group, AWQ's shapes. By channel, words [N, K/8], scales [N] and zero points [N/8]."""
    _expect("quark", _WORDS, words=words)
    _expect("quark", _WORDS, 1, **_given(zero_words=zero_words))
    _expect("quark", _FLOATS, 1, scales=scales)

    def unsigned(stored: Tensor) -> Tensor:
        values = _awq_nibbles(stored) if reordered else nibbles(stored)
        return values ^ ZERO_POINT if signed else values

    def by_row(tensor: Tensor) -> Tensor:
        return tensor.mT if scales.dim() == words.dim() else tensor[..., None]

    codes = unsigned(words).mT if scales.dim() == words.dim() else unsigned(words)
    zeros = None if zero_words is None else by_row(unsigned(zero_words))
    if zeros is None and not signed:
        zeros = torch.zeros_like(by_row(scales), dtype=torch.uint8)
    return _integers(paired(codes), by_row(scales), zeros, group_size)
