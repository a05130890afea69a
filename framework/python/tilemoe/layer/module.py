"""The layer as a PyTorch module."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from tilemoe import devices, ops
from tilemoe._arguments import require_tensor
from tilemoe.errors import InvalidArgumentError
from tilemoe.group import Group
from tilemoe.layer import arguments, data_parallel, replay, routed, router, state, training
from tilemoe.layer.checkpoint import Checkpoint
from tilemoe.layer.config import LayerConfig
from tilemoe.layer.family import Family
from tilemoe.layer.parameters import SHARED, Parameters, as_integer
from tilemoe.layer.sources import source_of
from tilemoe.layer.weights import (
    DTYPES,
    NO_EXTRAS,
    Experts,
    Extras,
    Weights,
    check,
    check_types,
    dtype_of,
    form_of,
    local_experts,
    rounded,
    seeded,
    seeded_extras,
)
from tilemoe.quantization import PLAIN, Packing

_Held = dict[str, Any]  # The layer's tensors, as a call sees them.
_Marks = dict[str, torch.Tensor]  # Those of input_ids, padding and num_tokens that a call has.


class MoELayer(Parameters):
    """One rank's part of a layer. With no `group` it holds all the experts. Its parameters are
    frozen until `requires_grad_()`.

    With `invariant`, a token gets the same bits in any batch and on any number of ranks. `dtype`
    is that of the tokens. It is the router's; or if that is float32, by default the experts' or
    else bfloat16. `max_workspace` caps a call's scratch memory, in bytes; 0 is no cap.

    Two attributes change a call's time, and not its bits. With `overlap`, rows return to their
    ranks while the experts still run. `max_cores` limits the GEMMs' multiprocessors.
    """

    max_workspace = 0
    max_cores = 0
    overlap = False
    _checked_form: tuple[Any, ...] = ()  # Of the parameters, when they were last found sound.

    def __init__(
        self,
        config: LayerConfig,
        weights: Weights,
        group: Group | None = None,
        *,
        invariant: bool = False,
        extras: Extras = NO_EXTRAS,
        dtype: torch.dtype | None = None,
        max_workspace: int = 0,
    ) -> None:
        super().__init__()
        self.max_workspace = max_workspace
        self.local_experts = local_experts(config, group)
        self.config, self.group, self.invariant = config, group, invariant
        check_types(weights, extras)
        dtype = dtype or dtype_of(weights)
        self._check(weights, extras, dtype)
        if weights.router.dtype == torch.float32:
            self._dtype = dtype

        tensors: dict[str, torch.Tensor | None] = {
            "router": weights.router,
            "correction_bias": weights.correction_bias,
            **weights.experts._asdict(),
            **dict(zip(SHARED, weights.shared or [None] * len(SHARED), strict=True)),
            "shared_gate": weights.shared_gate,
            **{name: tensor for name, tensor in extras._asdict().items() if tensor is not None},
        }
        state.check_packing(tensors, "", config)
        for name, tensor in tensors.items():
            frozen = None if tensor is None else torch.nn.Parameter(tensor.detach(), False)
            self.register_parameter(name, frozen)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("max_workspace", "max_cores") and (value := as_integer(name, value)) < 0:
            raise InvalidArgumentError(f"layer: {name} is {value}, a negative number")
        if name == "group":
            if (experts := local_experts(self.config, value)) != self.local_experts:
                raise InvalidArgumentError(
                    f"layer: it holds the experts in {self.local_experts}, "
                    f"but with that group it would need those in {experts}"
                )
            if value is not None and value.device.type != "cpu":
                routed.load_kernels(torch.empty(0, self.config.hidden, device=value.device))
        data_parallel.check_sharding(name, value, vars(self).get("group"))
        super().__setattr__(name, value)
        if name == "config":
            self._of_choice, self._of_experts = (
                arguments.of_choice(value),
                arguments.of_experts(value),
            )
            self._of_norm = arguments.Attributes(router_norm=value.router_norm)
            gates = value.gate_function(), value.gate_function(shared=True)
            self._gates = [(name, arguments.Attributes(**constants)) for name, constants in gates]
            self._checked_form = ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.config = self.config  # An earlier release's pickle lacks what follows from it.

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
        revision: str | None = None,
        family: Family | None = None,
        max_workspace: int = 0,
    ) -> "MoELayer":
        """Reads this rank's part of a layer from a Hugging Face checkpoint: a folder, or a name on
        the hub, perhaps with a `revision`. `family` describes a model that tilemoe does not know.

        `dtype` is that of the tokens: by default bfloat16, unless the model is in float16. `device`
        is by default the group's, or else the best there is.
        """
        layer = as_integer("layer", layer)
        checkpoint = Checkpoint(source_of(folder, revision), family)
        held, dtype = local_experts(checkpoint.config_of(layer), group), dtype or checkpoint.dtype
        config, weights, extras = checkpoint.read_all(layer, held, dtype, _place(device, group))
        made = cls(config, weights, group, invariant=invariant, extras=extras, dtype=dtype)
        made.max_workspace, made._origin = max_workspace, (layer, checkpoint.names)
        made._once_wide = tuple(
            start
            for start, (packing, _, width) in state.stacks(config).items()
            if width and packing.bits == 8 and checkpoint.was_widened(width)
        )
        return made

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
        max_workspace: int = 0,
    ) -> "MoELayer":
        """Random weights, which on one kind of device are the same for any number of ranks."""
        recipe = config, local_experts(config, group), seed, dtype, _place(device, group)
        weights, extras = seeded(*recipe), seeded_extras(*recipe)
        made = cls(config, weights, group, invariant=invariant, extras=extras)
        made.max_workspace = max_workspace
        return made

    @torch.inference_mode(False)
    def quantized(
        self, weight_format: str, group_size: int = 0, *, shared: bool = False
    ) -> "MoELayer":
        """A layer whose routed experts are this one's, rounded to the nearest in a format of
        `pack_weights`; with `shared`, those too. It shares its other tensors with this one."""
        packing, config, weights = Packing(weight_format, group_size), self.config, self.weights
        if packing == PLAIN:
            raise InvalidArgumentError("layer: weight_format is 'plain', which rounds nothing")
        for name in ("experts", "shared") if shared and weights.shared else ("experts",):
            stack = getattr(weights, name)
            if stack.w1.dtype not in DTYPES:
                raise InvalidArgumentError(
                    f"layer: {name}.w1 is {stack.w1.dtype}, but only 16 bits can be quantised"
                )
            config = config.packed_as(packing, shared=name == "shared")
            packed = (rounded(w.detach(), w.shape, packing, w.dtype, w.device) for w in stack[:2])
            changed: Any = {name: Experts(*packed)}
            weights = weights._replace(**changed)
        made = MoELayer(
            config,
            weights,
            self.group,
            invariant=self.invariant,
            extras=self.extras,
            dtype=self.dtype,
            max_workspace=self.max_workspace,
        )
        made._origin, made.overlap, made.max_cores = self._origin, self.overlap, self.max_cores
        return made

    def route(
        self,
        x: torch.Tensor,
        *,
        input_ids: torch.Tensor | None = None,
        padding: torch.Tensor | None = None,
        num_tokens: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's weights and expert ids, as [tokens, top-k], from float32 logits."""
        rows, held = self._rows(x), self._tensors()
        marks = _flat(x, input_ids=input_ids, padding=padding, num_tokens=num_tokens)
        if training.wants_gradient(rows, *held.values()):
            rows = router.blanked(rows, marks)
        return router.top_k(self._router_logits(held, rows), self._choice(held, **marks))

    def forward(
        self,
        x: torch.Tensor,
        max_tokens: int | None = None,
        *,
        routing: tuple[torch.Tensor, torch.Tensor] | torch.Tensor | None = None,
        input_ids: torch.Tensor | None = None,
        padding: torch.Tensor | None = None,
        num_tokens: torch.Tensor | None = None,
        layer_id: torch.Tensor | None = None,
        return_routes: bool = False,
    ) -> Any:
        """Takes tokens [..., hidden], and returns as many. On a group, every rank calls.

        `max_tokens` is a bound on every rank's tokens in this call, and equal on all. Up to the
        group's `ll_max_tokens` it selects the low-latency exchange. Default: the group's own.
        `routing` replaces what `route` would give; or if it is ids alone, only the choice. A hash
        layer routes by `input_ids`. Rows where `padding` is true, and those from the int32
        `num_tokens` on, get no experts and become zero. `return_routes` gives (result, `Routes`).

        Ranks compare `layer_id`, a matrix that they hold alike for this layer. By default it is the
        router's weights; but where `routing` or a subclass replaces the router, there is none.
        """
        if max_tokens is not None and not isinstance(max_tokens, int | torch.SymInt):
            max_tokens = as_integer("max_tokens", max_tokens)
        held = self._tensors()
        self._check_parameters(held)
        rows, group, marks = self._rows(x), self.group, {}
        if input_ids is not None or padding is not None or num_tokens is not None:
            marks = _flat(x, input_ids=input_ids, padding=padding, num_tokens=num_tokens)
        if layer_id is not None:
            require_tensor("layer", "layer_id", layer_id)
            layer_id = layer_id.detach()
        logits = None
        by_steps = return_routes or training.wants_gradient(rows, *held.values())
        if by_steps:
            rows = router.blanked(rows, marks)
        if self._replaces("route"):
            routing = self.route(rows, **marks) if routing is None else routing
        elif isinstance(routing, torch.Tensor) or (routing is None and by_steps):
            ids = None if routing is None else replay.given_ids(self.config, x, routing)
            logits = self._router_logits(held, rows)
            routing = router.top_k(logits, self._choice(held, replayed=ids, **marks))
            layer_id = held["router"].detach() if layer_id is None else layer_id
        routing = None if routing is None else _weights_and_ids(routing)
        named = self._arguments(held, routing, marks)
        apart = "shared_w1" in named and self._replaces("route_to_shared")
        if apart:
            named = {name: value for name, value in named.items() if not name.startswith("shared_")}

        named["x"] = rows
        if group is not None:
            data_parallel.check_replication()
            named["token_bound"], named["layer_id"] = _token_bound(max_tokens, rows), layer_id
        y = routed.infer(group, named) if routing is None else training.call_layer(group, **named)
        if apart:
            y = y + self._shared(rows, marks)
        y = y if x.dim() == 2 else y.view(x.shape)
        return (y, replay.routes_of(self.config, logits, named)) if return_routes else y

    def _replaces(self, method: str) -> bool:
        return (
            getattr(type(self), method) is not getattr(MoELayer, method) or method in self.__dict__
        )

    def _shared(self, x: torch.Tensor, marks: _Marks) -> torch.Tensor:
        """The shared experts alone, as routed ones, by way of `route_to_shared`."""
        stack: Any = self.weights.shared
        compute = self._compute(stack, x.dtype, shared=True)
        weights, ids = self.route_to_shared(x)
        padding = {name: tensor for name, tensor in marks.items() if name != "input_ids"}
        named = compute.options | padding | {"topk_weights": weights, "topk_ids": ids}
        return training.call_layer(None, x=x, **stack._asdict(), **named)

    def route_to_shared(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scale = self._of_experts.named().get("shared_scale", 1.0)
        if self.shared_gate is None:
            ids = x.new_zeros(x.shape[0], 1, dtype=torch.int32)
            return torch.full_like(ids, scale, dtype=torch.float32), ids
        logit = ops.linear(x, self.shared_gate, None, "float32", self.invariant)
        weight, ids = ops.grouped_topk(logit, 1, 1, 1, False, "sigmoid", scale)
        return weight, ids

    def _arguments(self, held: _Held, routing: Any, marks: _Marks) -> dict[str, Any]:
        """Those of `moe_layer`, but for the tokens and the group's."""
        named = self._of_experts.named()
        named["invariant"], named["max_workspace"] = self.invariant, self.max_workspace
        if self.overlap or self.max_cores:
            named["overlap"], named["max_cores"] = self.overlap, self.max_cores
        taken = arguments.WITH_ROUTER if routing is None else arguments.EXPERT_TENSORS
        for name, tensor in held.items():
            if tensor is not None and name in taken:
                named[name] = tensor
        if routing is None:
            named |= self._choice(held, **marks)
            named |= self._of_norm.named()
        else:
            named["topk_weights"], named["topk_ids"] = routing
            named["padding"], named["num_tokens"] = marks.get("padding"), marks.get("num_tokens")
        return named

    def _check(self, weights: Weights, extras: Extras, dtype: torch.dtype) -> None:
        check(weights, self.config, len(self.local_experts), extras, dtype)
        if not torch.compiler.is_compiling():
            self._compute(weights.experts, dtype, extras[:2]).rehearse()
            if weights.shared is not None:
                self._compute(weights.shared, dtype, shared=True).rehearse()

    def _check_parameters(self, held: _Held) -> None:
        """They can change unseen, as through `.data`, and the op knows nothing of the config."""
        if torch.compiler.is_compiling():  # Once, while tracing; guards then stand in for it.
            self._check(self.weights, self.extras, self.dtype)
        elif (form := form_of(held.values())) != self._checked_form:
            for name, tensor in self.named_parameters(recurse=False):
                if tensor.device != (device := self.router.device):
                    raise InvalidArgumentError(
                        f"layer: {name} is on {tensor.device}, but router is on {device}"
                    )
            self._check(self.weights, self.extras, self.dtype)
            self._checked_form = form

    def _compute(
        self, stack: Experts, dtype: torch.dtype, biases: Any = (None, None), shared: bool = False
    ) -> routed.Compute:
        activation, constants = self._gates[1 if shared else 0]
        packing = self.config.packing(shared)
        return routed.Compute(
            stack, activation, self.invariant, dtype, constants.named(), biases, packing
        )

    def _choice(
        self,
        held: _Held,
        input_ids: torch.Tensor | None = None,
        replayed: torch.Tensor | None = None,
        **padding: Any,
    ) -> dict[str, Any]:
        """The arguments of `topk_route`."""
        config, choice = self.config, self._of_choice.named() | padding
        for name in "correction_bias", "expert_scale":
            if getattr(config, name):
                choice[name] = held[name]
        if replayed is not None:
            return replay.choice(choice, replayed)
        if config.vocabulary:
            if input_ids is None:
                raise InvalidArgumentError("layer: it routes by token id, so it needs input_ids")
            choice["given_ids"], choice["token_ids"] = held["token_experts"], input_ids
        return choice

    def _router_logits(self, held: _Held, x: torch.Tensor) -> torch.Tensor:
        if "router_scale" in held:
            epsilon = self._of_norm.named().get("router_norm", 0.0)
            x = ops.rms_norm(x, held["router_scale"], epsilon, self.config.hidden**-0.5)
        bias = held.get("router_bias")
        logits: torch.Tensor = ops.linear(x, held["router"], bias, "float32", self.invariant)
        return logits

    def _rows(self, x: torch.Tensor) -> torch.Tensor:
        require_tensor("layer", "x", x)
        hidden, dtype = self.config.hidden, self.dtype
        if x.dim() == 0 or x.shape[-1] != hidden or x.dtype != dtype:
            raise InvalidArgumentError(
                f"layer: x is {x.dtype} {list(x.shape)}, but must be {dtype} [..., {hidden}]"
            )
        return x if x.dim() == 2 else x.reshape(-1, hidden)

    def extra_repr(self) -> str:
        held = self.local_experts
        return f"{self.config}, experts {held.start} to {held.stop - 1}, invariant={self.invariant}"


def _token_bound(max_tokens: int | None, x: torch.Tensor) -> int:
    """To the op, 0 is the group's own bound."""
    if max_tokens is None:
        return 0
    if max_tokens == 0 and x.shape[0] > 0:
        raise InvalidArgumentError(f"layer: x has {x.shape[0]} tokens, but max_tokens is 0")
    return 1 if max_tokens == 0 else max_tokens


def _flat(x: torch.Tensor, **marks: torch.Tensor | None) -> _Marks:
    given = {}
    for name, tensor in marks.items():
        if tensor is not None:
            require_tensor("layer", name, tensor)
            if (
                name != "num_tokens"
                and 1 < tensor.dim() == x.dim() - 1
                and tensor.shape != x.shape[:-1]
            ):
                raise InvalidArgumentError(
                    f"layer: {name} is {list(tensor.shape)}, but x is {list(x.shape)}"
                )
            given[name] = tensor.reshape(-1)
    return given


def _weights_and_ids(routing: Any) -> tuple[torch.Tensor, torch.Tensor]:
    if isinstance(routing, torch.Tensor):
        raise InvalidArgumentError(
            "layer: routing is a tensor, but must be (weights, ids) where `route` is replaced"
        )
    if not isinstance(routing, Sequence):
        require_tensor("layer", "routing", routing)
    if len(routing) != 2:
        raise InvalidArgumentError(
            f"layer: routing has {len(routing)} parts, but must be (weights, ids), or one tensor"
        )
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
