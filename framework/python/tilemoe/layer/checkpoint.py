"""One layer's weights, from a Hugging Face checkpoint."""

import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch

from tilemoe import devices
from tilemoe._files import FileError
from tilemoe.layer.config import LayerConfig
from tilemoe.layer.families import ModelConfig
from tilemoe.layer.shards import Shards
from tilemoe.layer.weights import SCALE_BLOCK, Experts, Weights, check_dtype, dequantized

# The families differ in names, and transformers may have renamed and stacked what it saved.
_BLOCKS = ("mlp", "block_sparse_moe")
_ROUTERS = ("gate.weight", "router.layer.weight", "router.weight")
_PROJECTIONS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_STACKS = (
    ("experts.gate_up_proj", "experts.down_proj"),
    ("input_linear.weight", "output_linear.weight"),
)
_PLAIN = (torch.bfloat16, torch.float16, torch.float32)
_SCALE = "_scale_inv"  # After a matrix's name. Despite that name, it multiplies the matrix.


class _Matrix(NamedTuple):
    values: torch.Tensor
    scale: torch.Tensor | None


_Expert = tuple[list[_Matrix], list[_Matrix]]  # The rows of w1 and of w2, each in pieces.


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._model = ModelConfig(folder)
        self.config: LayerConfig = self._model.layer()
        self._block = self._model.scale_block()
        self._shards = Shards(folder)

    @property
    def dtype(self) -> torch.dtype:
        """For the tokens: bfloat16, unless the model is in float16."""
        declared = self._model.get(str, "dtype", "torch_dtype", default="")
        return torch.float16 if declared == "float16" else torch.bfloat16

    def first_sparse_layer(self) -> int:
        layers = range(self._model.setting(int, "num_hidden_layers"))
        return next((layer for layer in layers if self._router(layer)), 0)

    def read(self, layer: int, experts: range, dtype: torch.dtype, device: torch.device) -> Weights:
        config = self.config
        check_dtype(dtype)
        block, router = self._router(layer) or self._refuse_layer(layer)

        def matrix(name: str, rows: int) -> torch.Tensor:
            stored = self._matrix(f"{block}.{name}", (rows, config.hidden))
            return self._widened(stored).to(device, dtype, copy=True)

        routed = list(map(self._expert_reader(block), experts))
        weights = Weights(
            router=matrix(router, config.num_experts),
            experts=self._stack(routed, config.intermediate, dtype, device),
            shared_gate=matrix("shared_expert_gate.weight", 1) if config.shared_gate else None,
        )
        if config.correction_bias:
            name = f"{block}.gate.e_score_correction_bias"
            bias = self._shards.read(name, (config.num_experts,))
            if not bias.is_floating_point() or bias.float().isnan().any():
                raise self._error(f"{name} is {bias.dtype}, and must hold real numbers, no NaN")
            weights = weights._replace(correction_bias=bias.to(device, torch.float32, copy=True))
        if width := config.shared_intermediate:
            name = f"{block}.shared_expert{'' if config.shared_gate else 's'}"
            shared = self._expert(name, _PROJECTIONS[0], width)
            weights = weights._replace(shared=self._stack([shared], width, dtype, device))
        self._refuse_unused(block, experts)
        return weights

    def _error(self, cause: str) -> FileError:
        return FileError(self._shards.folder, None, cause)

    def _refuse_unused(self, block: str, held: range) -> None:
        """A tensor that was not read must be another rank's, or have no effect."""
        needless = self._of_other_ranks(block, held)
        if not self.config.shared_intermediate:
            needless.add(f"{block}.shared_expert_gate.weight")
        for name in self._shards.unread(f"{block}."):
            if name not in needless and not self._shards.is_empty(name):
                raise self._error(f"has {name}, but the layer in config.json has no use for it")

    def _of_other_ranks(self, block: str, held: range) -> set[str]:
        if stacks := self._stacks(block):
            matrices = [] if held else list(stacks)
        else:
            others = (expert for expert in range(self.config.num_experts) if expert not in held)
            pairs = itertools.product(others, _projections(block))
            matrices = [f"{block}.experts.{expert}.{name}.weight" for expert, name in pairs]
        return {*matrices, *(name + _SCALE for name in matrices if self._block)}

    def _blocks(self, layer: int) -> Iterator[str]:
        for root, block in itertools.product(("model.", ""), _BLOCKS):
            yield f"{root}layers.{layer}.{block}"

    def _router(self, layer: int) -> tuple[str, str] | None:
        names = itertools.product(self._blocks(layer), _ROUTERS)
        return next((name for name in names if ".".join(name) in self._shards), None)

    def _refuse_layer(self, layer: int) -> NoReturn:
        layers = self._model.setting(int, "num_hidden_layers")
        if not 0 <= layer < layers:
            raise self._model.error(f"there is no layer {layer}, only 0 to {layers - 1}")
        block = next((b for b in self._blocks(layer) if self._shards.has_any(f"{b}.")), None)
        if f"{block}.gate_proj.weight" in self._shards:
            cause = f"layer {layer} is dense; the first with experts is {self.first_sparse_layer()}"
        else:
            router = _ROUTERS[f"{block}.{_STACKS[1][0]}" in self._shards]
            cause = f"has no tensor {block or next(self._blocks(layer))}.{router}"
        raise self._error(cause)

    def _stacks(self, block: str) -> tuple[str, ...]:
        """The names of all experts' w1 and w2, unless each expert is stored by itself."""
        pairs = (tuple(f"{block}.{name}" for name in pair) for pair in _STACKS)
        return next((pair for pair in pairs if any(name in self._shards for name in pair)), ())

    def _expert_reader(self, block: str) -> Callable[[int], _Expert]:
        config, width = self.config, self.config.intermediate
        if stacks := self._stacks(block):
            shapes = {
                stacks[0]: (config.num_experts, 2 * width, config.hidden),
                stacks[1]: (config.num_experts, config.hidden, width),
            }
            return functools.partial(self._stacked_expert, shapes)
        return lambda expert: self._expert(f"{block}.experts.{expert}", _projections(block), width)

    def _stacked_expert(self, shapes: dict[str, tuple[int, int, int]], expert: int) -> _Expert:
        w1, w2 = (self._matrix(name, shape, expert) for name, shape in shapes.items())
        return [w1], [w2]

    def _expert(self, prefix: str, names: tuple[str, str, str], width: int) -> _Expert:
        gate, up, down = (f"{prefix}.{name}.weight" for name in names)
        shape = (width, self.config.hidden)
        w1 = [self._matrix(gate, shape), self._matrix(up, shape)]
        return w1, [self._matrix(down, shape[::-1])]

    def _matrix(self, name: str, shape: tuple[int, ...], index: int | None = None) -> _Matrix:
        values = self._shards.read(name, shape, index)
        if values.dtype in _PLAIN:
            return _Matrix(values, None)
        if values.dtype != torch.float8_e4m3fn or self._block is None:
            cause = f"{name} is {values.dtype}, and config.json has no quantization_config for that"
            raise self._error(cause)
        blocks = (-(-size // step) for size, step in zip(shape[-2:], self._block, strict=True))
        return _Matrix(values, self._scale(name + _SCALE, (*shape[:-2], *blocks), index))

    def _scale(self, name: str, shape: tuple[int, ...], index: int | None) -> torch.Tensor:
        stored = self._shards.read(name, shape, index)
        if stored.dtype == torch.uint8:  # UE8M0 exponents, as transformers takes them.
            stored = stored.view(torch.float8_e8m0fnu)
        if not stored.is_floating_point():
            raise self._error(f"{name} is {stored.dtype}, not real numbers or UE8M0 exponents")
        scale = stored.float()
        if len(bad := scale[~scale.isfinite()]):
            raise self._error(f"{name} holds {float(bad[0])}, not a finite scale")
        return scale

    def _stack(
        self, experts: list[_Expert], width: int, dtype: torch.dtype, device: torch.device
    ) -> Experts:
        """fp8 stays fp8 if all of it is, in blocks that the kernels take."""
        fits = self._block == (SCALE_BLOCK, SCALE_BLOCK) and width % SCALE_BLOCK == 0
        if fits and all(piece.scale is not None for w1, w2 in experts for piece in w1 + w2):
            dtype = torch.float8_e4m3fn
        hidden = self.config.hidden
        w1, w1_scale = self._join([e[0] for e in experts], (2 * width, hidden), dtype, device)
        w2, w2_scale = self._join([e[1] for e in experts], (hidden, width), dtype, device)
        return Experts(w1, w2, w1_scale, w2_scale)

    def _join(
        self,
        matrices: list[list[_Matrix]],
        shape: tuple[int, int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Copies piece by piece, so that the host holds no more than the mapped files."""
        narrow = dtype.itemsize == 1
        values = torch.empty(len(matrices), *shape, dtype=dtype, device=device)
        for matrix, pieces in zip(values, matrices, strict=True):
            for rows, piece in zip(matrix.chunk(len(pieces)), pieces, strict=True):
                rows.copy_(piece.values if narrow else self._widened(piece))
        if not narrow:
            return values, None

        grid = (-(-size // SCALE_BLOCK) for size in shape)
        scale = values.new_empty(len(matrices), *grid, dtype=torch.float32)
        for blocks, pieces in zip(scale, matrices, strict=True):
            blocks.copy_(torch.cat([piece.scale for piece in pieces if piece.scale is not None]))
        on_amd = devices.native_fp8(device) == torch.float8_e4m3fnuz
        return to_fnuz(values, scale) if on_amd else (values, scale)

    def _widened(self, matrix: _Matrix) -> torch.Tensor:
        if matrix.scale is None or self._block is None:
            return matrix.values
        return dequantized(matrix.values, matrix.scale, self._block)


def _projections(block: str) -> tuple[str, str, str]:
    return _PROJECTIONS[block.endswith(_BLOCKS[1])]


def to_fnuz(values: torch.Tensor, scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The same bytes mean half as much in e4m3fnuz, but for -0, which would be its NaN."""
    raw = values.view(torch.uint8)
    return raw.masked_fill_(raw == 0x80, 0).view(torch.float8_e4m3fnuz), 2 * scale
