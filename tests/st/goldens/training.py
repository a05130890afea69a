"""The experts' gradients, from PyTorch's autograd over a forward pass in float64."""

import inspect
import runpy
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

_experts = runpy.run_path(str(Path(__file__).with_name("experts.py")))
value = _experts["value"]


def _activated(z, columns, activation, interleaved, alpha, limit, gate_cap, up_cap):
    gate, up = (z[:, ::2], z[:, 1::2]) if interleaved else z.tensor_split([columns], 1)
    if activation == "clamped_swiglu":
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)
    if activation == "swiglu_limit":
        return functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
    if activation == "swiglu_limit_after":
        return functional.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)
    if activation == "swiglu_softcap":
        g, u = (c * torch.tanh(v / c) if c else v for v, c in ((gate, gate_cap), (up, up_cap)))
        return g * torch.sigmoid(gate) * u
    h = {
        "silu": functional.silu,
        "gelu": functional.gelu,
        "gelu_tanh": lambda v: functional.gelu(v, approximate="tanh"),
        "relu2": lambda v: functional.relu(v) ** 2,
    }[activation](gate)
    return h * up if up.shape[1] else h


def _by_ids(topk_ids, expert_map, experts):
    """Each route's expert here, or -1; and how far its id lies past those of the experts."""
    ids = topk_ids["value"].astype(np.int64)
    local = np.arange(experts) if expert_map is None else expert_map["value"]
    chosen = np.where((ids >= 0) & (ids < len(local)), local[ids.clip(0, len(local) - 1)], -1)
    return np.where((chosen >= 0) & (chosen < experts), chosen, -1), ids - len(local)


def _by_counts(count, groups, rows):
    chosen, taken = np.full((groups, rows), -1), [0] * groups
    for expert, wanted in enumerate(count["value"].tolist()):
        group = expert if groups > 1 else 0
        end = min(taken[group] + max(wanted, 0), rows)
        chosen[group, taken[group] : end], taken[group] = expert, end
    return chosen


def _passes(
    chosen, rows, grad_rows, weights, x, w1, w2, w1_scale, w2_scale, w1_bias, w2_bias, activation,
    interleaved, alpha, limit, gate_cap, up_cap, weight_format, group_size, weight_first=False,
    shuffled=False,
):  # fmt: skip
    """`rows`, `grad_rows` and `weights` are by route, as `chosen` is."""
    w1, w2 = _experts["_unpacked"](x, weight_format, group_size, w1, w2)
    w1, w2 = (_experts["unshuffled"](w, shuffled) for w in (w1, w2))
    columns = w2["shape"][2]
    first = _experts["real"](w1, w1_scale, w1["shape"][1] > columns and not interleaved)
    second = _experts["real"](w2, w2_scale)
    arrays = {"rows": rows, "weights": weights, "w1": first, "w2": second}
    arrays["w1_bias"] = value(w1_bias, np.zeros(first.shape[:2]))
    arrays["w2_bias"] = value(w2_bias, np.zeros(second.shape[:2]))
    leaves = {
        name: torch.tensor(array.ravel()).view(array.shape).requires_grad_()
        for name, array in arrays.items()
    }
    widths = {"z": first.shape[1], "grad_z": first.shape[1], "h": columns}
    results = {name: np.ma.masked_all((*chosen.shape, width)) for name, width in widths.items()}

    with torch.enable_grad():
        for e in range(len(first)):
            own = np.nonzero(chosen == e)
            weight = leaves["weights"][own][:, None]
            before, after = (weight, 1) if weight_first else (1, weight)
            z = leaves["rows"][own] @ leaves["w1"][e].T + leaves["w1_bias"][e]
            z.retain_grad()
            options = activation, interleaved, alpha, limit, gate_cap, up_cap
            h = _activated(before * z, columns, *options)
            y = after * (h @ leaves["w2"][e].T + leaves["w2_bias"][e])
            y.backward(torch.tensor(grad_rows[own]))
            parted = torch.cat([z[:, ::2], z[:, 1::2]], 1) if interleaved else z
            for name, tensor in {"z": parted, "grad_z": z.grad, "h": after * h}.items():
                results[name][own] = tensor.detach().numpy()
    return results | {f"grad_{name}": leaf.grad.numpy() for name, leaf in leaves.items()}


def _with_its_own(function, arguments):
    names = inspect.signature(function).parameters
    return function(**{name: arguments[name] for name in names if name in arguments})


def _by_token(arguments, grad_y):
    ids, x = arguments["topk_ids"], value(arguments["x"])
    chosen, past = _by_ids(ids, arguments["expert_map"], arguments["w1"]["shape"][0])
    by_route = {
        "rows": x[:, None].repeat(ids["shape"][1], 1),
        "grad_rows": grad_y[:, None].repeat(ids["shape"][1], 1),
        "weights": value(arguments["topk_weights"]),
    }
    results = _with_its_own(_passes, arguments | by_route | {"chosen": chosen})
    identity = (past >= 0) & (past < arguments["identity_experts"])
    kept = (identity * by_route["weights"]).sum(1, keepdims=True)
    results["grad_x"] = results.pop("grad_rows").sum(1) + kept * grad_y
    products = (grad_y * x).sum(1, keepdims=True)
    results["grad_topk_weights"] = results.pop("grad_weights") + identity * products
    return results


def _by_expert(arguments, grad_y):
    chosen = _by_counts(arguments["count"], *grad_y.shape[:2])
    by_route = {
        "rows": value(arguments["x"]),
        "grad_rows": grad_y,
        "weights": value(arguments["row_weights"], np.ones(chosen.shape)),
    }
    results = _with_its_own(_passes, arguments | by_route | {"chosen": chosen})
    results["grad_x"] = results.pop("grad_rows")
    results["grad_row_weights"] = results.pop("grad_weights")
    return results


def _without_z(results):
    return {name: array for name, array in results.items() if name != "z"}


def fused_experts_backward(grad_y, **arguments):
    return _without_z(_by_token(arguments, value(grad_y)))


def fused_experts_by_expert_backward(grad_y, **arguments):
    return _without_z(_by_expert(arguments, value(grad_y)))


def fused_experts_forward(y, **arguments):
    z = _by_token(arguments, np.zeros(y["shape"]))["z"]
    return {"y": _with_its_own(_experts["fused_experts"], arguments | {"y": y}), "z": z}


def fused_experts_by_expert_forward(y, **arguments):
    z = _by_expert(arguments, np.zeros(y["shape"]))["z"]
    return {"y": _with_its_own(_experts["fused_experts_by_expert"], arguments), "z": z}


def linear_backward(grad_y, x, w):
    grad = value(grad_y)
    return {"grad_x": grad @ value(w), "grad_w": grad.T @ value(x), "grad_bias": grad.sum(0)}


def experts_weight_gradient(grad_out, x, topk_ids, count, expert_map, into, num_experts):
    if count is None:
        chosen, _ = _by_ids(topk_ids, expert_map, num_experts)
    else:
        chosen = _by_counts(count, *x["shape"][:2])
    a, b = (np.broadcast_to(value(t), (*chosen.shape, t["shape"][2])) for t in (grad_out, x))
    sums = np.stack([a[chosen == e].T @ b[chosen == e] for e in range(num_experts)])
    return {"grad_w": sums} if into is None else {"into": value(into) + sums}
