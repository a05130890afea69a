"""What an experts module computes between its two products, found by trying it.

The function is measured where its limits and caps show, which gives each of ours its constants. The
one that then agrees with it on a whole grid of gates and ups is the answer.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tilemoe.integrations.probing import plainly
from tilemoe.layer import reference

_HUGE, _TINY = 2.0**20, 2.0**-10
_PLAIN = ("silu", "gelu", "gelu_tanh", "relu2")

Gate = Callable[[Tensor, Tensor], Tensor]  # Of gates and ups.


def _as_gate(module: Any, width: int, interleaved: bool, device: torch.device) -> Gate:
    def gate(gates: Tensor, ups: Tensor) -> Tensor:
        count = len(gates)
        pair = [
            torch.nn.functional.pad(v, (0, -count % width)).view(-1, width) for v in (gates, ups)
        ]
        if getattr(module, "has_gate", True):
            rows = torch.stack(pair, 2).flatten(1) if interleaved else torch.cat(pair, 1)
            h: Tensor = module._apply_gate(rows.to(device)).cpu()
        else:
            h = module.act_fn(pair[0].to(device)).cpu() * pair[1]
        return h.float().view(pair[0].shape).flatten()[:count]

    return gate


def _candidates(gate: Gate) -> Iterator[dict[str, Any]]:
    def at(g: float, u: float) -> Tensor:
        return gate(*torch.tensor([[g], [u]], dtype=torch.float32))[0].double()

    def constant(value: Tensor) -> float:
        return float(f"{value:.5g}")

    yield from ({"activation": name} for name in _PLAIN)
    gate_bound = constant(at(_HUGE, _TINY) / _TINY)
    up_bound = constant(at(1, _HUGE) / at(1, _TINY) * _TINY)
    if up_bound > 0:
        yield {"activation": "swiglu_limit", "limit": up_bound}
        yield {"activation": "swiglu_limit_after", "limit": up_bound}
        caps = (bound if bound < _HUGE / 2 else 0.0 for bound in (gate_bound, up_bound))
        yield {
            "activation": "swiglu_softcap",
            **dict(zip(("gate_cap", "up_cap"), caps, strict=True)),
        }
    limit = constant(at(1, _HUGE) / at(1, 0) - 1)
    if 0 < limit < math.inf:
        within = min(limit, 1) / 2
        alpha = constant((at(within, 0) / within).logit() / within)
        yield {"activation": "clamped_swiglu", "alpha": alpha, "limit": limit}


def _fit(gate: Gate) -> dict[str, Any] | None:
    sizes = torch.cat([torch.arange(0, 4, 0.25), 2 ** torch.arange(2, 20.5, 0.5)]).float()
    gates, ups = torch.cartesian_prod(*[torch.cat([sizes, -sizes])] * 2).T.contiguous()
    theirs = gate(gates, ups)
    slack = 1e-4 * theirs.abs() + 2e-6 * ups.abs().clamp(min=1)
    for attributes in _candidates(gate):
        if ((reference.gated(gates, ups, **attributes) - theirs).abs() <= slack).all():
            return attributes
    return None


def probe_gate(module: Any, width: int, home: torch.device) -> dict[str, Any] | None:
    """The attributes of `fused_experts` that compute it, if any do. `width` is the intermediate
    size. The CPU comes first, as it cannot disturb the capture of a graph."""
    for device in dict.fromkeys((torch.device("cpu"), home)):
        try:
            with plainly():
                if (found := _fit(_as_gate(module, width, False, device))) is not None:
                    return found
                found = _fit(_as_gate(module, width, True, device))
                return found and found | {"interleaved": True}
        except (RuntimeError, TypeError, ValueError):  # It has no kernel there, or other shapes.
            continue
    return None
