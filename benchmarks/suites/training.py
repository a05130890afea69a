"""The experts forward and backward, with all four gradients, beside SonicMoE and PyTorch."""

from collections.abc import Iterator

from ..bench import Bench, Row
from ..experts_case import TRAIN
from ..experts_timing import grid, rows
from . import experts

MODELS = experts.MODELS | experts.FURTHER_MODELS


def run(bench: Bench) -> Iterator[Row]:
    grids = (
        grid(bench, name, MODELS[name], [TRAIN], [8192]) for name in ("qwen3", "olmoe", "deepseek")
    )
    return rows(bench, "training", [case for cases in grids for case in cases], ["sonic", "torch"])
