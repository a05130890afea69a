"""Tensors that view a group's buffers."""

import math
from collections.abc import Callable

import torch
from torch import Tensor


class Buffers:
    """Typed views of named buffers of bytes. `find(name)` is asked once for each."""

    def __init__(self, find: Callable[[str], Tensor]) -> None:
        self._find = find
        self._bytes: dict[str, Tensor] = {}
        self._views: dict[str, Tensor] = {}  # The latest of each buffer.

    def bytes(self, name: str) -> Tensor:
        if name not in self._bytes:
            with torch.inference_mode(False):  # What is kept must stay writable after a warm-up.
                self._bytes[name] = self._find(name)
        return self._bytes[name]

    def holds(self, name: str, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() == self.bytes(name).data_ptr()

    def view(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
        """None if it does not fit. For an output, the op will then name the argument at fault."""
        latest = self._views.get(name)
        if latest is None or latest.shape != shape or latest.dtype != dtype:
            memory, size = self.bytes(name), math.prod(shape) * dtype.itemsize
            if min(shape, default=0) < 0 or size > memory.numel():
                return None
            with torch._C._InferenceMode(False):
                latest = self._views[name] = memory[:size].view(dtype).view(shape)
        return latest.detach()  # A new tensor object, which the caller may reshape in place.
