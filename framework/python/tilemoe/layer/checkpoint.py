"""One layer's weights, from a Hugging Face checkpoint."""

import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch

from tilemoe._files import FileError
from tilemoe.layer.config import LayerConfig
from tilemoe.layer.families import ModelConfig
from tilemoe.layer.family import Family, Layout
from tilemoe.layer.formats import Expert, Matrix, Piece, stacked, to_fnuz
from tilemoe.layer.matrices import Matrices
from tilemoe.layer.scheme import Scheme
from tilemoe.layer.shards import Shards
from tilemoe.layer.sources import Folder, as_source
from tilemoe.layer.weights import Experts, Extras, Weights, check_dtype, extra_shapes
from tilemoe.quantization import Packing

__all__ = ["Checkpoint", "to_fnuz"]

# A language model's layers, and not those of a vision tower or a draft head.
LAYER_PREFIX = re.compile(
    r"(?:(?:thinker|model|language_model|text_model|llm|backbone)\.)*layers\.(\d{1,9})\."
)
_OF_THE_BLOCK = re.compile(r"mlp|moe|expert|rout|ffn")


class _Place(NamedTuple):
    """Prefixes of tensors' names."""

    layer: str
    block: str

    def name(self, spelling: str) -> str:
        return self.layer + spelling[1:] if spelling.startswith("/") else self.block + spelling


class Checkpoint:
    def __init__(self, folder: Path | Folder, family: Family | None = None) -> None:
        source = as_source(folder)
        self._model = ModelConfig(source, family)
        self.config: LayerConfig = self._model.layer()  # Of layer 0. Sizes are the same in all.
        self.names = self._model.family.names
        self._shards = Shards(source)
        self._matrices = Matrices(Scheme(self._model, source), self._shards)
        self._layers: dict[int, set[str]] = {}
        for match in filter(None, map(LAYER_PREFIX.match, self._shards)):
            self._layers.setdefault(int(match[1]), set()).add(match[0])

    @property
    def dtype(self) -> torch.dtype:
        """For the tokens: bfloat16, unless the model is in float16."""
        declared = self._model.anywhere("dtype") or self._model.anywhere("torch_dtype")
        return torch.float16 if declared == "float16" else torch.bfloat16

    def first_sparse_layer(self) -> int:
        return next((layer for layer in sorted(self._layers) if self._place(layer)), 0)

    def config_of(self, layer: int) -> LayerConfig:
        return self._model.layer(layer) if self._place(layer) else self._refuse_layer(layer)

    def read(self, layer: int, experts: range, dtype: torch.dtype, device: torch.device) -> Weights:
        """In the first release's dtypes, which `MoELayer(self.config, weights)` takes."""
        weights = self.read_all(layer, experts, dtype, device, as_released=True)[1]
        return weights._replace(router=weights.router.to(dtype))

    def was_widened(self, width: int) -> bool:
        return self._matrices.scheme.was_widened(width)

    def read_all(
        self,
        layer: int,
        experts: range,
        dtype: torch.dtype,
        device: torch.device,
        *,
        as_released: bool = False,
    ) -> tuple[LayerConfig, Weights, Extras]:
        """The config is `config_of`'s, with the formats that the weights turned out to have."""
        check_dtype(dtype)
        place = self._place(layer) or self._refuse_layer(layer)
        block = _Block(self._matrices, self._model, layer, place, dtype, device, as_released)
        loaded = block.read(experts)
        block.refuse_unused(experts)
        return loaded

    def _places(self, layer: int) -> list[_Place]:
        pairs = itertools.product(sorted(self._layers.get(layer, ())), self.names.blocks)
        return [_Place(root, f"{root}{block}." if block else root) for root, block in pairs]

    def _place(self, layer: int) -> _Place | None:
        """Where the layer has a router."""
        pairs = itertools.product(self._places(layer), self.names.router)
        return next((place for place, name in pairs if self._matrices.has(place.name(name))), None)

    def _refuse_layer(self, layer: int) -> NoReturn:
        layers = self._model.get(int, "num_hidden_layers", default=max(self._layers, default=0) + 1)
        if not 0 <= layer < layers:
            raise self._model.error(f"there is no layer {layer}, only 0 to {layers - 1}")
        used = [place for place in self._places(layer) if self._shards.has_any(place.block)]
        block = used[0].block if used else f"model.layers.{layer}.{self.names.blocks[0]}."
        first, granite = self.first_sparse_layer(), f"{block}input_linear.weight" in self._shards
        sparse = granite or any(self._shards.has_any(f"{place.block}experts.") for place in used)
        if layer in self._layers and not sparse and self._place(first):
            cause = f"layer {layer} is dense; the first with experts is {first}"
        else:
            router = "router.layer.weight" if granite else self.names.router[0]
            cause = f"has no tensor {block}{router}"
        raise FileError(self._shards.folder, None, cause)


