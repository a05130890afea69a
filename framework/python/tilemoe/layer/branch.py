"""A second branch of a CUDA graph, for work that would leave most of the device idle.

The first release's layer used it. `moe_layer` branches by itself.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch

_FEW_TOKENS = 256  # With more, one expert's tiles begin to fill a device.


def pays(x: torch.Tensor) -> bool:
    """Only while capturing: an eager call would spend more on the host than the device gains."""
    if torch.compiler.is_compiling() or not x.is_cuda or x.requires_grad:
        return False
    return len(x) <= _FEW_TOKENS and torch.cuda.is_current_stream_capturing()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def beside(device: torch.device, work: Callable[[], object]) -> Iterator[None]:
    """Runs `work` beside the body. It must write to tensors that the caller has allocated, as the
    side stream's own memory may be reused as soon as it is freed."""
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            work()
        yield
    finally:
        main.wait_stream(side)
