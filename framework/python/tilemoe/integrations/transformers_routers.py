"""tilemoe's routers in place of a transformers model's own."""

import copy
import operator
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilemoe import ops
from tilemoe.errors import InvalidArgumentError
from tilemoe.integrations.probing import origin, settings_of
from tilemoe.integrations.transformers_models import forward_name, is_llama4_block
from tilemoe.integrations.transformers_recipes import Recipe, probe_router
from tilemoe.layer.router import normed, top_k


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None, precision: str) -> Tensor:
    x = x.reshape(-1, weight.shape[1])
    if x.dtype == weight.dtype != torch.float32:
        out_dtype = "float32" if precision == "float32" else "auto"
        logits: Tensor = ops.linear(x, weight, bias, out_dtype, invariant=False)
        return logits
    with torch.autocast(x.device.type, enabled=False):
        bias = None if bias is None else bias.float()
        return torch.nn.functional.linear(x.float(), weight.float(), bias)


@dataclass(eq=False)
class _Forward:
    """Other backends get the router's own forward."""

    block: Any
    router: Any
    experts: Any
    own: Callable[..., Any]
    settings: tuple[Any, ...]
    recipe: Recipe | None

    def __call__(self, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Any:
        if self.experts.config._experts_implementation == "tilemoe":
            if settings_of(self.router) != self.settings:
                self._probe_again()
            if (recipe := self.recipe) is not None:
                given = dict(zip(recipe.arguments, arguments, strict=False)) | keywords
                return self._route(recipe, hidden_states, given)
        return self.own(self.router, hidden_states, *arguments, **keywords)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Forward":
        """A router that is copied alone, as by peft's modules_to_save, shares the experts."""
        made = memo[id(self)] = copy.copy(self)
        made.router = copy.deepcopy(self.router, memo)
        if id(self.block) in memo:
            made.block, made.experts = memo[id(self.block)], copy.deepcopy(self.experts, memo)
        return made

    def _probe_again(self) -> None:
        self.settings, self.recipe = settings_of(self.router), probe_router(self.router, self.own)
        if self.recipe is None:
            name = type(self.router).__name__
            warnings.warn(f"{name} has changed, and runs its own code again", stacklevel=1)

    def _route(self, recipe: Recipe, x: Tensor, given: dict[str, Any]) -> tuple[Tensor, ...]:
        def tensor(name: str | None) -> Any:
            if name is None or name in recipe.arguments:
                return given.get(name or "")
            return operator.attrgetter(name)(self.router)

        if recipe.norm is not None:
            x = normed(x.reshape(-1, x.shape[-1]), tensor(recipe.norm[0]), recipe.norm[1])
        logits = _logits(x, tensor(recipe.matrix), tensor(recipe.logit_bias), recipe.logits)
        if recipe.logit_cap:
            logits = (logits.float() / recipe.logit_cap).tanh() * recipe.logit_cap
        choice = dict(recipe.choice)
        for name in "correction_bias", "expert_scale":
            if (vector := tensor(getattr(recipe, name))) is not None:
                choice[name] = vector if vector.dim() == 1 else vector.flatten()
        if recipe.table is not None:
            choice["given_ids"] = tensor(recipe.table)
            choice["token_ids"] = tensor(recipe.arguments[0]).reshape(-1)
        if "forward" in self.experts.__dict__:  # Expert parallelism wraps it, and indexes by ids.
            choice["id_dtype"] = "int64"
        routes = top_k(logits, choice)
        logits = logits.float() if recipe.logits == "widened" else logits
        results = logits.softmax(1) if recipe.gives_softmax else logits, *routes
        return tuple([results[role] for role in recipe.order])


def _child(block: Any, *names: str) -> Any:
    """Within any wrappers of peft's, which call it."""
    child = next((block._modules[name] for name in names if name in block._modules), None)
    while child is not None and "base_layer" in child._modules:
        child = child.base_layer
    return child


def _replacement(block: Any, recipes: dict[Any, Recipe | None]) -> _Forward:
    """`recipes` spares a probe of each of a model's equal routers."""
    found = _child(block, "gate", "router")
    router: Any = block if found is None else found
    own = getattr(router, forward_name(router))
    if isinstance(own, _Forward):
        return own
    is_its_method = getattr(own, "__self__", None) is router
    cause = "which tilemoe does not know"
    if any(parameter.is_meta for parameter in router.parameters()):
        cause = "whose weights are not loaded"
    elif found is not None and is_its_method:
        settings = settings_of(router)
        shapes = [(name, tuple(t.shape), t.dtype) for name, t in router.named_parameters()]
        key = own.__func__, settings, id(getattr(router, "config", None)), *shapes
        if key not in recipes:
            recipes[key] = probe_router(router, own.__func__)
        if recipes[key] is not None:
            experts = _child(block, "experts")
            return _Forward(block, router, experts, own.__func__, settings, recipes[key])
        cause = "which computes something else than tilemoe's routers can"
    raise InvalidArgumentError(
        f"replace_routers: {type(block).__name__} routes by {origin(own)}, {cause}"
    )


def replace_routers(model: torch.nn.Module) -> None:
    """Has the routers of a transformers model run on tilemoe's ops whenever its experts do.

    Modules and weights stay the model's. If it raises, nothing has changed.
    """
    blocks = [m for m in model.modules() if hasattr(_child(m, "experts"), "config")]
    # Llama 4's routers already run with its experts.
    if not blocks and not any(map(is_llama4_block, model.modules())):
        raise InvalidArgumentError(f"replace_routers: {type(model).__name__} has no routed experts")
    recipes: dict[Any, Recipe | None] = {}
    for forward in [_replacement(block, recipes) for block in blocks]:
        setattr(forward.router, forward_name(forward.router), forward)
