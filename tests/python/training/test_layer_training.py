"""MoELayer's gradients on one rank and on a group, and the routes that it records and replays."""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import differentiable
import pytest
import torch
from differentiable import assert_equal, error, gradients, launched_by, leaf, saved_by
from torch.autograd import forward_ad
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import tilemoe
from tilemoe import LayerConfig, MoELayer

PLAIN = LayerConfig(hidden=24, intermediate=19, num_experts=4, topk=3, renormalize=True)
CONFIGS = {
    "plain": PLAIN,
    "deepseek": dataclasses.replace(
        PLAIN, topk=2, scoring="sigmoid", correction_bias=True, routed_scale=2.5,
        shared_intermediate=11, shared_gate=True, shared_scale=0.5,
    ),
    "gpt-oss": dataclasses.replace(
        PLAIN, activation="clamped_swiglu", expert_bias=True, router_bias=True, logit_cap=3.0,
        shared_intermediate=11, shared_activation="gelu", expert_scale=True,
    ),
    "on the input": dataclasses.replace(PLAIN, topk=2, weight_on_input=True, identity_experts=2),
    "latent": dataclasses.replace(
        PLAIN, latent=16, latent_norm=1e-5, router_norm=1e-6, gated=False,
        activation="relu2", renormalize=False,
    ),
}  # fmt: skip
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in list(CONFIGS)[1:]]


def tokens(count, device="cpu", seed=0, hidden=24):
    x = torch.randn(count, hidden, generator=torch.Generator().manual_seed(seed))
    return x.to(device, torch.bfloat16).requires_grad_()


def trained(layer):
    return {name: tensor for name, tensor in layer.named_parameters() if tensor.requires_grad}


def expected_of(layer, x, ids, seed=0):
    """The gradients of x and of what the layer trains, which has all the experts."""
    held, x = {name: leaf(tensor) for name, tensor in layer.named_parameters()}, leaf(x)
    real = {w: held[w] * held[f"{w}_scale"] for w in ("w1", "w2") if f"{w}_scale" in held}
    y, _ = differentiable.layer(layer.config, held | real, x, ids.cpu())
    return gradients(y, [x, *held.values()], seed)


def assert_close(found, expected, names):
    errors = {name: error(*pair) for name, *pair in zip(names, found, expected, strict=True)}
    assert max(errors.values()) < 0.01, errors


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("name", CONFIGS)
def test_one_rank(name, invariant, device):
    layer = MoELayer.from_seed(CONFIGS[name], invariant=invariant, device=device).requires_grad_()
    x, padding = tokens(37, device), torch.arange(37, device=device) == 4
    y, routes = layer(x, padding=padding, return_routes=True)
    with torch.no_grad():
        assert_equal(y, layer(x, padding=padding))
    inputs = [x, *trained(layer).values()]
    found = gradients(y, inputs)
    assert_close(found, expected_of(layer, x, routes.ids), ["x", *trained(layer)])
    assert_equal(gradients(layer(x, padding=padding), inputs), found)


def test_the_experts_scales_before_a_latent_norm(device):
    """Their terms cancel, so it takes float16 to tell a wrong gradient from rounding."""
    config = dataclasses.replace(CONFIGS["latent"], expert_scale=True)
    layer = MoELayer.from_seed(config, dtype=torch.float16, device=device).requires_grad_()
    x = tokens(10, device).detach().half().requires_grad_()
    y, routes = layer(x, return_routes=True)
    found = gradients(y, [x, *trained(layer).values()])
    assert_close(found, expected_of(layer, x, routes.ids), ["x", *trained(layer)])


@pytest.mark.parametrize("name", ["deepseek", "latent"])
def test_what_lies_in_the_padding_reaches_no_gradient(name, device):
    layer = MoELayer.from_seed(CONFIGS[name], device=device).requires_grad_()
    rows = torch.arange(9, device=device)
    marks = {"padding": rows == 4, "num_tokens": rows[8:].int()}

    def with_padding_of(value):
        x, grad_y = (tokens(9, device, seed).detach() for seed in range(2))
        x[4::4] = grad_y[4::4] = value
        inputs = [x.requires_grad_(), *trained(layer).values()]
        return torch.autograd.grad(layer(x, **marks), inputs, grad_y)

    assert_equal(with_padding_of(torch.nan), with_padding_of(1))


