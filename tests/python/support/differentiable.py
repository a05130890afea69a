"""Forward passes in plain PyTorch, whose autograd in float64 the gradients are checked against."""

import torch
from torch.nn import functional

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
