"""Every op, and AITER's functions, in each of PyTorch's ambient states."""

import pytest
import torch
from ambient import in_every_state, states
from op_samples import CPU, as_tuple, bits, sample, unwritten

from tilemoe import ops
from tilemoe.compat import aiter
from tilemoe.definitions import DEFINITIONS


@pytest.mark.parametrize("name", DEFINITIONS)
def test_an_op_gives_the_same_bits_in_every_state(name):
    def call(**keywords):
        copies = [a.clone() if isinstance(a, torch.Tensor) else a for a in arguments]
        return as_tuple(getattr(ops, name)(*copies, **keywords))

    with sample(name) as arguments:
        expected, unspecified = call(), unwritten(name, arguments)
        for label, state in states(CPU).items():
            with state():
                results = call(), call(out={})  # The library allocates, and then Python.
            for outputs in results:
                for got, want, skipped in zip(outputs, expected, unspecified, strict=True):
                    if want is not None:
                        assert got.dtype == want.dtype, label
                        assert torch.equal(bits(got)[~skipped], bits(want)[~skipped]), label


@in_every_state
def test_aiters_functions_give_the_same_bits(state, device):
    x, logits = torch.randn(5, 32, device=device).half(), torch.randn(5, 4, device=device)
    w1, w2 = (torch.randn(3, rows, 32, device=device).to(torch.float8_e4m3fn) for rows in (64, 32))
    scale, mask = torch.tensor(0.1, device=device), torch.tensor([1, 0, 1, 1], device=device)

    def layer():
        weights, ids = logits.new_empty(5, 2), logits.new_empty(5, 2, dtype=torch.int32)
        aiter.topk_softmax(weights, ids, torch.empty_like(ids), logits, True)
        shuffled = aiter.shuffle_weight(w1), aiter.shuffle_weight(w2)
        scales = {"quant_type": aiter.QuantType.per_Tensor, "w1_scale": scale, "w2_scale": scale}
        y = aiter.fused_moe(x, *shuffled, weights, ids, mask, **scales)
        return y, aiter.moe_sorting(ids, weights, 4, 32, x.dtype)[3:]

    with states(device)[state]():
        within = layer()
    torch.testing.assert_close(within, layer(), rtol=0, atol=0)
