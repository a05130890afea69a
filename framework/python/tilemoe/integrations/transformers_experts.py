"""`experts_implementation="tilemoe"` for transformers."""

import ctypes
import warnings
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor

from tilemoe import ops
from tilemoe.errors import InvalidArgumentError
from tilemoe.integrations.after_import import after_import
from tilemoe.integrations.probing import origin, settings_of
from tilemoe.integrations.transformers_gates import probe_gate
from tilemoe.layer.weights import BLOCK_SIDES, DTYPES
from tilemoe.quantization import layouts

_KINDS: dict[str, Any] = {"activation": str, "interleaved": bool}
_REPACKED = (
    "tilemoe packs these fp4 experts anew in each call, which is slow; that is done only once if "
    'they are loaded whole with experts_implementation="tilemoe"'
)


def _decline(module: Any, cause: str) -> NoReturn:
    advice = "choose another experts_implementation"
    raise InvalidArgumentError(f"tilemoe cannot run {type(module).__name__}: {cause}; {advice}")


def _probed(module: Any) -> str:
    """The attributes that compute its gate function, as name=value words, or none. torch.compile
    keeps text constant, and would take floats for inputs."""
    w2 = module.down_proj
    width = w2.shape[1 if getattr(module, "is_transposed", False) else 2]
    found = probe_gate(module, width, w2.device) or {}
    return " ".join(f"{name}={value}" for name, value in found.items())


def _probed_while_tracing(address: int, *_guarded: float) -> str:
    """torch.compile runs this at once, but can give it only constants."""
    return _probed(ctypes.cast(address, ctypes.py_object).value)


# torch.compiler.assume_constant_result would do the same, after a slow import.
_probed_while_tracing._dynamo_marked_constant = True  # type: ignore[attr-defined]


def gate_of(module: Any) -> str:
    """The module keeps the answer until its settings change."""
    held = module.__dict__
    settings = settings_of(module), held.get("_apply_gate"), held.get("act_fn")
    known: tuple[Any, str] | None = getattr(module, "_tilemoe_gate", None)
    if known is None or known[0] != settings:
        if torch.compiler.is_dynamo_compiling():
            from torch.fx.experimental.symbolic_shapes import guard_scalar  # Slow to import.

            numbers = [guard_scalar(v) for v in settings[0] if type(v) in (int, float)]
            return _probed_while_tracing(id(module), *numbers)
        known = module._tilemoe_gate = settings, _probed(module)
    return known[1]


def _activation(module: Any) -> dict[str, Any]:
    """The attributes of fused_experts that compute the module's function between its products."""
    if not (found := gate_of(module)):
        gate = origin(module._apply_gate) if getattr(module, "has_gate", True) else ""
        if gate and not gate.endswith("._default_apply_gate"):
            _decline(module, f"it has a gate function of its own, {gate}")
        _decline(module, f"its activation is {module.act_fn}")
    words = [word.split("=") for word in found.split()]
    attributes = {name: _KINDS.get(name, float)(value) for name, value in words}
    if not getattr(module, "is_concatenated", True) and "interleaved" not in attributes:
        _decline(module, "its weights are interleaved, but its gate function takes halves")
    return attributes


