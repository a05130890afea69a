"""A list or a NumPy array where a tensor belongs is named by every call, as is a bad capacity."""

import inspect

import numpy as np
import pytest
import torch
from exchange_golden import Tokens

from tilemoe import Group, InvalidArgumentError, LocalGroup, ops
from tilemoe.compat import aiter, deep_ep
from tilemoe.definitions import DEFINITIONS

STRANGERS = {"list": [[0, 1]], "numpy.ndarray": np.zeros((1, 2), np.int32)}
TENSOR = torch.zeros(1, 2)


def refused(call, name, kind):
    message = f"^{call}: {name} is of type {kind}, but must be a torch.Tensor$"
    return pytest.raises(InvalidArgumentError, match=message)


@pytest.mark.parametrize("owner", [Group, deep_ep.Buffer, aiter], ids=lambda owner: owner.__name__)
def test_every_call_names_every_tensor(owner):
    """The other arguments make no sense, so the call fails wherever it first looks."""
    checked = 0
    for call, function in inspect.getmembers(owner, inspect.isfunction):
        parameters = {} if call.startswith("_") else inspect.signature(function).parameters
        tensors = [name for name, p in parameters.items() if "Tensor" in str(p.annotation)]
        needed = [n for n, p in parameters.items() if p.default is p.empty and n != "extras"]
        others = {name: TENSOR if name in tensors else None for name in needed}
        for name in tensors:
            for kind, stranger in STRANGERS.items():
                with refused(call, name, kind):
                    function(**others | {name: stranger})
                checked += 1
    assert checked > 30


@pytest.mark.parametrize("out", [None, {}])
@pytest.mark.parametrize("name", DEFINITIONS)
def test_every_op_names_its_first_input(name, out):
    op = DEFINITIONS[name]
    for kind, stranger in STRANGERS.items():
        with refused(name, op.parameters[0], kind):
            getattr(ops, name)(stranger, *[None] * (len(op.parameters) - 1), out=out)


def test_outputs_parts_and_none_are_named_too():
    x, array = torch.zeros(1, 2, 2), STRANGERS["numpy.ndarray"]
    with refused("moe_sum", "out", "numpy.ndarray"):
        ops.moe_sum(x, out=array)
    with refused("moe_sum", "output in out", "numpy.ndarray"):
        ops.moe_sum(x, out=[array])
    with refused("dispatch", r"x\[1\]", "numpy.ndarray"):
        deep_ep.Buffer.dispatch(None, (x, array))
    with pytest.raises(InvalidArgumentError, match="moe_sum: input is None, but must be"):
        aiter.moe_sum(None, x)


def test_the_group_goes_on():
    tokens = Tokens([3], dtype=torch.float16)
    inputs = dict(zip(("x", "topk_ids", "topk_weights"), tokens.of(0, "cpu"), strict=True))
    with LocalGroup(1, **tokens.settings("cpu", ll_max_tokens=3)) as (group,):
        for call in group.dispatch, group.ll_dispatch:
            for name, tensor in inputs.items():
                with refused(call.__name__, name, "numpy.ndarray"):
                    call(*(inputs | {name: tensor.numpy()}).values())
        assert group.status().op is None
        tokens.check_received(0, group.dispatch(**inputs))


@pytest.mark.parametrize("call", ["dispatch", "dispatch_by_expert", "ll_dispatch"])
def test_a_negative_capacity_is_not_taken_for_the_default(call):
    sizes = {"num_experts": 2, "hidden": 8, "max_tokens": 1, "ll_max_tokens": 1}
    more = {} if call == "dispatch" else {"layout": "packed"}
    x, ids = torch.ones(1, 8).bfloat16(), torch.tensor([[0]])
    with (
        LocalGroup(1, **sizes, device="cpu") as (group,),
        pytest.raises(InvalidArgumentError, match=f"^{call}: capacity is -1, a negative"),
    ):
        getattr(group, call)(x, ids, capacity=-1, **more)
