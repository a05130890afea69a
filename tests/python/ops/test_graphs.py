"""The ops under torch.compile and torch.export, and what they say to autograd."""

import contextlib
import io

import pytest
import torch
from op_samples import as_tuple, bits, sample, unwritten

import tilemoe
from tilemoe import ops
from tilemoe.definitions import DEFINITIONS

IDS = torch.tensor([[0, 1], [1, 3], [-1, 2]])


@pytest.fixture
def group():
    torch._dynamo.reset()
    with tilemoe.LocalGroup(1, num_experts=4, hidden=8, max_tokens=5, device="cpu") as ranks:
        yield ranks[0]


@contextlib.contextmanager
def zeroing(name, masks):
    """opcheck compares whole outputs, so what the op leaves unspecified is cleared after it."""
    kernel = torch.library.get_kernel(f"tilemoe::{name}", "CPU")

    def then_clear(keys, *arguments):
        result = kernel.call_boxed(keys, *arguments)
        for output, mask in zip(as_tuple(result), masks, strict=True):
            if output is not None:
                bits(output).masked_fill_(mask, 0)
        return result

    with torch.library._scoped_library("tilemoe", "IMPL") as library:
        if any(mask is not None and mask.any() for mask in masks):
            library.impl(name, then_clear, "CPU", with_keyset=True)
        yield


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
@pytest.mark.parametrize("name", DEFINITIONS)
def test_opcheck(name, monkeypatch):
    # opcheck sees whether an argument has changed with allclose, which cannot take fp8.
    monkeypatch.setattr(torch, "allclose", lambda a, b, **_: torch.equal(bits(a), bits(b)))
    overloads = getattr(torch.ops.tilemoe, name)
    with sample(name) as arguments, zeroing(name, unwritten(name, arguments)):
        torch.library.opcheck(overloads.default, arguments)
        outputs = as_tuple(overloads.default(*arguments))
        blank = [t if t is None else torch.zeros_like(t) for t in outputs]
        torch.library.opcheck(overloads.out, (*arguments, -1, *blank))


@pytest.mark.parametrize("name", [name for name, op in DEFINITIONS.items() if not op.gradient])
def test_an_op_without_a_gradient_says_so(name):
    with sample(name) as arguments:
        floats = [a for a in arguments if isinstance(a, torch.Tensor) and a.is_floating_point()]
        for tensor in floats:
            tensor.requires_grad_()

        def backward(function):
            results = [t for t in as_tuple(function(*arguments)) if t is not None]
            sum(t.float().sum() for t in results).backward()

        for function in getattr(ops, name), getattr(torch.ops.tilemoe, name):
            with torch.no_grad():
                outputs = [t for t in as_tuple(function(*arguments)) if t is not None]
            assert not any(t.requires_grad for t in outputs)
            if floats and any(t.is_floating_point() for t in outputs):
                with pytest.raises(tilemoe.Error, match=f"{name} has no gradient"):
                    backward(function)


def test_autograd_is_back_on_while_a_refusal_is_held():
    with pytest.raises(tilemoe.InvalidArgumentError) as refusal:
        ops.moe_sum(torch.ones(3))
    assert refusal.tb is not None  # It keeps the op's frame.
    assert (2 * torch.ones(3, requires_grad=True)).requires_grad


def test_a_compiled_op_runs_forward_and_refuses_backward():
    x = torch.randn(3, 8, requires_grad=True)
    scale = torch.compile(lambda x: 2 * ops.quantize(x)[1], backend="aot_eager", fullgraph=True)(x)
    torch.testing.assert_close(scale, x.abs().amax(1, keepdim=True) / 224)
    with pytest.raises(tilemoe.Error, match="quantize has no gradient"):
        scale.sum().backward()
    with pytest.raises(tilemoe.Error, match=r"moe_sum has no gradient.*no_grad"):
        ops.moe_sum(x[None], out=torch.empty(1, 8))


class Collectives(torch.nn.Module):
    """No data flows from one to the next, and only the last two have results that are used."""

    def __init__(self, group):
        super().__init__()
        self.group = group.name

    def forward(self, x, ids, slots, counts):
        ops.notify_dispatch(x.flatten().clone(), group=self.group)
        ops.combine(x, slots, counts, group=self.group, out=torch.empty_like(x))
        ops.dispatch(x, ids, group=self.group, num_experts=4)
        # Were it legal, the receive could come first: its inputs are ready sooner.
        late = x.flatten().sin().cos()
        ops.notify_dispatch(late, group=self.group, phase="send")
        arrived = ops.notify_dispatch(torch.zeros(x.numel()), group=self.group, phase="receive")
        return arrived.recv_data, ops.combine(x, slots, counts, group=self.group)


def exported(module, arguments):
    saved = io.BytesIO()
    torch.export.save(torch.export.export(module, arguments).run_decompositions(), saved)
    return torch.export.load(saved).module()


@pytest.mark.parametrize("engine", ["aot_eager", "inductor", "export"])
def test_collectives_are_neither_moved_nor_dropped(group, engine, quick_inductor):
    x, module = torch.randn(3, 4), Collectives(group)
    arguments = (x, IDS, *group.dispatch(x, IDS).handle)
    if engine == "export":
        function = exported(module, arguments)
    else:
        function = torch.compile(module, backend=engine, fullgraph=True)
    function(*arguments)

    def launches(function):
        with torch.profiler.profile() as profile:
            results = function(*arguments)
        names = [event.name for event in profile.events()]
        return results, [name for name in names if name.startswith("tilemoe::")]

    expected, order = launches(module)
    results, launched = launches(function)
    assert len(order) == 6
    assert launched == order
    torch.testing.assert_close(results, expected)
    group.check()
