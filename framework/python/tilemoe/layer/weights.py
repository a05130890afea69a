"""One rank's weights."""

from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch

from tilemoe._arguments import require_tensor
from tilemoe.errors import InvalidArgumentError
from tilemoe.group import Group
from tilemoe.layer.config import LayerConfig
from tilemoe.quantization import PLAIN, Packing, empty_stack, round_to_nearest

DTYPES = (torch.bfloat16, torch.float16)  # Of the tokens.
SCALE_BLOCK = 128
BLOCK_SIDES = (SCALE_BLOCK, 64, 32)  # Of fp8 weights. int8 has only the first.


class Experts(NamedTuple):
    """In 16 bits; or in 8, with a float32 scale for each row or each block; or from
    `pack_weights`, if the LayerConfig has a weight_format."""

    w1: torch.Tensor  # [experts, 2 × intermediate, hidden]: the gate's rows, then the up rows.
    w2: torch.Tensor  # [experts, hidden, intermediate]
    w1_scale: torch.Tensor | None = None
    w2_scale: torch.Tensor | None = None


class Weights(NamedTuple):
    router: torch.Tensor  # [all experts, hidden], in the dtype of the tokens or in float32.
    experts: Experts  # This rank's.
    correction_bias: torch.Tensor | None = None  # float32 [all experts]
    shared: Experts | None = None  # All shared experts, side by side as one.
    shared_gate: torch.Tensor | None = None  # [1, hidden]


class Extras(NamedTuple):
    """The weights that few models have. Each goes with a setting of the LayerConfig."""

    w1_bias: torch.Tensor | None = None  # This rank's, as is w2_bias: one for each row of w1.
    w2_bias: torch.Tensor | None = None
    router_bias: torch.Tensor | None = None  # [all experts]
    router_scale: torch.Tensor | None = None  # [hidden]: multiplies the normed token.
    expert_scale: torch.Tensor | None = None  # float32 [all experts]
    token_experts: torch.Tensor | None = None  # int32 or int64 [vocabulary, top-k]
    latent_down: torch.Tensor | None = None  # [latent, hidden], in the dtype of the tokens.
    latent_up: torch.Tensor | None = None  # [hidden, latent], likewise.
    latent_scale: torch.Tensor | None = None  # [latent]: multiplies the experts' normed sum.


NO_EXTRAS = Extras()


def extra_shapes(config: LayerConfig, experts: int) -> dict[str, tuple[int, ...]]:
    """Those of the Extras that the layer has, on a rank of so many experts."""
    shapes = {
        "w1_bias": (config.expert_bias, (experts, config.w1_rows(config.intermediate))),
        "w2_bias": (config.expert_bias, (experts, config.expert_hidden)),
        "router_bias": (config.router_bias, (config.choices,)),
        "router_scale": (config.router_norm is not None, (config.hidden,)),
        "expert_scale": (config.expert_scale, (config.choices,)),
        "token_experts": (config.vocabulary, (config.vocabulary, config.topk)),
        "latent_down": (config.latent, (config.latent, config.hidden)),
        "latent_up": (config.latent, (config.hidden, config.latent)),
        "latent_scale": (config.latent_norm is not None, (config.latent,)),
    }
    return {name: shape for name, (present, shape) in shapes.items() if present}


