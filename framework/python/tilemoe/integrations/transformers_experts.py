"""`experts_implementation="tilemoe"` for transformers."""

import importlib.abc
import sys
from types import ModuleType
from typing import Any, NoReturn

import torch

from tilemoe import ops
from tilemoe.errors import InvalidArgumentError

_REGISTRY = "transformers.integrations.moe"

# Functions are known by where they were written, so a subclass or a model's own is never mistaken.
_DEFAULT_GATE = f"{_REGISTRY}._default_apply_gate"
_ACTIVATIONS = {
    "torch.nn.modules.activation.SiLU": "silu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
    "transformers.activations.ReLUSquaredActivation": "relu2",
}
_GPT_OSS_GATE = "transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts._apply_gate"


def origin(thing: Any) -> str:
    return f"{getattr(thing, '__module__', '')}.{getattr(thing, '__qualname__', thing)}"


def _decline(module: Any, cause: str) -> NoReturn:
    advice = "choose another experts_implementation"
    raise InvalidArgumentError(f"tilemoe cannot run {type(module).__name__}: {cause}; {advice}")


def _activation(module: Any) -> dict[str, Any]:
    """The attributes of fused_experts that compute the module's function between its products."""
    if getattr(module, "has_gate", True):
        gate = origin(module._apply_gate)
        if gate == _GPT_OSS_GATE:
            constants = {"alpha": float(module.alpha), "limit": float(module.limit)}
            return {"activation": "clamped_swiglu", "interleaved": True, **constants}
        if gate != _DEFAULT_GATE:
            _decline(module, f"it has a gate function of its own, {gate}")
        if not getattr(module, "is_concatenated", True):
            _decline(module, "its weights are interleaved, but its gate function takes halves")
    if module.act_fn is torch.nn.functional.silu:
        return {"activation": "silu"}
    if (activation := _ACTIVATIONS.get(origin(type(module.act_fn)))) is None:
        _decline(module, f"its activation is {module.act_fn}")
    return {"activation": activation}


def _by_rows(module: Any, weight: torch.Tensor) -> torch.Tensor:
    """A transposed weight is laid out anew in place, once. Its shape and values stay."""
    if not module.is_transposed:
        return weight
    if not torch.compiler.is_compiling() and not weight.mT.is_contiguous():
        with torch.inference_mode(weight.is_inference()):
            weight.data = weight.data.mT.contiguous().mT
    return weight.mT


def experts_forward(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    first = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"
    w1, w2 = getattr(module, first), module.down_proj
    if w1.dtype not in (torch.bfloat16, torch.float16):
        _decline(module, f"its weights are {w1.dtype}, not bfloat16 or float16")
    if getattr(module, "has_post_expert_norm", False):
        _decline(module, "it normalises each expert's output")
    activation = _activation(module)
    y: torch.Tensor = ops.fused_experts(
        hidden_states.to(w1.dtype),
        _by_rows(module, w1),
        _by_rows(module, w2),
        top_k_index,
        top_k_weights,
        w1_bias=getattr(module, f"{first}_bias") if module.has_bias else None,
        w2_bias=module.down_proj_bias if module.has_bias else None,
        **activation,
    )
    return y.to(hidden_states.dtype)


def _register(module: ModuleType) -> None:
    if (functions := getattr(module, "ALL_EXPERTS_FUNCTIONS", None)) is not None:
        functions.register("tilemoe", experts_forward)


class _AfterImport(importlib.abc.MetaPathFinder):
    """Registers when transformers gets there. To import it ourselves would take seconds."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != _REGISTRY:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _AfterImport))
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _register(module)


def install() -> None:
    if _REGISTRY in sys.modules:
        _register(sys.modules[_REGISTRY])
    else:
        sys.meta_path.insert(0, _AfterImport())
