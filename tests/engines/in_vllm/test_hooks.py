"""What a GPU's vLLM does and the CPU's does not: its routers, padding and late outputs."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from vllm.forward_context import override_forward_context
from vllm.model_executor.layers.fused_moe.router import cpu_router
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.v1.outputs import AsyncModelRunnerOutput

import tilemoe
from tilemoe import engines
from tilemoe.engines import exchange
from tilemoe.engines.vllm.routing import Routing

TOKENS, EXPERTS, TOPK = 9, 16, 3
_SEED = torch.Generator().manual_seed(0)
LOGITS, BIAS = torch.randn(TOKENS, EXPERTS, generator=_SEED), torch.rand(EXPERTS, generator=_SEED)
TABLE = torch.rand(50, EXPERTS, generator=_SEED).topk(TOPK).indices.int()
TOKEN_IDS = torch.arange(TOKENS) * 5
ROOTS = torch.nn.functional.softplus(LOGITS).sqrt()


class MoERunner(SimpleNamespace):
    moe_config = SimpleNamespace(num_logical_experts=EXPERTS, pcp_size=1)


def chosen(scores, ids, scale=None):
    weights = scores.gather(1, ids.long())
    return weights if scale is None else scale * weights / weights.sum(1, keepdim=True), ids


def by_expert(weights, ids):
    return torch.zeros(TOKENS, EXPERTS + 1).scatter(1, ids.long() + 1, weights)[:, 1:]


@pytest.mark.parametrize(
    ("router", "wanted"),
    [
        (
            FusedTopKRouter(TOPK, EXPERTS, "softmax", False),
            chosen(LOGITS.softmax(1), LOGITS.topk(TOPK).indices),
        ),
        (
            FusedTopKRouter(TOPK, EXPERTS, "sigmoid", True),
            chosen(LOGITS.sigmoid(), LOGITS.topk(TOPK).indices, 1),
        ),
        (
            GroupedTopKRouter(TOPK, EXPERTS, 4, 2, True, "sigmoid", 2.5, BIAS),
            cpu_router._grouped_topk(LOGITS, TOPK, True, 4, 2, "sigmoid", 2.5, BIAS),
        ),
        (
            GroupedTopKRouter(TOPK, EXPERTS, 4, 2, False, "softmax", 16.0),
            cpu_router._grouped_topk(LOGITS, TOPK, False, 4, 2, "softmax", 16.0, None),
        ),
        (
            FusedTopKBiasRouter(TOPK, EXPERTS, BIAS, True, 1.5, scoring_func="sqrtsoftplus"),
            chosen(ROOTS, (ROOTS + BIAS).topk(TOPK).indices, 1.5),
        ),
        (
            FusedTopKBiasRouter(
                TOPK,
                EXPERTS,
                None,
                True,
                1.5,
                scoring_func="sqrtsoftplus",
                hash_indices_table=TABLE,
            ),
            chosen(ROOTS, TABLE[TOKEN_IDS], 1.5),
        ),
    ],
)
@pytest.mark.parametrize("padding", [None, torch.arange(TOKENS + 3) >= 6])
def test_a_router_keeps_its_routes_and_gives_padding_none(router, wanted, padding):
    router._compute_routing = Routing(MoERunner(router=router))
    recorded = []
    router.set_capture_fn(recorded.append)
    with override_forward_context(SimpleNamespace(is_padding=padding)):
        weights, ids = router.select_experts(LOGITS, LOGITS, input_ids=TOKEN_IDS)
    live = TOKENS if padding is None else 6
    torch.testing.assert_close(by_expert(weights, ids)[:live], by_expert(*wanted)[:live])
    assert (ids[live:] == -1).all()
    assert torch.equal(*recorded, ids)


def test_a_fault_that_the_device_meets_after_the_step_has_returned_fails_the_step(monkeypatch):
    ranks = tilemoe.LocalGroup(
        2, num_experts=2, hidden=8, max_tokens=1, timeout_s=0.1, device="cpu"
    )
    monkeypatch.setitem(exchange._GROUPS, "test", ranks[0])

    class Output(AsyncModelRunnerOutput):
        get_kv_connector_output = None

        def get_output(self):
            """Rank 1 never comes."""
            ranks[0].dispatch(torch.ones(1, 8).bfloat16(), torch.ones(1, 1).int(), capacity=2)
            return "tokens"

    steps = dict.fromkeys(("load_model", "execute_model", "execute_dummy_batch"), print)
    config = SimpleNamespace(additional_config={"tilemoe": True})
    worker = SimpleNamespace(vllm_config=config, sample_tokens=Output, **steps)
    engines.start("vllm", worker)
    output = worker.sample_tokens()
    with pytest.raises(tilemoe.RankTimeoutError, match="rank 1") as raised:
        output.get_output()
    assert "check" in [entry.name for entry in raised.traceback]


@pytest.mark.slow
def test_the_plugin_imports_nothing_until_it_is_asked():
    script = """
import sys, vllm.plugins
vllm.plugins.load_general_plugins()
assert "tilemoe_plugins" in sys.modules and "tilemoe" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