def bias_of(name: str) -> str:
    return f"{name.removesuffix('weight')}bias" if name.endswith(".weight") else f"{name}_bias"


class _Block:
    """The tensors of one layer's block."""

    def __init__(
        self,
        matrices: Matrices,
        model: ModelConfig,
        layer: int,
        place: _Place,
        dtype: torch.dtype,
        device: torch.device,
        as_released: bool,
    ) -> None:
        self._shards, self._matrices, self._model = matrices.shards, matrices, model
        self._place, self._dtype, self._device = place, dtype, device
        self._config, self._names = model.layer(layer), model.family.names
        self._layout, self._as_released = self._best(self._names.experts), as_released
        self._is_stacked = "{}" not in self._layout.names[0]

    def read(self, held: range) -> tuple[LayerConfig, Weights, Extras]:
        config, dtype = self._config, self._dtype

        def to(tensor: torch.Tensor, kind: torch.dtype = dtype) -> torch.Tensor:
            return tensor.to(self._device, kind, copy=True)

        stored = self._matrix(self._name("router"), (config.choices, config.hidden))
        router = stored.widened()
        # Rounding a router would change its choices, so float32 stays unless nothing is lost.
        is_wide = isinstance(stored, Matrix) and stored.values.dtype == torch.float32
        lossy = is_wide and not torch.equal(router.to(dtype).float(), router)
        experts, packing = self._routed(held)
        weights = Weights(to(router, torch.float32 if lossy else dtype), experts)
        config = config.packed_as(packing)
        if config.correction_bias:
            bias = self._vector(self._name("correction_bias"), config.choices)
            weights = weights._replace(correction_bias=to(bias, torch.float32))
        if config.shared_intermediate:
            shared, packing = self._shared()
            config, weights = (
                config.packed_as(packing, shared=True),
                weights._replace(shared=shared),
            )
        if config.shared_gate:
            gate = self._matrix(self._name("shared_gate"), (1, config.hidden))
            weights = weights._replace(shared_gate=to(gate.widened()))

        extras = {}
        for field, shape in extra_shapes(config, len(held)).items():
            if field in ("w1_bias", "w2_bias"):
                extras[field] = to(self._biases(held, field == "w2_bias", shape[1]), torch.float32)
            elif field == "token_experts":
                extras[field] = to(self._table(self._name(field), shape), torch.int32)
            elif len(shape) == 1:
                extras[field] = to(self._vector(self._name(field), *shape), torch.float32)
            else:
                extras[field] = to(self._matrix(self._name(field), shape).widened())
        return config, weights, Extras(**extras)

    def refuse_unused(self, held: range) -> None:
        """A tensor that was not read must be another rank's, or have no effect."""
        config, shards, layer = self._config, self._shards, self._place.layer
        others = [expert for expert in range(config.num_experts) if expert not in held]
        theirs = self._parts(others if not self._is_stacked else [] if held else [0])
        needless = set(map(bias_of, theirs) if config.expert_bias else ())
        needless.update(*map(self._matrices.parts, theirs))
        if not config.shared_intermediate:
            needless.add(self._name("shared_gate"))
        for name in shards.unread(layer):
            if name in needless:
                continue
            module = layer + name.removeprefix(layer).split(".")[0] + "."
            if shards.was_read(module):
                if not self._matrices.is_idle(name) and not shards.is_empty(name):
                    raise self._error(f"has {name}, but the layer in config.json has no use for it")
            elif self._model.renamed and _OF_THE_BLOCK.search(name.removeprefix(layer)):
                raise self._model.unknown(f"the family that it resembles has no {name}")

    def _error(self, cause: str) -> FileError:
        return FileError(self._shards.folder, None, cause)

    def _name(self, field: str) -> str:
        names = [self._place.name(spelling) for spelling in getattr(self._names, field)]
        return next((name for name in names if self._matrices.has(name)), names[0])

    def _best(self, layouts: Sequence[Layout]) -> Layout:
        """The one of which the checkpoint has the most."""

        def share(layout: Layout) -> float:
            names = [self._place.name(name.format(0)) for name in layout.names]
            return sum(map(self._matrices.has, names)) / len(names)

        return max(layouts, key=share)

    def _parts(self, experts: Iterable[int]) -> list[str]:
        return [self._place.name(name.format(e)) for e in experts for name in self._layout.names]

    def _matrix(
        self, name: str, shape: tuple[int, ...], index: int | None = None, transposed: bool = False
    ) -> Piece:
        return self._matrices.read(name, shape, self._device, index, transposed)

    def _vector(self, name: str, size: int) -> torch.Tensor:
        shape = (1, size) if self._shards.shape(name) == (1, size) else (size,)
        return self._real(name, shape).flatten()

    def _real(self, name: str, shape: tuple[int, ...], index: int | None = None) -> torch.Tensor:
        vector = self._shards.read(name, shape, index)
        if not vector.is_floating_point() or vector.float().isnan().any():
            raise self._error(f"{name} is {vector.dtype}, and must hold real numbers, no NaN")
        return vector

    def _table(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        table, experts = self._shards.read(name, shape), self._config.choices
        if table.is_floating_point() or table.long().min() < 0 or table.long().max() >= experts:
            raise self._error(f"{name} is {table.dtype}, and must hold ids from 0 to {experts - 1}")
        return table

    def _biases(self, held: range, second: bool, size: int) -> torch.Tensor:
        biases = torch.empty(len(held), size, dtype=torch.float32, device="cpu")
        for bias, expert in zip(biases, held, strict=True):
            *first, last = map(bias_of, self._parts([expert]))
            names = [last] if second else first
            stack, index = ((self._config.num_experts,), expert) if self._is_stacked else ((), None)
            pieces = [self._real(n, (*stack, size // len(names)), index) for n in names]
            row = torch.cat(pieces)
            bias.copy_(
                row.view(-1, 2).T.flatten() if self._layout.interleaved and not second else row
            )
        return biases

    def _expert(
        self, layout: Layout, number: int, width: int, hidden: int, stack: tuple[int, ...] = ()
    ) -> Expert:
        names = [self._place.name(name.format(number)) for name in layout.names]
        piece = (self._config.w1_rows(width) // (len(names) - 1), hidden)
        shapes = [piece] * (len(names) - 1) + [(hidden, width)]
        found = [self._shards.shape(name)[1:] for name in names if stack and name in self._shards]
        transposed = found != shapes and found == [shape[::-1] for shape in shapes]
        *w1, w2 = (
            self._matrix(name, (*stack, *shape), number if stack else None, transposed)
            for name, shape in zip(names, shapes, strict=True)
        )
        if layout.interleaved:
            return [w1[0].deinterleaved()], [w2]
        block = w1[0].block if isinstance(w1[0], Matrix) else None
        if block and piece[0] > width and width % block[0]:  # One has both gate rows and up rows.
            return [Matrix(w1[0].widened())], [w2]
        return w1, [w2]

    def _routed(self, held: range) -> tuple[Experts, Packing]:
        """Ranks exchange rows in the weights' dtype, so all must come to the same: from the names
        of all experts' tensors, and if a rank has no experts, from the last one."""
        config = self._config
        sample = held[0] if held else config.num_experts - 1
        quantised = all(map(self._matrices.is_quantised, self._parts(range(config.num_experts))))
        stack = (config.num_experts,) if self._is_stacked else ()
        sizes = config.intermediate, config.expert_hidden
        return self._stack(self._layout, held, sample if quantised else None, *sizes, stack)

    def _shared(self) -> tuple[Experts, Packing]:
        sizes = self._config.shared_intermediate, self._config.hidden
        return self._stack(self._best(self._names.shared), [0], 0, *sizes)

    def _stack(
        self,
        layout: Layout,
        numbers: Sequence[int],
        sample: int | None,
        width: int,
        hidden: int,
        stack: tuple[int, ...] = (),
    ) -> tuple[Experts, Packing]:
        def read(number: int) -> Expert:
            w1, w2 = self._expert(layout, number, width, hidden, stack)
            if self._as_released and self._matrices.scheme.was_widened(width):
                return [Matrix(p.widened()) for p in w1], [Matrix(p.widened()) for p in w2]
            return w1, w2

        shapes = (self._config.w1_rows(1), width, hidden), (1, hidden, width)
        return stacked(read, numbers, sample, shapes, self._dtype, self._device)
