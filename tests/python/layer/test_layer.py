"""MoELayer on one rank and on groups. test_checkpoints.py holds its arithmetic to transformers'."""

import copy
import dataclasses

import pytest
import torch
from torch.nn import functional

import tilemoe
from tilemoe import LayerConfig, MoELayer
from tilemoe.layer import Experts, reference

PLAIN = LayerConfig(hidden=40, intermediate=24, num_experts=10, topk=3)
GATED = dataclasses.replace(PLAIN, shared_intermediate=16, shared_gate=True, renormalize=True)
PACKED = dataclasses.replace(PLAIN, hidden=64, intermediate=32, weight_format="nvfp4")
DEEP = LayerConfig(
    hidden=136,
    intermediate=128,
    num_experts=8,
    topk=3,
    scoring="sigmoid",
    correction_bias=True,
    groups=4,
    topk_groups=2,
    renormalize=True,
    routed_scale=2.5,
    shared_intermediate=128,
)


def tokens(count, config, device="cpu", dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(count)
    return torch.randn(count, config.hidden, generator=generator).to(device, dtype)


def group_of(ranks, config, device="cpu", **settings):
    sizes = {"num_experts": config.num_experts, "hidden": config.hidden, "max_tokens": 24}
    return tilemoe.LocalGroup(ranks, **sizes | settings, device=device, timeout_s=60)


def in_fp8(experts):
    """A block's scale follows from its largest weight, and neighbours' differ up to eightfold."""
    quantised = []
    for w in experts[:2]:
        rows, columns = w.shape[1:]
        peaks = functional.max_pool2d(w.float().abs()[:, None], 128, ceil_mode=True)[:, 0]
        blocks = torch.arange(peaks.shape[1:].numel(), device=w.device).view(peaks.shape[1:])
        scale = peaks / 448 * 2 ** (blocks % 4)
        factors = scale.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :rows, :columns]
        quantised.append(((w / factors).to(torch.float8_e4m3fn), scale))
    (w1, w1_scale), (w2, w2_scale) = quantised
    return Experts(w1, w2, w1_scale, w2_scale)


def make(config, group=None, *, invariant=False, **options):
    """DEEP gets fp8 experts."""
    weights = MoELayer.from_seed(config, 7, group, **options).weights

    if config is DEEP:
        weights = weights._replace(experts=in_fp8(weights.experts), shared=in_fp8(weights.shared))
    return MoELayer(config, weights, group, invariant=invariant)


def on_ranks(ranks, layers, parts, *arguments):
    outputs = ranks.each(lambda g: layers[g.rank](parts[g.rank], *arguments))
    ranks.check()
    return torch.cat(outputs)


def assert_right(layers, x, y):
    config, weights, routing = layers[0].config, [m.weights for m in layers], layers[0].route(x)
    assert not reference.misrouted(config, weights[0], x, routing).any()
    expected = reference.forward(config, weights, x, routing)
    assert not expected.wrong(y).any()
    assert expected.error(y) < (0.02 if config is DEEP and x.is_cuda else 0.005)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("config", [PLAIN, GATED, DEEP])
def test_one_rank(config, dtype, device):
    layer, x = make(config, device=device, dtype=dtype), tokens(12, config, device, dtype)
    y = layer(x)
    assert_right([layer], x, y)
    assert torch.equal(layer(x.view(2, 6, -1)), y.view(2, 6, -1))
    assert torch.equal(layer(x, routing=layer.route(x.view(2, 6, -1))), y)
    assert torch.equal(layer.float()(x), y)
    assert layer(x[:0]).shape == (0, config.hidden)


def test_a_list_in_place_of_a_tensor_is_named():
    layer, x = make(PLAIN, device="cpu"), tokens(1, PLAIN)
    weights, ids = layer.route(x)
    with pytest.raises(tilemoe.InvalidArgumentError, match="layer: x is of type list"):
        layer(x.tolist())
    with pytest.raises(tilemoe.InvalidArgumentError, match=r"routing\[1\] is of type list"):
        layer(x, routing=(weights, ids.tolist()))


def test_a_subclass_may_route_in_its_own_way():
    class Backwards(MoELayer):
        def route(self, x):
            weights, ids = super().route(x)
            return weights, PLAIN.num_experts - 1 - ids

    plain, x = make(PLAIN, device="cpu"), tokens(3, PLAIN)
    layer = Backwards(PLAIN, plain.weights)
    assert torch.equal(layer(x), plain(x, routing=layer.route(x)))
    assert not torch.equal(layer(x), plain(x))


def test_a_subclass_may_weight_the_shared_experts_in_its_own_way():
    class Halved(MoELayer):
        def route_to_shared(self, x):
            weights, ids = super().route_to_shared(x)
            return weights / 2, ids

    weights, x = make(GATED, device="cpu").weights, tokens(3, GATED)
    halved = MoELayer(dataclasses.replace(GATED, shared_scale=0.5), weights)
    padding = torch.tensor([False, True, False])
    assert torch.equal(Halved(GATED, weights)(x, padding=padding), halved(x, padding=padding))


