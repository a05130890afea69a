"""The orders in which AITER keeps weights and their scales, and the way back for 4-bit formats."""

import torch
from torch import Tensor

from tilemoe._arguments import takes_tensors
from tilemoe.compat._aiter_arguments import also_named, refuse
from tilemoe.errors import InvalidArgumentError

INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]
GROUP = 32  # The columns that share a scale in a 4-bit format.
_ROWS, _BYTES = 16, 16  # Of a tile of weights.
_SCALE_COLUMNS = 8  # Of a tile of E8M0 scales, which has 32 rows.
_SCALE_PADDING = 256  # The rows of all experts together are padded to a multiple of this.


@also_named(x="w")
@takes_tensors
def shuffle_weight(
    w: Tensor,
    layout: tuple[int, int] = (16, 16),
    use_int4: bool = False,
    is_guinterleave: bool = False,
    gate_up: bool = False,
    pad_k_to: int = 0,
) -> Tensor:
    """Interleaves each 16 rows, 16 bytes at a time. The shape stays.

    With `is_guinterleave` and `gate_up`, 16 gate rows first alternate with their 16 up rows.
    """
    refuse("shuffle_weight", use_int4=use_int4, pad_k_to=pad_k_to != 0)
    if tuple(layout) != (16, 16):
        raise InvalidArgumentError(f"shuffle_weight: layout is {layout}, but must be (16, 16)")
    halves = 2 if is_guinterleave and gate_up else 1
    if w.dim() < 2 or w.shape[-2] % (halves * _ROWS) or w.shape[-1] % 32:
        raise InvalidArgumentError(
            f"shuffle_weight: w is {list(w.shape)}, "
            f"but needs multiples of {halves * _ROWS} rows and 32 columns"
        )
    rows, row_bytes = w.shape[-2], w.shape[-1] * w.itemsize
    tiles = rows // halves // _ROWS
    words = _bytes(w).view(-1, halves, tiles, _ROWS, row_bytes // _BYTES, _BYTES)
    shuffled = words.permute(0, 2, 1, 4, 3, 5).contiguous().view(w.dtype).view(w.shape)
    shuffled.is_shuffled = True  # type: ignore[attr-defined]
    return shuffled


def mx_parts(name: str, w: Tensor, scale: Tensor, columns: int, paired: bool) -> tuple[Tensor, ...]:
    """The codes and E8M0 scales of MXFP4 or MXFP8, as pack_weights takes them. `paired` says that
    tiles of gate and up rows alternate."""
    experts, rows, _ = w.shape
    groups = columns // GROUP
    width = -(-groups // _SCALE_COLUMNS) * _SCALE_COLUMNS
    heights = experts * rows, -(-experts * rows // _SCALE_PADDING) * _SCALE_PADDING
    if scale.itemsize != 1 or scale.numel() not in [height * width for height in heights]:
        raise InvalidArgumentError(
            f"{name} is {scale.dtype}{list(scale.shape)}, "
            f"but must be shuffled E8M0 bytes, [{heights[1]}, {width}]"
        )
    # A tile is [4 columns, 16 rows, 2 halves of the columns, 2 halves of the rows].
    tiles = _bytes(scale).view(-1, width // _SCALE_COLUMNS, 4, _ROWS, 2, 2)
    scales = tiles.permute(0, 5, 3, 1, 4, 2).reshape(-1, width)[: experts * rows, :groups]
    parts = _unshuffled(_bytes(w)), scales.reshape(experts, rows, groups)
    return tuple(map(_in_halves, parts)) if paired else parts


def int4_parts(name: str, w: Tensor, scale: Tensor, columns: int) -> tuple[Tensor, ...]:
    """The same for signed int4, which AITER shuffles as int8 and then packs."""
    experts, rows, _ = w.shape
    groups, together = columns // GROUP, 2 if scale.dtype == torch.bfloat16 else 1
    is_scale = scale.dtype in (torch.bfloat16, torch.float32) and groups % together == 0
    if not is_scale or scale.numel() != experts * rows * groups:
        raise InvalidArgumentError(
            f"{name} is {scale.dtype}{list(scale.shape)}, but must be "
            f"{experts} × {groups} × {rows} shuffled scales, in bfloat16 or float32"
        )
    words = _bytes(w).view(-1, 4) ^ 0x88  # From two's complement to a zero point of 8.
    values = _unshuffled(torch.cat([words & 0xF, words >> 4], 1).view(experts, rows, columns))
    scales = scale.reshape(experts, -1, rows, together).transpose(1, 2).flatten(2)
    return values[:, :, 0::2] | values[:, :, 1::2] << 4, scales


def _bytes(tensor: Tensor) -> Tensor:
    """PyTorch cannot copy the 4-bit dtypes, so those are viewed first."""
    return (tensor if tensor.itemsize == 1 else tensor.contiguous()).view(torch.uint8).contiguous()


def _unshuffled(w: Tensor) -> Tensor:
    return w.view(-1, w.shape[-1] // _BYTES, _ROWS, _BYTES).transpose(1, 2).reshape(w.shape)


def _in_halves(paired: Tensor) -> Tensor:
    tiles = paired.reshape(len(paired), -1, 2, _ROWS, paired.shape[2])
    return tiles.transpose(1, 2).flatten(1, 3)
