"""An op's own checks, run ahead of it: by the time the op sees its arguments, peers are waiting."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from tilemoe import _native, devices
from tilemoe.definitions import DEFINITIONS
from tilemoe.errors import InvalidArgumentError
from tilemoe.group.settings import Settings


class Checks:
    """Refuses what an op would, if all the group's ranks were on one node."""

    def __init__(
        self, settings: Settings, device: torch.device, rank: int, ranks: int, max_blocks: int
    ) -> None:
        native = devices.to_native(device)
        config = settings.to_native(device, None, ranks)
        self._target = _native.Target(native.platform, devices.info_of(native), config, rank, ranks)
        self._target.device.cores = max_blocks
        self._group: dict[str, Any] = {"group": None, "num_experts": settings.num_experts}
        counts = torch.empty(ranks, dtype=torch.int32, device=device)
        self("notify_dispatch", send_data=counts)  # The group's own limits.

    def __call__(
        self, name: str, *, out: Tensor | None = None, key: int = -1, **given: Any
    ) -> None:
        """`out` is the op's first output."""
        op = DEFINITIONS[name]
        if out is not None and out.requires_grad and torch.is_grad_enabled():
            raise InvalidArgumentError(f"{name} has no gradient; call it under torch.no_grad()")
        arguments = op.defaults | self._group | given
        tensors = {
            tensor["name"]: _as_taken(arguments[tensor["name"]], tensor["strides"])
            for tensor in op.inputs
        }
        tensors |= {output["name"]: None for output in op.outputs} | {op.returned[0]: out}
        described = [t if t is None else _describe(name, what, t) for what, t in tensors.items()]
        _native.check(
            _native.lib.tilemoeCheckCall(
                op.c_name,
                _native.tensor_pointers(described),
                op.native_attrs(arguments),
                ctypes.byref(self._target),
                key,
            )
        )


def _as_taken(tensor: Tensor | None, strides: str) -> Tensor | None:
    """An op copies an input whose strides its kernel cannot follow."""
    if tensor is None or strides == "any" or (strides == "rows" and tensor.stride()[-1:] == (1,)):
        return tensor
    return tensor.contiguous()


def _describe(op: str, name: str, tensor: Tensor) -> _native.Tensor:
    if not (tensor.is_cpu or tensor.is_cuda):
        raise InvalidArgumentError(f"{op}: {name} is on {tensor.device}, not the CPU or a GPU")
    if tensor.dtype not in _native.DTYPES:
        raise InvalidArgumentError(f"{op}: {name} is {tensor.dtype}, a dtype that no op takes")
    most = _native.MAX_DIMS
    described = _native.describe_tensor(tensor.dtype, tensor.shape[:most], tensor.stride()[:most])
    described.data, described.device = tensor.data_ptr(), devices.to_native(tensor.device)
    described.ndim = tensor.dim()
    return described
