"""One of two ranks that run an engine's own deepep_v2 classes on the shim: deepep_v2_rank.py ENGINE

The engines offer that backend only on GPUs, so its classes are made by hand. Expert e multiplies
its rows by e + 1.
"""

import itertools
import os
import sys
from importlib import metadata
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from tilemoe import ops
from tilemoe.compat import deep_ep

RANK = int(os.environ["RANK"])
EXPERTS, LOCAL, TOPK, HIDDEN, MOST = 8, 4, 3, 256, 32
BATCHES = (17, 5), (0, 3), (1, MOST)  # The tokens of each rank.
ROUNDINGS = 3  # To bfloat16: of a route's row, of a rank's sum, and of the whole.


def quantized(x):
    return ops.quantize(x, dtype=torch.float8_e4m3fn, granularity="per_1x128")


def widened(rows, scales):
    return rows.float() if scales is None else rows.float() * scales.repeat_interleave(128, 1)


def gains(weights, ids):
    """Rows with no expert may hold anything."""
    return torch.where(ids >= 0, weights * (ids + 1), 0).sum(1, keepdim=True)


def in_vllm(fp8, decoding):
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed.device_communicators.all2all import DeepEPV2All2AllManager
    from vllm.forward_context import override_forward_context
    from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_v2
    from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

    # It would ask NCCL for its release, and a GPU's network for its features.
    with (
        mock.patch(f"{DeepEPV2All2AllManager.__module__}.has_deep_ep_v2"),
        mock.patch.multiple("vllm.distributed.parallel_state", _DP=mock.Mock(), _TP=mock.Mock()),
    ):
        manager = DeepEPV2All2AllManager(dist.group.WORLD)
    manager._gin_checked = True
    sizes = {"num_max_tokens_per_rank": MOST, "hidden": HIDDEN, "num_topk": TOPK}
    with set_current_vllm_config(VllmConfig()):
        buffer = manager.get_handle(sizes | {"num_experts": EXPERTS, "use_fp8_dispatch": fp8})
    layout = {"do_expand": not decoding, "do_cpu_sync": not decoding}
    if metadata.version("vllm").startswith("0.33."):
        layout = {"use_cudagraph": decoding}
    torch.cuda.is_current_stream_capturing = lambda: False
    backend = deepep_v2.DeepEPV2PrepareAndFinalize(
        buffer, 2, 2, RANK * LOCAL, EXPERTS, TOPK, fp8, **layout
    )
    deepep_v2.moe_kernel_quantize_input = lambda x, *_, **__: quantized(x)

    def layer(x, weights, ids, batch):
        step = SimpleNamespace(num_tokens_across_dp_cpu=torch.tensor(batch))
        quantization = mock.Mock(is_block_quantized=True)
        with override_forward_context(SimpleNamespace(dp_metadata=step)):
            arguments = x, weights, ids, EXPERTS, None, False, quantization
            rows, scales, _, ids, weights = backend.prepare(*arguments, defer_input_quant=not fp8)
        results, y = (widened(rows, scales) * gains(weights, ids)).bfloat16(), torch.empty_like(x)
        backend.finalize_async(y, results, weights, ids, False, TopKWeightAndReduceNoOP())()
        return y

    return layer


def in_sglang(fp8, decoding, expanded=True):
    from sglang.srt.layers.moe.token_dispatcher import deepep_v2

    os.environ["SGLANG_DEEPEP_V2_NUM_MAX_DISPATCH_TOKENS_PER_RANK"] = str(MOST)
    os.environ["SGLANG_DEEPEP_V2_ENABLE_PREFILL_EXPAND"] = str(expanded)
    deepep_v2.get_is_extend_in_batch = lambda: not decoding
    deepep_v2.get_exec = lambda: SimpleNamespace(moe=SimpleNamespace(deepep_v2_mode="hybrid"))
    deepep_v2.get_parallel = lambda: SimpleNamespace(attn_dp_size=2)
    deepep_v2.sglang_per_token_group_quant_fp8 = lambda x, *_, **__: quantized(x)
    sizes = TOPK, EXPERTS, LOCAL, HIDDEN
    backend = deepep_v2.DeepEPv2Dispatcher(dist.group.WORLD, *sizes, torch.bfloat16, fp8)

    def layer(x, weights, ids, _batch):
        got = backend.dispatch(x, SimpleNamespace(topk_weights=weights, topk_ids=ids))
        weights, ids = got.topk_weights, got.topk_ids
        if got.is_expanded:
            weights, start = weights[:, None], 0
            ids = torch.full(weights.shape, -1)
            for expert, end in enumerate(got.psum_num_recv_tokens_per_expert.tolist()):
                ids[start:end] = expert
                start = end + -end % got.expert_alignment
        ids = torch.where(ids >= 0, ids + RANK * LOCAL, -1)
        results = widened(got.hidden_states, got.hidden_states_scale) * gains(weights, ids)
        return backend.combine(deepep_v2.DeepEPv2CombineInput(results.bfloat16(), got.topk_weights))

    return layer


def main(engine):
    deep_ep.install_shim()
    dist.init_process_group("gloo")
    torch.manual_seed(RANK)
    make = {"vllm": in_vllm, "sglang": in_sglang}[engine]
    modes = [(False,), (True,)] + [(False, False)] * (engine == "sglang")
    for fp8, mode in itertools.product((False, True), modes):
        layer = make(fp8, *mode)
        for batch in BATCHES:
            x = torch.randn(batch[RANK], HIDDEN).bfloat16()
            weights, ids = torch.rand(len(x), EXPERTS).topk(TOPK)
            wanted = (widened(*quantized(x)) if fp8 else x.float()) * gains(weights, ids)
            y = layer(x, weights, ids, batch).float()
            torch.testing.assert_close(y, wanted, rtol=ROUNDINGS * 2**-8, atol=0)
    dist.barrier()


main(*sys.argv[1:])
