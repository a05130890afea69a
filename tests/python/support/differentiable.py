"""Forward passes in plain PyTorch, whose autograd in float64 the gradients are checked against."""

import torch
from torch.nn import functional

from tilemoe.layer.reference import gated

_SCORES = {
    "softmax": lambda z: z.softmax(1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda z: functional.softplus(z).sqrt(),
}


def route_weights(logits, ids, scoring="softmax", renormalize=False, factor=1, cap=0, scale=None):
    routed = (ids >= 0) & (ids < logits.shape[1])
    ids = ids.long().where(routed, 0)
    scores = _SCORES[scoring](cap * (logits / cap).tanh() if cap else logits)
    weights = scores.gather(1, ids) * routed
    if renormalize:
        weights = weights / weights.sum(1, keepdim=True).where(routed.any(1, keepdim=True), 1)
    return weights * factor * (1 if scale is None else scale[ids])


def combined(rows, weights, index):
    inside = (index >= 0) & (index < len(rows))
    with_zeros = functional.pad(rows, (0, 0, 0, 1))
    return (with_zeros[index.long().where(inside, len(rows))] * weights[..., None]).sum(1)


def leaf(tensor):
    """A copy in float64 that collects a gradient, if the tensor does."""
    if tensor is None or not tensor.is_floating_point():
        return tensor if tensor is None else tensor.cpu()
    return tensor.detach().cpu().double().requires_grad_(tensor.requires_grad)


def error(actual, expected):
    """By norm. Where the expected is all zeros, any other value is a large error."""
    assert actual.shape == expected.shape
    return float((actual.cpu().double() - expected).norm() / expected.norm().clamp(min=1e-30))


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def gradients(outputs, inputs, seed=0):
    """Of those inputs that want one, for seeded gradients of the outputs that bfloat16 can hold."""
    generator = torch.Generator().manual_seed(seed)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
    seeds = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in outputs]
    pairs = [(y, seed) for y, seed in zip(outputs, seeds, strict=True) if y.requires_grad]
    wanted = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    return torch.autograd.grad([y for y, _ in pairs], wanted, [seed for _, seed in pairs])


def assert_same_gradients(ours, reference, inputs, tolerance=0.01):
    """Each is a function of the inputs. Ours must also repeat its bits."""
    first, again = (gradients(ours(*inputs), inputs) for _ in range(2))
    exact = [leaf(tensor) for tensor in inputs]
    expected = gradients(reference(*exact), exact)
    assert len(first) == len(expected) > 0
    for index, (got, repeated, wanted) in enumerate(zip(first, again, expected, strict=True)):
        assert torch.equal(got, repeated), index
        assert error(got, wanted) <= tolerance, (index, error(got, wanted))


def saved_by(work):
    """The result, and the tensors that autograd was given to keep."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        return work(), saved


def launched_by(work):
    """The names of the ops that it calls."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    names = (event.name.partition("::") for event in events)
    return [name for space, _, name in names if space in ("tilemoe", "tilemoe_partial")]


def experts(x, w1, w2, ids, weights, b1=None, b2=None, on_input=False, **gate):
    """Every token goes through every expert, and counts as often as it has a route there."""
    y = torch.zeros_like(x)
    for choice, weight in zip(ids.T, weights.T[..., None], strict=True):
        z = torch.einsum("td,end->etn", x * weight if on_input else x, w1)
        z = z if b1 is None else z + b1[:, None]
        halves = z.chunk(2, 2) if w1.shape[1] > w2.shape[2] else (z, torch.ones_like(z))
        rows = gated(*halves, **{"activation": "silu"} | gate) @ w2.mT
        rows = rows if b2 is None else rows + b2[:, None]
        chosen = choice == torch.arange(len(w1))[:, None]
        y = y + (rows * chosen[..., None]).sum(0) * (1 if on_input else weight)
    return y


def layer(config, held, x, ids):
    """`held` are the parameters of a MoELayer with all the experts, and `ids` its choices."""
    seen = x
    if config.router_norm is not None:
        seen = functional.rms_norm(x, x.shape[1:], held["router_scale"], config.router_norm)
        seen = seen * config.hidden**-0.5
    logits = functional.linear(seen, held["router"], held.get("router_bias"))
    options = config.scoring, config.renormalize, config.routed_scale, config.logit_cap
    weights = route_weights(logits, ids, *options, held.get("expert_scale"))

    rows = x @ held["latent_down"].T if config.latent else x
    activation, constants = config.gate_function()
    more = held.get("w1_bias"), held.get("w2_bias"), config.weight_on_input
    y = experts(
        rows, held["w1"], held["w2"], ids, weights, *more, activation=activation, **constants
    )
    y = y + rows * (weights * (ids >= config.num_experts)).sum(1, keepdim=True)
    if config.latent_norm is not None:
        y = functional.rms_norm(y, y.shape[1:], held["latent_scale"], config.latent_norm)
    y = y @ held["latent_up"].T if config.latent else y
    if config.shared_intermediate:
        gate = (
            (x @ held["shared_gate"].T).sigmoid() if config.shared_gate else x.new_ones(len(x), 1)
        )
        activation, constants = config.gate_function(shared=True)
        routes = ids[:, :1].clamp(max=0), gate * config.shared_scale
        stack = held["shared_w1"], held["shared_w2"]
        y = y + experts(x, *stack, *routes, activation=activation, **constants)
    return y, logits