@pytest.mark.parametrize("convert", [lambda layer: layer, lambda layer: in_fp8(layer)])
def test_weights_from_inference_mode_fail_in_the_backward_pass_alone(convert):
    layer, x = convert(MoELayer.from_seed(PLAIN, device="cpu")), tokens(5)
    with torch.inference_mode():
        expected = layer(x)
        layer.load_state_dict({k: v.clone() for k, v in layer.state_dict().items()}, assign=True)
    assert_equal(y := layer(x), expected)
    with pytest.raises(tilemoe.InvalidArgumentError, match="made in inference_mode"):
        y.sum().backward()


def test_no_tokens_give_zeros(device):
    layer = MoELayer.from_seed(CONFIGS["deepseek"], device=device).requires_grad_()
    found = gradients(layer(tokens(0, device)), trained(layer).values())
    assert len(found) == 6
    assert not any(gradient.any() for gradient in found)


def test_a_layer_is_frozen_until_asked_and_then_trains_only_what_can_be():
    config = LayerConfig(hidden=32, intermediate=32, num_experts=2, topk=1, correction_bias=True)
    layer, x = MoELayer.from_seed(config, device="cpu"), tokens(3, hidden=32).detach()
    assert saved_by(lambda: layer(x))[1] == []
    assert launched_by(lambda: layer(x)) == ["moe_layer"]
    assert list(trained(layer.requires_grad_())) == ["router", "w1", "w2"]
    assert list(trained(layer.quantized("int4", 32).requires_grad_())) == ["router"]
    assert trained(layer.requires_grad_(False)) == {}


def in_fp8(layer):
    """With a scale for each row, beside which the op would quantise the tokens otherwise."""
    wide = layer.weights.experts[:2]
    scales = [w.float().abs().amax(2, keepdim=True) / 448 for w in wide]
    codes = [(w / s).to(torch.float8_e4m3fn) for w, s in zip(wide, scales, strict=True)]
    weights = layer.weights._replace(experts=tilemoe.layer.Experts(*codes, *scales))
    return MoELayer(
        layer.config, weights, layer.group, invariant=layer.invariant, extras=layer.extras
    )


def test_frozen_8_bit_experts_keep_their_bits_and_pass_gradients_on(device):
    wide = MoELayer.from_seed(dataclasses.replace(PLAIN, hidden=144), device=device)
    layer, x = in_fp8(wide).requires_grad_(), tokens(9, device, hidden=144)
    y, routes = layer(x, return_routes=True)
    assert_equal(y, layer.requires_grad_(False)(x.detach()))

    y = layer.requires_grad_()(x)
    assert_close(
        gradients(y, [x, layer.router]), expected_of(layer, x, routes.ids), ["x", "router"]
    )


def test_compiled_8_bit_experts_keep_their_bits_too():
    torch._dynamo.reset()
    layer = in_fp8(MoELayer.from_seed(dataclasses.replace(PLAIN, hidden=144), device="cpu"))
    x, padding = tokens(9, hidden=144), torch.arange(9) == 4
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    y, expected = compiled(x, padding=padding), layer(x, padding=padding)
    assert_equal(y, expected)
    assert_equal(gradients(y, [x]), gradients(expected, [x]))


@pytest.mark.parametrize("convert", [lambda layer: layer, in_fp8], ids=["16 bits", "8 bits"])
def test_derivatives_that_it_lacks_are_refused_and_not_taken_for_zero(convert):
    layer, x = convert(MoELayer.from_seed(PLAIN, device="cpu")), tokens(5)
    y = layer(x, routing=layer.route(x.detach())) + x * x
    [first] = torch.autograd.grad(y.sum(), x, create_graph=True)
    with pytest.raises(tilemoe.InvalidArgumentError, match="no second derivatives"):
        first.sum().backward()

    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), x.detach())
        for call in layer, layer.route:
            with pytest.raises(tilemoe.InvalidArgumentError, match="no forward-mode derivative"):
                call(dual)
        assert_equal(layer(x.detach()) + x * x, y)


class Doubled(torch.nn.Module):
    calls = 0

    def forward(self, weight):
        self.calls += 1
        return 2 * weight


def test_parametrized_weights_are_computed_once_a_call_and_learn():
    layer, doubled = (MoELayer.from_seed(CONFIGS["gpt-oss"], device="cpu") for _ in range(2))
    names, x, doubling = ["router", "w1", "w2_bias"], tokens(5), Doubled()
    for name in names:
        getattr(doubled, name).mul_(2)
        parametrize.register_parametrization(layer, name, doubling)
    y, expected = layer.requires_grad_()(x), doubled.requires_grad_()(x)
    assert_equal(y, expected)
    assert_equal(
        gradients(y, [layer.parametrizations[name].original for name in names]),
        [2 * g for g in gradients(expected, [getattr(doubled, name) for name in names])],
    )
    doubling.calls = 0
    with torch.no_grad():
        assert_equal(layer(x), y)
    assert doubling.calls == len(names) + 1  # The router also tells the tokens' dtype.


