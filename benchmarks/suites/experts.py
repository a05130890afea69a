"""fused_experts, from top-k ids to the summed output, beside every peer that is installed."""

from collections.abc import Iterator

from tilemoe import routing

from ..bench import Bench, Row
from ..experts_case import Case, Model
from ..experts_timing import grid, rows
from ..peers import PEERS

MODELS = {
    "qwen3": Model(128, 8, 2048, 768),
    "fine": Model(256, 8, 7168, 256),  # DeepSeek-V3's, as one of 8 tensor-parallel shards.
    "mixtral": Model(8, 2, 4096, 14336),
    "deepseek": Model(32, 8, 7168, 2048),
}
FURTHER_MODELS = {
    "olmoe": Model(64, 8, 2048, 1024),
    # No constant of the kernels or of tiling was set by these two. Keep it so.
    "dbrx": Model(16, 4, 6144, 10752),
    "glm": Model(128, 8, 4096, 1408),
}
UNGATED = Model(128, 6, 2688, 1856, gated=False)


def _cases(bench: Bench) -> Iterator[Case]:
    for name, model in MODELS.items():
        forms = ["bf16", "fp8", "int8"] if name == "qwen3" else ["bf16", "fp8"]
        yield from grid(bench, name, model, forms, [1, 16, 128, 1024, 8192])
    for name, model in FURTHER_MODELS.items():
        yield from grid(bench, name, model, ["bf16", "fp8"], [16, 1024, 8192])
    yield from grid(bench, "ungated", UNGATED, ["bf16"], [8192])

    if bench.routing:
        routes = routing.load(bench.routing, layer=bench.layer)
        tokens, topk = routes.topk_ids.shape
        hidden, intermediate = (2048, 1408) if bench.on_gpu else (128, 128)
        for form in ("bf16", "fp8"):
            if bench.wants(case := f"recorded-{form}-{tokens}"):
                yield Case(
                    case, Model(routes.num_experts, topk, hidden, intermediate), form, routes
                )


def run(bench: Bench) -> Iterator[Row]:
    return rows(bench, "experts", list(_cases(bench)), PEERS)
