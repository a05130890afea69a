"""The arguments of a Group's calls, as it hands them on: checked, and with their defaults."""

from collections.abc import Callable

import torch
from torch import Tensor

# Plain tuples, since a named one takes 0.3 µs to make.
Tokens = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]  # x, ids, weights, scales.
Identity = tuple[Tensor | None, int]  # layer_id, max_tokens or 0.
Encoding = tuple[str, torch.dtype]  # quantize, fp8.
Form = tuple[str, int, bool]  # layout, capacity or -1, transpose_scales.

Receive = Callable[[], object]  # The second half of a deferred call.
