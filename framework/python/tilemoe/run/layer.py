"""The main job's second half: seeded tokens go through a whole layer, checked and timed."""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from tilemoe.group import Group, LocalGroup
from tilemoe.layer import reference
from tilemoe.layer.module import MoELayer
from tilemoe.layer.routed import is_low_latency
from tilemoe.quantization import PLAIN
from tilemoe.routing import Routing
from tilemoe.timing import time_us

# Tokens share a direction of this length, as real ones do. With seeded weights, that gives the
# busiest of 64 experts about four times the mean load.
_SKEW = 0.8
_CALLS_A_GRAPH = 5


@dataclass(frozen=True)
class LayerReport:
    intermediate: int
    shared_intermediate: int
    dtype: str  # Of the tokens.
    weights: str  # The experts' dtype, or their packed format.
    exchange: str
    invariant: bool
    us: float
    error: float  # From the reference, relative to the norm of its output.

    @classmethod
    def of(cls, layer: MoELayer, group: Group, us: float, error: float) -> "LayerReport":
        low_latency = is_low_latency(group, group.settings.max_tokens)
        packing, dtype = layer.config.packing(), layer.weights.experts.w1.dtype
        return cls(
            intermediate=layer.config.intermediate,
            shared_intermediate=layer.config.shared_intermediate,
            dtype=str(layer.dtype).removeprefix("torch."),
            weights=str(dtype if packing == PLAIN else packing).removeprefix("torch."),
            exchange="low-latency" if low_latency else "normal",
            invariant=layer.invariant,
            us=us,
            error=error,
        )


def seeded_tokens(tokens: int, like: torch.Tensor, seed: int) -> torch.Tensor:
    generator, hidden = torch.Generator().manual_seed(seed), like.shape[-1]
    normal = functools.partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")
    return (_SKEW * normal(hidden) + normal(tokens, hidden)).to(like)


def token_ids(tokens: int, layer: MoELayer) -> torch.Tensor:
    """Only a hash layer reads them."""
    return torch.arange(tokens, device=layer.router.device) % (layer.config.vocabulary or 1)


class LayerJob:
    """`tokens` is their number, or a routing that stands in for the router."""

    def __init__(
        self, ranks: LocalGroup, layers: Sequence[MoELayer], tokens: int | Routing, seed: int
    ) -> None:
        self.ranks, self.layers, self.config = ranks, layers, layers[0].config
        self.uses_router = isinstance(tokens, int)
        count = tokens if isinstance(tokens, int) else len(tokens.topk_ids)
        self.x = seeded_tokens(count, layers[0].router, seed).to(layers[0].dtype)
        self.input_ids = token_ids(count, layers[0]).tensor_split(len(ranks))
        if isinstance(tokens, int):
            # Rank by rank, as the layer will.
            parts = zip(self.x.tensor_split(len(ranks)), self.input_ids, strict=True)
            routes = [layers[0].route(x, input_ids=ids) for x, ids in parts]
            weights, ids = (torch.cat(pieces).cpu() for pieces in zip(*routes, strict=True))
            tokens = Routing(ids, weights, self.config.num_experts)
        self.routing = tokens

    def run(self) -> tuple[LayerReport, list[str]]:
        """Also returns what was wrong."""
        ranks, first = self.ranks, self.layers[0]
        routes = [t.to(ranks.device) for t in (self.routing.topk_weights, self.routing.topk_ids)]
        x, weights, ids = (t.tensor_split(len(ranks)) for t in (self.x, *routes))

        def call(group: Group) -> torch.Tensor:
            rank = group.rank
            given = None if self.uses_router else (weights[rank], ids[rank])
            layer, input_ids = self.layers[rank], self.input_ids[rank]
            y: torch.Tensor = layer.forward(x[rank], routing=given, input_ids=input_ids)
            return y

        start = time.perf_counter()
        outputs = ranks.each(call)
        ranks.check()
        us = (time.perf_counter() - start) * 1e6  # On the twin, once is long enough.
        if ranks.device.type != "cpu":
            calls = range(_CALLS_A_GRAPH)
            us = time_us(
                lambda: ranks.each(lambda g: [call(g) for _ in calls]), ranks.device, len(calls)
            )
            ranks.check()

        y = torch.cat(outputs)
        held, extras = [m.weights for m in self.layers], [m.extras for m in self.layers]
        expected = reference.forward(self.config, held, self.x, routes, extras)
        wrong = {"left the layer": expected.wrong(y)}
        if self.uses_router:
            wrong["were routed"] = reference.misrouted(
                self.config, held[0], self.x, routes, extras[0]
            )
        problems = [
            f"{len(tokens)} tokens {what} wrong, the first being token {int(tokens[0])}"
            for what, mask in wrong.items()
            if len(tokens := mask.nonzero())
        ]
        return LayerReport.of(first, ranks[0], us, expected.error(y)), problems
