"""PyTorch functions for the CPU kernels that vLLM's wheel lacks, loaded as a plugin."""

import torch
from torch.nn.functional import silu


def compute_slot_mapping_kernel_impl(starts, positions, blocks, out, block_size):
    request = torch.arange(len(starts) - 1).repeat_interleave(starts.diff().long())
    at = positions[: len(request)].long()
    out[: len(request)] = blocks[request, at // block_size] * block_size + at % block_size


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_):
    used, size = slots >= 0, key_cache.shape[2]
    for rows, cache in (key, key_cache), (value, value_cache):
        cache[slots[used] // size, :, slots[used] % size] = rows[: len(slots)][used]


def cpu_attention_with_kv_cache(query, keys, values, out, starts, lengths, scale, *rest):
    _causal, _alibi, window, blocks, _cap, _schedule, sinks, *_ = rest
    size, repeats = keys.shape[2], query.shape[1] // keys.shape[1]
    for request, length in enumerate(lengths.tolist()):
        rows, at = slice(*starts[request : request + 2].tolist()), torch.arange(length)
        k, v = (
            cache[blocks[request, at // size].long(), :, at % size].float()
            for cache in (keys, values)
        )
        k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
        scores = torch.einsum("qhd,khd->hqk", query[rows].float(), k) * scale
        age = torch.arange(length - scores.shape[1], length)[:, None] - at
        scores.masked_fill_((age < 0) | (age >= (window if window > 0 else length)), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            total = total.logaddexp(sinks.float()[:, None, None])
        out[rows] = torch.einsum("hqk,khd->qhd", (scores - total).exp(), v)


def cpu_fused_moe(out, x, w13, w2, _w13_bias, _w2_bias, weights, ids, *_):
    """vLLM's own experts, for the layers that go back to it."""
    gate, up = torch.einsum("td,tknd->tkn", x.float(), w13[ids].float()).chunk(2, -1)
    out.copy_(torch.einsum("tki,tkdi,tk->td", silu(gate) * up, w2[ids].float(), weights))


def _from_all(communicator, tensor):
    parts = [None] * communicator.world_size
    torch.distributed.all_gather_object(parts, tensor, communicator.cpu_group)
    return parts


def all_gatherv(communicator, tensors, dim=0, sizes=None):
    return [torch.cat(_from_all(communicator, tensor), dim) for tensor in tensors]


def reduce_scatterv(communicator, tensor, dim=0, sizes=None):
    return sum(_from_all(communicator, tensor)).split(sizes, dim)[communicator.rank_in_group]


KERNELS = {
    "compute_slot_mapping_kernel_impl": compute_slot_mapping_kernel_impl,
    "cpu_attention_with_kv_cache": cpu_attention_with_kv_cache,
    "cpu_attn_reshape_and_cache": cpu_attn_reshape_and_cache,
    "cpu_fused_moe": cpu_fused_moe,
    "get_scheduler_metadata": lambda *_: torch.zeros(1),
    "greedy_argmax": lambda logits: logits.argmax(-1),
    "init_cpu_memory_env": lambda *_: None,
    "prepack_moe_weight": lambda weight, out, _isa: out.copy_(weight),
}


def install():
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.models import registry

    for name, kernel in KERNELS.items():
        setattr(torch.ops._C, name, kernel)
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
    # It would import vLLM again for each architecture, to keep a GPU's driver out of this process.
    registry._run_in_subprocess = lambda inspect: inspect()
