"""PyTorch's modes, which are a thread's own, carried to work that runs later or elsewhere."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

T = TypeVar("T")


def in_callers_modes(work: Callable[..., T]) -> Callable[..., T]:
    """For a new thread: the autograd mode, autocast and default device that hold now."""
    inference, gradients = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    device = torch.get_default_device()
    casts = {
        k: torch.get_autocast_dtype(k) for k in ("cpu", "cuda") if torch.is_autocast_enabled(k)
    }

    @contextlib.contextmanager
    def modes() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(inference))
            stack.enter_context(torch.set_grad_enabled(gradients))
            if device.type != "cpu":  # A default device slows every call of PyTorch's.
                stack.enter_context(device)
            for kind, dtype in casts.items():
                stack.enter_context(torch.autocast(kind, dtype))
            yield

    return modes()(work)


def may_finish_writing(work: Callable[[], T]) -> Callable[[], T]:
    """For a second half, which fills results that were made now, perhaps as inference tensors."""
    return torch.inference_mode()(work) if torch.is_inference_mode_enabled() else work
