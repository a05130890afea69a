"""The models for which transformers accepts `experts_implementation="tilemoe"` and would never call
it. Llama 4 and GPT-OSS in MXFP4 are made to, and of any other the user is warned.

transformers has no hook for this, so two methods of its PreTrainedModel are wrapped, and so is its
choice of a quantizer. They do more only when they are asked for tilemoe.
"""

import functools
import re
import warnings
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tilemoe import ops
from tilemoe.errors import InvalidArgumentError
from tilemoe.integrations.after_import import after_import
from tilemoe.integrations.probing import origin
from tilemoe.integrations.transformers_experts import dtype_in_use, gate_of
from tilemoe.layer.catalog import ACTIVATIONS
from tilemoe.layer.weights import DTYPES

_LLAMA4 = "transformers.models.llama4.modeling_llama4.Llama4"
_COUNTS_EXPERTS = re.compile(r"num_(local_)?experts|n_routed_experts|moe_num_experts")


def is_llama4_block(module: Any) -> bool:
    return origin(type(module)) == f"{_LLAMA4}TextMoe"


def forward_name(module: Any) -> str:
    """accelerate wraps the forward of a module that it has placed, and keeps it under this name."""
    return "_old_forward" if hasattr(module, "_old_forward") else "forward"


def _is_plain(module: Any, kind: str, weight: str) -> bool:
    """Whether the module is the model's own, and has all of its weight, to use in 16 bits."""
    if type(module).__name__ != f"Llama4{kind}" or "forward" in module.__dict__:
        return False
    tensor = getattr(module, weight)
    return not hasattr(tensor, "placements") and dtype_in_use(tensor) in DTYPES


def _warn(name: str, why: str) -> None:
    warnings.warn(f'experts_implementation="tilemoe" has no effect on {name}: {why}', stacklevel=1)


@dataclass(eq=False)
class _Llama4Forward:
    """The model's own gives every token to every expert, and most of them as zeros."""

    block: Any
    activation: str

    def __call__(self, hidden_states: Tensor) -> Any:
        block, router, experts = self.block, self.block.router, self.block.experts
        if not _is_plain(experts, "TextExperts", "down_proj") or self.activation not in ACTIVATIONS:
            _warn("Llama4TextMoe", "it runs only whole 16-bit experts that nothing has wrapped")
            return type(block).forward(block, hidden_states)
        x, dtype = (
            hidden_states.reshape(-1, hidden_states.shape[-1]),
            dtype_in_use(experts.down_proj),
        )
        direct = _is_plain(router, "Router", "weight") and x.dtype == router.weight.dtype in DTYPES
        direct = direct and not router._forward_hooks  # One of them records the logits.
        logits = ops.linear(x, router.weight, invariant=False) if direct else router(x)[1]
        routed = ops.fused_topk_experts(
            x.to(dtype),
            experts.gate_up_proj.to(dtype).mT,
            experts.down_proj.to(dtype).mT,
            logits,
            topk=router.top_k,
            scoring_func="sigmoid",
            activation=ACTIVATIONS[self.activation],
            weight_first=True,
        )
        return block.shared_expert(x) + routed.to(x.dtype), logits


def _has_experts(config: Any) -> bool:
    settings = vars(config) | getattr(getattr(config, "ffn_config", None), "__dict__", {})
    counts = (value for name, value in settings.items() if _COUNTS_EXPERTS.fullmatch(name))
    return any(type(count) is int and count > 1 for count in counts)


def _adopt(model: Any) -> None:
    modules = list(model.modules())
    dispatching = [m for m in modules if hasattr(m, "is_concatenated")]
    for experts in dispatching:
        gate_of(experts)  # Now, so that layers which are compiled one by one can share a graph.
    if blocks := list(filter(is_llama4_block, modules)):
        for block in blocks:
            forward = _Llama4Forward(block, model.config.get_text_config().hidden_act)
            setattr(block, forward_name(block), forward)
    elif _has_experts(model.config) and not dispatching:
        _warn(model.config.model_type, "transformers runs this model's own code")


def _release(model: Any) -> None:
    for block in filter(is_llama4_block, model.modules()):
        if isinstance(getattr(block, name := forward_name(block)), _Llama4Forward):
            delattr(block, name)
            if name != "forward":
                setattr(block, name, type(block).forward.__get__(block))


def _refuse_leaving(model: Any) -> None:
    if any(hasattr(m, "weight_format") and hasattr(m, "is_concatenated") for m in model.modules()):
        raise InvalidArgumentError(
            "the model's experts are packed for tilemoe; load it again for another "
            "experts_implementation"
        )


def _with_four_bits(choose: Any) -> Any:
    @functools.wraps(choose)
    def get_hf_quantizer(config: Any, given: Any, device_map: Any, *rest: Any, **named: Any) -> Any:
        stored = getattr(config, "quantization_config", None)
        settings = stored if isinstance(stored, dict) else getattr(stored, "__dict__", {})
        wanted = getattr(config, "_experts_implementation", None) == "tilemoe"
        if wanted and config.model_type == "gpt_oss" and settings.get("quant_method") == "mxfp4":
            from tilemoe.integrations.transformers_mxfp4 import quantizer_for

            if (quantizer := quantizer_for(config, given)) is not None:
                return quantizer, config, device_map
        quantizer, *others = choose(config, given, device_map, *rest, **named)
        if wanted and type(quantizer).__name__ == "FineGrainedFP8HfQuantizer":
            from tilemoe.integrations.transformers_fp4 import Fp4Quantizer

            quantizer = Fp4Quantizer.in_place_of(quantizer, config)
        return quantizer, *others

    return get_hf_quantizer


def _wrap(module: ModuleType) -> None:
    base = module.PreTrainedModel
    post_init, choose = base.post_init, getattr(base, "set_experts_implementation", None)
    if choose is None or hasattr(post_init, "for_tilemoe"):
        return

    @functools.wraps(post_init)
    def after_init(model: torch.nn.Module) -> None:
        post_init(model)
        if getattr(model.config, "_experts_implementation", None) == "tilemoe":
            _adopt(model)

    @functools.wraps(choose)
    def after_choice(model: torch.nn.Module, experts_implementation: Any) -> None:
        if isinstance(name := experts_implementation, dict):
            name = name.get("text_config", name.get(""))
        if name not in (None, "tilemoe"):
            _refuse_leaving(model)
        choose(model, experts_implementation)
        if name is not None:
            (_adopt if name == "tilemoe" else _release)(model)

    after_init.for_tilemoe = True  # type: ignore[attr-defined]
    base.post_init, base.set_experts_implementation = after_init, after_choice
    vars(module)["get_hf_quantizer"] = _with_four_bits(module.get_hf_quantizer)


def install() -> None:
    after_import("transformers.modeling_utils", _wrap)
