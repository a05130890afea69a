"""New weights for a layer, written into the memory that it has, and so seen by captured graphs."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tilemoe._arguments import require_tensor
from tilemoe.errors import InvalidArgumentError
from tilemoe.layer import state
from tilemoe.layer.checkpoint import LAYER_PREFIX, bias_of
from tilemoe.layer.config import LayerConfig
from tilemoe.layer.family import Layout, Names
from tilemoe.layer.weights import BLOCK_SIDES, Extras
from tilemoe.quantization import PLAIN, round_to_nearest

Write = Callable[[], object]

_STACKS = "w1", "w2", "w1_bias", "w2_bias", "shared_w1", "shared_w2"
# What peft, DistributedDataParallel, parametrize, torch.compile, checkpointing and FSDP add to a
# model's names. Skipping those as another module's would leave the old weights in place.
_WRAPPER = re.compile(
    r"^(base_model|module|parametrizations)\.|\b(_orig_mod|_\w+_wrapped_module)\."
)


class _Target(NamedTuple):
    """Which of a layer's parameters a name stands for; of a stack, which part of each expert."""

    parameter: str
    part: int = 0
    parts: int = 1
    interleaved: bool = False
    own: bool = False  # Whether it has the layer's name for it, and so the layer's layout.


def _targets(names: Names) -> Iterator[tuple[str, _Target]]:
    """With their spellings within a block."""

    def of_layout(layout: Layout, start: str) -> Iterator[tuple[str, _Target]]:
        *first, second = layout.names
        parts = [(n, "w1", i, len(first), layout.interleaved) for i, n in enumerate(first)]
        for name, matrix, *place in *parts, (second, "w2", 0, 1, False):
            yield name, _Target(start + matrix, *place)  # type: ignore[arg-type]
            yield bias_of(name), _Target(f"{start}{matrix}_bias", *place)  # type: ignore[arg-type]

    for field, spellings in vars(names).items():
        for spelling in spellings if field != "blocks" else ():
            if isinstance(spelling, Layout):
                yield from of_layout(spelling, "shared_" if field == "shared" else "")
            else:
                yield spelling, _Target(field)


def _unnumbered(name: str) -> str:
    return re.sub(r"\.\d+\.", ".{}.", name, count=1)


def _is_scale(parameter: str) -> bool:
    return parameter in (f"{stack}_scale" for stack in _STACKS)


def _refuse(name: str, cause: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"load_weights: {name} {cause}")


