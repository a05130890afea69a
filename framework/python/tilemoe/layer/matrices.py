"""Reads a matrix of a checkpoint. The names and shapes of its own tensors tell its format."""

from typing import Any

import torch
from torch import Tensor

from tilemoe._files import FileError
from tilemoe.layer.formats import EIGHT_BIT, Matrix, Piece
from tilemoe.layer.scheme import Scheme
from tilemoe.layer.shards import Shards
from tilemoe.quantization import Packing, Quantized, layouts
from tilemoe.quantization.matrix import as_numbers

_PLAIN = (torch.bfloat16, torch.float16, torch.float32)
_E8M0 = (torch.uint8, torch.float8_e8m0fnu)
_MX_GROUP, _NV_GROUP = 32, 16

# The names of a matrix's tensors. {name} is its own, and {stem} is that without "weight".
_CODES = ("{name}", "{name}_packed", "{name}_blocks", "{stem}qweight")
_SCALES = ("{name}_scale_inv", "{name}_scale", "{name}_scales", "{stem}scale", "{stem}scales")
_OTHERS = (
    *("{name}_zero_point", "{name}_global_scale", "{name}_scale_2", "{name}_shape"),
    *("{name}_g_idx", "{stem}g_idx", "{stem}qzeros"),
)
# Tokens are scaled as they come, or not at all.
_OF_INPUTS = ("input_scale", "input_global_scale", "input_zero_point", "_activation_scale")


def _spelled(patterns: tuple[str, ...], name: str) -> list[str]:
    stem = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
    return [pattern.format(name=name, stem=stem) for pattern in patterns]


class Matrices:
    def __init__(self, scheme: Scheme, shards: Shards) -> None:
        self.scheme, self.shards = scheme, shards

    def find(self, patterns: tuple[str, ...], name: str) -> str | None:
        return next((found for found in _spelled(patterns, name) if found in self.shards), None)

    def has(self, name: str) -> bool:
        return self.find(_CODES, name) is not None

    def is_quantised(self, name: str) -> bool:
        return self.scheme.method is not None and self.find(_SCALES, name) is not None

    def parts(self, name: str) -> list[str]:
        """The names that its tensors may have."""
        if not self.is_quantised(name):
            return [name]
        bias = ("{stem}bias",) if self.find(("{stem}qweight",), name) else ()
        return _spelled(_CODES + _SCALES + _OTHERS + bias, name)

    def is_idle(self, name: str) -> bool:
        """Whether a tensor that was not read has no effect. Some makers store zeros for none."""
        if self.scheme.method is None:
            return False
        if name.endswith(_OF_INPUTS):
            return True
        may_be_zeros = name.endswith((".bias", "_zero_point")) and name in self.shards
        return may_be_zeros and not self.shards.read(name, self.shards.shape(name)).float().any()

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        device: torch.device,
        index: int | None = None,
        transposed: bool = False,
    ) -> Piece:
        """One matrix, or one `index` of a stack. `shape` is as if it were not `transposed`. What
        needs converting is moved to the `device` for that."""
        piece = _Stored(self, name, shape, index, device).read(transposed)
        return piece.simplified() if isinstance(piece, Quantized) else piece


