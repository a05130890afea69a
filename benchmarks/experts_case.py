"""A case of the experts: its weights, inputs and exact result.

All are drawn from fixed seeds, so that every process makes the same ones.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import silu

from tilemoe import devices
from tilemoe.routing import Routing

from .quantised import FORMATS, Quantised

_BLOCK = 128
_ROTATION_BYTES = 400 << 20  # Between two uses of a weight, several times any L2 goes by.
_CHECKED_TOKENS = 64

Inputs = tuple[Tensor, Tensor, Tensor]  # x, ids and the routes' weights.
Function = Callable[[Tensor, Tensor, Tensor], Tensor]  # Of Inputs.


@dataclass(frozen=True)
class Model:
    experts: int
    topk: int
    hidden: int
    intermediate: int
    gated: bool = True  # SwiGLU, or else relu².

    @property
    def first_rows(self) -> int:
        return (2 if self.gated else 1) * self.intermediate

    @property
    def expert_elements(self) -> int:
        return (self.first_rows + self.intermediate) * self.hidden


@dataclass(frozen=True)
class Case:
    name: str
    model: Model
    form: str  # "bf16", "fp8", "int8", or one of quantised.FORMATS.
    routes: Routing
    portable: bool = False  # Whether to time the best portable key, and not tiling's choice.

    @property
    def flops(self) -> int:
        return 2 * int((self.routes.topk_ids >= 0).sum()) * self.model.expert_elements

    @property
    def expert_bytes(self) -> int:
        if self.form in FORMATS:
            return int(self.model.expert_elements * FORMATS[self.form].bytes_per_weight)
        return self.model.expert_elements * (2 if self.form == "bf16" else 1)

    @property
    def weight_bytes(self) -> int:
        """Of the experts in use."""
        ids = self.routes.topk_ids
        return len(ids[ids >= 0].unique()) * self.expert_bytes

    def inputs(self, device: torch.device) -> list[Inputs]:
        """For the calls of one graph. Each shifts the ids, to read other experts than the last."""
        calls = min(max(-(-_ROTATION_BYTES // self.weight_bytes), 4), 16)
        calls = 1 if device.type == "cpu" else calls
        ids = self.routes.topk_ids.to(device).contiguous()
        weights = self.routes.topk_weights.to(device).contiguous()
        shape, count = (calls, len(ids), self.model.hidden), self.model.experts
        seeded = torch.Generator(device).manual_seed(1)
        batches = torch.randn(shape, generator=seeded, dtype=torch.bfloat16, device=device)
        return [
            (x, torch.where(ids >= 0, (ids + i * max(count // calls, 1)) % count, ids), weights)
            for i, x in enumerate(batches)
        ]


def on_each(function: Function, inputs: Sequence[Inputs]) -> Callable[[], object]:
    return lambda: [function(*given) for given in inputs]


def dtype_of(form: str, device: torch.device) -> torch.dtype:
    """In which the products run."""
    return {"fp8": devices.native_fp8(device), "int8": torch.int8}.get(form, torch.bfloat16)


class Matrices:
    """Random weights that keep a row's size. fp8 has block scales, and int8 one for each row."""

    def __init__(
        self, shape: tuple[int, int, int], dtype: torch.dtype, seeded: torch.Generator
    ) -> None:
        (experts, rows, depth), device = shape, seeded.device
        self.shape = shape
        self.values = torch.empty(shape, dtype=dtype, device=device)
        self.scales: Tensor | None = None
        spread = depth**-0.5
        if dtype.itemsize == 1:
            blocks = (rows, 1) if dtype == torch.int8 else (rows // _BLOCK, depth // _BLOCK)
            uniform = torch.rand(experts, *blocks, generator=seeded, device=device)
            self.scales, spread = (0.5 + uniform) * spread / 32, 32
        drawn = torch.empty(rows, depth, device=device)
        for matrix in self.values:
            matrix.copy_(drawn.normal_(0, spread, generator=seeded).clamp_(-127, 127))

    def real(self, expert: int) -> Tensor:
        matrix = self.values[expert].float()
        if self.scales is None:
            return matrix
        scales = self.scales[expert]
        blocks = matrix.view(len(scales), -1, scales.shape[1], matrix.shape[1] // scales.shape[1])
        return (blocks * scales[:, None, :, None]).view_as(matrix)


@dataclass(frozen=True)
class Expected:
    """The exact rows of some tokens, on the CPU."""

    tokens: slice
    rows: Tensor
    tolerance: float  # Of each row's norm.

    def matches(self, y: Tensor) -> bool:
        errors = (y[self.tokens].cpu() - self.rows).norm(dim=1)
        return bool((errors <= self.tolerance * self.rows.norm(dim=1)).all())


class Experts:
    def __init__(self, model: Model, form: str, device: torch.device) -> None:
        self.model, self.form = model, form
        self._dtype, seeded = dtype_of(form, device), torch.Generator(device).manual_seed(0)

        def drawn(rows: int, depth: int) -> Matrices | Quantised:
            if form in FORMATS:
                return Quantised((model.experts, rows, depth), FORMATS[form], seeded)
            return Matrices((model.experts, rows, depth), self._dtype, seeded)

        self.first = drawn(model.first_rows, model.hidden)
        self.second = drawn(model.hidden, model.intermediate)

    def expected(self, inputs: Inputs) -> Expected:
        checked = slice(None, None, max(len(inputs[0]) // _CHECKED_TOKENS, 1))
        x, ids, weights = (tensor[checked] for tensor in inputs)
        y = torch.zeros_like(x, dtype=torch.float64)
        for expert in ids[ids >= 0].unique().tolist():
            tokens, choices = torch.where(ids == expert)
            z = x[tokens].double() @ self.first.real(expert).double().T
            gate, up = z.chunk(2, 1)
            h = silu(gate) * up if self.model.gated else z.relu().square()
            rows = h @ self.second.real(expert).double().T
            y.index_add_(0, tokens, rows * weights[tokens, choices, None])
        return Expected(checked, y.cpu(), 0.01 if self._dtype.itemsize == 2 else 0.08)
