"""What a router module computes, found by trying it.

The router's own forward runs on a stand-in with random tensors, so that neither a bias of zeros nor
a sharded weight hides anything. Its recipe is the arguments with which our ops give the same
logits, experts and weights.
"""

import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilemoe import ops
from tilemoe.integrations.probing import plainly

_ROWS = 128
_LARGE_ROWS = 16  # The last rows reach any limit. Their scores saturate and tie, so may choose any.
_WRAPPERS = ("forward", "_old_forward", "_hf_hook")


@dataclass(frozen=True)
class Recipe:
    """A tensor is named by its path in the router, or is an argument of the router's forward."""

    matrix: str
    logit_bias: str | None
    correction_bias: str | None
    table: str | None  # Of a hash router, whose one argument is the token ids.
    arguments: tuple[str, ...]  # After the tokens.
    logits: str  # "auto": in the tokens' dtype. "widened": those as float32. "float32": exact.
    logit_cap: float
    choice: dict[str, Any]  # For `router.top_k`.
    order: tuple[int, ...]  # Where each of the router's results is in (logits, weights, ids).


def _stand_in(module: Any, tensors: dict[str, Tensor], prefix: str = "") -> Any:
    """Of the same class, with no hooks and these tensors."""
    copy = object.__new__(type(module))
    torch.nn.Module.__init__(copy)
    kept = vars(module).keys() - vars(copy).keys() - set(_WRAPPERS)
    vars(copy).update({name: vars(module)[name] for name in kept}, training=False)
    for name in (*module._parameters, *module._buffers):
        vars(copy)[name] = tensors.get(prefix + name)
    for name, child in module._modules.items():
        copy._modules[name] = child and _stand_in(child, tensors, f"{prefix}{name}.")
    return copy


