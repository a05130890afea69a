"""What a router module computes, found by trying it.

The router's own forward runs on a stand-in with random tensors, so that neither a bias of zeros nor
a sharded weight hides anything. Its recipe is the arguments with which our ops give the same
logits, experts and weights.
"""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilemoe import ops
from tilemoe.integrations.probing import plainly
from tilemoe.layer.router import normed

_ROWS = 128
_LARGE_ROWS = 16  # The last rows reach any limit. Their scores saturate and tie, so may choose any.
_SMALL_ROWS = 2  # Of those, so many are small instead, which shows a norm's epsilon.
_WRAPPERS = ("forward", "_old_forward", "_hf_hook")

_Way = tuple[str | None, dict[str, Any]]  # The name of a vector, and other arguments of `top_k`.


@dataclass(frozen=True)
class Recipe:
    """A tensor is named by its path in the router, or is an argument of the router's forward."""

    matrix: str
    norm: tuple[str, float] | None  # The scale and epsilon with which the tokens are `normed`.
    logit_bias: str | None
    correction_bias: str | None
    expert_scale: str | None
    table: str | None  # Of a hash router, whose one argument is the token ids.
    arguments: tuple[str, ...]  # After the tokens.
    logits: str  # "auto": in the tokens' dtype. "widened": those as float32. "float32": exact.
    logit_cap: float
    gives_softmax: bool  # Whether the router returns that of its logits in their place.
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
        self.x[-_SMALL_ROWS:] /= 8192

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
        if shape == self.held[self.matrix].shape[1:] != (self.experts,):
            return (self._bias(shape) + 1) * math.sqrt(shape[0])  # It may scale tokens of length 1.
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
        orders = itertools.permutations(range(3))
        for (norm, cap, ours), order in itertools.product(self._ways_to_logits(), orders):
            given, weights, ids = (results[order.index(role)] for role in range(3))
            fits = given.shape == ours.shape and given.is_floating_point()
            if not fits or weights.shape != ids.shape or ids.is_floating_point():
                continue
            is_softmax = torch.allclose(given.float(), ours.softmax(1), rtol=1e-3, atol=1e-7)
            if is_softmax or torch.allclose(given.float(), ours, rtol=1e-4, atol=1e-4):
                found = self._choice(ours if is_softmax else given.float(), weights.float(), ids)
                return found and Recipe(
                    matrix=self.matrix,
                    norm=norm,
                    logit_bias=self.logit_bias,
                    correction_bias=found[0],
                    expert_scale=found[1],
                    table=self.table,
                    arguments=tuple(self.arguments),
                    logits=self._precision(order.index(0)),
                    logit_cap=float(cap),
                    gives_softmax=is_softmax,
                    choice=found[2],
                    order=order,
                )
        return None

    def _vectors(self, size: int) -> list[str]:
        held = {**self.tensors, **self.arguments}
        return [name for name, t in held.items() if t.numel() == size and name != self.logit_bias]

    def _vector(self, name: str | None) -> Tensor | None:
        return None if name is None else {**self.tensors, **self.arguments}[name].flatten()

    def _ways_to_logits(self) -> Iterator[tuple[tuple[str, float] | None, float, Tensor]]:
        """Each is a norm, a cap, and the logits that they give."""
        bias, scales = self.tensors.get(self.logit_bias or ""), self._vectors(self.x.shape[1])
        epsilons = [v for m in self.router.modules() for k, v in vars(m).items() if "eps" in k]
        for norm in None, *itertools.product(self.tensors.keys() & scales, set(epsilons)):
            x = self.x if norm is None else normed(self.x, self.tensors[norm[0]], norm[1])
            plain = torch.nn.functional.linear(x, self.tensors[self.matrix], bias)
            for cap in 0.0, *self._numbers(float), *self._numbers(int, "cap"):
                yield norm, cap, cap * (plain / cap).tanh() if cap else plain

    def _precision(self, place: int) -> str:
        """Logits that the router rounds are rounded by us too, so that the same experts tie."""
        if (dtype := self.held[self.matrix].dtype) == torch.float32:
            return "float32"
        stored = {name: t.to(self.held[name].dtype) for name, t in self.tensors.items()}
        logits = self._theirs(stored, self.x.to(dtype))[place]
        if logits.dtype == dtype:
            return "auto"
        return "widened" if torch.equal(logits, logits.to(dtype).float()) else "float32"

    def _weighings(self, logits: Tensor, weights: Tensor, ids: Tensor) -> Iterator[_Way]:
        """The ways that give the router's weights to its experts. Each may have their scales."""
        scales, scorings = self._vectors(self.experts), ("softmax", "sigmoid", "sqrt_softplus")
        for name, scoring, renormalize in itertools.product(
            [None, *scales], scorings, (True, False)
        ):
            way = {"topk": ids.shape[1], "renormalize": renormalize, "scoring_func": scoring}
            ours = self._ours(logits, given_ids=ids, expert_scale=self._vector(name), **way)[0]
            ratio = float(weights.double().sum() / ours.double().sum())
            near = (n for n in (1.0, *self._numbers(float)) if abs(n - ratio) < 1e-5 * n)
            scale = next(near, float(f"{ratio:.6g}"))
            if torch.allclose(weights, ours * scale, rtol=2e-4, atol=1e-5 * abs(scale)):
                yield name, way | {"routed_scaling_factor": scale}

    def _ways_to_choose(self, topk: int) -> Iterator[_Way]:
        """Each may have a bias."""
        biases = self._vectors(self.experts)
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
    ) -> tuple[str | None, str | None, dict[str, Any]] | None:
        """The names of a bias and of the experts' scales, and the other arguments."""
        nearly = None  # Rounding may turn a near tie in one row.
        for scales, weighing in self._weighings(logits, weights, ids):
            if self.table is not None:
                looked_up = [self.tensors[self.table][rows] for rows in self.arguments.values()]
                hashed = len(looked_up) == 1 and torch.equal(looked_up[0], ids.long())
                ungrouped = {"num_expert_group": 1, "topk_group": 1}
                return (None, scales, weighing | ungrouped) if hashed else None
            for name, way in self._ways_to_choose(ids.shape[1]):
                bias = self._vector(name)
                ours = self._ours(logits[:_ROWS], correction_bias=bias, **weighing, **way)[1]
                wrong = int((ours.sort().values != ids[:_ROWS].sort().values).any(1).sum())
                if wrong == 0:
                    return name, scales, weighing | way
                if wrong == 1:
                    nearly = nearly or (name, scales, weighing | way)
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
