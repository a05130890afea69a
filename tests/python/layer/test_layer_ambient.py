"""The layer and its loader in each of PyTorch's ambient states."""

import pytest
import torch
from ambient import in_every_state, states
from differentiable import assert_equal
from test_checkpoints import save_in_fp8
from test_layer import DEEP, GATED, group_of, make, tokens

from tilemoe import MoELayer
from tilemoe.layer import reference


@in_every_state
@pytest.mark.parametrize(("config", "dtype"), [(GATED, torch.float16), (DEEP, torch.bfloat16)])
def test_a_layer_gives_the_same_bits_in_a_state_and_after_it(config, dtype, state, device):
    x, weights = tokens(3, config, device, dtype), make(config, device=device, dtype=dtype).weights

    def layers_on(group):
        return [MoELayer(config, weights, g, invariant=i) for g in (None, group) for i in (0, 1)]

    def outputs(layers):
        return [layer(x, bound) for layer in layers for bound in (4, 5)]

    with group_of(1, config, device, ll_max_tokens=4) as (group,):
        with states(device)[state]():
            warmed = layers_on(group)
            within = outputs(warmed)
            checked = reference.forward(config, [weights], x, warmed[0].route(x))
        expected = outputs(layers_on(group))
        assert_equal(within, expected)
        assert_equal(outputs([layer.to(device) for layer in warmed]), expected)
        assert_equal(checked, reference.forward(config, [weights], x, warmed[0].route(x)))


@in_every_state
def test_weights_made_in_a_state_are_the_same_and_can_be_updated(state, tmp_path, device):
    save_in_fp8(tmp_path)

    def both():
        return torch.nn.Sequential(
            MoELayer.from_seed(DEEP, device=device),
            MoELayer.from_pretrained(tmp_path, 1, device=device),
        )

    with states(device)[state]():
        made = both()
    expected = both().state_dict()
    assert_equal(made.state_dict(), expected)
    made.load_state_dict(expected)
