"""The format in which a layer holds experts: as they were stored, if the kernels take that."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from tilemoe import devices
from tilemoe.errors import InvalidArgumentError
from tilemoe.layer.weights import BLOCK_SIDES, SCALE_BLOCK, Experts, dequantized
from tilemoe.quantization import PLAIN, Packing, Quantized, empty_stack

EIGHT_BIT = (torch.float8_e4m3fn, torch.int8)


class Matrix(NamedTuple):
    """In 16 bits or more; or in 8, for tokens in 8."""

    values: torch.Tensor
    scale: torch.Tensor | None = None  # float32: for each `block`, or with none, for each row.
    block: tuple[int, int] | None = None

    def widened(self) -> torch.Tensor:
        if self.scale is None:
            return self.values
        return dequantized(self.values, self.scale, self.block or (1, self.values.shape[1]))

    def deinterleaved(self) -> "Matrix":
        """The even rows, and then the odd ones."""
        order = torch.arange(len(self.values), device="cpu").view(-1, 2).T.flatten()
        if self.scale is None or self.block is not None:
            return Matrix(self.widened()[order])
        return Matrix(self.values[order], self.scale[order])


Piece = Matrix | Quantized
Expert = tuple[list[Piece], list[Piece]]  # The rows of w1 and of w2, each in equal pieces.
_Shape = tuple[int, int, int]  # Parts, the rows of each, and columns.


class _Scaled(NamedTuple):
    dtype: torch.dtype
    block: tuple[int, int] | None


_Form = Packing | _Scaled | None  # None is the dtype of the tokens.


def _form_of(piece: Piece) -> _Form:
    if isinstance(piece, Quantized):
        return piece.packing
    sides = BLOCK_SIDES if piece.values.is_floating_point() else (SCALE_BLOCK,)
    taken = piece.scale is not None and all(side in sides for side in piece.block or ())
    return _Scaled(piece.values.dtype, piece.block) if taken else None


def _shared(one: _Form, other: _Form) -> _Form:
    if isinstance(one, Packing) and isinstance(other, Packing):
        return one.shared_with(other)
    return one if one == other else None


class _Stack:
    """Of w1 or of w2. A gate and an up each have blocks of their own."""

    def __init__(
        self, form: _Form, count: int, shape: _Shape, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._form, self.scale, (parts, rows, columns) = form, None, shape
        sizes = count, parts * rows, columns
        if isinstance(form, Packing):
            self.values = empty_stack(*sizes, form, device)
            return
        self.values = torch.empty(sizes, dtype=form.dtype if form else dtype, device=device)
        if form is not None:
            high, wide = form.block or (1, columns)
            grid = parts * -(-rows // high), -(-columns // wide)
            self.scale = self.values.new_empty(count, *grid, dtype=torch.float32)

    def put(self, place: int, pieces: list[Piece]) -> None:
        if self.values.is_meta:
            return
        scales = []
        for rows, piece in zip(self.values[place].chunk(len(pieces)), pieces, strict=True):
            match self._form, piece:
                case Packing() as packing, Quantized() as matrix:
                    matrix.converted(packing).packed(out=rows)
                case _Scaled(), Matrix(values, torch.Tensor() as scale):
                    rows.copy_(values)
                    scales.append(scale)
                case _:
                    rows.copy_(piece.widened())
        if self.scale is not None:
            self.scale[place] = torch.cat(scales)

    def finished(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        values, scale = self.values, self.scale
        if scale is None or not values.is_floating_point():
            return values, scale
        on_amd = devices.native_fp8(values.device) == torch.float8_e4m3fnuz
        return to_fnuz(values, scale) if on_amd else (values, scale)


def stacked(
    read: Callable[[int], Expert],
    numbers: Sequence[int],
    sample: int | None,
    shapes: tuple[_Shape, _Shape],
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Experts, Packing]:
    """Experts are read and copied one by one. They take the format of the `sample`, or with none
    the `dtype`. One that does not fit starts it again, in a format that holds both."""
    packings: set[Packing] = set()
    why = "not all of their matrices have that format"

    def holding(expert: Expert, *forms: _Form) -> _Form:
        own = [_form_of(piece) for piece in expert[0] + expert[1]]
        packings.update(form for form in own if isinstance(form, Packing))
        return functools.reduce(_shared, [*forms, *own])

    if sample is None and numbers:
        read(numbers[0])  # Wrong sizes are refused before they are allocated.
    form = None if sample is None else holding(read(sample))
    while True:
        try:
            stacks = [_Stack(form, len(numbers), shape, dtype, device) for shape in shapes]
        except InvalidArgumentError as error:  # pack_weights does not take their sizes.
            form, why = None, str(error)
            continue
        for place, number in enumerate(numbers):
            expert = read(number)
            if (wider := holding(expert, form)) != form:
                form, stacks = wider, []
                break
            stacks[0].put(place, expert[0])
            stacks[1].put(place, expert[1])
        else:
            break

    if packings and form is None:
        stored = " and ".join(sorted(map(str, packings)))
        warnings.warn(f"layer: experts in {stored} are held in {dtype}: {why}", stacklevel=1)
    (w1, w1_scale), (w2, w2_scale) = (stack.finished() for stack in stacks)
    return Experts(w1, w2, w1_scale, w2_scale), form if isinstance(form, Packing) else PLAIN


def to_fnuz(values: torch.Tensor, scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The same bytes mean half as much in e4m3fnuz, but for -0, which would be its NaN."""
    raw = values.view(torch.uint8)
    return raw.masked_fill_(raw == 0x80, 0).view(torch.float8_e4m3fnuz), 2 * scale