@pytest.mark.parametrize("config", [GATED, DEEP])
def test_the_bound_selects_the_exchange(config, device):
    """Six ranks leave the last without experts, and the second has no tokens."""
    with group_of(6, config, device, ll_max_tokens=4) as ranks:
        layers, x = [make(config, group) for group in ranks], tokens(13, config, device)
        assert len(layers[5].local_experts) == 0
        for bound, last in (4, "ll_combine"), (5, "combine"), (None, "combine"):
            assert_right(layers, x, on_ranks(ranks, layers, x.split([4, 0, 1, 3, 2, 3]), bound))
            assert ranks[0].status().op == last


@pytest.mark.parametrize("config", [GATED, DEEP])
@pytest.mark.parametrize("size", [1, 2, 4, 8])
def test_invariant_bits_depend_on_neither_the_batch_nor_the_ranks(size, config, device):
    alone, x = make(config, invariant=True, device=device), tokens(24, config, device)
    expected = alone(x)
    assert_right([alone], x, expected)
    assert torch.equal(alone(x[size : size + 1]), expected[size : size + 1])

    with group_of(size, config, device, ll_max_tokens=12) as ranks:
        layers = [make(config, group, invariant=True) for group in ranks]
        for count, bound in (12, 12), (9, 24):  # Each exchange, on a shuffled part of the batch.
            chosen = torch.randperm(24)[:count]
            y = on_ranks(ranks, layers, x[chosen].tensor_split(size), bound)
            assert torch.equal(y, expected[chosen])


def test_invariant_bits_survive_a_change_of_tiles(device):
    config = dataclasses.replace(GATED, num_experts=3, topk=2, hidden=200)
    layer, x = make(config, invariant=True, device=device), tokens(300, config, device)
    assert torch.equal(layer(x)[150:152], layer(x[150:152]))


@pytest.mark.parametrize(("bound", "invariant"), [(4, False), (5, False), (5, True)])
def test_a_bad_id_leaves_the_ranks_in_step(bound, invariant):
    """The weights are in 16 bits, as transformers' routers give them."""
    alone, x = make(PLAIN, device="cpu"), tokens(6, PLAIN)
    weights, ids = alone.route(x)
    weights, ids[0, 0] = weights.bfloat16(), 10
    parts = list(zip(x.chunk(2), weights.chunk(2), ids.chunk(2), strict=True))
    expected = reference.forward(PLAIN, [alone.weights], x, (weights, ids.where(ids < 10, -1)))

    def call(group):
        x, *routing = parts[group.rank]
        return layers[group.rank](x, bound, routing=routing)

    with group_of(2, PLAIN, ll_max_tokens=4) as ranks:
        layers = [make(PLAIN, group, invariant=invariant) for group in ranks]
        for raises, ending in (
            (ranks.check, r"\(call \d+\)$"),
            (lambda: call(ranks[0]), "This layer was not launched"),
        ):
            assert not expected.wrong(torch.cat(ranks.each(call))).any()
            with pytest.raises(tilemoe.InvalidDataError, match=f"expert id 10.*{ending}"):
                raises()
        assert_right(layers, x, on_ranks(ranks, layers, x.chunk(2), bound))


def test_nothing_is_sent_by_a_call_that_could_not_combine():
    x = tokens(5, DEEP)
    weights, ids = make(DEEP, device="cpu").route(x)
    for settings, routing, message in [
        ({"ll_combine_rows": 14}, None, "need 15 rows, but the group's ll_combine_rows is 14"),
        ({"dtype": torch.float8_e4m3fn}, None, "rows return as 136 bfloat16"),
        ({}, (weights[:3], ids), r"topk_weights is float32\[3, 3\], but must be .*\[5, 3\]"),
        ({}, (ids, weights), r"routing is \(torch.int32, torch.float32\)"),
        ({}, (weights, ids, ids), "routing has 3 parts"),
        ({}, (weights.repeat(1, 11), ids.repeat(1, 11)), "top-k is 33, more than 32"),
    ]:
        with group_of(1, DEEP, ll_max_tokens=5, **settings) as (group,):
            with pytest.raises(tilemoe.InvalidArgumentError, match=message):
                make(DEEP, group)(x, 5, routing=routing)
            assert group.status().op is None


def test_a_layer_follows_its_group_through_a_recovery_and_a_close():
    x = tokens(4, PLAIN)
    with group_of(1, PLAIN, ll_max_tokens=4) as (group,):
        layer = make(PLAIN, group)
        before = layer(x, 4), layer(x)
        group.recover()
        assert all(map(torch.equal, before, (layer(x, 4), layer(x))))
    with pytest.raises(tilemoe.InvalidArgumentError, match="is closed"):
        layer(x)


