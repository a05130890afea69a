"""Training with experts_implementation="tilemoe" and replaced routers."""

import copy

import pytest
import torch
import torch.distributed as dist
from census import Subject, first, widened
from differentiable import assert_equal, error
from processes import exit_codes
from small_models import block_of, make
from spanning import on_node

import tilemoe

TOKENS = torch.arange(3, 27).view(2, 12) * 5 % 64
SLOW = pytest.mark.slow


def ours(family="qwen3_moe", dtype=torch.bfloat16, **changes):
    model = make(family, "tilemoe", **changes).train()
    model = model.float() if dtype == torch.float32 else model
    tilemoe.replace_routers(model)
    return model


def gradients_of(model, tokens=TOKENS):
    model.zero_grad()
    tokens = tokens.to(model.device)
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def block_errors(model, device="cpu", dtype=torch.bfloat16):
    """Of the gradients in one block, against its own code in float64."""
    exact = copy.deepcopy(model).double()
    exact.set_experts_implementation("eager")
    torch.manual_seed(1)
    x, grad_y = torch.randn(2, 2, 19, model.config.hidden_size).bfloat16()
    passes, chosen = [], []
    for block, rows in (
        (block_of(model.to(device)), x.to(device, dtype)),
        (block_of(exact), x.double()),
    ):
        block.experts.register_forward_pre_hook(lambda _, given: chosen.append(given[1].cpu()))
        with torch.autocast(rows.device.type, torch.bfloat16, rows.dtype == torch.float32):
            y = block(rows.requires_grad_())
        wanted = {"x": rows} | {n: p for n, p in block.named_parameters() if p.requires_grad}
        passes.append((y[0] if isinstance(y, tuple) else y, wanted))

    # Logits in 16 bits may turn a near tie. Such a token is left out.
    alike = (chosen[0].sort().values == chosen[1].sort().values).all(1)
    assert alike.float().mean() > 0.9
    grad_y = grad_y.flatten(0, 1) * alike[:, None]
    found = [torch.autograd.grad(y, list(w.values()), grad_y.to(y).view_as(y)) for y, w in passes]
    return {name: error(*pair) for name, *pair in zip(wanted, *found, strict=True)}


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v3", "qwen2_moe"])
def test_a_blocks_gradients(family, device):
    errors = block_errors(ours(family), device)
    assert max(errors.values()) < 0.01, errors


def test_float32_weights_under_autocast(device):
    errors = block_errors(ours(dtype=torch.float32), device, torch.float32)
    assert max(errors.values()) < 0.01, errors


# Each takes a way of its own through the backend or the routers.
UNUSUAL = "llama4_text gemma4_text longcat_flash muse_spark_text deepseek_v4 nemotron_h"


@SLOW
@pytest.mark.parametrize("model_type", UNUSUAL.split())
def test_unusual_blocks_follow_their_own_code_in_float32(model_type):
    with torch.no_grad():
        subject = Subject(model_type)
    _, block, arguments, keywords = subject.seen[0]
    theirs = copy.deepcopy(block).float()
    subject.model.set_experts_implementation("tilemoe")
    if model_type != "muse_spark_text":
        tilemoe.replace_routers(subject.model)
    y = first(block.requires_grad_()(*arguments, **keywords))
    expected = first(theirs.requires_grad_()(*widened(arguments), **widened(keywords)))
    # A token whose near tie was turned is left out.
    alike = (y - expected).norm(dim=-1, keepdim=True) < 0.02 * expected.norm(dim=-1, keepdim=True)
    assert alike.float().mean() >= 0.8
    grad_y = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).bfloat16() * alike
    y.backward(grad_y)
    expected.backward(grad_y.float())
    for (name, got), wanted in zip(block.named_parameters(), theirs.parameters(), strict=True):
        assert got.grad is wanted.grad is None or error(got.grad, wanted.grad) < 0.03, name


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=SLOW)])
def test_checkpointing_gives_the_same_bits(reentrant, device):
    model = ours(output_router_logits=not reentrant).to(device)
    expected = gradients_of(model)
    assert all(gradient.any() for gradient in expected.values())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_equal(gradients_of(model), expected)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=SLOW)])
def test_a_compiled_block(backend, quick_inductor, device):
    torch._dynamo.reset()
    model = ours().to(device)
    expected = gradients_of(model)
    block_of(model).compile(backend=backend, fullgraph=True)
    assert_equal(gradients_of(model), expected)


