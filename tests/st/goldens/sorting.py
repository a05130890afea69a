"""The goldens of tests/python/support/sorting_golden.py, in the form that cases call them."""

import functools
import runpy
from pathlib import Path

import torch

_goldens = runpy.run_path(str(Path(__file__).parents[2] / "python/support/sorting_golden.py"))


def _to_torch(argument):
    if isinstance(argument, dict):
        return torch.tensor(argument["value"]).to(getattr(torch, argument["dtype"]))
    return getattr(torch, argument) if isinstance(argument, str) else argument


def _adapted(name):
    @functools.wraps(_goldens[name])
    def golden(**arguments):
        return _goldens[name](**{key: _to_torch(value) for key, value in arguments.items()})

    return golden


moe_align_block_size = _adapted("moe_align_block_size")
moe_sorting = _adapted("moe_sorting")
get_cutlass_moe_mm_data = _adapted("get_cutlass_moe_mm_data")
moe_sum = _adapted("moe_sum")
moe_combine = _adapted("moe_combine")
moe_gate_dispatch = _adapted("moe_gate_dispatch")