def test_the_reference_notices_one_wrong_route():
    layer, x = make(PLAIN, device="cpu"), tokens(12, PLAIN)
    weights, ids = layer.route(x)
    expected = reference.forward(PLAIN, [layer.weights], x, (weights, ids))
    ids[5, 2] = next(expert for expert in range(10) if expert not in ids[5])
    assert expected.wrong(layer(x, routing=(weights, ids))).nonzero().tolist() == [[5]]
    assert reference.misrouted(PLAIN, layer.weights, x, (weights, ids)).nonzero().tolist() == [[5]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fp8", [False, True])
def test_the_reference_notices_a_dropped_last_route_and_five_percent(fp8, dtype, device):
    config = LayerConfig(hidden=256, intermediate=128, num_experts=16, topk=8, renormalize=True)
    weights = MoELayer.from_seed(config, dtype=dtype, device=device).weights
    layer = MoELayer(config, weights._replace(experts=in_fp8(weights.experts)) if fp8 else weights)
    x = tokens(24, config, device, dtype)
    weights, ids = layer.route(x)
    expected, y = reference.forward(config, [layer.weights], x, (weights, ids)), layer(x)
    assert not expected.wrong(y).any()
    dropped = layer(x, routing=(weights[:, :-1], ids[:, :-1]))
    for wrong in dropped, 1.05 * y:
        # A GPU's sums of fp8 products may turn more ties, so there a few rows have more slack.
        assert expected.wrong(wrong).float().mean() >= (0.8 if fp8 and x.is_cuda else 1)


def awkward_batch(config, device):
    """Tokens 0 to 2 hold NaN or infinity. Token 3 overflows float16 in every expert."""
    x = tokens(8, config, device, torch.float16)
    x[0, 5], x[1], x[2, -1] = torch.nan, torch.inf, -torch.inf
    x[3] *= 3000
    return x


def awkward_routing(layer, x):
    """Weights of 0 on rows that are finite and on rows that are not, and NaN on no route."""
    weights, ids = layer.route(x)
    weights[3, 1:], weights[4, 0], weights[5] = 0, -0.0, 0
    weights[6, 1], ids[6, 1] = torch.nan, -1
    ids[7, 1], ids[2] = ids[7, 0], -1
    return weights, ids


def assert_same_bits(y, expected):
    assert torch.equal(y.isnan(), expected.isnan())
    bits = [t.masked_fill(t.isnan(), 0).view(torch.int16) for t in (y, expected)]
    assert torch.equal(*bits)


@pytest.mark.parametrize("config", [PLAIN, GATED, DEEP])
def test_invariance_holds_for_weights_of_zero_and_tokens_that_are_not_finite(config, device):
    options = {"invariant": True, "dtype": torch.float16}
    alone, x = make(config, device=device, **options), awkward_batch(config, device)
    routing = awkward_routing(alone, x)
    own, given = alone(x), alone(x, routing=routing)
    assert own[:3].isnan().any(1).all(), "a token that is not finite must not pass for one that is"
    assert torch.equal(own[4:], alone(x[4:]))
    assert given[3].isnan().any()
    assert_same_bits(torch.cat([alone(row) for row in x.split(1)]), own)
    assert not reference.forward(config, [alone.weights], x, routing).wrong(given)[4:].any()

    parts = list(zip(*(t.chunk(2) for t in (x, *routing)), strict=True))
    with group_of(2, config, device, ll_max_tokens=4) as ranks:
        layers = [make(config, group, **options) for group in ranks]
        for bound in 4, 5:
            assert_same_bits(on_ranks(ranks, layers, x.chunk(2), bound), own)
            outputs = ranks.each(
                lambda g, n=bound: layers[g.rank](parts[g.rank][0], n, routing=parts[g.rank][1:])
            )
            assert_same_bits(torch.cat(outputs), given)


def test_bad_calls_are_named():
    def refused(message):
        return pytest.raises(tilemoe.InvalidArgumentError, match=message)

    x = tokens(5, PLAIN)
    with group_of(1, PLAIN) as (group,):
        layer = make(PLAIN, group)
        with refused("x has 5 tokens, but max_tokens is 4"):
            layer(x, 4)
        with refused("x has 5 tokens, but max_tokens is 0"):
            layer(x, 0)
        with refused("max_workspace is a float, not an integer"):
            layer.max_workspace = 2e9
        with refused("max_workspace is -1, a negative number"):
            MoELayer.from_seed(PLAIN, max_workspace=-1)
        with refused("max_tokens is 25, but the group holds 24"):
            layer(x, 25)
        with refused(r"x is torch.float32 \[5, 40\], but must be torch.bfloat16 \[..., 40\]"):
            layer(x.float())
        with refused("it has 8 experts, but the group's num_experts is 10"):
            make(DEEP, group)
        with refused(r"shared_gate is missing, but must be \[1, 40\]"):
            MoELayer(GATED, layer.weights)
        with refused("its dtype is torch.float32"):
            make(PLAIN, group, dtype=torch.float32)
        with refused("max_tokens is a tuple"):
            make(PLAIN, device="cpu")(x, layer.route(x))
        with refused("seed is a Group"):
            MoELayer.from_seed(PLAIN, group, device="cpu")
        with refused("group is a list, but must be one rank's"):
            make(PLAIN, [group])
        with refused("cannot be copied or pickled"):
            copy.deepcopy(layer)
        with refused("topk is 11, but a token has 10 experts"):
            dataclasses.replace(PLAIN, topk=11)
        assert_right([layer], x, layer(x))