MODES = {"plain": (False, None), "invariant": (True, None), "low latency": (False, 20)}
COUNTS = 20, 0, 17, 2


@pytest.fixture
def ranks(device):
    """The last of the three has no experts."""
    with group_of(3, device=device) as group:
        yield group
        group.check()


def group_of(ranks, **more):
    settings = {"num_experts": 4, "hidden": 24, "max_tokens": 24, "ll_max_tokens": 20}
    return tilemoe.LocalGroup(ranks, timeout_s=60, **settings, **more)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["plain", "8 bits", *SLOW])
def test_a_group(name, mode, ranks, device):
    invariant, bound = MODES[mode]

    def made(**where):
        config = CONFIGS.get(name) or dataclasses.replace(PLAIN, expert_scale=True)
        layer = MoELayer.from_seed(config, invariant=invariant, **where)
        return (in_fp8(layer) if name == "8 bits" else layer).requires_grad_()

    layers = [made(group=group) for group in ranks]
    batches = [tokens(count, device, seed) for seed, count in enumerate(COUNTS[: len(ranks)])]

    def step(group):
        layer, x = layers[group.rank], batches[group.rank]
        y = layer(x, bound)
        with torch.no_grad():
            served = layer(x, bound)
        return y, served, gradients(y, [x, *trained(layer).values()], group.rank)

    outputs, served, found = zip(*ranks.each(step), strict=True)
    assert_equal(outputs, served)
    assert_equal([result[2] for result in ranks.each(step)], found)

    whole = made(device=device)
    names = ["x", *trained(whole)]
    expected = [expected_of(whole, x, whole.route(x)[1], rank) for rank, x in enumerate(batches)]
    ours, theirs = zip(*found, strict=True), zip(*expected, strict=True)
    assert_close(
        [
            torch.cat(g) if n[0] in "xw" else sum(t.float() for t in g)
            for n, g in zip(names, ours, strict=True)
        ],
        [torch.cat(g) if n == "x" else sum(g) for n, g in zip(names, theirs, strict=True)],
        names,
    )
    if invariant:
        assert_equal(torch.cat(outputs), whole(torch.cat(batches)))


@pytest.mark.parametrize("mode", MODES)
def test_a_frozen_layer_on_a_group(mode, ranks, device):
    """It passes gradients on. Without a backward pass, ranks need not agree on wanting any."""
    invariant, bound = MODES[mode]
    layers = [MoELayer.from_seed(PLAIN, 0, group, invariant=invariant) for group in ranks]
    batches = [tokens(count, device, seed) for seed, count in enumerate(COUNTS[: len(ranks)])]

    def step(group):
        layer, x = layers[group.rank], batches[group.rank]
        mixed, y = layer(x.detach() if group.rank else x, bound), layer(x, bound)
        assert_equal(mixed, y)
        return gradients(y, [x], group.rank)[0]

    whole = MoELayer.from_seed(PLAIN, device=device)
    expected = [expected_of(whole, x, whole.route(x)[1], rank)[0] for rank, x in enumerate(batches)]
    assert error(torch.cat(ranks.each(step)), torch.cat(expected)) < 0.01


@pytest.mark.parametrize(
    ("mode", "backend"),
    [
        ("low latency", "aot_eager"),
        pytest.param("invariant", "inductor", marks=pytest.mark.slow),
        pytest.param("plain", "aot_eager", marks=pytest.mark.slow),
    ],
)
def test_ranks_of_a_compiled_frozen_layer_need_not_agree(mode, backend, quick_inductor):
    torch._dynamo.reset()
    invariant, bound = MODES[mode]
    with group_of(2, device="cpu") as ranks:
        layers = [MoELayer.from_seed(PLAIN, 0, group, invariant=invariant) for group in ranks]
        batches = [tokens(5), tokens(3, seed=1)]
        compiled = torch.compile(layers[0], backend=backend, fullgraph=True)

        def steps(first):
            def step(group):
                layer, x = layers[1] if group.rank else first, batches[group.rank]
                mixed, y = layer(x.detach() if group.rank else x, bound), layer(x, bound)
                return mixed, y, gradients(y, [x], group.rank)

            return ranks.each(step)

        assert_equal(steps(compiled), steps(layers[0]))
        ranks.check()


