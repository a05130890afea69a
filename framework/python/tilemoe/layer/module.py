"""The layer as a PyTorch module."""

import operator
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tilemoe import devices, onnx, ops
from tilemoe._arguments import require_tensor
from tilemoe.errors import InvalidArgumentError
from tilemoe.group import Group
from tilemoe.layer import branch, routed, state
from tilemoe.layer.checkpoint import Checkpoint
from tilemoe.layer.config import LayerConfig
from tilemoe.layer.weights import DTYPES, Experts, Weights, check, form_of, local_experts, seeded

_SHARED = tuple(f"shared_{name}" for name in Experts._fields)


class MoELayer(torch.nn.Module):
    """One rank's part of a layer, for inference. With no `group` it holds all the experts.

    With `invariant`, a token gets the same bits in any batch and on any number of ranks.
    """

    router: torch.Tensor
    correction_bias: torch.Tensor | None
    shared_gate: torch.Tensor | None
    unit_weight: torch.Tensor
    first_id: torch.Tensor
    _checked_form: tuple[Any, ...] = ()  # Of the parameters, when they were last found sound.

    def __init__(
        self,
        config: LayerConfig,
        weights: Weights,
        group: Group | None = None,
        *,
        invariant: bool = False,
    ) -> None:
        super().__init__()
        self.local_experts = local_experts(config, group)
        self.config, self.group, self.invariant = config, group, invariant
        self._check(weights)

        tensors: dict[str, torch.Tensor | None] = {
            "router": weights.router,
            "correction_bias": weights.correction_bias,
            **weights.experts._asdict(),
            **dict(zip(_SHARED, weights.shared or [None] * len(_SHARED), strict=True)),
            "shared_gate": weights.shared_gate,
        }
        for name, tensor in tensors.items():
            frozen = None if tensor is None else torch.nn.Parameter(tensor.detach(), False)
            self.register_parameter(name, frozen)
        self._reset_unit_route()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "group":
            if (experts := local_experts(self.config, value)) != self.local_experts:
                raise InvalidArgumentError(
                    f"layer: it holds the experts in {self.local_experts}, "
                    f"but with that group it would need those in {experts}"
                )
            if value is not None and value.device.type != "cpu":
                routed.load_kernels(torch.empty(0, self.config.hidden, device=value.device))
        super().__setattr__(name, value)
        if name == "config":
            self._routed_scale = str(float(value.routed_scale))  # torch.compile keeps it constant.
            self._checked_form = ()
        elif name == "router":
            self._reset_unit_route()

    @classmethod
    @torch.inference_mode(False)  # Or the weights could never be updated outside it.
    def from_pretrained(
        cls,
        folder: str | os.PathLike[str],
        layer: int,
        group: Group | None = None,
        *,
        invariant: bool = False,
        dtype: torch.dtype | None = None,
        device: str | torch.device | None = None,
    ) -> "MoELayer":
        """Reads this rank's part of a layer from the folder of a Hugging Face checkpoint.

        `dtype` is that of the tokens: by default bfloat16, unless the model is in float16. `device`
        is by default the group's, or else the best there is.
        """
        checkpoint = Checkpoint(Path(folder))
        experts = local_experts(checkpoint.config, group)
        weights = checkpoint.read(layer, experts, dtype or checkpoint.dtype, _place(device, group))
        return cls(checkpoint.config, weights, group, invariant=invariant)

    @classmethod
    @torch.inference_mode(False)
    def from_seed(
        cls,
        config: LayerConfig,
        seed: int = 0,
        group: Group | None = None,
        *,
        invariant: bool = False,
        dtype: torch.dtype = torch.bfloat16,
        device: str | torch.device | None = None,
    ) -> "MoELayer":
        """Random weights, which on one kind of device are the same for any number of ranks."""
        weights = seeded(config, local_experts(config, group), seed, dtype, _place(device, group))
        return cls(config, weights, group, invariant=invariant)

    @property
    def weights(self) -> Weights:
        tensors: Any = self._parameters
        shared = Experts(*[tensors[name] for name in _SHARED])
        return Weights(
            tensors["router"],
            Experts(*[tensors[name] for name in Experts._fields]),
            tensors["correction_bias"],
            shared if self.config.shared_intermediate else None,
            tensors["shared_gate"],
        )

    def route(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's weights and expert ids, as [tokens, top-k], from float32 logits."""
        config, scale = self.config, float(self._routed_scale)
        logits = self._logits(self._rows(x), self.router)
        choice = (config.topk, config.groups, config.topk_groups, config.renormalize)
        if config.correction_bias:
            top = ops.biased_grouped_topk(logits, self.correction_bias, *choice, scale)
        elif (config.scoring, config.groups, scale) == ("softmax", 1, 1):
            top = ops.topk_softmax(logits, config.topk, config.renormalize)
        else:
            top = ops.grouped_topk(logits, *choice, config.scoring, scale)
        return top[0], top[1]

    def forward(
        self,
        x: torch.Tensor,
        max_tokens: int | None = None,
        *,
        routing: tuple[torch.Tensor, torch.Tensor] | None = None,
    ) -> torch.Tensor:
        """Takes tokens [..., hidden], and returns as many. On a group, every rank calls.

        `max_tokens` is a bound on every rank's tokens in this call, and equal on all. Up to the
        group's `ll_max_tokens` it selects the low-latency exchange. Default: the group's own.
        `routing` replaces what `route` would give.
        """
        if max_tokens is not None and not isinstance(max_tokens, int | torch.SymInt):
            max_tokens = _integer(max_tokens)
        weights = self._checked_weights()
        rows, experts, stack = self._rows(x), weights.experts, weights.shared
        if stack is None:
            y = self._routed(experts, rows, max_tokens, routing)
        elif self.group is None and branch.pays(rows):
            shared = rows.new_empty(rows.shape)
            with branch.beside(rows.device, lambda: self._shared(stack, rows, shared)):
                y = self._routed(experts, rows, max_tokens, routing)
            y = y + shared
        else:
            y, shared = self._routed(experts, rows, max_tokens, routing), self._shared(stack, rows)
            # ONNX Runtime cannot add in bfloat16.
            y = (y.float() + shared.float()).to(x.dtype) if onnx.is_exporting() else y + shared
        return y if x.dim() == 2 else y.view(x.shape)

    def route_to_shared(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self.shared_gate is None:
            return self.unit_weight.expand(x.shape[0], 1), self.first_id.expand(x.shape[0], 1)
        logit = self._logits(x, self.shared_gate)
        weight, ids = ops.grouped_topk(logit, 1, 1, 1, scoring_func="sigmoid")
        return weight, ids

    def _reset_unit_route(self) -> None:
        """The route to shared experts that have no gate. No state dict holds it, so it is written
        again whenever memory may have changed: in place, as a captured graph knows its address."""
        device = self.router.device
        for name, value, dtype in ("unit_weight", 1, torch.float32), ("first_id", 0, torch.int32):
            buffer = self._buffers.get(name)
            if buffer is None or buffer.device != device or buffer.dtype != dtype:
                with torch.inference_mode(False):
                    buffer = torch.empty(1, 1, dtype=dtype, device=device)
                self.register_buffer(name, buffer, persistent=False)
            buffer.data.fill_(value)
        self._checked_form = ()  # The route is for the parameters as they are now.

    def _check(self, weights: Weights) -> None:
        check(weights, self.config, len(self.local_experts))
        if not torch.compiler.is_compiling():
            for stack in filter(None, (weights.experts, weights.shared)):
                dtype = weights.router.dtype
                routed.Compute(stack, self.config.activation, self.invariant, dtype).rehearse()

    def _checked_weights(self) -> Weights:
        """Parameters can change unseen, as through `.data`, and a dispatch cannot be undone."""
        weights = self.weights
        if torch.compiler.is_compiling():  # Once, while tracing; guards then stand in for it.
            self._check(weights)
        elif (form := form_of(self._parameters.values())) != self._checked_form:
            for name, tensor in self.named_parameters(recurse=False):
                if tensor.device != (device := self.router.device):
                    raise InvalidArgumentError(
                        f"layer: {name} is on {tensor.device}, but router is on {device}"
                    )
            self._check(weights)
            self._reset_unit_route()
            self._checked_form = form
        return weights

    def _compute(self, experts: Experts) -> routed.Compute:
        return routed.Compute(experts, self.config.activation, self.invariant, self.router.dtype)

    def _routed(
        self, experts: Experts, x: torch.Tensor, max_tokens: int | None, routing: Any
    ) -> torch.Tensor:
        compute = self._compute(experts)
        if self.group is None and routing is None and type(self).route is MoELayer.route:
            return self._route_and_compute(compute, x)
        routes = self.route(x) if routing is None else _weights_and_ids(routing)
        if self.group is None:
            return routed.on_one_rank(compute, x, *routes)
        bound = self.group.settings.max_tokens if max_tokens is None else max_tokens
        return routed.on_group(compute, self.group, bound, x, *routes, layer_id=self.router)

    def _shared(
        self, stack: Experts, x: torch.Tensor, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        return routed.on_one_rank(self._compute(stack), x, *self.route_to_shared(x), out)

    def _route_and_compute(self, compute: routed.Compute, x: torch.Tensor) -> torch.Tensor:
        """The bits of `route` followed by the experts, in one op."""
        config = self.config
        return routed.from_logits(
            compute,
            x,
            self._logits(x, self.router),
            correction_bias=self.correction_bias,
            topk=config.topk,
            renormalize=config.renormalize,
            scoring_func=config.scoring,
            num_expert_group=config.groups,
            topk_group=config.topk_groups,
            routed_scaling_factor=float(self._routed_scale),
        )

    def _rows(self, x: torch.Tensor) -> torch.Tensor:
        require_tensor("layer", "x", x)
        hidden, dtype = self.config.hidden, self.router.dtype
        if x.dim() == 0 or x.shape[-1] != hidden or x.dtype != dtype:
            raise InvalidArgumentError(
                f"layer: x is {x.dtype} {list(x.shape)}, but must be {dtype} [..., {hidden}]"
            )
        return x if x.dim() == 2 else x.reshape(-1, hidden)

    def _logits(self, x: torch.Tensor, matrix: torch.Tensor) -> Any:
        return ops.linear(x, matrix, out_dtype="float32", invariant=self.invariant)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """`to(dtype)` only turns one 16-bit dtype into the other. Otherwise tensors just move."""

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            changed = fn(tensor)
            kept = changed.dtype == tensor.dtype or {tensor.dtype, changed.dtype} == set(DTYPES)
            return changed if kept else tensor.to(changed.device)

        super()._apply(convert, recurse)
        self._reset_unit_route()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if len(held := self.local_experts) < self.config.num_experts:
            bounds = torch.tensor([held.start, held.stop], device=self.router.device)
            destination[prefix + state.EXPERTS_KEY] = bounds

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        # As the last hook, the check sees what the caller's hooks have made of the state dict.
        with self.register_load_state_dict_pre_hook(MoELayer._check_state):
            super()._load_from_state_dict(*arguments, **keywords)
        self._reset_unit_route()

    def _check_state(self, tensors: Any, prefix: str, metadata: Any, *_: Any) -> None:
        """Refuses before anything is copied. A state dict need not say which experts it has."""
        if (key := prefix + state.EXPERTS_KEY) in tensors:
            state.check_experts(key, tensors.pop(key), self.local_experts)
        assign = metadata.get("assign_to_params_buffers", False)
        state.check_tensors(tensors, prefix, self._parameters, assign)

    def extra_repr(self) -> str:
        held = self.local_experts
        return f"{self.config}, experts {held.start} to {held.stop - 1}, invariant={self.invariant}"


def _integer(max_tokens: Any) -> int:
    try:
        return operator.index(max_tokens)
    except TypeError:
        raise InvalidArgumentError(
            f"layer: max_tokens is a {type(max_tokens).__name__}, not an integer"
        ) from None


def _weights_and_ids(routing: Any) -> tuple[torch.Tensor, torch.Tensor]:
    if isinstance(routing, torch.Tensor) or len(routing) != 2:
        found = "is a tensor" if isinstance(routing, torch.Tensor) else f"has {len(routing)} parts"
        raise InvalidArgumentError(f"layer: routing {found}, but must be (weights, ids)")
    weights, ids = routing
    require_tensor("layer", "routing[0]", weights)
    require_tensor("layer", "routing[1]", ids)
    if not weights.is_floating_point() or ids.is_floating_point():
        raise InvalidArgumentError(
            f"layer: routing is ({weights.dtype}, {ids.dtype}), but must be (weights, ids)"
        )
    return weights, ids


def _place(device: str | torch.device | None, group: Group | None) -> torch.device:
    if device is None:
        return devices.resolve() if group is None else group.device
    return torch.device("meta") if str(device) == "meta" else devices.resolve(device)
