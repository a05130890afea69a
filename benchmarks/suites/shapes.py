"""fused_experts on what is served between the round numbers. Peers run only if they are named."""

from collections.abc import Iterator

from ..bench import Bench, Row
from ..experts_case import Model
from ..experts_timing import grid, rows
from . import experts

MODELS = {
    "qwen3": experts.MODELS["qwen3"],
    "fine": experts.MODELS["fine"],
    "qwen3next": Model(512, 10, 2048, 512),
    "granite": Model(32, 8, 1024, 512),
}
SIZES = [1, 2, 4, 8, 32, 64, 256, 512, 2048, 4096, 16384]


def run(bench: Bench) -> Iterator[Row]:
    grids = (grid(bench, name, model, ["bf16", "fp8"], SIZES) for name, model in MODELS.items())
    return rows(bench, "shapes", [case for cases in grids for case in cases])
