"""Times cases of fused_experts: in bursts when alone, and under steady load beside peers."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tilemoe import devices, ops, routing
from tilemoe.definitions import DEFINITIONS
from tilemoe.errors import InvalidArgumentError
from tilemoe.timing import steady, take_turns, time_us

from .bench import Bench, Row, verify
from .experts_case import TRAIN, Case, Experts, Function, Model, Result, dtype_of, on_each
from .peers import PEERS
from .peers.processes import Peers
from .quantised import Quantised

_OURS = "tilemoe"


def grid(
    bench: Bench, name: str, model: Model, forms: Sequence[str], sizes: Sequence[int]
) -> Iterator[Case]:
    """The wanted cases of one model, on uniform routing."""
    if not bench.on_gpu:  # The twin shows that a suite works, on a small model and few tokens.
        model = Model(min(model.experts, 8), 2, 256, 128, model.gated)
        sizes = [tokens for tokens in sizes if tokens <= 128] or [16]
    for form, tokens in itertools.product(forms, sizes):
        if bench.wants(case := f"{name}-{form.partition('/')[0]}-{tokens}"):
            routes = routing.generate(tokens, model.experts, model.topk, skew=0, seed=tokens)
            yield Case(case, model, form, routes)


def _dense_flops_per_us(device: torch.device, dtype: torch.dtype, is_steady: bool) -> float:
    """Of PyTorch's large dense product, or in 16 bits if the device has none in 8."""
    size = 128 if device.type == "cpu" else 8192
    a, b = ((torch.randn(size, size, device=device) * 32).to(dtype) for _ in range(2))
    one = torch.ones((), device=device)
    product: Callable[[], object] = functools.partial(torch.mm, a, b.T)
    if dtype == torch.int8:
        product = functools.partial(torch._int_mm, a, b.T)
    elif dtype.itemsize == 1:
        product = functools.partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16)
    try:
        product()
    except RuntimeError:
        if dtype.itemsize > 1:
            raise
        return _dense_flops_per_us(device, torch.bfloat16, is_steady)
    if is_steady:
        return 2 * size**3 / take_turns({"dense": steady(product, device)})["dense"]
    return 2 * size**3 / time_us(product, device)


def _arguments(experts: Experts) -> dict[str, Any]:
    """Those of fused_experts that the weights decide."""
    arguments: dict[str, Any] = {"activation": "silu" if experts.model.gated else "relu2"}
    for name, matrices in ("w1", experts.first), ("w2", experts.second):
        if isinstance(matrices, Quantised):
            form = matrices.format
            arguments |= {
                name: matrices.packed(),
                "weight_format": form.name,
                "group_size": form.group,
            }
        else:
            arguments |= {name: matrices.values, f"{name}_scale": matrices.scales}
    return arguments


def _ours(case: Case, arguments: dict[str, Any], key: int) -> Function:
    arguments = arguments | {"tiling_key": key}

    def infer(x: Tensor, ids: Tensor, weights: Tensor) -> Result:
        y: Tensor = ops.fused_experts(x, topk_ids=ids, topk_weights=weights, **arguments)
        return y

    def train(x: Tensor, ids: Tensor, weights: Tensor, grad_y: Tensor) -> Result:
        given = arguments | {"x": x, "topk_ids": ids, "topk_weights": weights}
        y, z = ops.fused_experts_forward(**given)
        grad_x, grad_w1, grad_w2, grad_weights, *_ = ops.fused_experts_backward(
            grad_y, z=z, wants_w1=True, wants_w2=True, wants_topk_weights=True, **given
        )
        return y, grad_x, grad_weights, grad_w1, grad_w2

    return train if case.form == TRAIN else infer


def _keys(bench: Bench, case: Case) -> dict[str, int]:
    """Tiling's own choice, and with --every-key each key that the device has."""
    available = devices.tiling_keys(bench.device, "fused_experts")
    keys = {k["name"]: k["key"] for k in DEFINITIONS["fused_experts"].keys if k["key"] in available}
    if case.portable:
        return {name: key for name, key in keys.items() if not name.startswith("hopper")}
    return {_OURS: -1} | (keys if bench.every_key else {})


def _measure(
    bench: Bench,
    case: Case,
    experts: Experts,
    arguments: dict[str, Any],
    peers: Peers,
    is_steady: bool,
) -> tuple[dict[str, float], dict[str, str]]:
    """The time of each key and peer, and the setting of each peer."""
    device, inputs = bench.device, case.inputs(bench.device)
    expected = experts.expected(inputs[0])
    works = {}
    for name, key in _keys(bench, case).items():
        function = _ours(case, arguments, key)
        try:
            verify(case.name, expected.matches(function(*inputs[0])))
            works[name] = on_each(function, inputs)
        except InvalidArgumentError:  # A key need not fit these arguments.
            if name == _OURS:
                raise
    if not is_steady:
        return {name: time_us(work, device, len(inputs)) for name, work in works.items()}, {}
    settings = peers.prepare(case, expected)
    turns = {name: steady(work, device, len(inputs)) for name, work in works.items()}
    turns |= {name: peers.turn(name) for name in settings}
    times = take_turns(turns)
    return times, {name: setting for name, setting in settings.items() if name in times}


def rows(
    bench: Bench, suite: str, cases: Sequence[Case], usual_peers: Iterable[str] = ()
) -> Iterator[Row]:
    names = (bench.named_peers or usual_peers) if bench.peers else ()
    usable = {name: PEERS[name] for name in names if not PEERS[name].why_unavailable(bench.device)}
    dense_rate = functools.cache(functools.partial(_dense_flops_per_us, bench.device))
    with Peers(usable, bench.device, cases) as peers:
        for (model, form), alike in itertools.groupby(cases, lambda case: (case.model, case.form)):
            experts = Experts(model, form, bench.device)
            arguments = _arguments(experts)
            for case in alike:
                is_steady = any(peer.takes(case) for peer in usable.values())
                rate = dense_rate(dtype_of(form, bench.device), is_steady)
                floor = max(bench.floor_us(case.passes * case.weight_bytes), case.flops / rate)
                times, settings = _measure(bench, case, experts, arguments, peers, is_steady)
                theirs = {name: times.pop(name) for name in settings}
                us = min(times.values()) if case.portable else times.pop(_OURS)
                keys = {name: round(time, 1) for name, time in times.items()}
                device = bench.device_name
                yield Row(suite, case.name, device, us, floor, theirs, keys, is_steady, settings)
