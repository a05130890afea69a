"""One rank's call of an op through the C API, on poisoned memory between guard bytes."""

import ctypes
from collections.abc import Mapping
from typing import Any

import torch

from tilemoe import _memory, _native, devices
from tilemoe.definitions import Definition
from tilemoe.st.cases import Call
from tilemoe.st.tensors import Layout, Shape, TensorDesc

GUARD_BYTES = 1024


class Guarded:
    """A tensor's memory. Every byte around and between its elements is a guard."""

    def __init__(
        self, shape: Shape, dtype: torch.dtype, layout: Layout, device: torch.device
    ) -> None:
        self.shape, self.dtype, self.strides = shape, dtype, layout.strides(shape)
        last = sum((size - 1) * stride for size, stride in zip(shape, self.strides, strict=True))
        self.start = GUARD_BYTES + layout.offset * dtype.itemsize
        size = self.start + (0 if 0 in shape else last + 1) * dtype.itemsize + GUARD_BYTES
        what = f"a tensor of {list(shape)}"
        _memory.require(size, device, what)
        _memory.require(3 * size, torch.device("cpu"), what)  # `read` holds three images of it.
        self.memory = torch.empty(size, dtype=torch.uint8, device=device)
        self.address = self.memory.data_ptr() + self.start
        self.native = _native.describe_tensor(dtype, shape, self.strides)
        self.native.data, self.native.device = self.address, devices.to_native(device)

    def _elements(self, image: torch.Tensor) -> torch.Tensor:
        """With a last axis for each element's bytes."""
        size = self.dtype.itemsize
        strides = [stride * size for stride in self.strides]
        return image.as_strided((*self.shape, size), (*strides, 1), self.start)

    def fill(self, poison: int, data: torch.Tensor | None = None) -> None:
        image = torch.full(self.memory.shape, poison, dtype=torch.uint8)
        if data is not None:
            self._elements(image).copy_(bytes_of(data))
        self.memory.copy_(image)

    def read(self, poison: int) -> tuple[torch.Tensor, list[int]]:
        """The tensor, and the offsets from its start of the guard bytes that were overwritten."""
        image = self.memory.to("cpu", copy=True)
        data = torch.empty(self.shape, dtype=self.dtype)
        bytes_of(data).copy_(self._elements(image))
        self._elements(image).fill_(poison)
        return data, ((image != poison).nonzero().flatten() - self.start).tolist()


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.numel() == 0:
        return torch.empty((*tensor.shape, tensor.itemsize), dtype=torch.uint8)
    return tensor.reshape(-1).view(torch.uint8).view(*tensor.shape, tensor.itemsize)


class Harness:
    """`attrs` holds a collective's group as its pointer."""

    def __init__(
        self,
        op: Definition,
        call: Call,
        inputs: Mapping[str, torch.Tensor],
        attrs: Mapping[str, Any],
        device: torch.device,
    ) -> None:
        self.op, self.inputs, self.attrs, self.device = op, inputs, attrs, device
        self.executors: list[ctypes.c_void_p] = []
        self.tensors = {
            name: Guarded(
                tuple(data.shape), data.dtype, call.inputs.get(name, TensorDesc()).layout, device
            )
            for name, data in inputs.items()
        }
        inferred = (_native.Tensor * len(op.outputs))()
        _native.check(
            _native.lib.tilemoeInferOutputs(
                op.c_name, self._pointers(), op.native_attrs(attrs), inferred
            )
        )
        for output, like in zip(op.outputs, inferred, strict=True):
            unless_named = TensorDesc() if output["since"] == 1 else None
            self._add_output(output["name"], call.outputs.get(output["name"], unless_named), like)

    def _add_output(self, name: str, desc: TensorDesc | None, like: _native.Tensor) -> None:
        """It is made as the case describes it, so that the op itself refuses a wrong one."""
        if desc is None or (like.ndim < 0 and (desc.shape is None or desc.dtype is None)):
            return
        shape = tuple(like.shape[: max(like.ndim, 0)])
        if desc.shape is not None:
            shape = tuple(like.shape[i] if size < 0 else size for i, size in enumerate(desc.shape))
        dtype = desc.dtype or _native.DTYPES[like.dtype]
        self.tensors[name] = Guarded(shape, dtype, desc.layout, self.device)

    def _pointers(self) -> Any:
        found = [self.tensors.get(tensor["name"]) for tensor in self.op.inputs + self.op.outputs]
        return _native.tensor_pointers([guarded.native if guarded else None for guarded in found])

    def plan(self, key: int | None, phases: list[str]) -> int:
        """Makes an executor for each phase, and one workspace for all. Returns the tiling key."""
        self.close()
        lib, needed, chosen = _native.lib, 0, ctypes.c_int32()
        for change in [{"phase": phase} for phase in phases] or [{}]:
            attrs = {**self.attrs, **change}
            executor, size = ctypes.c_void_p(), ctypes.c_uint64()
            arguments = (self.op.c_name, self._pointers(), self.op.native_attrs(attrs))
            _native.check(
                lib.tilemoeGetWorkspaceSize(*arguments, ctypes.byref(size), ctypes.byref(executor))
            )
            self.executors.append(executor)
            if key is not None:
                _native.check(lib.tilemoeExecutorSetTilingKey(executor, key, ctypes.byref(size)))
            _native.check(lib.tilemoeExecutorGetTilingKey(executor, ctypes.byref(chosen)))
            needed = max(needed, size.value)
        self.workspace = Guarded((needed,), torch.uint8, Layout(), self.device)
        return chosen.value

    def prepare(self, poison: int) -> None:
        self.workspace.fill(poison)
        for name, guarded in self.tensors.items():
            guarded.fill(poison, self.inputs.get(name))

    def launch(self, phase: int) -> None:
        on_gpu = self.device.type != "cpu"
        _native.check(
            _native.lib.tilemoeLaunch(
                self.op.name.encode(),
                ctypes.c_void_p(self.workspace.address),
                ctypes.c_uint64(self.workspace.shape[0]),
                self.executors[phase],
                ctypes.c_void_p(
                    torch.cuda.current_stream(self.device).cuda_stream if on_gpu else 0
                ),
            )
        )

    def collect(self, poison: int) -> tuple[dict[str, torch.Tensor], list[str]]:
        """The tensors that the op may write, and what it wrote that it must not."""
        writable = {t["name"] for t in self.op.inputs + self.op.outputs if t["written"]}
        written, damage = {}, []
        for name, guarded in (self.tensors | {"the workspace": self.workspace}).items():
            data, offsets = guarded.read(poison)
            if offsets:
                damage.append(
                    f"{name}: {len(offsets)} guard bytes were overwritten, "
                    f"the first at byte {offsets[0]} from its start"
                )
            if name in writable:
                written[name] = data
            elif name in self.inputs and not bytes_of(data).equal(bytes_of(self.inputs[name])):
                damage.append(f"{name}: this input was overwritten")
        return written, damage

    def close(self) -> None:
        while self.executors:
            _native.lib.tilemoeExecutorDestroy(self.executors.pop())
