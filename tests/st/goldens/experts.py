"""The experts in float64, a route at a time, with the steps of quantisation that 8 bits take."""

import inspect
import math
import runpy
from pathlib import Path

import numpy as np
import torch

LARGEST = {"int8": 127, "float8_e4m3fn": 448, "float8_e4m3fnuz": 240}
GROUP = 128


def value(tensor, otherwise=None):
    return otherwise if tensor is None else tensor["value"].astype(np.float64)


def rounded(values, dtype):
    if dtype == "int8":
        return np.rint(values)
    return torch.from_numpy(values).to(getattr(torch, dtype)).double().numpy()


def quantised(row, dtype, group):
    """The values, and the scale of each group."""
    peaks = np.maximum.reduceat(np.abs(row), np.arange(0, len(row), group)).astype(np.float32)
    scales = np.where(peaks == 0, 1, peaks / np.float32(LARGEST[dtype]))
    quotients = row.astype(np.float32) / scales.repeat(group)[: len(row)]
    return rounded(quotients, dtype), scales


def through(dtype, row, group=GROUP):
    """What is left of a row that is kept in `dtype`."""
    if dtype not in LARGEST:
        return rounded(row, dtype)
    values, scales = quantised(row, dtype, group)
    return values * scales.repeat(group)[: len(row)]


def dequantised(values, scales):
    """Along each axis there is one scale for all, one for each, or one for each block."""
    for axis, size in enumerate(values.shape):
        if 1 < scales.shape[axis] < size:
            side = next(s for s in (GROUP, 64, 32) if math.ceil(size / s) == scales.shape[axis])
            scales = scales.repeat(side, axis).take(range(size), axis)
    return values * scales


def real(tensor, scale, halves=False):
    """With `halves`, the gates' rows and the ups' each have their own scales."""
    if scale is None:
        return value(tensor)
    if not halves or scale["shape"][1] == 1:
        return dequantised(value(tensor), value(scale))
    parts = (np.split(value(whole), 2, 1) for whole in (tensor, scale))
    return np.concatenate(list(map(dequantised, *parts)), 1)


def unshuffled(tensor, shuffled=True):
    if not shuffled:
        return tensor
    experts, rows, columns = tensor["value"].shape
    per_word = 16 if tensor["dtype"] in LARGEST else 8
    n, c = np.indices((rows, columns))
    at = ((n // 16 * (columns // per_word) + c // per_word) * 16 + n % 16) * per_word + c % per_word
    return tensor | {"value": tensor["value"].reshape(experts, -1)[:, at]}


def activated(z, columns, activation, interleaved=False, alpha=None, limit=None, *caps):
    def sigmoid(v):
        return (1 + np.tanh(v / 2)) / 2

    gate, up = (z[::2], z[1::2]) if interleaved else (z[:columns], z[columns:])
    up = up if len(up) else 1
    if activation == "clamped_swiglu":
        gate = np.minimum(gate, limit)
        return gate * sigmoid(alpha * gate) * (np.clip(up, -limit, limit) + 1)
    if activation == "swiglu_limit":
        gate = np.minimum(gate, limit)
        return gate * sigmoid(gate) * np.clip(up, -limit, limit)
    if activation == "swiglu_limit_after":
        return np.minimum(gate * sigmoid(gate), limit) * np.clip(up, -limit, limit)
    if activation == "swiglu_softcap":
        g, u = (c * np.tanh(v / c) if c else v for v, c in zip((gate, up), caps, strict=True))
        return g * sigmoid(gate) * u
    share = {
        "silu": sigmoid,
        "gelu": lambda v: (1 + np.vectorize(math.erf)(v / math.sqrt(2))) / 2,
        "gelu_tanh": lambda v: (1 + np.tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v**3))) / 2,
        "relu2": lambda v: np.maximum(v, 0),
    }[activation]
    return gate * share(gate) * up


def _unpacked(x, weight_format, group_size, *weights):
    """Packed weights meet x in its own dtype."""
    if weight_format == "plain":
        return weights
    weights_of = runpy.run_path(str(Path(__file__).with_name("packed.py")))["weights_of"]
    values = (weights_of(w, weight_format, group_size, x["dtype"]) for w in weights)
    return [{"value": v, "shape": v.shape, "dtype": x["dtype"]} for v in values]