def by_name(tensors: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """What `load_weights` was given, as a dict."""
    pairs: Any = tensors.items() if hasattr(tensors, "items") else tensors
    named = {}
    for pair in pairs if isinstance(pairs, Iterable) else [pairs]:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            kind = type(tensors).__name__
            raise _refuse(
                "tensors", f"is a {kind}, but not of names and tensors, as a state_dict()"
            )
        require_tensor("load_weights", *pair)
        named[pair[0]] = pair[1]
    return named


def _require_whole(name: str, tensor: Tensor) -> None:
    if hasattr(tensor, "placements"):
        raise _refuse(name, "is a DTensor, but must be whole, as its full_tensor() is")
    if tensor.is_meta or tensor.layout != torch.strided:
        raise _refuse(
            name, f"is {'on meta' if tensor.is_meta else 'sparse'}, but must hold all its values"
        )


class _Found(NamedTuple):
    name: str
    tensor: Tensor
    target: _Target
    expert: int | None  # If the name has its number.


class Update:
    def __init__(
        self,
        held: Mapping[str, Tensor | None],
        config: LayerConfig,
        local: range,
        dtype: torch.dtype,
    ) -> None:
        self._held = {name: tensor for name, tensor in held.items() if tensor is not None}
        self._absent = {*held, *Extras._fields} - self._held.keys()
        self._config, self._local, self._dtype = config, local, dtype
        self._own_shapes = {w: [len(local), *self._shape(_Target(w))] for w in ("w1", "w2")}
        self._own_shapes["router"] = [config.choices, config.hidden]

    def apply(
        self,
        tensors: Mapping[str, Tensor],
        layer: int | None,
        names: Names,
        transposed: bool | None,
        complete: bool,
    ) -> list[str]:
        """Gives the names that it took. Nothing is written unless all of them are sound."""
        found = list(self._find(tensors, layer, names))
        if transposed is None:
            transposed = self._are_transposed(found)
        writes = {each.name: list(self._writes(each, transposed)) for each in found}
        if complete and (missing := list(self._missing(found))):
            more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
            raise _refuse("tensors", f"must be complete, but lacks {', '.join(missing[:3])}{more}")
        with torch.inference_mode():  # Outside it, parameters made within it cannot be written.
            for write in (write for of_name in writes.values() for write in of_name):
                write()
        return [name for name, of_name in writes.items() if of_name]

    def _find(
        self, tensors: Mapping[str, Tensor], layer: int | None, names: Names
    ) -> Iterator[_Found]:
        spelled: dict[str, _Target] = {}
        for block in names.blocks:
            for spelling, target in _targets(names):
                if target.parameter in self._held:
                    name = spelling[1:] if spelling[0] == "/" else f"{block}.{spelling}".lstrip(".")
                    spelled.setdefault(name, target)
        modules = {name.split(".")[0] for name in spelled}
        unprefixed = {*spelled, *(name.partition(".")[2] for name in spelled)}

        for name, tensor in tensors.items():
            if name == state.EXPERTS_KEY:
                state.check_experts(name, tensor, self._local)
            elif name in self._held:
                yield _Found(name, tensor, _Target(name, own=True), None)
            elif name in self._absent:
                raise _refuse(name, "is a tensor that this layer does not have")
            elif wrapper := _WRAPPER.search(name):
                raise _refuse(name, f"has a wrapper's {wrapper[0]}, which no checkpoint has")
            elif (prefix := LAYER_PREFIX.match(name)) is None:
                if "." in name and _unnumbered(name) in unprefixed:
                    raise _refuse(
                        name, "needs its whole name, as in model.layers.0.mlp.gate.weight"
                    )
                self._refuse_misnamed(name, tensor)
            elif layer is None:
                raise _refuse(name, "is a checkpoint's name, so it needs the number of the layer")
            elif int(prefix[1]) == layer:
                rest = name[prefix.end() :]
                number = re.search(r"(?<=\.)\d+(?=\.)", rest)
                if (spelling := _unnumbered(rest)) in spelled:
                    yield _Found(name, tensor, spelled[spelling], number and int(number[0]))
                elif (rest.split(".")[0] in modules or "experts." in rest) and tensor.numel():
                    raise _refuse(name, "is no tensor of this layer's in 16 bits or more")
                else:
                    self._refuse_misnamed(name, tensor)

    def _refuse_misnamed(self, name: str, tensor: Tensor) -> None:
        """A tensor of one of the layer's shapes is no other module's if its name has no module, or
        ends in the layer's own, as in a model that holds MoELayers, any of which may be this."""
        prefix, _, last = name.rpartition(".")
        alike = [own for own, shape in self._own_shapes.items() if list(tensor.shape) == shape]
        if last in alike:
            raise _refuse(name, f"has {prefix}. before the layer's own name; take that off")
        if alike and not prefix:
            raise _refuse(name, f"is none of the layer's names, but has the shape of {alike[0]}")

    def _missing(self, found: list[_Found]) -> Iterator[str]:
        """What would keep its old values."""
        given = {(t.parameter, expert, t.part, t.parts) for _, _, t, expert in found}

        def has(name: str, expert: int | None) -> bool:
            def is_given(part: int, parts: int) -> bool:
                return any((name, place, part, parts) in given for place in (expert, None))

            return is_given(0, 1) or (is_given(0, 2) and is_given(1, 2))  # A gate and an up.

        for name in self._held:
            if name in _STACKS and not name.startswith("shared_"):
                yield from (f"{name} of expert {e}" for e in self._local if not has(name, e))
            elif not _is_scale(name) and not has(name, None):
                yield name

    def _shape(self, target: _Target) -> list[int]:
        """Of one expert's part."""
        start = "shared_" if target.parameter.startswith("shared_") else ""
        _, hidden, width = state.stacks(self._config)[start]
        first = [self._config.w1_rows(width) // target.parts, hidden]
        shape = first if "w1" in target.parameter else [hidden, width]
        return shape[:1] if target.parameter.endswith("_bias") else shape

    def _is_checkpoints_stack(self, found: _Found) -> bool:
        routed = found.target.parameter in ("w1", "w2")
        return routed and found.expert is None and not found.target.own

    def _are_transposed(self, found: list[_Found]) -> bool:
        """A checkpoint's stacks are all transposed, or none is. A square one does not tell."""
        stacks = list(filter(self._is_checkpoints_stack, found))
        for each in stacks:
            if (shape := self._shape(each.target)) != shape[::-1]:
                return list(each.tensor.shape[1:]) == shape[::-1]
        if stacks:
            raise _refuse(stacks[0].name, "has square matrices; say whether they are transposed")
        return False

    def _writes(self, found: _Found, transposed: bool) -> Iterator[Write]:
        name, tensor, target, expert = found
        held, experts = self._held[target.parameter], self._config.num_experts
        _require_whole(name, tensor)
        _require_whole(f"the layer's {target.parameter}", held)

        def expect(*shapes: list[int]) -> None:
            wide = tensor.is_floating_point() and tensor.itemsize > 1
            is_table = target.parameter == "token_experts"
            if wide == is_table or list(tensor.shape) not in shapes:
                kind = "integers" if is_table else "floats of 16 bits or more"
                raise _refuse(
                    name,
                    f"is {tensor.dtype} {list(tensor.shape)}, but must be {shapes[0]}, in {kind}",
                )

        if target.parameter not in _STACKS:
            if _is_scale(target.parameter):
                raise _refuse(name, "is a scale, and those follow from the weights")
            expect(list(held.shape), [1, *held.shape])
            yield functools.partial(held.copy_, tensor.reshape(held.shape))
            return

        shape = self._shape(target)
        if target.parameter.startswith("shared_"):
            expect([1, *shape] if target.own else shape)
            pieces = list(tensor) if target.own else [tensor]
        elif target.own:
            expect([len(held), *shape], [experts, *shape])
            first = self._local.start if len(tensor) == experts else 0
            pieces = list(tensor[first : first + len(held)])
        elif expert is None:
            swap = transposed and len(shape) == 2
            expect([experts, *(shape[::-1] if swap else shape)])
            pieces = list((tensor.mT if swap else tensor)[self._local.start : self._local.stop])
        else:
            expect(shape)
            if expert >= experts:
                raise _refuse(name, f"is of expert {expert}, but there are {experts}")
            if expert in self._local:
                yield self._write(name, target, expert - self._local.start, tensor)
            return
        yield from (self._write(name, target, *placed) for placed in enumerate(pieces))

    def _write(self, name: str, target: _Target, place: int, piece: Tensor) -> Write:
        scales = self._held.get(f"{target.parameter}_scale")
        packing = self._config.packing(shared=target.parameter.startswith("shared_"))
        if scales is not None and scales[place].numel() == 1 and target.parts > 1:
            raise _refuse(name, "shares one scale with other rows, so they must be one tensor")

        def write() -> None:
            rows = self._held[target.parameter][place].chunk(target.parts)[target.part]
            values = piece.to(rows.device)
            if target.interleaved:
                values = torch.cat([values[0::2], values[1::2]])
            if scales is not None:
                # A gate and an up each have blocks of their own.
                scale = scales[place].chunk(target.parts)[target.part]
                both = target.parameter.endswith("w1") and target.parts == 1 and scale.numel() > 1
                runs = self._config.w1_rows(1) if both else 1
                for run in zip(*(t.chunk(runs) for t in (values, rows, scale)), strict=True):
                    _quantize(*run)
            elif packing != PLAIN and values.dim() == 2:
                round_to_nearest(values.to(self._dtype), packing).packed(out=rows)
            else:
                rows.copy_(values)

        return write


def _quantize(matrix: Tensor, codes: Tensor, scale: Tensor) -> None:
    """To the nearest, with a scale for each block, each row or the whole, as their count tells."""
    high, wide = (
        next(side for side in (*BLOCK_SIDES, 1, size) if -(-size // side) == count)
        for size, count in zip(matrix.shape, scale.shape, strict=True)
    )
    rows, columns = matrix.shape
    padded = functional.pad(matrix.float(), (0, -columns % wide, 0, -rows % high))
    blocks = padded.reshape(len(scale), high, -1, wide)
    limit = torch.finfo(codes.dtype).max if codes.is_floating_point() else 127
    scale.copy_((blocks.abs().amax((1, 3)) / limit).clamp(min=torch.finfo(torch.float32).tiny))
    quotients = (blocks / scale[:, None, :, None]).clamp(-limit, limit).reshape(padded.shape)
    codes.copy_((quotients if codes.is_floating_point() else quotients.round())[:rows, :columns])
