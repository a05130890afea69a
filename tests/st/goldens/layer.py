"""The layer in float64, from the goldens of its parts. Every rank knows all the experts."""

import runpy
from pathlib import Path

import numpy as np

PARTS = runpy.run_path(str(Path(__file__).with_name("experts.py")))
ROUTERS = runpy.run_path(str(Path(__file__).with_name("routers.py")))
value, rounded, with_its_own = PARTS["value"], PARTS["rounded"], PARTS["_with_its_own"]
STACK = ("w1", "w2", "w1_scale", "w2_scale", "w1_bias", "w2_bias")


def rms_norm(x, scale, epsilon, factor):
    rows = value(x)
    return rows / np.sqrt((rows**2).mean(1, keepdims=True) + epsilon) * value(scale) * factor


def _tensor(values, dtype=None):
    return {"value": rounded(values, dtype) if dtype else values, "dtype": dtype}


def _of_all_ranks(peers, name):
    if peers[0][name] is None:
        return None
    values = np.concatenate([peer[name]["value"] for peer in peers])
    return peers[0][name] | {"value": values, "shape": values.shape}


def _experts(x, weights, ids, arguments):
    fixed = {"x_scale": None, "expert_map": None, "shuffled": False, "x": x, "y": x}
    routes = {"topk_ids": _tensor(ids), "topk_weights": _tensor(weights)}
    return with_its_own(PARTS["fused_experts"], arguments | fixed | routes)


def moe_layer(x, peers, **given):
    dtype, live = x["dtype"], np.ones(x["shape"][0], bool)
    if given["padding"] is not None:
        live &= ~given["padding"]["value"].astype(bool)
    if given["num_tokens"] is not None:
        live[given["num_tokens"]["value"][0] :] = False

    if given["router"] is None:
        weights, ids = value(given["topk_weights"]), given["topk_ids"]["value"]
    else:
        seen = x
        if given["router_scale"] is not None:
            factor = x["shape"][1] ** -0.5
            seen = _tensor(rms_norm(x, given["router_scale"], given["router_norm"], factor), dtype)
        logits = _tensor(PARTS["linear"](seen, given["router"], given["router_bias"]))
        weights, ids = with_its_own(ROUTERS["topk_route"], given | {"logits": logits})

    rows = x
    if given["latent_down"] is not None:
        rows = _tensor(PARTS["linear"](x, given["latent_down"], None), dtype)
    routed = given | {name: _of_all_ranks(peers, name) for name in STACK}
    routed["weight_first"] = given["weight_on_input"]
    y = _experts(rows, weights, np.where(live[:, None], ids, -1), routed)
    if given["latent_scale"] is not None:
        y = rms_norm(_tensor(y, dtype), given["latent_scale"], given["latent_norm"], 1)
    if given["latent_up"] is not None:
        y = PARTS["linear"](_tensor(y, dtype), given["latent_up"], None)
    if given["shared_w1"] is None:
        return y

    shared = given | {name: given.get(f"shared_{name}") for name in STACK}
    shared |= {name: given[f"shared_{name}"] for name in ("weight_format", "group_size")}
    shared |= {"weight_first": False, "interleaved": False, "identity_experts": 0}
    if given["shared_activation"] != "same":
        shared |= {"activation": given["shared_activation"], "limit": given["shared_limit"]}
    weight = np.full((len(y), 1), given["shared_scale"])
    if given["shared_gate"] is not None:
        weight = weight / (1 + np.exp(-PARTS["linear"](x, given["shared_gate"], None)))
    return y + _experts(x, weight, np.where(live, 0, -1)[:, None], shared)