def test_ranks_of_a_frozen_layer_that_weights_its_input_need_not_agree(ranks, device):
    layers = [MoELayer.from_seed(CONFIGS["on the input"], 0, group) for group in ranks]
    x = tokens(5, device)
    first, *others = ranks.each(lambda g: layers[g.rank](x.detach() if g.rank else x))
    assert_equal(others, [first, first])


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [("order", "each backward pass, in one order"), ("routers", "keep their routers equal")],
)
def test_ranks_that_train_out_of_step_are_told_what_to_keep_equal(mistake, advice):
    def step(group):
        layer = MoELayer.from_seed(PLAIN, 0, group)
        layer.router.add_(group.rank if mistake == "routers" else 0)
        with pytest.raises(tilemoe.MismatchError, match=advice):
            [layer(tokens(5)) for _ in range(2)][group.rank].sum().backward()

    with group_of(2, device="cpu") as ranks:
        ranks.each(step)


@pytest.mark.parametrize("mode", ["plain", pytest.param("invariant", marks=pytest.mark.slow)])
def test_between_nodes(mode):
    with group_of(4, node_size=2, device="cpu") as ranks:
        test_a_group("plain", mode, ranks, "cpu")
        test_a_frozen_layer_on_a_group(mode, ranks, "cpu")
        ranks.check()


ENGINES = {
    "checkpoint": lambda layer: lambda x: checkpoint(layer, x, use_reentrant=False),
    "aot_eager": lambda layer: torch.compile(
        layer, backend="aot_eager", fullgraph=True, dynamic=True
    ),
    "inductor": lambda layer: torch.compile(layer, fullgraph=True),
    "autocast": lambda layer: torch.autocast(layer.w1.device.type, torch.float16)(layer),
}


@pytest.mark.parametrize(
    ("engine", "grouped", "invariant"),
    [
        ("checkpoint", True, False),
        ("autocast", True, True),
        ("aot_eager", True, False),
        pytest.param("aot_eager", True, True, marks=pytest.mark.slow),
        pytest.param("aot_eager", False, False, marks=pytest.mark.slow),
        pytest.param("inductor", True, False, marks=pytest.mark.slow),
    ],
)
def test_engines(engine, grouped, invariant, quick_inductor, device):
    torch._dynamo.reset()
    with tilemoe.LocalGroup(1, num_experts=4, hidden=24, max_tokens=12, device=device) as ranks:
        group = ranks[0] if grouped else None
        layer = MoELayer.from_seed(PLAIN, 0, group, invariant=invariant, device=device)
        run = ENGINES[engine](layer.requires_grad_())
        for x in tokens(9, device), tokens(5, device):
            inputs, y, expected = [x, *layer.parameters()], run(x), layer(x)
            assert_equal(y, expected)
            found = gradients(y, inputs)
            assert_close(found, expected_of(layer, x, layer.route(x)[1]), ["x", *trained(layer)])


@pytest.mark.parametrize("grouped", [False, True])
def test_a_captured_step_replays_with_new_tokens(grouped, gpu):
    with group_of(1, device=gpu) as ranks:
        config, group = CONFIGS["deepseek"], ranks[0] if grouped else None
        layer = MoELayer.from_seed(config, 0, group, device=gpu).requires_grad_()
        x, grad_y = tokens(9, gpu), tokens(9, gpu, seed=1).detach()

        def step():
            y = layer(x)
            return y.detach(), *torch.autograd.grad(y, [x, *trained(layer).values()], grad_y)

        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = step()
        for seed in 2, 3:
            x.data.copy_(tokens(9, gpu, seed).detach())
            graph.replay()
            assert_equal(replayed, step())
        ranks.check()


