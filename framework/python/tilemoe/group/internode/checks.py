"""Arguments are checked before anything is sent: by the time an op sees them, peers are waiting."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilemoe.errors import InvalidArgumentError
from tilemoe.group.internode.relay import Relay

SUMS = (torch.bfloat16, torch.float16, torch.float32)
ROWS = (*SUMS, torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.int8)
IDS = (torch.int32, torch.int64)
SCALES = (torch.float32, torch.int32)
FLOAT, INT = (torch.float32,), (torch.int32,)


class Checks:
    def __init__(self, relay: Relay, op: str, blocks: int = 0) -> None:
        relay.ready(op)
        self._span, self._op = relay, op
        most = relay.window.info.max_blocks
        self.require(0 <= blocks <= most, f"blocks is {blocks}, outside 0 to the group's {most}")

    def require(self, holds: bool, cause: str) -> None:
        if not holds:
            raise InvalidArgumentError(f"{self._op}: {cause}")

    def at_most(self, what: str, value: int, setting: str, bound: int) -> None:
        self.require(value <= bound, f"{what.format(value)}, but the group's {setting} is {bound}")

    def tensor(
        self, name: str, tensor: Tensor | None, dtypes: Sequence[torch.dtype], *shape: int | str
    ) -> None:
        """A size given by name may be anything."""
        if tensor is None:
            return
        device = self._span.device
        self.require(tensor.device == device, f"{name} is on {tensor.device}, not {device}")
        sizes = zip(shape, tensor.shape, strict=False)
        fits = all(isinstance(wanted, str) or wanted == found for wanted, found in sizes)
        if not fits or tensor.dim() != len(shape) or tensor.dtype not in dtypes:
            found = f"{name} is {tensor.dtype} {list(tensor.shape)}"
            wanted = f"{' or '.join(map(str, dtypes))} [{', '.join(map(str, shape))}]"
            self.require(False, f"{found}, but must be {wanted}".replace("torch.", ""))

    def rows(self, x: Tensor, dtypes: Sequence[torch.dtype], *shape: int | str) -> None:
        self.tensor("x", x, dtypes, *shape, "H")
        settings, size = self._span.settings, x.shape[-1] * x.itemsize
        most = settings.hidden * settings.dtype.itemsize
        self.require(size <= most, f"x has rows of {size} bytes, but the group holds {most}")

    def output(self, out: Tensor | None, x: Tensor, tokens: int) -> Tensor:
        self.tensor("out", out, [x.dtype], tokens, x.shape[-1])
        if out is None:
            return x.new_empty(tokens, x.shape[-1])
        self.require(out.numel() == 0 or 1 in (out.shape[1], out.stride(1)), "out has strided rows")
        return out
