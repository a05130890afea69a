"""What a layer holds, and how that is moved, saved and replaced."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch

from tilemoe.errors import InvalidArgumentError
from tilemoe.group import Group
from tilemoe.layer import state, training, updates
from tilemoe.layer.config import LayerConfig
from tilemoe.layer.family import Family, Names
from tilemoe.layer.weights import DTYPES, Experts, Extras, Weights

SHARED = tuple(f"shared_{name}" for name in Experts._fields)

_Self = TypeVar("_Self", bound="Parameters")


def as_integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InvalidArgumentError(
            f"layer: {name} is a {type(value).__name__}, not an integer"
        ) from None


class Parameters(torch.nn.Module):
    """The part of MoELayer that computes nothing."""

    config: LayerConfig
    group: Group | None
    local_experts: range
    router: torch.Tensor
    correction_bias: torch.Tensor | None
    shared_gate: torch.Tensor | None
    _dtype: torch.dtype | None = None  # Of the tokens, if the router does not show it.
    _once_wide: tuple[str, ...] = ()  # Those `state.stacks` that the first release had in 16 bits.
    _origin: tuple[int | None, Names] = None, Names()  # Its number and names in a checkpoint.

    def load_weights(
        self,
        tensors: Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]],
        *,
        layer: int | None = None,
        family: Family | None = None,
        transposed: bool | None = None,
        complete: bool = False,
    ) -> list[str]:
        """Writes any of its weights in place, from tensors of 16 bits or more under a checkpoint's
        names or its own, and gives the names that it took. It quantises what it holds quantised,
        and skips other modules' tensors and other ranks' experts.

        `layer` and `family` are by default those that it was loaded as. `transposed` tells of
        stacked experts, if their shapes do not. `complete` refuses tensors that would leave any
        weight as it was, as a misspelt name does.
        """
        number = self._origin[0] if layer is None else as_integer("layer", layer)
        if computed := self._tensors().keys() - self._parameters.keys():
            raise InvalidArgumentError(
                f"load_weights: the layer's {min(computed)} is parametrized, so cannot be written"
            )
        update = updates.Update(self._parameters, self.config, self.local_experts, self.dtype)
        names = self._origin[1] if family is None else family.names
        return update.apply(updates.by_name(tensors), number, names, transposed, complete)

    def requires_grad_(self: _Self, requires_grad: bool = True) -> _Self:
        """Quantised experts and the correction bias stay frozen."""
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(requires_grad and training.is_trainable(name, parameter))
        return self

    def _tensors(self) -> dict[str, Any]:
        """By name. This evaluates any parametrizations, such as peft's adapters."""
        if "parametrizations" not in self._modules:
            return self._parameters
        computed: Any = self._modules["parametrizations"]
        return self._parameters | {name: getattr(self, name) for name in computed}

    @property
    def dtype(self) -> torch.dtype:
        """That of the tokens."""
        router = self._parameters.get("router")  # Quicker than a module's attribute.
        return self._dtype or (self.router if router is None else router).dtype

    @property
    def extras(self) -> Extras:
        tensors = self._tensors()
        return Extras(*[tensors.get(name) for name in Extras._fields])

    @property
    def weights(self) -> Weights:
        tensors = self._tensors()
        shared = Experts(*[tensors[name] for name in SHARED])
        return Weights(
            tensors["router"],
            Experts(*[tensors[name] for name in Experts._fields]),
            tensors["correction_bias"],
            shared if self.config.shared_intermediate else None,
            tensors["shared_gate"],
        )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """`to(dtype)` only turns one 16-bit dtype into the other. Otherwise tensors just move."""

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            changed = fn(tensor)
            kept = changed.dtype == tensor.dtype or {tensor.dtype, changed.dtype} == set(DTYPES)
            return changed if kept else tensor.to(changed.device)

        if self._dtype is not None:
            self._dtype = convert(self.router.new_empty(0, dtype=self._dtype)).dtype
        return super()._apply(convert, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if len(held := self.local_experts) < self.config.num_experts:
            bounds = torch.tensor([held.start, held.stop], device=self.router.device)
            destination[prefix + state.EXPERTS_KEY] = bounds

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        dtype = self.dtype
        # As the last hook, the check sees what the caller's hooks have made of the state dict.
        with self.register_load_state_dict_pre_hook(Parameters._check_state):
            super()._load_from_state_dict(*arguments, **keywords)
        w1 = self.weights.experts.w1  # Assigned tensors bring their dtypes.
        dtype = w1.dtype if w1.dtype in DTYPES else dtype
        self._dtype = dtype if self.router.dtype == torch.float32 else None

    def _check_state(self, tensors: Any, prefix: str, metadata: Any, *_: Any) -> None:
        """Refuses before anything is copied. A state dict need not say which experts it has."""
        if (key := prefix + state.EXPERTS_KEY) in tensors:
            state.check_experts(key, tensors.pop(key), self.local_experts)
        assign = metadata.get("assign_to_params_buffers", False)
        stacks = [s for s in self._once_wide if state.has_wide_experts(tensors, prefix + s)]
        config, room = state.room_for_wide(
            self._parameters, self.config, stacks, self.dtype, assign
        )
        state.check_tensors(tensors, prefix, self._parameters | room, assign)
        state.check_packing(tensors, prefix, config)
        if not assign:
            state.warn_of_rounding(key := f"{prefix}router", tensors.get(key), self.router.dtype)
        if room:
            self._parameters.update(room)
            self.config = config
