"""MoELayer under DistributedDataParallel, FSDP2 and torch.distributed.checkpoint."""

import functools

import pytest
import torch
import torch.distributed as dist
from differentiable import assert_equal
from processes import exit_codes
from test_layer_training import PLAIN, tokens
from torch.nn.parallel import DistributedDataParallel

import tilemoe
from tilemoe import InvalidArgumentError, MoELayer
from tilemoe.layer import expert_parameters


def model_on(group, seed=0):
    layer = MoELayer.from_seed(PLAIN, seed, group, device="cpu")
    return torch.nn.Sequential(layer).requires_grad_()


def step(model, x):
    y = model(x)
    y.sum().backward()
    return y.detach()


def replicated(group, x, y, expected):
    with pytest.raises(
        InvalidArgumentError, match=rf"takes 0.w1 for a copy of rank {1 - group.rank}"
    ):
        DistributedDataParallel(model_on(group))(x)
    frozen = model_on(group).requires_grad_(False)
    frozen[0].router.requires_grad_()
    with pytest.warns(RuntimeWarning, match="takes 0.w. for a copy"):
        assert_equal(DistributedDataParallel(frozen, init_sync=False)(x), y)

    model = model_on(group)
    for module in model, model[0]:
        module._ddp_params_and_buffers_to_ignore = list(expert_parameters(module))
    with pytest.raises(InvalidArgumentError, match="not the layer itself"):
        DistributedDataParallel(model[0])(x)
    assert_equal(step(DistributedDataParallel(model), x), y)
    assert_equal([p.grad for p in model.parameters()], expected)

    # Data parallelism across groups: here each rank is one of its own.
    alone = [dist.new_group([rank]) for rank in range(2)][group.rank]
    assert_equal(DistributedDataParallel(model_on(group), process_group=alone)(x), y)


def sharded(group, x, y, expected):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    shard = functools.partial(fully_shard, mesh=init_device_mesh("cpu", (2,)))
    with pytest.raises(
        InvalidArgumentError, match=f"w1 would be sharded with rank {1 - group.rank}"
    ):
        shard(model_on(group))
    model = model_on(group)
    assert_equal(step(shard(model, ignored_params={*expert_parameters(model).values()}), x), y)
    router, *experts = (p.grad for p in model.parameters())
    assert_equal([router.full_tensor(), *experts], expected)

    trainer, sampler = shard(model_on(None))[0], model_on(None, seed=1)[0]
    with pytest.raises(InvalidArgumentError, match="router is a DTensor"):
        sampler.load_weights(trainer.state_dict())
    sampler.load_weights({name: t.full_tensor() for name, t in trainer.state_dict().items()})
    assert_equal(sampler(x), model_on(None)(x))


def checkpointed(group, folder):
    from torch.distributed import checkpoint

    saved, loaded = ({f"rank{group.rank}": model_on(group, seed).state_dict()} for seed in (0, 1))
    checkpoint.save(saved, checkpoint_id=folder)
    checkpoint.load(loaded, checkpoint_id=folder)
    assert_equal(loaded, saved)


def on_a_rank(folder, rank, device):
    with tilemoe.Group(num_experts=4, hidden=24, max_tokens=5, device=device) as group:
        model, x = model_on(group), tokens(5, seed=rank)
        assert list(expert_parameters(model)) == ["0.w1", "0.w2"]
        y, expected = step(model, x), [p.grad for p in model.parameters()]
        dist.all_reduce(expected[0].div_(2))
        replicated(group, x, y, expected)
        sharded(group, x, y, expected)
        checkpointed(group, folder)


def test_each_rank_keeps_its_own_experts_or_is_told_how(tmp_path):
    work = functools.partial(on_a_rank, tmp_path / "checkpoint")
    assert exit_codes(work, 2, torch.device("cpu"), tmp_path) == [0, 0]
