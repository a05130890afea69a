"""From the layouts in which checkpoints store a projection of N rows and K columns.

Each function takes one matrix or a stack, on any device, and changes no weight's value. G is the
number of groups in a row, and a `group_size` of 0 is one group. Words are int32.
"""

import torch
from torch import Tensor

from tilemoe.quantization.matrix import ZERO_POINT, Packing, Quantized, as_bytes, nibbles, paired

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # The nibble of a word that holds each of its eight values.


def _awq_nibbles(words: Tensor) -> Tensor:
    values: Tensor = nibbles(words).unflatten(-1, (-1, 8))
    return values[..., _AWQ_PLACES].flatten(-2)


def _integers(codes: Tensor, scales: Tensor, zeros: Tensor | None, group_size: int) -> Quantized:
    packing = Packing("int4" if zeros is None else "uint4", group_size)
    return Quantized(packing, codes, scales, zeros)


def _offset_bytes(words: Tensor, scales: Tensor, group_size: int) -> Quantized:
    codes = (as_bytes(words) ^ 0x80).view(torch.int8)
    return Quantized(Packing("int8", group_size), codes, scales)


def mxfp4(codes: Tensor, scales: Tensor) -> Quantized:
    """Bytes [N, K/2], or GPT-OSS's blocks [N, K/32, 16], and E8M0 scales [N, K/32]."""
    codes = codes.flatten(scales.dim() - 1)
    return Quantized(Packing("mxfp4"), as_bytes(codes), as_bytes(scales))


def nvfp4(codes: Tensor, scales: Tensor, global_scale: Tensor, *, divides: bool) -> Quantized:
    """Bytes [N, K/2], E4M3 scales [N, K/16], and a global scale for each matrix or for each of its
    gate and up halves. ModelOpt's multiplies the weights, and compressed-tensors' `divides`."""
    parts = global_scale.float().reshape(*codes.shape[:-2], -1)
    factors = parts.reciprocal() if divides else parts
    row_scale = factors.repeat_interleave(codes.shape[-2] // parts.shape[-1], -1)
    return Quantized(Packing("nvfp4"), as_bytes(codes), scales, None, row_scale)


def pack_quantized(
    words: Tensor, scales: Tensor, zero_words: Tensor | None, group_size: int, bits: int = 4
) -> Quantized:
    """compressed-tensors: words [N, K × bits/32], scales [N, G], and in 4 bits perhaps zero points
    [N/8, G]."""
    if bits == 8:
        return _offset_bytes(words, scales, group_size)
    zeros = None if zero_words is None else nibbles(zero_words.mT).mT[..., : words.shape[-2], :]
    return _integers(as_bytes(words), scales, zeros, group_size)


def gptq_zero_points(qzeros: Tensor, bits: int = 4, *, v2: bool = False) -> Tensor:
    """uint8 [N, G], from words [G, N × bits/32]. Before version 2 each is stored less one, and one
    of 0 then borrows from its neighbour."""
    words = qzeros if v2 else qzeros + (0x11111111 if bits == 4 else 0x01010101)
    return (nibbles(words) if bits == 4 else as_bytes(words)).mT


def gptq(
    qweight: Tensor, scales: Tensor, zero_points: Tensor | None, group_size: int, bits: int = 4
) -> Quantized:
    """Words [K × bits/32, N], scales [G, N], and in 4 bits perhaps `gptq_zero_points`."""
    if bits == 8:
        return _offset_bytes(qweight.mT, scales.mT, group_size)
    return _integers(as_bytes(qweight.mT), scales.mT, zero_points, group_size)


def awq(qweight: Tensor, scales: Tensor, qzeros: Tensor | None, group_size: int) -> Quantized:
    """Its GEMM version: words [K, N/8], scales [G, N] and zero points [G, N/8]."""
    zeros = None if qzeros is None else _awq_nibbles(qzeros).mT
    return _integers(paired(_awq_nibbles(qweight).mT), scales.mT, zeros, group_size)


def w4afp8(codes: Tensor, scales: Tensor, group_size: int) -> Quantized:
    """Bytes [N, K/2] of nibbles in two's complement, and scales [N, G]."""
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
