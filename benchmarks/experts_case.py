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

# A form: forward and backward in bfloat16. Its result is y, and the gradients of x, the routes'
# weights, w1 and w2. That of w1 may have any shape in which the gates precede the ups.
TRAIN = "train"

Inputs = tuple[Tensor, ...]  # x, ids and the routes' weights; in training also y's gradient.
Result = Tensor | Sequence[Tensor]
Function = Callable[..., Result]  # Of Inputs.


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
    form: str  # "bf16", "fp8", "int8", TRAIN, or one of quantised.FORMATS.
    routes: Routing
    portable: bool = False  # Whether to time the best portable key, and not tiling's choice.

    @property
    def passes(self) -> int:
        """How often each weight is multiplied, and is read or has its gradient written."""
        return 3 if self.form == TRAIN else 1

    @property
    def flops(self) -> int:
        return 2 * self.passes * int((self.routes.topk_ids >= 0).sum()) * self.model.expert_elements

    @property
    def expert_bytes(self) -> int:
        if self.form in FORMATS:
            return int(self.model.expert_elements * FORMATS[self.form].bytes_per_weight)
        return self.model.expert_elements * (2 if self.form in ("bf16", TRAIN) else 1)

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
        batches, *gradients = (
            torch.randn(shape, generator=seeded, dtype=torch.bfloat16, device=device)
            for _ in range(2 if self.form == TRAIN else 1)
        )
        shifts = range(0, calls * max(count // calls, 1), max(count // calls, 1))
        shifted = (torch.where(ids >= 0, (ids + shift) % count, ids) for shift in shifts)
        return list(zip(batches, shifted, [weights] * calls, *gradients, strict=True))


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
    """Some exact rows of each tensor of a result, on the CPU."""

    samples: Sequence[tuple[slice, Tensor]]  # Where they lie among all rows, and their values.
    tolerance: float  # Of each row's norm, or for a gradient of the whole sample's.

    def matches(self, result: Result) -> bool:
        tensors = [result] if isinstance(result, Tensor) else result
        dims = [1, *[None] * (len(self.samples) - 1)]
        for tensor, (place, rows), dim in zip(tensors, self.samples, dims, strict=True):
            errors = (tensor.detach().flatten(0, -2)[place].cpu() - rows).norm(dim=dim)
            if not (errors <= self.tolerance * rows.norm(dim=dim)).all():
                return False
        return True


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
        x, ids, weights, *grad_y = (tensor[checked] for tensor in inputs)
        x, weights = (tensor.double().requires_grad_(bool(grad_y)) for tensor in (x, weights))
        y = torch.zeros_like(x)
        for expert in ids[ids >= 0].unique().tolist():
            tokens, choices = torch.where(ids == expert)
            rows = self._rows(x[tokens], *self._matrices(expert))
            y.index_add_(0, tokens, rows * weights[tokens, choices, None])
        samples = [(checked, y.detach())]
        if grad_y:
            gradients = torch.autograd.grad(y, (x, weights), grad_y[0].double())
            samples += [(checked, gradient) for gradient in gradients]
            samples += self._weight_gradients(*inputs)
        tolerance = 0.01 if self._dtype.itemsize == 2 else 0.08
        return Expected([(place, rows.cpu()) for place, rows in samples], tolerance)

    def _matrices(self, expert: int) -> list[Tensor]:
        return [matrices.real(expert).double() for matrices in (self.first, self.second)]

    def _rows(self, x: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
        z = x @ w1.T
        gate, up = z.chunk(2, 1)
        return (silu(gate) * up if self.model.gated else z.relu().square()) @ w2.T

    def _weight_gradients(
        self, x: Tensor, ids: Tensor, weights: Tensor, grad_y: Tensor
    ) -> list[tuple[slice, Tensor]]:
        """Some rows of those of the last expert in use."""
        expert, step = int(ids.max()), 37
        tokens, choices = torch.where(ids == expert)
        w1, w2 = matrices = [matrix.requires_grad_() for matrix in self._matrices(expert)]
        rows = self._rows(x[tokens].double(), w1, w2) * weights[tokens, choices, None]
        return [
            (slice(expert * len(gradient), (expert + 1) * len(gradient), step), gradient[::step])
            for gradient in torch.autograd.grad(rows, matrices, grad_y[tokens].double())
        ]
