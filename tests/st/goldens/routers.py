"""The routers, step by step in float64."""

import numpy as np


def _best(keys, count, allowed=True):
    """The columns of each row's largest keys: NaN last, and the lower column first among equals."""
    excluded = ~np.broadcast_to(allowed, keys.shape)
    return np.lexsort((np.where(np.isnan(keys), 0, -keys), np.isnan(keys), excluded))[:, :count]


def _scores(logits, scoring_func):
    with np.errstate(all="ignore"):
        if scoring_func == "sigmoid":
            return 1 / (1 + np.exp(-logits))
        if scoring_func == "sqrt_softplus":
            return np.sqrt(np.logaddexp(0, np.minimum(logits, np.finfo(np.float32).max)))
        # Infinities are the limit of ever larger numbers.
        logits = np.clip(logits, -1e300, 1e300)
        odds = np.exp(logits - np.fmax.reduce(logits, 1, keepdims=True))
        return odds / np.nansum(odds, 1, keepdims=True)


def _route(scores, keys, topk, groups, kept, summed, renormalize, factor):
    tokens, experts = keys.shape
    size = experts // groups
    with np.errstate(invalid="ignore"):
        group_keys = -np.sort(-keys.reshape(tokens, groups, size), 2)[:, :, :summed].sum(2)
    allowed = np.zeros((tokens, groups), bool)
    np.put_along_axis(allowed, _best(group_keys, kept), True, 1)
    ids = _best(keys, topk, allowed.repeat(size, 1))
    weights = np.nan_to_num(np.take_along_axis(scores, ids, 1))
    if renormalize:
        weights = weights / (weights.sum(1, keepdims=True) + 1e-20)
    return weights * factor, ids


def topk_softmax(gating_output, topk, need_renorm):
    weights, ids = grouped_topk(gating_output, topk, 1, 1, need_renorm, "softmax", 1)
    return weights, ids, np.arange(ids.size).reshape(topk, len(ids)).T


def grouped_topk(
    gating_output,
    topk,
    num_expert_group,
    topk_grp,
    need_renorm,
    scoring_func,
    routed_scaling_factor,
):
    logits = gating_output["value"].astype(np.float64)
    scores = _scores(logits, scoring_func)
    # Exact scores are in the order of the logits; rounded ones would tie where they saturate.
    return _route(
        scores, logits, topk, num_expert_group, topk_grp, 1, need_renorm, routed_scaling_factor
    )


def biased_grouped_topk(
    gating_output,
    correction_bias,
    topk,
    num_expert_group,
    topk_group,
    renormalize,
    routed_scaling_factor,
):
    scores = _scores(gating_output["value"].astype(np.float64), "sigmoid")
    keys = scores + correction_bias["value"]
    return _route(
        scores, keys, topk, num_expert_group, topk_group, 2, renormalize, routed_scaling_factor
    )


def _given(given_ids, token_ids, experts):
    table = given_ids["value"].astype(np.int64)
    rows = range(len(table)) if token_ids is None else token_ids["value"]
    ids = np.full((len(rows), table.shape[1]), -1)
    for token, row in enumerate(rows):
        if 0 <= row < len(table):
            ids[token] = np.where((table[row] >= 0) & (table[row] < experts), table[row], -1)
    return ids


def topk_route(
    logits, correction_bias, expert_scale, given_ids, token_ids, padding, num_tokens,
    topk, renormalize, scoring_func, num_expert_group, topk_group, routed_scaling_factor,
    group_best, bias_on_logits, logit_cap,
):  # fmt: skip
    raw = logits["value"].astype(np.float64)
    capped = logit_cap * np.tanh(raw / logit_cap) if logit_cap else raw
    scores = _scores(capped, scoring_func)
    summed = group_best or (1 if correction_bias is None else 2)
    if given_ids is not None:
        ids = _given(given_ids, token_ids, raw.shape[1])
    else:
        if correction_bias is None:
            keys = scores if summed == 2 else raw
        else:
            keys = (capped if bias_on_logits else scores) + correction_bias["value"]
        ids = _route(scores, keys, topk, num_expert_group, topk_group, summed, False, 1)[1]
    if padding is not None:
        ids[padding["value"].astype(bool)] = -1
    if num_tokens is not None:
        ids[max(num_tokens["value"][0], 0) :] = -1

    def chosen(values):
        return np.where(ids < 0, np.nan, np.take_along_axis(values, ids, 1))

    if renormalize and scoring_func == "softmax":
        weights = np.nan_to_num(_scores(chosen(capped), "softmax"))
    else:
        weights = np.nan_to_num(chosen(scores))
    if renormalize:
        weights = weights / (weights.sum(1, keepdims=True) + 1e-20)
    if expert_scale is not None:
        weights = weights * expert_scale["value"][ids]
    return weights * routed_scaling_factor, ids