class _Stored:
    def __init__(
        self,
        matrices: Matrices,
        name: str,
        shape: tuple[int, ...],
        index: int | None,
        device: torch.device,
    ) -> None:
        self._matrices, self._shards, self._scheme = matrices, matrices.shards, matrices.scheme
        self._name, self._index = name, index
        self._stack, (self._rows, self._columns) = shape[:-2], shape[-2:]
        self._device = torch.device("cpu") if device.type == "meta" else device
        self._codes = matrices.find(_CODES, name) or name
        self._scale = matrices.find(_SCALES, name) or self._usual_scale()

    def _usual_scale(self) -> str:
        """The name to report as missing."""
        if self._codes.endswith("_blocks"):
            pattern = "{name}_scales"
        elif self._codes.endswith("qweight"):
            pattern = "{stem}scales"
        elif self._scheme.method in ("fp8", "mxfp8", "w4afp8"):
            pattern = "{name}_scale_inv"
        else:
            pattern = "{name}_scale"
        return _spelled((pattern,), self._name)[0]

    def read(self, transposed: bool) -> Piece:
        name, codes, method = self._name, self._codes, self._scheme.method
        rows, columns, found = self._rows, self._columns, self._shape(codes)
        if codes != name and method is None:
            raise self._error(f"has {codes}, and config.json has no quantization_config for that")
        if codes.endswith("_blocks"):
            blocks = self._tensor(codes, (rows, columns // _MX_GROUP, 16), torch.uint8)
            return self._four_bit_floats(blocks)
        if codes.endswith("_packed"):
            return self._compressed_tensors()
        if codes.endswith("qweight"):
            if method not in ("gptq", "awq"):
                raise self._error(f"has {codes}, but quant_method is {method!r}, not gptq or awq")
            return self._gptq() if method == "gptq" else self._awq()
        if self._matrices.is_quantised(name):
            if found == (rows, columns // 2):
                return self._bytes_of_nibbles()
            if method == "quark" and found in ((columns, rows // 8), (rows, columns // 8)):
                return self._quark()

        stored = (columns, rows) if transposed else (rows, columns)
        values = self._shards.read(name, (*self._stack, *stored), self._index)
        values = values.T if transposed else values
        if values.dtype in _PLAIN:
            return Matrix(values)
        if values.dtype not in EIGHT_BIT or method is None:
            cause = f"{name} is {values.dtype}, and config.json has no quantization_config for that"
            raise self._error(cause)
        return self._eight_bits(values, transposed)

    def _error(self, cause: str) -> FileError:
        return FileError(self._shards.folder, None, cause)

    def _find(self, *patterns: str) -> str | None:
        return self._matrices.find(patterns, self._name)

    def _shape(self, name: str) -> tuple[int, ...]:
        """Within the stack."""
        return self._shards.shape(name)[len(self._stack) :]

    def _tensor(self, name: str, shape: tuple[int, ...], *dtypes: torch.dtype) -> Tensor:
        tensor = self._shards.read(name, (*self._stack, *shape), self._index)
        if dtypes and tensor.dtype not in dtypes:
            allowed = " or ".join(map(str, dtypes))
            raise self._error(f"{name} is {tensor.dtype}, but must be {allowed}")
        return tensor.to(self._device)

    def _words(self, name: str | None, *shape: int) -> Any:
        return None if name is None else self._tensor(name, shape, torch.int32)

    def _finite(self, name: str, stored: Tensor) -> Tensor:
        if not stored.is_floating_point() and stored.dtype != torch.uint8:
            raise self._error(f"{name} is {stored.dtype}, not real numbers or UE8M0 exponents")
        numbers = as_numbers(stored)
        if not (finite := numbers.isfinite()).all():
            raise self._error(f"{name} holds {float(numbers[~finite][0])}, not a finite scale")
        return stored

    def _scales(self, shape: tuple[int, ...], *dtypes: torch.dtype) -> Tensor:
        return self._finite(self._scale, self._tensor(self._scale, shape, *dtypes))

    def _grouped_scales(self, *, by_column: bool = False) -> tuple[Tensor, int, int]:
        """[rows, groups] or `by_column` its transpose, the number of groups, and their size."""
        found, columns = self._shape(self._scale), self._columns
        groups = max(found[0 if by_column else -1], 1) if found else 1
        scales = self._scales((groups, self._rows) if by_column else (self._rows, groups), *_PLAIN)
        if groups == 1:
            return scales, 1, 0
        declared = self._scheme.group_sizes or [max(columns // groups, 1)]
        if sizes := [size for size in declared if -(-columns // size) == groups]:
            return scales, groups, min(sizes, key=lambda size: columns % size)
        raise self._error(
            f"{self._scale} has {groups} scales for {columns} columns, "
            f"but group_size is {' or '.join(map(str, declared))}"
        )

    def _refuse_reordering(self, group_size: int, *, declared: bool) -> None:
        name, columns = self._find("{name}_g_idx", "{stem}g_idx"), self._columns
        if name is not None:
            in_order = torch.arange(columns, device=self._device) // (group_size or columns)
            declared = not torch.equal(self._tensor(name, (columns,)).long(), in_order)
        if declared:
            raise self._error(
                f"{name or self._codes} has an activation order (desc_act, or actorder: group), "
                "but a group's columns must be neighbours"
            )

    def _four_bit_floats(self, codes: Tensor) -> Quantized:
        rows, columns = self._rows, self._columns
        name = self._find("{name}_global_scale", "{name}_scale_2")
        if name is None and self._shape(self._scale) == (rows, columns / _NV_GROUP):
            name = self._name + ("_scale_2" if self._codes == self._name else "_global_scale")
        if name is None:
            exponents = (*_E8M0, torch.float32) if self._scheme.has_fp4_experts else _E8M0
            scales = self._scales((rows, -(-columns // _MX_GROUP)), *exponents)
            if scales.dtype == torch.float32:
                scales, stored = scales.to(torch.float8_e8m0fnu), scales
                if not torch.equal(scales.float(), stored):
                    raise self._error(f"{self._scale} must hold powers of two, for MXFP4")
            return layouts.mxfp4(codes, scales)
        scales = self._scales((rows, -(-columns // _NV_GROUP)), torch.float8_e4m3fn)
        shape = found if (found := self._shape(name)) in ((1,), (2,)) else ()
        whole, divides = self._tensor(name, shape, *_PLAIN), name.endswith("_global_scale")
        if divides and not whole.all():
            raise self._error(f"{name} holds 0, by which no weight can be divided")
        return layouts.nvfp4(codes, scales, self._finite(name, whole), divides=divides)

    def _bytes_of_nibbles(self) -> Quantized:
        codes = self._tensor(self._codes, (self._rows, self._columns // 2), torch.uint8, torch.int8)
        if self._scheme.method != "w4afp8":
            return self._four_bit_floats(codes)
        scales, _, size = self._grouped_scales()
        return layouts.w4afp8(codes, scales, size)

    def _compressed_tensors(self) -> Quantized:
        rows, columns, found = self._rows, self._columns, self._shape(self._codes)
        name = self._find("{name}_shape")
        if name and (whole := self._tensor(name, (2,)).tolist()) != [rows, columns]:
            raise self._error(f"{name} holds {whole}, but config.json makes it {[rows, columns]}")
        if found == (rows, columns // 2):
            return self._four_bit_floats(self._tensor(self._codes, found, torch.uint8))
        bits = self._bits(found[::-1], f"[{rows}, {{}}]")
        scales, groups, size = self._grouped_scales()
        self._refuse_reordering(size, declared=False)
        zeros: str | None = f"{self._name}_zero_point"
        if bits == 8 and (self._scheme.has_zero_points or self._find("{name}_zero_point")):
            raise self._error(f"{self._codes} has 8 bits, which load only if they are symmetric")
        if not self._scheme.has_zero_points:
            zeros = self._find("{name}_zero_point")
        words = self._words(self._codes, *found), self._words(zeros, -(-rows // 8), groups)
        return layouts.pack_quantized(words[0], scales, words[1], size, bits)

    def _bits(self, words_and_rows: tuple[int, ...], shown: str) -> int:
        widths = {bits: self._columns * bits // 32 for bits in (4, 8)}
        for bits, words in widths.items():
            if words_and_rows == (words, self._rows):
                return bits
        raise self._error(
            f"{self._codes} is {list(self._shards.shape(self._codes))}, but config.json "
            f"makes it {shown.format(widths[4])} in 4 bits, or {shown.format(widths[8])} in 8"
        )

    def _gptq(self) -> Quantized:
        scheme, rows, found = self._scheme, self._rows, self._shape(self._codes)
        bits = self._bits(found, f"[{{}}, {rows}]")
        scales, groups, size = self._grouped_scales(by_column=True)
        self._refuse_reordering(size, declared=bool(scheme.settings.get("desc_act")))
        [name] = _spelled(("{stem}qzeros",), self._name)
        words = self._words(name, groups, rows * bits // 32)
        zeros, middle = layouts.gptq_zero_points(words, bits, v2=scheme.is_gptq_v2), 1 << bits - 1
        # Wrong zero points in a symmetric matrix are the mark of a mistaken checkpoint_format.
        if (bits == 8 or scheme.settings.get("sym")) and (zeros != middle).any():
            raise self._error(
                f"{name} makes a zero point of {int(zeros[zeros != middle][0])}, but "
                f"{'in 8 bits' if bits == 8 else 'with sym'} all must be {middle}; "
                f"it was read as checkpoint_format {'gptq_v2' if scheme.is_gptq_v2 else 'gptq'}"
            )
        return layouts.gptq(self._words(self._codes, *found), scales, zeros, size, bits)

    def _awq(self) -> Quantized:
        scales, groups, size = self._grouped_scales(by_column=True)
        words = self._words(self._codes, self._columns, self._rows // 8)
        [name] = _spelled(("{stem}qzeros",), self._name)
        needed = name in self._shards or self._scheme.settings.get("zero_point", True)
        zeros = self._words(name if needed else None, groups, self._rows // 8)
        return layouts.awq(words, scales, zeros, size)

    def _quark(self) -> Quantized:
        rows, columns, name = self._rows, self._columns, self._find("{name}_zero_point")
        if len(self._shape(self._scale)) == 1:
            scales, size = self._scales((rows,), *_PLAIN), 0
            words, zeros = (
                self._words(self._codes, rows, columns // 8),
                self._words(name, rows // 8),
            )
        else:
            scales, groups, size = self._grouped_scales(by_column=True)
            words = self._words(self._codes, columns, rows // 8)
            zeros = self._words(name, groups, rows // 8)
        signed, reordered = self._scheme.are_words_signed(), self._scheme.is_reordered
        return layouts.quark(words, scales, zeros, size, signed=signed, reordered=reordered)

    def _eight_bits(self, values: Tensor, transposed: bool) -> Piece:
        """The scale's shape tells what it covers: blocks, rows, a gate and an up, or the whole.
        Despite one of its names, it multiplies."""
        name, stack, (rows, columns) = self._scale, self._stack, values.shape
        if (found := self._shards.shape(name))[: len(stack)] != stack:
            raise self._error(f"{name} is {list(found)}, but there are {stack[0]} experts")
        stored = self._finite(name, self._shards.read(name, found, self._index))
        stored = stored.T if transposed and stored.dim() == 2 else stored
        scale, block, count = as_numbers(stored), self._scheme.block, stored.numel()

        def weight_only(kind: str, size: int, scales: Tensor) -> Quantized:
            return Quantized(Packing(kind, size), values.to(self._device), scales.to(self._device))

        kind = "fp8" if values.is_floating_point() else "int8"
        if kind == "fp8" and stored.dtype in _E8M0 and scale.shape == (rows, columns / _MX_GROUP):
            return weight_only("mxfp8", 0, stored.view(torch.uint8))
        if block and scale.shape == (-(-rows // block[0]), -(-columns // block[1])):
            return (
                weight_only(kind, block[1], scale)
                if block[0] == 1
                else Matrix(values, scale, block)
            )
        if (
            scale.shape in ((), (count,), (count, 1))
            and count in (1, 2, rows)
            and rows % count == 0
        ):
            scale = scale.reshape(-1, 1).repeat_interleave(rows // count, 0)
            return (
                weight_only(kind, 0, scale)
                if self._scheme.is_weight_only
                else Matrix(values, scale)
            )
        blocks = f", or each block of {block[0]} × {block[1]}" if block else ""
        raise self._error(
            f"{name} is {list(found)}, but must scale the whole of a matrix of {rows} × {columns}, "
            f"or each row{blocks}"
        )