def _require(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise InvalidArgumentError(
            f"layer: {name} is a {type(value).__name__}, but must be tilemoe.layer.{kind.__name__}"
        )


def check_types(weights: Weights, extras: Extras) -> None:
    _require("weights", weights, Weights)
    _require("extras", extras, Extras)
    tensors = weights._asdict() | extras._asdict()
    for name in "experts", "shared":
        if (stack := tensors.pop(name)) is not None or name == "experts":
            _require(name, stack, Experts)
            tensors |= {f"{name}.{field}": tensor for field, tensor in stack._asdict().items()}
    for name, tensor in tensors.items():
        require_tensor("layer", name, tensor, optional=name != "router")


def local_experts(config: LayerConfig, group: Group | None) -> range:
    """Those that the rank holds. The last ranks may have fewer than the others, or none."""
    _require("config", config, LayerConfig)
    if group is None:
        return range(config.num_experts)
    if not isinstance(group, Group):
        raise InvalidArgumentError(
            f"layer: group is a {type(group).__name__}, but must be one rank's tilemoe.Group"
        )
    if group.settings.num_experts != config.num_experts:
        raise InvalidArgumentError(
            f"layer: it has {config.num_experts} experts, "
            f"but the group's num_experts is {group.settings.num_experts}"
        )
    first = group.rank * group.experts_per_rank
    return range(config.num_experts)[first : first + group.experts_per_rank]


def form_of(tensors: Iterable[torch.Tensor | None]) -> tuple[Any, ...]:
    """All that a check of the tensors can depend on."""
    return tuple([None if t is None else (t.shape, t.dtype, t.device) for t in tensors])


def dtype_of(weights: Weights) -> torch.dtype:
    """That of the tokens, unless it is given."""
    w1 = weights.experts.w1
    if weights.router.dtype != torch.float32 or w1 is None:
        return weights.router.dtype
    return torch.bfloat16 if w1.itemsize == 1 else w1.dtype


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise InvalidArgumentError(
            f"layer: its dtype is {dtype!r}, not torch.bfloat16 or torch.float16"
        )


def check(
    weights: Weights,
    config: LayerConfig,
    experts: int,
    extras: Extras = NO_EXTRAS,
    dtype: torch.dtype | None = None,
) -> None:
    """`dtype` is that of the tokens, and by default the router's."""

    def expect(name: str, tensor: torch.Tensor | None, shape: list[int], wanted: object) -> None:
        found = "missing" if tensor is None else list(tensor.shape)
        if found != (shape if wanted else "missing"):
            needed = shape if wanted else "None"
            raise InvalidArgumentError(f"layer: {name} is {found}, but must be {needed}")

    dtype = dtype or weights.router.dtype
    check_dtype(dtype)
    hidden = config.hidden
    expect("router", weights.router, [config.choices, hidden], True)
    expect("correction_bias", weights.correction_bias, [config.choices], config.correction_bias)
    expect("shared_gate", weights.shared_gate, [1, hidden], config.shared_gate)
    for name, stack, count, width, rows in (
        ("experts", weights.experts, experts, config.intermediate, config.expert_hidden),
        ("shared", weights.shared, 1, config.shared_intermediate, hidden),
    ):
        columns, kind = [rows, width], config.packing(name == "shared").weight_format
        if stack is not None and stack.w1 is not None and stack.w2 is not None:
            if (stack.w1.dtype == torch.uint8) != (kind != "plain"):
                raise InvalidArgumentError(
                    f"layer: {name}.w1 is {stack.w1.dtype}, but the config's format for it is "
                    f"{kind}: every one but plain takes the uint8 that pack_weights gives"
                )
            if kind != "plain":  # The ops know how many bytes a row takes.
                columns = [stack.w1.shape[-1], stack.w2.shape[-1]]
        expect(f"{name}.w1", stack and stack.w1, [count, config.w1_rows(width), columns[0]], width)
        expect(f"{name}.w2", stack and stack.w2, [count, rows, columns[1]], width)
    shapes = extra_shapes(config, experts)
    for name, tensor in zip(Extras._fields, extras, strict=True):
        expect(name, tensor, list(shapes.get(name, ())), name in shapes)
    matrices = {"router": weights.router, "latent_down": extras.latent_down}
    for name, matrix in (matrices | {"latent_up": extras.latent_up}).items():
        if matrix is not None and matrix.dtype not in (dtype, torch.float32):
            raise InvalidArgumentError(f"layer: {name} is {matrix.dtype}, but tokens are {dtype}")


def _normal(seed: int, device: torch.device) -> Callable[..., torch.Tensor]:
    """Gives `normal(part, *shape)`, which is scaled to keep the size of a token."""
    if not isinstance(seed, Integral):
        raise InvalidArgumentError(f"layer: seed is a {type(seed).__name__}, not an integer")
    generator = torch.Generator("cpu" if device.type == "meta" else device)

    def normal(part: int, *shape: int) -> torch.Tensor:
        generator.manual_seed((seed * 1_000_003 + part) % 2**63)
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device=device)
        return values.mul_(shape[-1] ** -0.5)

    return normal


