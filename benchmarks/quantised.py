"""Random weights of 4 or 8 bits for 16-bit activations, as a checkpoint holds them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tilemoe import ops

_E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


@dataclass(frozen=True)
class Format:
    name: str  # The ops' weight_format.
    group: int  # 0 is by channel.

    @property
    def bits(self) -> int:
        return int(self.name[-1])

    @property
    def scale_dtype(self) -> torch.dtype:
        if self.name.startswith("mx"):
            return torch.float8_e8m0fnu
        return torch.float8_e4m3fn if self.name == "nvfp4" else torch.bfloat16

    @property
    def bytes_per_weight(self) -> float:
        group_bytes = self.scale_dtype.itemsize + 0.5 * (self.name == "uint4")
        return self.bits / 8 + (group_bytes / self.group if self.group else 0)


# By a case's form. A case's name leaves out the group's size.
FORMATS = {
    "mxfp4": Format("mxfp4", 32),
    "nvfp4": Format("nvfp4", 16),
    "int4/32": Format("int4", 32),
    "int4/128": Format("int4", 128),
    "uint4/128": Format("uint4", 128),
    "int8a16": Format("int8", 0),
    "fp8a16": Format("fp8", 0),
    "mxfp8": Format("mxfp8", 32),
}


class Quantised:
    """They keep a row's size. The codes are drawn as they are, which is quick."""

    def __init__(self, shape: tuple[int, int, int], form: Format, seeded: torch.Generator) -> None:
        (experts, rows, depth), device = shape, seeded.device
        self.shape, self.format = shape, form

        def integers(limit: int, columns: int) -> Tensor:
            size = experts, rows, columns
            return torch.randint(limit, size, generator=seeded, dtype=torch.uint8, device=device)

        if form.bits == 4:
            self.values, spread = integers(256, depth // 2), 3 if "fp" in form.name else 5
        else:
            dtype = torch.int8 if form.name == "int8" else torch.float8_e4m3fn
            self.values, spread = torch.empty(shape, dtype=dtype, device=device), 32
            drawn = torch.empty(rows, depth, device=device)
            for matrix in self.values:
                matrix.copy_(drawn.normal_(0, spread, generator=seeded).clamp_(-127, 127))

        groups, unit = depth // (form.group or depth), depth**-0.5 / spread
        self.zero_points = integers(4, groups) + 6 if form.name == "uint4" else None
        self.global_scale: Tensor | None = None
        if form.name == "nvfp4":
            self.global_scale, unit = torch.full((experts,), unit / 256, device=device), 256
        drawn = torch.empty(experts, rows, groups, device=device)
        self.scales = drawn.uniform_(unit / 2, 3 * unit / 2, generator=seeded).to(form.scale_dtype)

    def real(self, expert: int) -> Tensor:
        codes = self.values[expert]
        if self.format.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], -1)
        if self.format.name.endswith("fp4"):
            codes = torch.tensor(_E2M1 + [-value for value in _E2M1]).to(codes.device)[codes.int()]
        scales = self.scales[expert].float()[..., None]
        by_group = codes.float().view(*scales.shape[:2], -1)
        if self.format.name.endswith("int4"):
            by_group -= 8 if self.zero_points is None else self.zero_points[expert, ..., None]
        if self.global_scale is not None:
            scales *= self.global_scale[expert]
        return (by_group * scales).flatten(1)

    def packed(self) -> Tensor:
        scales, row_scale = self.scales, self.global_scale
        packed: Tensor = ops.pack_weights(
            self.values,
            scales.view(torch.uint8) if self.format.name.startswith("mx") else scales,
            self.zero_points,
            None if row_scale is None else row_scale[:, None].expand(self.shape[:2]),
            weight_format=self.format.name,
            group_size=self.format.group,
        )
        return packed
