"""A few layers of Qwen3-MoE with random weights, on tilemoe's experts and on the default ones."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tilemoe import replace_routers
from tilemoe.layer import LayerConfig
from tilemoe.timing import time_us

from .bench import Bench, Row, verify
from .layer_floor import Floor

_CASES = ("block-decode", "block-prefill", "model-decode", "model-prefill")
_ROUTERS = "-routers"  # With replace_routers too. These cases come last, as it cannot be undone.
_MOST_ERROR = 0.02  # Of a block's row, between two implementations that both round to bfloat16.


def _model(bench: Bench, config: LayerConfig) -> Any:
    import transformers

    heads = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    sizes: dict[str, Any] = {
        **(heads if bench.on_gpu else dict.fromkeys(heads, 2)),
        "num_hidden_layers": 4 if bench.on_gpu else 1,
        "vocab_size": 1024,
        "hidden_size": config.hidden,
        "moe_intermediate_size": config.intermediate,
        "num_experts": config.num_experts,
        "num_experts_per_tok": config.topk,
        "norm_topk_prob": config.renormalize,
    }
    make: Any = transformers.AutoModel.from_config
    with torch.device(bench.device):
        return make(transformers.Qwen3MoeConfig(**sizes), dtype=torch.bfloat16).eval()


def _by_clock(bench: Bench, work: Callable[[], object]) -> float:
    """Eager calls, with the host's part, as `generate` makes them."""
    times = []
    for _ in range(13 if bench.on_gpu else 2):
        start = time.perf_counter()
        work()
        if bench.on_gpu:
            torch.cuda.synchronize(bench.device)
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times[len(times) // 4 :])


def _decode_step(model: Any, x: torch.Tensor, context: int) -> Callable[[], object]:
    """The call for one more token, once `context` tokens are cached."""
    import transformers

    cache = transformers.DynamicCache(config=model.config)
    # By position: transformers has renamed `past_key_values`, and ignores names it does not know.
    step = functools.partial(model, None, None, None, cache)
    step(inputs_embeds=torch.randn_like(x.expand(1, context, -1)))
    verify("the cache of model-decode", cache.get_seq_length() == context)
    return functools.partial(step, inputs_embeds=x)


def _is_right(model: Any, block: Any, x: torch.Tensor, default: str) -> bool:
    """Routers may break a tie differently, so the default experts are given the same routes."""
    model.set_experts_implementation("tilemoe")
    ours, (_, weights, ids) = block(x)[0], block.gate(x)
    model.set_experts_implementation(default)
    theirs = block.experts(x[0], ids.long(), weights.to(x.dtype))
    return all(
        bool(((a.float() - b).norm(dim=-1) < _MOST_ERROR * b.float().norm(dim=-1)).all())
        for a, b in [(ours, theirs), (weights, block.gate(x)[1])]
    )


@torch.no_grad()
def _row(bench: Bench, floor: Floor, config: LayerConfig, model: Any, case: str) -> Row:
    long, context = (8192, 1024) if bench.on_gpu else (16, 4)
    tokens = 1 if "decode" in case else long
    blocks = [layer.mlp for layer in model.layers]
    default = model.config._experts_implementation
    x = torch.randn(1, tokens, config.hidden, dtype=torch.bfloat16, device=bench.device)

    def all_blocks() -> list[torch.Tensor]:
        return [block(x) for block in blocks]

    def measure(implementation: str) -> float:
        model.set_experts_implementation(implementation)
        if case.startswith("block"):
            all_blocks()
            return time_us(all_blocks, bench.device, len(blocks))
        if tokens > 1:
            return _by_clock(bench, lambda: model(inputs_embeds=x, use_cache=False))
        # The first pass over each length of context is far slower, whichever backend makes it.
        _by_clock(bench, _decode_step(model, x, context))
        return _by_clock(bench, _decode_step(model, x, context))

    if case.endswith(_ROUTERS):
        replace_routers(model)
    peers = bench.time_peers({"transformers": lambda: measure(default)})
    us = measure("tilemoe")
    for block in blocks:
        verify(case, _is_right(model, block, x, default))
    model.set_experts_implementation(default)

    least = floor.of_layer(config, [block.gate(x)[2] for block in blocks])
    least *= 1 if case.startswith("block") else len(blocks)
    return Row("layer", f"transformers-{case}", bench.device_name, us, least, peers)


def run(bench: Bench, floor: Floor, config: LayerConfig) -> Iterator[Row]:
    names = [case + suffix for suffix in ("", _ROUTERS) for case in _CASES]
    if cases := [case for case in names if bench.wants(f"transformers-{case}")]:
        model = _model(bench, config)
        yield from (_row(bench, floor, config, model, case) for case in cases)
