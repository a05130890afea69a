"""One layer of an engine's routed experts, and the two ways to run it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tilemoe import devices, ops
from tilemoe.engines.report import Declined
from tilemoe.engines.weights import MATRICES, Format
from tilemoe.errors import Error
from tilemoe.group import Group
from tilemoe.layer import routed

# How often this process has run a layer "local" or "exchanged", and our "router". A graph's replays
# are not counted.
calls: Counter[str] = Counter()


@dataclass(frozen=True, kw_only=True)
class ServedExperts:
    """It holds no tensor: each call reads those that the engine's `layer` has then."""

    format: Format
    activation: str
    constants: dict[str, Any] = field(default_factory=dict)  # The activation's, and `interleaved`.
    dtype: torch.dtype  # Of the tokens.
    bias: str = "bias"  # What follows w13_ and w2_ in the names of any biases.
    weight_on_input: bool = False
    invariant: bool = False

    def __str__(self) -> str:
        return f"{self.format}, {self.activation}" + (", invariant" if self.invariant else "")

    def rehearse(self, layer: Any, hidden: int) -> None:
        """Declines what the ops refuse, while the engine can still take the layer back. It runs no
        tokens through one blank expert with the shapes and dtypes that `layer` will load."""
        blank = torch.nn.Module()
        try:
            for name, tensor in layer.named_parameters(recurse=False):
                device = devices.resolve("auto" if tensor.is_meta else tensor.device)
                one = torch.zeros(1, *tensor.shape[1:], dtype=tensor.dtype, device=device)
                blank.register_parameter(name, torch.nn.Parameter(one, requires_grad=False))
            self.format.convert(blank)
            x = one.new_empty(0, hidden, dtype=self.dtype)
            weights, ids = (x.new_empty(0, 1, dtype=t) for t in (torch.float32, torch.int32))
            self._of(blank)(ops.fused_experts, x, None, topk_ids=ids, topk_weights=weights)
        except Error as error:
            raise Declined(str(error)) from None

    def local(self, layer: Any, x: Tensor, weights: Tensor, ids: Tensor, **options: Any) -> Tensor:
        """The sum over this rank's experts. The options are those of `fused_experts`."""
        calls["local"] += 1
        routes = {"topk_ids": ids, "topk_weights": weights, "weight_first": self.weight_on_input}
        y: Tensor = self._of(layer)(ops.fused_experts, x, None, **routes, **options)
        return y

    def exchanged(
        self, layer: Any, x: Tensor, weights: Tensor, ids: Tensor, group: Group, bound: int
    ) -> Tensor:
        """Sums over all ranks' experts. `bound`, equal on all, is on any rank's tokens, or 0."""
        calls["exchanged"] += 1
        routes = x, weights, ids
        return routed.on_group(self._of(layer), group, bound, *routes, None, self.weight_on_input)

    def _of(self, layer: Any) -> routed.Compute:
        biases: Any = tuple(layer._parameters.get(f"{matrix}_{self.bias}") for matrix in MATRICES)
        settings = self.activation, self.invariant, self.dtype, self.constants
        return routed.Compute(self.format.experts(layer), *settings, biases, self.format.packing)