def _expert_function(x, w1, w2, w1_scale, w2_scale, w1_bias, w2_bias, shuffled, *activation):
    _, interleaved, *_ = activation
    halves = w1["shape"][1] > w2["shape"][2] and not interleaved
    first = real(unshuffled(w1, shuffled), w1_scale, halves)
    second = real(unshuffled(w2, shuffled), w2_scale)
    first_bias = value(w1_bias, np.zeros(first.shape[:2]))
    second_bias = value(w2_bias, np.zeros(second.shape[:2]))
    by_row = w1_scale is None or w1_scale["shape"][2] == 1

    def run(row, e, weight=1):
        if x["dtype"] != w1["dtype"]:
            row = through(w1["dtype"], row, len(row) if by_row else GROUP)
        h = activated(weight * (first[e] @ row + first_bias[e]), second.shape[2], *activation)
        return second[e] @ through(w2["dtype"], h) + second_bias[e]

    return run


def fused_experts(
    x, w1, w2, topk_ids, topk_weights, w1_scale, w2_scale, x_scale, w1_bias, w2_bias, expert_map,
    activation, interleaved, alpha, limit, shuffled, weight_first, y,
    gate_cap=0, up_cap=0, identity_experts=0, weight_format="plain", group_size=0,
):  # fmt: skip
    w1, w2 = _unpacked(x, weight_format, group_size, w1, w2)
    run = _expert_function(
        x, w1, w2, w1_scale, w2_scale, w1_bias, w2_bias, shuffled,
        activation, interleaved, alpha, limit, gate_cap, up_cap,
    )  # fmt: skip
    rows, experts = real(x, x_scale), w1["shape"][0]
    local = range(experts) if expert_map is None else expert_map["value"]
    out = np.zeros(rows.shape)
    for (t, j), expert in np.ndenumerate(topk_ids["value"]):
        if 0 <= expert < len(local) and 0 <= local[expert] < experts:
            weight = float(topk_weights["value"][t, j])
            before, after = (weight, 1) if weight_first else (1, weight)
            out[t] += after * rounded(run(rows[t], local[expert], before), y["dtype"])
        elif 0 <= expert - len(local) < identity_experts:
            out[t] += float(topk_weights["value"][t, j]) * rows[t]
    return out


def _with_its_own(function, arguments):
    return function(**{name: arguments[name] for name in inspect.signature(function).parameters})


def fused_topk_experts(y, **arguments):
    routers = runpy.run_path(str(Path(__file__).with_name("routers.py")))
    weights, ids = _with_its_own(routers["topk_route"], arguments)
    routes = {"topk_ids": {"value": ids}, "topk_weights": {"value": weights}}
    return _with_its_own(fused_experts, arguments | routes | {"shuffled": False, "y": y})


def fused_experts_by_expert(
    x, w1, w2, count, w1_scale, w2_scale, x_scale, w1_bias, w2_bias,
    activation, interleaved, alpha, limit, shuffled, gate_cap=0, up_cap=0,
    weight_format="plain", group_size=0, row_weights=None,
):  # fmt: skip
    w1, w2 = _unpacked(x, weight_format, group_size, w1, w2)
    run = _expert_function(
        x, w1, w2, w1_scale, w2_scale, w1_bias, w2_bias, shuffled,
        activation, interleaved, alpha, limit, gate_cap, up_cap,
    )  # fmt: skip
    rows = real(x, x_scale)
    out, taken = np.ma.masked_all(rows.shape), [0] * len(rows)
    for expert, wanted in enumerate(count["value"]):
        group = expert if len(rows) > 1 else 0
        for _ in range(min(wanted, rows.shape[1] - taken[group])):
            out[group, taken[group]] = run(rows[group, taken[group]], expert)
            taken[group] += 1
    return out if row_weights is None else out * value(row_weights)[..., None]


def linear(x, w, bias):
    return value(x) @ value(w).T + value(bias, 0)
