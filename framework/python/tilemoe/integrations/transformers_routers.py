"""tilemoe's routers in place of a transformers model's own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilemoe import ops
from tilemoe.errors import InvalidArgumentError
from tilemoe.integrations.transformers_experts import origin

Route = Callable[[Any, Tensor], tuple[Tensor, ...]]  # Gives logits, weights and ids.


def _logits(router: Any, x: Tensor, out_dtype: str = "auto") -> Tensor:
    weight, bias = router.weight, getattr(router, "bias", None)
    x = x.reshape(-1, weight.shape[1])
    if x.dtype == weight.dtype != torch.float32:
        logits: Tensor = ops.linear(x, weight, bias, out_dtype, invariant=False)
        return logits
    with torch.autocast(x.device.type, enabled=False):
        bias = None if bias is None else bias.float()
        return torch.nn.functional.linear(x.float(), weight.float(), bias)


def _softmax(router: Any, x: Tensor) -> tuple[Tensor, ...]:
    """Those that have no such setting take the softmax of the chosen logits, which is the same."""
    logits = _logits(router, x)
    top = ops.topk_softmax(logits, router.top_k, getattr(router, "norm_topk_prob", True))
    return logits, top[0], top[1]


def _granite(router: Any, x: Tensor) -> tuple[Tensor, ...]:
    logits, weights, ids = _softmax(router, x)
    return logits.float(), weights, ids


def _deepseek_v2(router: Any, x: Tensor) -> tuple[Tensor, ...]:
    logits = _logits(router, x, "float32")
    groups = (1, 1) if router.topk_method == "greedy" else (router.num_group, router.topk_group)
    scale = router.routed_scaling_factor
    return logits, *ops.grouped_topk(logits, router.top_k, *groups, False, "softmax", scale)


def _deepseek_v3(router: Any, x: Tensor) -> tuple[Tensor, ...]:
    logits, bias = _logits(router, x, "float32"), router.e_score_correction_bias.float()
    choice = router.top_k, router.num_group, router.topk_group, router.norm_topk_prob
    return logits, *ops.biased_grouped_topk(logits, bias, *choice, router.routed_scaling_factor)


_ROUTES: dict[str, Route] = {
    f"transformers.models.{family}.modeling_{family}.{name}.forward": route
    for family, name, route in [
        ("mixtral", "MixtralTopKRouter", _softmax),
        ("qwen2_moe", "Qwen2MoeTopKRouter", _softmax),
        ("qwen3_moe", "Qwen3MoeTopKRouter", _softmax),
        ("olmoe", "OlmoeTopKRouter", _softmax),
        ("gpt_oss", "GptOssTopKRouter", _softmax),
        ("granitemoe", "GraniteMoeTopKRouter", _granite),
        ("deepseek_v2", "DeepseekV2TopkRouter", _deepseek_v2),
        ("deepseek_v3", "DeepseekV3TopkRouter", _deepseek_v3),
    ]
}


@dataclass(eq=False)
class _Forward:
    """Other backends get the router's own forward: they need int64 ids, or gradients."""

    router: torch.nn.Module
    config: Any
    route: Route
    step: int  # -1 if the results go in reverse.

    def __call__(self, hidden_states: Tensor) -> Any:
        if self.config._experts_implementation == "tilemoe":
            return self.route(self.router, hidden_states)[:: self.step]
        return type(self.router).forward(self.router, hidden_states)


def _agree(ours: tuple[Tensor, ...], theirs: tuple[Tensor, ...]) -> bool:
    """Up to rounding and to ties, which change the ids but not the weights."""
    forms = [[(t.shape, t.is_floating_point()) for t in results] for results in (ours, theirs)]
    return forms[0] == forms[1] and all(
        (a.float().sort().values - b.float().sort().values).norm() <= 0.05 * b.float().norm()
        for a, b in zip(ours[:2], theirs[:2], strict=True)
    )


def _forward_name(router: Any) -> str:
    """accelerate wraps the forward of a module that it has placed, and keeps it under this name."""
    return "_old_forward" if hasattr(router, "_old_forward") else "forward"


@torch.no_grad()
def _replacement(block: Any) -> _Forward:
    """What a router returns has changed between versions, so each is tried on a token."""
    router = getattr(block, "gate", getattr(block, "router", block))
    own = getattr(router, _forward_name(router))
    if isinstance(own, _Forward):
        return own
    if (route := _ROUTES.get(origin(own))) is None:
        cause = "which tilemoe does not know"
    elif router.weight.is_meta:
        cause = "whose weights are not loaded"
    else:
        seeded = torch.Generator().manual_seed(0)
        x = torch.randn(
            1, router.weight.shape[1], generator=seeded, dtype=torch.float32, device="cpu"
        )
        x = x.to(router.weight)
        with torch.autocast(x.device.type, enabled=False):
            ours, theirs = route(router, x), tuple(own(x))
        for step in 1, -1:
            if _agree(ours, theirs[::step]):
                return _Forward(router, block.experts.config, route, step)
        cause = "which computes something else in this version of transformers"
    raise InvalidArgumentError(
        f"replace_routers: {type(block).__name__} routes by {origin(own)}, {cause}"
    )


def replace_routers(model: torch.nn.Module) -> None:
    """Has the routers of a transformers model run on tilemoe's ops whenever its experts do.

    Modules and weights stay the model's. If it raises, nothing has changed.
    """
    blocks = [m for m in model.modules() if hasattr(getattr(m, "experts", None), "config")]
    if not blocks:
        raise InvalidArgumentError(f"replace_routers: {type(model).__name__} has no routed experts")
    for forward in [_replacement(block) for block in blocks]:
        setattr(forward.router, _forward_name(forward.router), forward)