def matrices_of(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def _normed_routes(module: Any, run: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """For a norm on each route's result: every route is a token of its own."""
    if not hasattr(module, "_apply_post_expert_norm"):
        _decline(module, "it normalises each expert's output, but has no _apply_post_expert_norm")
    flat, experts = ids.reshape(-1, 1), len(module.down_proj)
    rows = run(x.repeat_interleave(ids.shape[1], 0), flat, weights.new_ones(flat.shape))
    rows = module._apply_post_expert_norm(rows, flat[:, 0].clamp(0, experts - 1).long())
    slots = torch.arange(len(flat), dtype=torch.int32, device=x.device).view(ids.shape)
    slots = slots.masked_fill((ids < 0) | (ids >= experts), -1)
    y: Tensor = ops.moe_combine(rows, weights.float(), slots)
    return y


def dtype_in_use(weight: Tensor) -> torch.dtype:
    """Under autocast, float32 weights are cast at each call, as those of a Linear are."""
    device = weight.device.type
    if weight.dtype == torch.float32 and device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return weight.dtype


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    first, _ = matrices_of(module)
    w1, w2 = getattr(module, first), module.down_proj
    packed, dtype = hasattr(module, "weight_format"), dtype_in_use(w1)
    if packed:
        dtype = hidden_states.dtype if hidden_states.dtype in DTYPES else torch.bfloat16
    if dtype not in DTYPES:
        _decline(module, f"its weights are {dtype}, not bfloat16 or float16, and autocast is off")
    if not packed:
        w1, w2 = w1.to(dtype), w2.to(dtype)
    options = _activation(module) | ({"weight_format": module.weight_format} if packed else {})
    if module.is_transposed:
        w1, w2 = w1.mT, w2.mT
    if module.has_bias:
        options.update(w1_bias=getattr(module, f"{first}_bias"), w2_bias=module.down_proj_bias)

    def run(x: Tensor, ids: Tensor, weights: Tensor) -> Any:
        return ops.fused_experts(x, w1, w2, ids, weights, **options)

    routes = hidden_states.to(dtype), top_k_index, top_k_weights
    normed = getattr(module, "has_post_expert_norm", False)
    y: Tensor = _normed_routes(module, run, *routes) if normed else run(*routes)
    return y.to(hidden_states.dtype)


def _fp8_scale(module: Any, name: str) -> Tensor:
    scale: Tensor = getattr(module, f"{name}_scale_inv")
    if scale.dtype == torch.uint8:
        scale = scale.view(torch.float8_e8m0fnu)
    scale = scale.float()
    if module.block_size is None and scale.shape[1] == 2:  # One for the gate and one for the up.
        return scale.repeat_interleave(getattr(module, name).shape[1] // 2, 1)
    return scale


def _check_blocks(module: Any) -> None:
    if (block := module.block_size) is not None:
        if any(side not in BLOCK_SIDES for side in block):
            _decline(module, f"its scales are for blocks of {list(block)}, not of 128, 64 or 32")
        if getattr(module, "has_gate", True) and module.down_proj.shape[2] % block[0]:
            _decline(module, f"a block of {block[0]} rows has both gate rows and up rows")


def packed_fp4(module: Any, name: str) -> Tensor:
    """One of FP8Experts' matrices in fp4. Its scales are E8M0, which it may hold in float32."""
    scales = given = getattr(module, f"{name}_scale_inv").detach()
    if given.itemsize > 1:
        scales = given.to(torch.float8_e8m0fnu)
        if len(others := given[scales.float() != given]):
            _decline(module, f"{name}_scale_inv holds {others[0]:g}, which is no power of two")
    return layouts.mxfp4(getattr(module, name), scales).packed()


def fp8_experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Tokens are scaled as they come, also where the checkpoint has static scales for them."""
    first, _ = matrices_of(module)
    w1, w2 = getattr(module, first), module.down_proj
    if w1.itemsize > 1 or hasattr(module, "weight_format"):
        return experts_forward(module, hidden_states, top_k_index, top_k_weights)
    options = _activation(module)
    if w1.dtype == torch.int8:
        if not torch.compiler.is_compiling():
            warnings.warn(_REPACKED, stacklevel=1)
        w1, w2 = (packed_fp4(module, name) for name in matrices_of(module))
        options["weight_format"] = "mxfp4"
    else:
        _check_blocks(module)
        options.update(w1_scale=_fp8_scale(module, first), w2_scale=_fp8_scale(module, "down_proj"))
    x = hidden_states if hidden_states.dtype in DTYPES else hidden_states.bfloat16()
    y: Tensor = ops.fused_experts(x, w1, w2, top_k_index, top_k_weights, **options)
    return y.to(hidden_states.dtype)


def _register(where: str, registry: str, forward: Any) -> None:
    def register(module: ModuleType) -> None:
        if (functions := getattr(module, registry, None)) is not None:
            functions.register("tilemoe", forward)

    after_import(f"transformers.integrations.{where}", register)


def install() -> None:
    _register("moe", "ALL_EXPERTS_FUNCTIONS", experts_forward)
    _register("finegrained_fp8", "ALL_FP8_EXPERTS_FUNCTIONS", fp8_experts_forward)