@pytest.mark.parametrize("targets", ["attention", "experts"])
def test_lora_has_the_gradients_of_grouped_mm(targets, device):
    peft = pytest.importorskip("peft")
    chosen = {"target_modules": ["q_proj", "v_proj"]}
    if targets == "experts":
        chosen = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}
    model = ours(num_hidden_layers=2, mlp_only_layers=[0]).to(device)
    adapted = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **chosen))
    found = gradients_of(adapted)
    model.set_experts_implementation("grouped_mm")
    errors = {
        name: error(found[name], g.cpu().double()) for name, g in gradients_of(adapted).items()
    }
    assert len(errors) >= 4
    assert max(errors.values()) < 0.03, errors  # Both are in bfloat16, through a whole model.


def test_a_copy_of_a_router_does_not_copy_the_experts():
    """peft's modules_to_save makes one. A copy of the whole model has its own."""
    model, copied = ours(), {}
    block, x = block_of(model), torch.randn(3, model.config.hidden_size).bfloat16()
    router, reference = copy.deepcopy(block.gate, copied), copy.deepcopy(model)
    assert id(block.experts.down_proj) not in copied
    router.weight.data.neg_()
    assert_equal(router(x), block.gate(-x))

    model.set_experts_implementation("eager")  # Its own router gives ids of 64 bits.
    dtypes = [gate(x)[2].dtype for gate in (router, block_of(reference).gate)]
    assert dtypes == [torch.int64, torch.int32]


def test_lora_on_the_experts_of_a_layer():
    peft = pytest.importorskip("peft")
    config = tilemoe.LayerConfig(hidden=24, intermediate=19, num_experts=4, topk=2)
    model = torch.nn.Sequential(tilemoe.MoELayer.from_seed(config, device="cpu"))
    lora = peft.LoraConfig(target_modules=[], target_parameters=["w1", "w2"])
    adapted, x = peft.get_peft_model(model, lora), torch.randn(9, 24).bfloat16()
    optimizer, before = torch.optim.Adam(adapted.parameters(), 0.02), adapted(x).norm()
    for _ in range(10):
        optimizer.zero_grad()
        adapted(x).norm().backward()
        optimizer.step()
    y = adapted(x).detach()
    assert y.norm() < 0.7 * before
    assert error(adapted.merge_and_unload()(x), y.double()) < 0.03


def losses_of(implementation, device="cpu", **changes):
    model = make("qwen3_moe", implementation, num_hidden_layers=1, **changes).to(device).train()
    tokens = TOKENS.to(device)
    if implementation == "tilemoe":
        tilemoe.replace_routers(model)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=2e-3), []
    for _ in range(50):
        optimizer.zero_grad()
        losses.append(model(tokens, labels=tokens, use_cache=False).loss)
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


def assert_follows(found, expected):
    assert expected[-1] < 0.5 * expected[0]
    # A route that turns a step sooner shows in that step. batched_mm strays as far, by 2.5%.
    strays = (found / expected - 1).abs()
    assert strays.mean() < 0.005
    assert strays.max() < 0.05


def test_the_loss_follows_that_of_grouped_mm():
    assert_follows(losses_of("tilemoe"), losses_of("grouped_mm"))


def test_the_loss_follows_on_a_gpu(gpu):
    """Every token takes all experts, so no route can turn. Otherwise the mean is down to chance:
    grouped_mm strays from itself by up to 0.7% if a few weights start one bit off."""
    assert_follows(*(losses_of(n, gpu, num_experts_per_tok=6) for n in ("tilemoe", "grouped_mm")))


def sharded_training(rank, device):
    """Two steps, between which FSDP2 frees the weights. Its gradients are the ranks' mean."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    whole, model = ours().to(device), ours(dtype=torch.float32).to(device)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    ranks = dist.get_world_size()
    backend = "gloo" if device.type == "cpu" else "nccl"
    mesh = DeviceMesh.from_group(dist.new_group(backend=backend), device.type)
    for module in *model.model.layers, model:
        fully_shard(module, mesh=mesh, mp_policy=policy)
    for tokens in TOKENS, TOKENS.flip(1):
        each = [gradients_of(whole, row[None]) for row in tokens[:ranks]]
        for name, gradient in gradients_of(model, tokens[rank, None]).items():
            mean = sum(of_rank[name].cpu().double() for of_rank in each) / ranks
            assert error(gradient.full_tensor(), mean) < 1e-6, name


def sharded_training_over_sockets(rank, device):
    with on_node(f"node{rank}"):
        sharded_training(rank, device)
        dist.destroy_process_group()


def test_fsdp2(device, tmp_path):
    assert exit_codes(sharded_training_over_sockets, 2, device, tmp_path) == [0, 0]
