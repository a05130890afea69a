"""A quantised matrix as `pack_weights` takes it, whatever layout it came in."""

import math
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilemoe import ops
from tilemoe._arguments import require_tensor
from tilemoe.errors import InvalidArgumentError

PANEL_ROWS = 32  # The fewest that can be packed.
ZERO_POINT = 8  # Of int4.
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_OWN_GROUPS = {"mxfp4": 32, "nvfp4": 16, "mxfp8": 32}


class Packing(NamedTuple):
    """The two attributes by which ops know packed weights."""

    weight_format: str = "plain"
    group_size: int = 0

    def __str__(self) -> str:
        if self.weight_format == "plain" or self.weight_format in _OWN_GROUPS:
            return self.weight_format
        scales = f"in groups of {self.group_size}" if self.group_size else "by channel"
        return f"{self.weight_format} {scales}"

    @property
    def options(self) -> dict[str, Any]:
        return {"weight_format": self.weight_format, "group_size": self.group_size}

    @property
    def bits(self) -> int:
        return 4 if self.weight_format.endswith("4") else 8

    def group(self, columns: int) -> int:
        """How many of a row's `columns` share a scale."""
        return _OWN_GROUPS.get(self.weight_format) or self.group_size or columns

    def shared_with(self, other: "Packing") -> "Packing | None":
        """One that holds the weights of both exactly, if there is any."""
        formats = {self.weight_format, other.weight_format}
        if len(formats) > 1 and formats != {"int4", "uint4"}:
            return None
        return Packing(max(formats), math.gcd(self.group_size, other.group_size))


PLAIN = Packing()


def check_packing(call: str, packing: Packing) -> None:
    if not isinstance(packing, Packing) or not isinstance(packing.group_size, Integral):
        raise InvalidArgumentError(
            f"{call}: packing is {packing!r}, but must be a Packing of a name and an integer"
        )


def as_bytes(stored: Tensor) -> Tensor:
    """With a further dimension, since one of size 1 may have any stride, which `view` refuses."""
    return stored.contiguous()[..., None].view(torch.uint8).flatten(-2)


def nibbles(stored: Tensor) -> Tensor:
    """One uint8 for each four bits of the last dimension, from the lowest."""
    raw = as_bytes(stored)
    return torch.stack([raw & 15, raw >> 4], -1).flatten(-2)


def paired(codes: Tensor) -> Tensor:
    """The inverse of `nibbles`."""
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous()


def as_numbers(scales: Tensor) -> Tensor:
    """In float32. Those in uint8 are E8M0 exponents."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def spread(groups: Tensor, size: int, columns: int) -> Tensor:
    """Each group's value for each of its columns. The last group may be short."""
    return groups.repeat_interleave(size, -1)[..., :columns]


class Quantized(NamedTuple):
    """A weight is (code - zero point) × scale × row_scale. A stack has one more dimension."""

    packing: Packing
    codes: Tensor  # [rows, columns], or in 4 bits uint8 [rows, columns / 2], low nibble first.
    scales: Tensor  # [rows, groups]
    zero_points: Tensor | None = None  # For uint4: uint8 [rows, groups].
    row_scale: Tensor | None = None  # float32 [rows]

    @property
    def columns(self) -> int:
        return self.codes.shape[-1] * 8 // self.packing.bits

    def _each(self, change: Any) -> "Quantized":
        tensors: Any = (None if tensor is None else change(tensor) for tensor in self[1:])
        return Quantized(self.packing, *tensors)

    def _check_groups(self) -> None:
        """`pack_weights` would, but it refuses some sizes that can be widened."""
        check_packing("widened", self.packing)
        shape = [*self.codes.shape[:-1], -(-self.columns // self.packing.group(self.columns))]
        for name, tensor in ("scales", self.scales), ("zero_points", self.zero_points):
            if tensor is not None and list(tensor.shape) != shape:
                raise InvalidArgumentError(
                    f"widened: {name} is {list(tensor.shape)}, "
                    f"but {self.columns} columns of {self.packing} need {shape}"
                )

    def widened(self, dtype: torch.dtype = torch.float32) -> Tensor:
        self._check_groups()
        kind, columns = self.packing.weight_format, self.columns
        group, work = self.packing.group(columns), torch.promote_types(dtype, torch.float32)
        if kind.endswith("fp4"):
            table = self.codes.new_tensor([*_E2M1, *(-size for size in _E2M1)], dtype=work)
            values = table[nibbles(self.codes).int()]
        elif kind.endswith("int4"):
            zeros = self.zero_points
            values = nibbles(self.codes).to(work)
            values -= ZERO_POINT if zeros is None else spread(zeros, group, columns)
        else:
            values = self.codes.to(work, copy=True)
        scales = as_numbers(self.scales).to(work)
        if self.row_scale is not None:
            scales = scales * self.row_scale[..., None]
        return values.mul_(spread(scales, group, columns)).to(dtype)

    def deinterleaved(self) -> "Quantized":
        """A matrix's even rows, and then its odd ones."""
        return self._each(lambda tensor: torch.cat([tensor[::2], tensor[1::2]]))

    def simplified(self) -> "Quantized":
        """int4, if it is uint4 with no other zero point than int4's. This waits for the device."""
        if self.zero_points is None or (self.zero_points != ZERO_POINT).any():
            return self
        return self._replace(packing=Packing("int4", self.packing.group_size), zero_points=None)

    def converted(self, packing: Packing) -> "Quantized":
        """The same weights, in a packing that `shared_with` gave."""
        if packing == self.packing:
            return self
        scales, zeros, columns = self.scales, self.zero_points, self.columns
        if zeros is None and packing.weight_format == "uint4":
            zeros = torch.full_like(scales, ZERO_POINT, dtype=torch.uint8)
        starts = torch.arange(0, columns, packing.group(columns), device=scales.device)
        old = starts // self.packing.group(columns)
        zeros = None if zeros is None else zeros[..., old]
        return Quantized(packing, self.codes, scales[..., old], zeros, self.row_scale)

    def packed(self, out: Tensor | None = None) -> Tensor:
        if self.codes.dim() == 2:
            stack = self._each(lambda tensor: tensor[None])
            return stack.packed(None if out is None else out[None])[0]
        tensors = self._each(Tensor.contiguous)[1:]
        packed: Tensor = ops.pack_weights(*tensors, **self.packing.options, out=out)
        return packed

    @staticmethod
    def unpacked(packed: Tensor, packing: Packing) -> "Quantized":
        require_tensor("unpacked", "packed", packed)
        check_packing("unpacked", packing)
        if packed.dim() == 2:
            return Quantized.unpacked(packed[None], packing)._each(lambda tensor: tensor[0])
        return Quantized(packing, *ops.unpack_weights(packed, **packing.options))
