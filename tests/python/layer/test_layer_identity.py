"""Ranks that call different layers, or give different bounds, and those that only seem to."""

import contextlib
import dataclasses

import pytest
import torch
from test_layer import GATED, PLAIN, assert_right, group_of, on_ranks, tokens

from tilemoe import MismatchError, MoELayer

in_every_exchange = pytest.mark.parametrize(
    ("bound", "invariant"), [(4, False), (8, False), (8, True)]
)


def assert_all_are_told(ranks, call, message):
    def work(group):
        with contextlib.suppress(MismatchError):  # On a GPU the call may return first.
            call(group)

    ranks.each(work)
    with pytest.raises(MismatchError):
        ranks.check()
    for group in ranks:
        with pytest.raises(MismatchError, match=message):
            group.check()


@in_every_exchange
@pytest.mark.parametrize("routed", ["by_itself", "with_layer_id", "on_another_rank"])
def test_a_rank_that_is_a_layer_ahead_is_caught_by_all(routed, bound, invariant, device):
    """It has no tokens, so its peers' rows are all that could go wrong."""
    with group_of(3, PLAIN, device, ll_max_tokens=4) as ranks:
        layers = [MoELayer.from_seed(PLAIN, g.rank // 2, g, invariant=invariant) for g in ranks]
        x = tokens(5, PLAIN, device).split([2, 3, 0])
        given = [{} for _ in ranks]
        if routed == "on_another_rank":
            given[0]["routing"] = layers[0].route(x[0])
        for layer, part, options in zip(layers, x, given, strict=True):
            if routed == "with_layer_id":
                options |= {"routing": layers[0].route(part), "layer_id": layer.router}
        assert_all_are_told(
            ranks, lambda g: layers[g.rank](x[g.rank], bound, **given[g.rank]), "layer"
        )


@in_every_exchange
@pytest.mark.parametrize("subclass", [False, True])
def test_routers_that_are_not_used_may_differ(subclass, bound, invariant, device):
    first = MoELayer.from_seed(PLAIN, device=device)

    class Routed(MoELayer):
        def route(self, x):
            return first.route(x)

    with group_of(3, PLAIN, device, ll_max_tokens=4) as ranks:
        kind, x = Routed if subclass else MoELayer, tokens(6, PLAIN, device).chunk(3)
        layers = [kind.from_seed(PLAIN, 0, group, invariant=invariant) for group in ranks]
        routing = [None if subclass else first.route(part) for part in x]

        def call(group):
            return layers[group.rank](x[group.rank], bound, routing=routing[group.rank])

        with_equal_routers = torch.cat(ranks.each(call))
        for rank, layer in enumerate(layers):
            layer.router.data.fill_(rank)
        assert torch.equal(torch.cat(ranks.each(call)), with_equal_routers)
        ranks.check()


@in_every_exchange
def test_unequal_bounds_are_caught_by_all(bound, invariant, device):
    with group_of(3, PLAIN, device, ll_max_tokens=4) as ranks:
        layers = [MoELayer.from_seed(PLAIN, 0, group, invariant=invariant) for group in ranks]
        x, bounds = tokens(2, PLAIN, device), (bound, bound - 1, bound)
        assert_all_are_told(ranks, lambda g: layers[g.rank](x, bounds[g.rank]), "max_tokens")


@pytest.mark.parametrize(
    "group", [{}, {"ll_max_tokens": 24}, {"node_size": 1}], ids=["normal", "low_latency", "nodes"]
)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"overlap": True}, "overlap: rank . has (it|not)"),
        ({"invariant": True}, "invariant: rank . has (it|not)|ll_dispatch_by_expert"),
        ({"activation": "swiglu_limit_after"}, "activation: .*swiglu_limit_after"),
        ({"limit": 3.0}, "alpha, limit or caps"),
    ],
    ids=["overlap", "invariant", "activation", "limit"],
)
def test_ranks_that_differ_in_a_setting_are_told_which(change, message, group):
    config = dataclasses.replace(PLAIN, activation="swiglu_limit", limit=2.0)
    of_config = {name: value for name, value in change.items() if hasattr(config, name)}
    with group_of(2, PLAIN, **group) as ranks:
        layers = [MoELayer.from_seed(config, group=ranks[0])]
        layers.append(MoELayer.from_seed(dataclasses.replace(config, **of_config), group=ranks[1]))
        for name in change.keys() - of_config.keys():
            setattr(layers[1], name, change[name])
        assert_all_are_told(ranks, lambda g: layers[g.rank](tokens(2, PLAIN)), message)


def test_layers_are_the_same_however_their_ranks_made_them(device):
    def seeded(seed, group):
        return MoELayer.from_seed(GATED, seed, group)

    def assigned(seed, group):
        layer = MoELayer.from_seed(GATED, group=group, device="meta")
        layer.load_state_dict(seeded(seed, group).state_dict(), assign=True)
        return layer

    def filled(seed, group):
        layer = seeded(99 + group.rank, group).to_empty(device=device)
        for name, tensor in seeded(seed, group).named_parameters():
            getattr(layer, name).data.copy_(tensor)
        return layer

    def strided(seed, group):
        weights = seeded(seed, group).weights
        layer = MoELayer(GATED, weights._replace(router=weights.router.T.contiguous().T), group)
        layer.router.requires_grad_()
        return layer

    with group_of(4, GATED, device, ll_max_tokens=4) as ranks, torch.no_grad():
        ways = zip(ranks, (seeded, assigned, filled, strided), ((0, 1), (1, 0)) * 2, strict=True)
        models = [{seed: way(seed, group) for seed in order} for group, way, order in ways]
        x = tokens(8, GATED, device)
        for seed, bound in (0, 4), (1, 4), (1, 8), (0, 8):
            layers = [model[seed] for model in models]
            assert_right(layers, x, on_ranks(ranks, layers, x.chunk(4), bound))
            for layer in layers:  # An update in place that all ranks make.
                layer.router.data.copy_(layer.router.roll(1, 0))
