"""How matrices are stored, which is decided for each, and how the kernels get them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from tilemoe import devices
from tilemoe._files import FileError, brief
from tilemoe.layer.families import ModelConfig
from tilemoe.layer.shards import Shards
from tilemoe.layer.weights import SCALE_BLOCK, dequantized

_PLAIN = (torch.bfloat16, torch.float16, torch.float32)
_EIGHT_BIT = (torch.float8_e4m3fn, torch.int8)
# Those whose 8-bit matrices are values × scale, whatever the scale is called.
_METHODS = ("fp8", "mxfp8", "fbgemm_fp8", "compressed-tensors", "modelopt", "quark", "w8a8_int8")
_KERNEL_BLOCK = (SCALE_BLOCK, SCALE_BLOCK)


class Matrix(NamedTuple):
    values: torch.Tensor
    scale: torch.Tensor | None = None  # float32: for each `block`, or with none, for each row.
    block: tuple[int, int] | None = None

    def widened(self) -> torch.Tensor:
        if self.scale is None:
            return self.values
        return dequantized(self.values, self.scale, self.block or _KERNEL_BLOCK)

    def deinterleaved(self) -> "Matrix":
        """The even rows, and then the odd ones."""
        order = torch.arange(len(self.values), device="cpu").view(-1, 2).T.flatten()
        if self.scale is None or self.block is not None:
            return Matrix(self.widened()[order])
        return Matrix(self.values[order], self.scale[order])


def _scale_names(name: str) -> list[str]:
    """Despite the first's name, each multiplies the matrix."""
    own = [f"{name.removesuffix('weight')}scale"] if name.endswith(".weight") else []
    return [f"{name}_scale_inv", f"{name}_scale", *own]


class Matrices:
    def __init__(self, model: ModelConfig, shards: Shards, quantised: bool) -> None:
        """`quantised` says so of a checkpoint whose config.json does not."""
        self._shards, self.block = shards, model.scale_block()
        settings = model.quantization()
        self._quantised = quantised or settings is not None
        if settings is not None and (method := settings.get("quant_method")) not in _METHODS:
            raise model.error(f"quant_method is {brief(method)}, but only 8-bit formats load")

    def _error(self, cause: str) -> FileError:
        return FileError(self._shards.folder, None, cause)

    def scale_of(self, name: str) -> str | None:
        found = (scale for scale in _scale_names(name) if scale in self._shards)
        return next(found, None) if self._quantised else None

    def companions(self, name: str) -> list[str]:
        """What may be stored beside a matrix. A static scale of its input has no use, since tokens
        are scaled as they come."""
        static = f"{name.removesuffix('weight')}input_scale", f"{name}_activation_scale"
        return [scale, *static] if (scale := self.scale_of(name)) else []

    def read(
        self, name: str, shape: tuple[int, ...], index: int | None = None, transposed: bool = False
    ) -> Matrix:
        """One matrix, or one `index` of a stack. `shape` is as if it were not `transposed`."""
        scale = self.scale_of(name)
        halved = (*shape[:-1], shape[-1] // 2)
        if f"{name}_packed" in self._shards or (scale and self._shards.shape(name) == halved):
            raise self._error(f"{name} is packed in 4 bits, but only 8-bit formats load")
        stored = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
        values = self._shards.read(name, stored, index)
        values = values.T if transposed else values
        if values.dtype in _PLAIN:
            return Matrix(values)
        if values.dtype not in _EIGHT_BIT or not self._quantised:
            cause = f"{name} is {values.dtype}, and config.json has no quantization_config for that"
            raise self._error(cause)
        return self._scaled(values, scale or _scale_names(name)[0], shape[:-2], index, transposed)

    def _scaled(
        self,
        values: torch.Tensor,
        name: str,
        stack: tuple[int, ...],
        index: int | None,
        transposed: bool,
    ) -> Matrix:
        """The scale's shape tells what it covers: blocks, rows, a gate and an up, or the whole."""
        found, (rows, columns) = self._shards.shape(name), values.shape
        if found[: len(stack)] != stack:
            raise self._error(f"{name} is {list(found)}, but there are {stack[0]} experts")
        scale = self._as_float(name, self._shards.read(name, found, index))
        scale = scale.T if transposed and scale.dim() == 2 else scale
        if (block := self.block) and scale.shape == (-(-rows // block[0]), -(-columns // block[1])):
            return Matrix(values, scale, block)
        count = scale.numel()
        if (
            scale.shape in ((), (count,), (count, 1))
            and count in (1, 2, rows)
            and rows % count == 0
        ):
            return Matrix(values, scale.reshape(-1, 1).repeat_interleave(rows // count, 0))
        blocks = f", or each block of {block[0]} × {block[1]}" if block else ""
        raise self._error(
            f"{name} is {list(found)}, but must scale the whole of a matrix of {rows} × {columns}, "
            f"or each row{blocks}"
        )

    def _as_float(self, name: str, stored: torch.Tensor) -> torch.Tensor:
        if stored.dtype == torch.uint8:  # UE8M0 exponents, as transformers takes them.
            stored = stored.view(torch.float8_e8m0fnu)
        if not stored.is_floating_point():
            raise self._error(f"{name} is {stored.dtype}, not real numbers or UE8M0 exponents")
        scale = stored.float()
        if len(bad := scale[~scale.isfinite()]):
            raise self._error(f"{name} holds {float(bad[0])}, not a finite scale")
        return scale


def kernel_dtype(pieces: Sequence[Matrix], width: int) -> torch.dtype | None:
    """The 8-bit dtype that experts can stay in: if all is in one, with scales that kernels take."""
    blocks = {None, _KERNEL_BLOCK} if width % SCALE_BLOCK == 0 else {None}
    forms = {(piece.values.dtype, piece.block) for piece in pieces}
    if len(forms) != 1:
        return None
    [(dtype, block)] = forms
    return dtype if dtype in _EIGHT_BIT and block in blocks else None


def stacked(
    matrices: Sequence[Sequence[Matrix]],
    shape: tuple[int, int],
    dtype: torch.dtype,
    by_block: bool,
    device: torch.device,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Each matrix is pieces of its rows. They are copied one by one, so that the host holds no more
    than the mapped files."""
    narrow = dtype.itemsize == 1
    values = torch.empty(len(matrices), *shape, dtype=dtype, device=device)
    for matrix, pieces in zip(values, matrices, strict=True):
        for rows, piece in zip(matrix.chunk(len(pieces)), pieces, strict=True):
            rows.copy_(piece.values if narrow else piece.widened())
    if not narrow:
        return values, None

    grid = [-(-size // SCALE_BLOCK) for size in shape] if by_block else [shape[0], 1]
    scale = values.new_empty(len(matrices), *grid, dtype=torch.float32)
    for own, pieces in zip(scale, matrices, strict=True):
        own.copy_(torch.cat([piece.scale for piece in pieces if piece.scale is not None]))
    on_amd = dtype.is_floating_point and devices.native_fp8(device) == torch.float8_e4m3fnuz
    return to_fnuz(values, scale) if on_amd else (values, scale)


def to_fnuz(values: torch.Tensor, scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The same bytes mean half as much in e4m3fnuz, but for -0, which would be its NaN."""
    raw = values.view(torch.uint8)
    return raw.masked_fill_(raw == 0x80, 0).view(torch.float8_e4m3fnuz), 2 * scale