@pytest.mark.parametrize("mode", MODES)
def test_the_forward_pass_has_the_bits_of_inference_at_a_models_sizes(mode, gpu):
    """Here the router and the experts take a GPU's own keys, and other ones as the batch grows."""
    sizes = {"hidden": 2048, "num_experts": 32}
    config = LayerConfig(**sizes, intermediate=768, topk=8, shared_intermediate=512)
    invariant, bound = MODES[mode]
    counts = (1, 4, 20) if bound else (1, 4, 20, 128, 2048)
    batches = [tokens(count, gpu, hidden=2048) for count in counts]

    def differing(group):
        layer = layers[group.rank if group else 0]
        with torch.no_grad():
            served = [layer(x, bound) for x in batches]
        return [(layer(x, bound) != y).sum() for x, y in zip(batches, served, strict=True)]

    layers = [MoELayer.from_seed(config, invariant=invariant, device=gpu).requires_grad_()]
    found = {"no group": [differing(None)]}
    sizes |= {"max_tokens": 2048, "ll_max_tokens": 20, "max_topk": 8, "timeout_s": 10}
    for count in 1, 2:  # One rank loads PyTorch's kernels, which none can while another waits.
        with tilemoe.LocalGroup(count, device=gpu, **sizes) as ranks:
            layers = [MoELayer.from_seed(config, 0, g, invariant=invariant) for g in ranks]
            torch.nn.ModuleList(layers).requires_grad_()
            found[f"{count} ranks"] = ranks.each(differing)
            ranks.check()
    assert not any(count for each in found.values() for rank in each for count in rank), found


def test_a_group_for_decoding_alone_runs_compiled_on_tokens_that_want_a_gradient():
    torch._dynamo.reset()
    settings = {"num_experts": 4, "hidden": 24, "max_tokens": 2, "ll_max_tokens": 8}
    with tilemoe.LocalGroup(1, device="cpu", **settings) as (group,):
        layer, x = MoELayer.from_seed(PLAIN, 0, group), tokens(7)
        y = torch.compile(layer, backend="aot_eager", fullgraph=True)(x, 8)
        assert_equal(y, layer(x.detach(), 8))
        with pytest.raises(tilemoe.InvalidArgumentError, match="max_tokens"):
            y.sum().backward()


def test_a_balance_loss_reaches_the_router():
    layer, x = MoELayer.from_seed(PLAIN, device="cpu").requires_grad_(), tokens(12).detach()
    _, routes = layer(x.view(3, 4, 24), num_tokens=torch.tensor([11]).int(), return_routes=True)
    assert_equal(routes.counts.long(), routes.ids[:11].flatten().bincount(minlength=4))

    router = leaf(layer.router)
    for logits in routes.logits, leaf(x).index_fill(0, torch.tensor(11), 0) @ router.T:
        (logits.softmax(1).mean(0) * routes.counts).sum().backward()
    assert error(layer.router.grad, router.grad) < 0.01
    assert layer.w1.grad is None


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.uint16, torch.int64])
def test_replayed_routes_have_the_recorded_bits(dtype, device):
    layer, x = MoELayer.from_seed(CONFIGS["deepseek"], device=device), tokens(12, device)
    with torch.no_grad():
        y, routes = layer(x, return_routes=True)
        assert_equal(y, layer(x))
    record = routes.ids.to(dtype).view(3, 4, 2)
    assert_equal(layer(x.view(3, 4, 24), routing=record).flatten(0, 1), y)


def test_a_changed_router_keeps_the_replayed_routes_and_still_learns():
    layer, x = MoELayer.from_seed(CONFIGS["deepseek"], device="cpu"), tokens(37)
    record = layer.route(x)[1]
    layer.router.neg_()
    layer.correction_bias.neg_()
    assert not torch.equal(layer.route(x)[1], record)
    y, routes = layer.requires_grad_()(x, routing=record, return_routes=True)
    assert_equal(routes.ids, record)
    found = gradients(y, [x, *trained(layer).values()])
    assert_close(found, expected_of(layer, x, record), ["x", *trained(layer)])


def test_ids_that_cannot_be_replayed_are_refused():
    layer = MoELayer.from_seed(dataclasses.replace(PLAIN, num_experts=130), device="cpu")
    for ids, message in (
        (torch.zeros(5, 2).int(), r"torch.int32 \[5, 2\], but must be .* ids \[5, 3\]"),
        (torch.zeros(5, 3), "routing is a tensor of torch.float32"),
        (torch.zeros(5, 3).cfloat(), "routing is a tensor of torch.complex64"),
        (torch.zeros(5, 3).byte().numpy(), "routing is of type numpy.ndarray"),
        (torch.zeros(5, 3).char(), "torch.int8, which cannot name all of 130 experts"),
    ):
        with pytest.raises(tilemoe.InvalidArgumentError, match=message):
            layer(tokens(5), routing=ids)


def test_the_example_learns():
    example = Path(__file__).parents[3] / "examples/training/finetune.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TILEMOE_SHARE_DEVICE": "1"}
    result = subprocess.run(
        [*torchrun, *options, example], env=environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    for rank in range(2):
        losses = re.findall(rf"rank {rank}, step \d+: loss (\S+)", result.stdout)
        assert float(losses[-1]) < 0.1 * float(losses[0]), losses
