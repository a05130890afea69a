"""PyTorch's process-wide defaults, set aside while a command or a test case runs."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """New tensors are float32 and on the CPU, and autocast is off."""
    with contextlib.ExitStack() as restore:
        restore.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":  # The mode slows every call of PyTorch.
            restore.enter_context(torch.device("cpu"))
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            restore.enter_context(torch.autocast(kind, enabled=False))
        yield
