"""PyTorch's ambient state, none of which may change a result or break a call."""

import contextlib

import pytest
import torch


@contextlib.contextmanager
def default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def states(device):
    """Each makes a context. Inference mode is first, as the warm-up that fills any cache."""
    return {
        "inference mode": torch.inference_mode,
        "no state": contextlib.nullcontext,
        "float64 by default": lambda: default_dtype(torch.float64),
        "bfloat16 by default": lambda: default_dtype(torch.bfloat16),
        "meta by default": lambda: torch.device("meta"),
        "autocast": lambda: torch.autocast(device.type, torch.float16),
        "autocast to bfloat16": lambda: torch.autocast(device.type, torch.bfloat16),
        "deterministic mode": deterministic,
    }


in_every_state = pytest.mark.parametrize(
    "state", [name for name in states(torch.device("cpu")) if name != "no state"]
)
