"""Calls the goldens of tests/st with PyTorch tensors."""

import functools
import runpy
from pathlib import Path

import torch


@functools.cache
def functions(file):
    return runpy.run_path(str(Path(__file__).parents[2] / "st" / "goldens" / f"{file}.py"))


def golden(file, name, *arguments):
    def described(argument):
        if not isinstance(argument, torch.Tensor):
            return argument
        value = argument.float() if argument.is_floating_point() else argument
        return {"value": value.cpu().numpy()}

    return [torch.as_tensor(out) for out in functions(file)[name](*map(described, arguments))]