def rounded(
    matrices: Iterable[torch.Tensor],
    shape: Sequence[int],
    packing: Packing,
    dtype: torch.dtype,
    device: torch.device,
) -> torch.Tensor:
    """A stack of that `shape`, in `dtype` and then perhaps quantised, one matrix at a time."""
    count, rows, columns = shape
    if packing == PLAIN:
        stack = torch.empty(count, rows, columns, dtype=dtype, device=device)
    else:
        stack = empty_stack(count, rows, columns, packing, device)
    for place, matrix in enumerate(() if stack.is_meta else matrices):
        if packing == PLAIN:
            stack[place] = matrix
        else:
            round_to_nearest(matrix.to(dtype), packing).packed(out=stack[place])
    return stack


def seeded(
    config: LayerConfig, experts: range, seed: int, dtype: torch.dtype, device: torch.device
) -> Weights:
    """An expert is the same on whichever rank."""
    check_dtype(dtype)
    normal = _normal(seed, device)

    def stack(numbers: range, width: int, hidden: int, shared: bool = False) -> Experts:
        def matrices(first: int, *shape: int) -> torch.Tensor:
            each = (normal(first + 2 * number, *shape) for number in numbers)
            return rounded(each, (len(numbers), *shape), config.packing(shared), dtype, device)

        return Experts(matrices(4, config.w1_rows(width), hidden), matrices(5, hidden, width))

    total, shared = config.num_experts, config.shared_intermediate
    return Weights(
        router=normal(1, config.choices, config.hidden).to(dtype),
        experts=stack(experts, config.intermediate, config.expert_hidden),
        correction_bias=normal(2, config.choices) if config.correction_bias else None,
        shared=stack(range(total, total + 1), shared, config.hidden, True) if shared else None,
        shared_gate=normal(3, 1, config.hidden).to(dtype) if config.shared_gate else None,
    )


def seeded_extras(
    config: LayerConfig, experts: range, seed: int, dtype: torch.dtype, device: torch.device
) -> Extras:
    normal, made = _normal(seed, device), {}
    for name, shape in extra_shapes(config, config.num_experts).items():
        part = -1 - Extras._fields.index(name)
        if name == "token_experts":
            made[name] = normal(part, config.vocabulary, config.choices).topk(config.topk).indices
        elif name.endswith("_scale"):
            made[name] = normal(part, *shape).exp()
        elif name in ("w1_bias", "w2_bias"):
            made[name] = normal(part, *shape)[experts.start : experts.stop].clone()
        else:  # As from a checkpoint, vectors are in float32.
            made[name] = normal(part, *shape).to(dtype if len(shape) > 1 else torch.float32)
    return Extras(**made)


def dequantized(
    values: torch.Tensor, scale: torch.Tensor | None, block: tuple[int, int] = (SCALE_BLOCK,) * 2
) -> torch.Tensor:
    """A matrix in float32. Its scale is for each block, each row, or the whole."""
    if scale is None:
        return values.float()
    rows, columns = values.shape
    if scale.shape in ((rows, 1), (1, 1)):
        return values.float() * scale
    factors = scale.repeat_interleave(block[0], 0)[:rows].repeat_interleave(block[1], 1)
    return values.float() * factors[:, :columns]
