"""The whole layer: on one rank, on 8 ranks as streams of one device, and inside transformers."""

import dataclasses
import functools
import gc
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tilemoe import ops
from tilemoe.group import Group, LocalGroup
from tilemoe.layer import PRESETS, LayerConfig, MoELayer, reference
from tilemoe.timing import time_us

from ..bench import Bench, Row, verify
from ..layer_floor import Floor, rows_sent

RANKS = 8
_FEW_TOKENS = 128  # A rank's, up to which the low-latency exchange serves.
_MODEL_CORES = 15  # A rank's share of an H100, beside the core of its one exchange block.


def _config(bench: Bench, model: str) -> LayerConfig:
    """The twin shows that the suite works, on a far smaller layer."""
    config = PRESETS[model]
    shared = 32 if config.shared_intermediate else 0
    small = {"hidden": 64, "intermediate": 32, "shared_intermediate": shared, "num_experts": 32}
    return config if bench.on_gpu else dataclasses.replace(config, **small)  # type: ignore[arg-type]


def _batches(bench: Bench, tokens: int, hidden: int) -> list[torch.Tensor]:
    """Few tokens reach few experts, so batches take turns to keep those out of the cache."""
    count = min(max(4096 // tokens, 2), 32) if bench.on_gpu else 1
    return list(torch.randn(count, tokens, hidden, dtype=torch.bfloat16, device=bench.device))


def _time(bench: Bench, call: Callable[..., object], *arguments: Sequence[Any]) -> float:
    def in_turn() -> None:
        for values in zip(*arguments, strict=True):
            call(*values)

    in_turn()
    return time_us(in_turn, bench.device, len(arguments[0]))


def _verify(case: str, layers: Sequence[MoELayer], x: torch.Tensor, y: torch.Tensor) -> None:
    config, weights = layers[0].config, [layer.weights for layer in layers]
    by_rank = map(layers[0].route, x.chunk(len(layers)))  # A near tie may depend on the batch.
    routing = [torch.cat(parts) for parts in zip(*by_rank, strict=True)]
    verify(case, not reference.misrouted(config, weights[0], x, routing).any())
    verify(case, not reference.forward(config, weights, x, routing).wrong(y).any())


def _parts(bench: Bench, layer: MoELayer, batches: list[torch.Tensor]) -> dict[str, float]:
    """The times of the router's product and of the experts, each alone."""
    weights = layer.weights

    def experts(x: torch.Tensor, routing: Any, to_shared: Any) -> None:
        for stack, (factors, ids) in (weights.experts, routing), (weights.shared, to_shared):
            if stack is not None:
                ops.fused_experts(x, stack.w1, stack.w2, ids, factors)

    routes = [layer.route(x) for x in batches], [layer.route_to_shared(x) for x in batches]
    router = functools.partial(ops.linear, w=weights.router, out_dtype="float32", invariant=False)
    return {
        "router": _time(bench, router, batches),
        "experts": _time(bench, experts, batches, *routes),
    }


def _one_rank(bench: Bench, floor: Floor, model: str, sizes: Sequence[int]) -> Iterator[Row]:
    cases = {
        f"{model}-{tokens}{'-invariant' if invariant else ''}": (tokens, invariant)
        for tokens in sizes
        for invariant in (False, True)
    }
    if not (wanted := list(filter(bench.wants, cases))):
        return
    layer = MoELayer.from_seed(_config(bench, model), device=bench.device)
    for case in wanted:
        tokens, layer.invariant = cases[case]
        batches = _batches(bench, tokens, layer.config.hidden)
        _verify(case, [layer], batches[0], layer(batches[0]))
        us = _time(bench, layer, batches)
        notes = {} if layer.invariant else _parts(bench, layer, batches)
        if notes:
            notes["rest"] = us - sum(notes.values())
        least = floor.of_layer(layer.config, [layer.route(x)[1] for x in batches])
        notes = {f"{name}_us": round(value, 1) for name, value in notes.items()}
        yield Row("layer", case, bench.device_name, us, least, {}, notes)


def _group(bench: Bench, config: LayerConfig, tokens: int, **settings: Any) -> LocalGroup:
    # On a full GPU a rank's allocation would free the last case's memory, and wait for its peers.
    gc.collect()
    torch.cuda.empty_cache()
    sizes = {"num_experts": config.num_experts, "hidden": config.hidden, "max_topk": config.topk}
    return LocalGroup(RANKS, **sizes, max_tokens=tokens, device=bench.device, **settings)


def _time_ranks(
    bench: Bench,
    ranks: LocalGroup,
    call: Callable[[Group, torch.Tensor], Any],
    batches: list[torch.Tensor],
) -> tuple[float, list[Any]]:
    """Each rank calls on its share of each batch. Gives the time, and the first batch's results."""

    def in_turn(group: Group) -> list[Any]:
        return [call(group, x.chunk(RANKS)[group.rank]) for x in batches]

    outputs = ranks.each(in_turn)
    ranks.check()
    us = time_us(lambda: ranks.each(in_turn), bench.device, len(batches))
    ranks.check()
    return us, [results[0] for results in outputs]


def _time_layers(
    bench: Bench, case: str, ranks: LocalGroup, layers: list[MoELayer], batches: list[torch.Tensor]
) -> tuple[float, torch.Tensor]:
    us, outputs = _time_ranks(bench, ranks, lambda g, x: layers[g.rank](x), batches)
    _verify(case, layers, batches[0], y := torch.cat(outputs))
    return us, y


def _on_ranks(bench: Bench, floor: Floor, case: str, model: str, tokens: int, kind: str) -> Row:
    config, invariant = _config(bench, model), kind.startswith("-invariant")
    low_latency = kind == "-invariant" or (not kind and tokens <= _FEW_TOKENS)
    sizes = {"ll_max_tokens": tokens, "ll_combine_rows": RANKS * tokens * config.topk}
    with _group(bench, config, tokens, **sizes if low_latency else {}) as ranks:
        layers = [MoELayer.from_seed(config, group=group, invariant=invariant) for group in ranks]
        batches = _batches(bench, RANKS * tokens, config.hidden)
        for layer in layers:
            layer.overlap = kind == "-overlap"
            if kind == "-in-rounds":  # Too little for the worst case's rows of results alone.
                layer.max_workspace = RANKS * tokens * config.topk * config.hidden * 2
        us = _time_layers(bench, case, ranks, layers, batches)[0]
    least = floor.of_layer(config, [layers[0].route(x)[1] for x in batches], RANKS)
    return Row("layer", case, bench.device_name, us, least)


def _scale_model(bench: Bench, floor: Floor, case: str, tokens: int) -> Row:
    """A model of 8 GPUs, each an eighth of the size: some cores, and one exchange block for a link.

    With overlap the second GEMM's stores bypass that block, and so the link's limit. The time
    therefore includes `link_us`: what the link would take for those rows, at a dispatch's rate,
    beyond that GEMM's time. By its share of the work, that is at least a third of the two GEMMs'.
    It also has what the dispatch's second part takes beyond the first GEMM of the early experts, a
    quarter of all, since their rows cannot return until then.
    """
    config = _config(bench, "qwen3")
    with _group(bench, config, tokens, blocks=1) as ranks:
        layers = [MoELayer.from_seed(config, group=group) for group in ranks]
        batches = _batches(bench, RANKS * tokens, config.hidden)
        timed = []
        for overlap in False, True:
            for layer in layers:
                layer.overlap, layer.max_cores = overlap, _MODEL_CORES
            timed.append(_time_layers(bench, case, ranks, layers, batches))
        (serial_us, serial), (overlapped_us, overlapped) = timed
        verify(case, torch.equal(overlapped, serial))

        ids = layers[0].route(batches[0])[1]

        def dispatch(group: Group, x: torch.Tensor) -> None:
            group.dispatch(x, ids.chunk(RANKS)[group.rank], capacity=RANKS * tokens, copy=False)

        counts = ids.flatten().bincount(minlength=config.num_experts).int().chunk(RANKS)
        rows = batches[0].repeat(2, 1)[None]

        def gemms(group: Group, _: torch.Tensor) -> None:
            w1, w2 = layers[group.rank].weights.experts[:2]
            limits = {"expected_rows": ids.numel() // RANKS, "max_cores": _MODEL_CORES}
            ops.fused_experts_by_expert(rows, w1, w2, counts[group.rank], **limits)

        dispatch_us, gemms_us = (
            _time_ranks(bench, ranks, f, batches)[0] for f in (dispatch, gemms)
        )
    sent, per_rank = rows_sent(config, ids, RANKS), config.num_experts // RANKS
    late = sent - rows_sent(config, ids.where(ids % per_rank < per_rank / 4, -1), RANKS)
    link_us = max(dispatch_us * ids.numel() / sent - gemms_us / 3, 0)
    link_us += max(dispatch_us * late / sent - gemms_us * 2 / 3 / 4, 0)
    us = overlapped_us + link_us
    notes = {"serial_us": serial_us, "overlapped_us": overlapped_us, "link_us": link_us}
    notes = {name: round(value, 1) for name, value in notes.items()}
    notes["modelled_gain"] = round(serial_us / us, 3)
    return Row(
        "layer", case, bench.device_name, us, floor.of_layer(config, [ids], RANKS), {}, notes
    )


def _eager_on_a_group(bench: Bench, floor: Floor, case: str) -> Row:
    """One token on one rank, by the host's clock. The note has the same calls in a graph."""
    config = _config(bench, "qwen3")
    sizes = {"hidden": config.hidden, "max_tokens": 1, "ll_max_tokens": 1, "max_topk": config.topk}
    with LocalGroup(1, num_experts=config.num_experts, **sizes, device=bench.device) as ranks:
        layer, batches = (
            MoELayer.from_seed(config, group=ranks[0]),
            _batches(bench, 1, config.hidden),
        )
        _verify(case, [layer], batches[0], layer(batches[0]))
        notes = {"graph_us": round(_time(bench, layer, batches), 1)}
        times = []
        for _ in range(15):
            start = time.perf_counter()
            last = [layer(x) for x in batches][-1]
            last.cpu()  # It waits for the device.
            times.append((time.perf_counter() - start) * 1e6 / len(batches))
        ranks.check()
    least = floor.of_layer(config, [layer.route(x)[1] for x in batches])
    return Row("layer", case, bench.device_name, statistics.median(times), least, {}, notes)


def run(bench: Bench) -> Iterator[Row]:
    floor = Floor(bench)
    sizes, on_ranks = (
        ((1, 16, 128, 1024, 8192), (16, 128, 1024)) if bench.on_gpu else ((1, 16), (4,))
    )
    for model in PRESETS:
        yield from _one_rank(bench, floor, model, sizes)
    for model in ("qwen3", "deepseek-v3"):
        for tokens in on_ranks:
            normal = (
                ("-overlap", "-invariant-normal", "-in-rounds") if tokens == on_ranks[-1] else ()
            )
            for kind in ("", "-invariant", *normal):
                if bench.wants(case := f"{model}-{RANKS}x{tokens}{kind}"):
                    yield _on_ranks(bench, floor, case, model, tokens, kind)
    if bench.wants(case := f"qwen3-{RANKS}x{on_ranks[-1]}-scale-model"):
        yield _scale_model(bench, floor, case, on_ranks[-1])
    if bench.wants(case := "qwen3-1-eager-on-a-group"):
        yield _eager_on_a_group(bench, floor, case)
    if importlib.util.find_spec("transformers"):
        from .. import layer_in_transformers

        yield from layer_in_transformers.run(bench, floor, _config(bench, "qwen3"))
