"""fused_experts on packed weights of 4 and 8 bits under bfloat16, beside Humming."""

import dataclasses
from collections.abc import Iterator

from ..bench import Bench, Row
from ..experts_case import Case, Model
from ..experts_timing import grid, rows
from . import experts

GPTOSS = Model(128, 4, 2880, 2880)
KIMI = Model(48, 8, 7168, 2048)  # As one of 8 ranks.
MINIMAX = Model(64, 8, 3072, 1536)  # As one of 4.
QWEN3 = experts.MODELS["qwen3"]
SIZES = [1, 16, 128, 1024, 8192]
FEWER_SIZES = [16, 1024, 8192]


def _cases(bench: Bench) -> Iterator[Case]:
    yield from grid(bench, "gptoss", GPTOSS, ["mxfp4", "nvfp4"], SIZES)
    yield from grid(bench, "kimi", KIMI, ["int4/32"], SIZES)
    yield from grid(bench, "qwen3", QWEN3, ["int4/128"], SIZES)
    others = ["uint4/128", "int8a16", "fp8a16", "mxfp8"]
    yield from grid(bench, "qwen3", QWEN3, others, FEWER_SIZES)

    # No constant of the kernels or of tiling was set by these two. Keep it so.
    yield from grid(bench, "glm", experts.FURTHER_MODELS["glm"], ["nvfp4"], FEWER_SIZES)
    yield from grid(bench, "minimax", MINIMAX, ["int4/128"], FEWER_SIZES)

    for name, model, form in ("gptoss", GPTOSS, "mxfp4"), ("qwen3", QWEN3, "int4/128"):
        for case in grid(bench, f"{name}-portable", model, [form], FEWER_SIZES):
            yield dataclasses.replace(case, portable=True)


def run(bench: Bench) -> Iterator[Row]:
    return rows(bench, "formats", list(_cases(bench)), ["humming"])