class _Probe:
    def __init__(self, router: Any, forward: Callable[..., Any], matrix: str) -> None:
        self.router, self.forward, self.matrix = router, forward, matrix
        self.held = dict(itertools.chain(router.named_parameters(), router.named_buffers()))
        self.device = self.held[matrix].device
        self.experts, hidden = self.held[matrix].shape
        self.random: Any = {"generator": torch.Generator().manual_seed(0), "dtype": torch.float32}
        self.tensors = {name: self._like(name, tensor) for name, tensor in self.held.items()}
        self.x = torch.randn(_ROWS + _LARGE_ROWS, hidden, **self.random) * 1.5
        self.x[_ROWS:] *= 8

        tables = [name for name, t in self.tensors.items() if not t.is_floating_point()]
        self.table = tables[0] if tables else None
        self.arguments = {
            name: self._token_ids() if self.table else self._bias((self.experts,))
            for name in list(inspect.signature(forward).parameters)[2:]
        }
        bias = matrix.removesuffix("weight") + "bias"
        self.logit_bias = bias if bias in self.tensors else None

    def _bias(self, shape: tuple[int, ...]) -> Tensor:
        return torch.rand(shape, **self.random) * 0.3

    def _like(self, name: str, tensor: Tensor) -> Tensor:
        shape = tuple(tensor.shape)
        if name == self.matrix:
            return torch.randn(shape, **self.random).mul_(shape[1] ** -0.5)
        if tensor.is_floating_point():
            return self._bias(shape)
        return torch.rand(_ROWS, self.experts, **self.random).topk(shape[-1]).indices

    def _token_ids(self) -> Tensor:
        return torch.randint(_ROWS, (len(self.x),), generator=self.random["generator"])

    def _theirs(self, tensors: dict[str, Tensor], x: Tensor) -> Any:
        router = _stand_in(self.router, tensors)
        try:
            return self.forward(router, x, **self.arguments)
        except (RuntimeError, ValueError):  # Some take only batches of sequences.
            return self.forward(router, x[None], **self.arguments)

    def _ours(self, logits: Tensor, **choice: Any) -> tuple[Tensor, Tensor]:
        moved = {k: v.to(self.device) if isinstance(v, Tensor) else v for k, v in choice.items()}
        weights, ids = ops.topk_route(logits.to(self.device), **moved)
        return weights.cpu(), ids.cpu()

    def _numbers(self, kind: type, named: str = "") -> list[Any]:
        held: list[Any] = [
            v for k, v in vars(self.router).items() if type(v) is kind and named in k
        ]
        return [number for number in held if number > 0]

    def recipe(self) -> Recipe | None:
        results = self._theirs(self.tensors, self.x)
        if not isinstance(results, tuple) or [type(r) for r in results] != [Tensor] * 3:
            return None
        bias = self.tensors.get(self.logit_bias or "")
        plain = torch.nn.functional.linear(self.x, self.tensors[self.matrix], bias)
        caps = [0.0, *self._numbers(float), *self._numbers(int, "cap")]
        for cap, order in itertools.product(caps, itertools.permutations(range(3))):
            logits, weights, ids = (results[order.index(role)] for role in range(3))
            ours = cap * (plain / cap).tanh() if cap else plain
            fits = logits.shape == ours.shape and logits.is_floating_point()
            fits = fits and weights.shape == ids.shape and not ids.is_floating_point()
            if fits and torch.allclose(logits.float(), ours, rtol=1e-4, atol=1e-4):
                found = self._choice(logits.float(), weights.float(), ids)
                return found and Recipe(
                    self.matrix,
                    self.logit_bias,
                    found[0],
                    self.table,
                    tuple(self.arguments),
                    self._precision(order.index(0)),
                    float(cap),
                    found[1],
                    order,
                )
        return None

    def _precision(self, place: int) -> str:
        """Logits that the router rounds are rounded by us too, so that the same experts tie."""
        if (dtype := self.held[self.matrix].dtype) == torch.float32:
            return "float32"
        stored = {name: t.to(self.held[name].dtype) for name, t in self.tensors.items()}
        logits = self._theirs(stored, self.x.to(dtype))[place]
        if logits.dtype == dtype:
            return "auto"
        return "widened" if torch.equal(logits, logits.to(dtype).float()) else "float32"

    def _weighings(self, logits: Tensor, weights: Tensor, ids: Tensor) -> Iterator[dict[str, Any]]:
        """The ways that give the router's weights to the router's experts."""
        scorings = "softmax", "sigmoid", "sqrt_softplus"
        for scoring, renormalize in itertools.product(scorings, (True, False)):
            way = {"topk": ids.shape[1], "renormalize": renormalize, "scoring_func": scoring}
            ours = self._ours(logits, given_ids=ids, **way)[0]
            ratio = float(weights.double().sum() / ours.double().sum())
            near = (n for n in (1.0, *self._numbers(float)) if abs(n - ratio) < 1e-5 * n)
            scale = next(near, float(f"{ratio:.6g}"))
            if torch.allclose(weights, ours * scale, rtol=2e-4, atol=1e-5 * abs(scale)):
                yield way | {"routed_scaling_factor": scale}

    def _ways_to_choose(self, topk: int) -> Iterator[tuple[str | None, dict[str, Any]]]:
        """Each is the name of a bias, and more arguments."""
        vectors = {**self.tensors, **self.arguments}
        biases = [
            n for n, t in vectors.items() if t.numel() == self.experts and n != self.logit_bias
        ]
        groupings = [
            (groups, kept)
            for groups, kept in itertools.permutations(self._numbers(int, "group"), 2)
            if kept < groups
            and self.experts % groups == 0
            and topk <= self.experts // groups * kept
        ]
        for bias, (groups, kept) in itertools.product([*biases, None], [*groupings, (1, 1)]):
            way: dict[str, Any] = {"num_expert_group": groups, "topk_group": kept}
            yield bias, way
            if groups > 1:
                yield bias, way | {"group_best": 1 if bias else 2}
            if bias:
                yield bias, way | {"bias_on_logits": True}

    def _choice(
        self, logits: Tensor, weights: Tensor, ids: Tensor
    ) -> tuple[str | None, dict[str, Any]] | None:
        nearly = None  # Rounding may turn a near tie in one row.
        for weighing in self._weighings(logits, weights, ids):
            if self.table is not None:
                looked_up = [self.tensors[self.table][rows] for rows in self.arguments.values()]
                hashed = len(looked_up) == 1 and torch.equal(looked_up[0], ids.long())
                return (
                    (None, weighing | {"num_expert_group": 1, "topk_group": 1}) if hashed else None
                )
            for name, way in self._ways_to_choose(ids.shape[1]):
                bias = name and {**self.tensors, **self.arguments}[name].flatten()
                ours = self._ours(logits[:_ROWS], correction_bias=bias, **weighing, **way)[1]
                wrong = int((ours.sort().values != ids[:_ROWS].sort().values).any(1).sum())
                if wrong == 0:
                    return name, weighing | way
                if wrong == 1:
                    nearly = nearly or (name, weighing | way)
        return nearly


def matrix_of(router: Any) -> str | None:
    """The name of the one matrix that makes its logits."""
    names = [n for n, p in router.named_parameters() if n.endswith("weight") and p.dim() == 2]
    return names[0] if len(names) == 1 else None


def probe_router(router: Any, forward: Callable[..., Any]) -> Recipe | None:
    """`forward` is the router's own, unbound."""
    if (matrix := matrix_of(router)) is None:
        return None
    try:
        with plainly():
            return _Probe(router, forward, matrix).recipe()
    except (RuntimeError, TypeError, ValueError, IndexError):  # It cannot run as it was called.
        return None
