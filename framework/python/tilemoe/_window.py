"""A rank's native group, which lives for as long as anything views its window."""

import ctypes
import warnings
import weakref
from typing import Any

import torch

from tilemoe import _native
from tilemoe.errors import Error, InvalidArgumentError


class Window:
    def __init__(self, pointer: int, device: torch.device) -> None:
        self.pointer = ctypes.c_void_p(pointer)
        self.device = device
        self.callbacks: object = None  # Those that the native group holds.
        # At exit the device runtime may be gone, and the system takes the memory back anyway.
        weakref.finalize(self, _native.lib.tilemoeGroupDestroy, self.pointer).atexit = False
        self.info = _native.GroupInfo()
        _native.check(_native.lib.tilemoeGroupGetInfo(self.pointer, ctypes.byref(self.info)))
        self.name: str = self.info.name.decode()
        self._lent: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        _BY_NAME[self.name] = self
        _native.heed_signals()  # Another thread may have imported the package.

    def save_trace(self) -> None:
        _native.check(_native.lib.tilemoeGroupSaveTrace(self.pointer))

    def withdraw(self) -> None:
        """Gives up the name, by which alone ops find the group."""
        _native.lib.tilemoeGroupWithdraw(self.pointer)
        if _BY_NAME.get(self.name) is self:
            del _BY_NAME[self.name]
        try:  # Freeing the window would save it too, but could not tell of a failure.
            self.save_trace()
        except Error as error:
            warnings.warn(str(error), RuntimeWarning, stacklevel=2)

    def fact(self, name: str) -> int:
        """One of tilemoeGroupGetProperty's."""
        value = ctypes.c_int64()
        _native.check(
            _native.lib.tilemoeGroupGetProperty(self.pointer, name.encode(), ctypes.byref(value))
        )
        return value.value

    def buffer(self, name: str) -> torch.Tensor:
        """The buffer's bytes. The tensor keeps the window alive."""
        data, size = ctypes.c_void_p(), ctypes.c_uint64()
        _native.check(
            _native.lib.tilemoeGroupGetBuffer(
                self.pointer, name.encode(), ctypes.byref(data), ctypes.byref(size)
            )
        )
        address = data.value or 0
        if size.value == 0:
            return torch.empty(0, dtype=torch.uint8, device=self.device)
        if self.device.type != "cpu":
            lent = torch.as_tensor(_GpuBytes(address, size.value, self), device=self.device)
        else:
            memory: Any = (ctypes.c_uint8 * size.value).from_address(address)
            memory.owner = self
            lent = torch.frombuffer(memory, dtype=torch.uint8)
        self._lent[id(lent)], _BY_BUFFER[address] = lent, self
        return lent


class _GpuBytes:
    def __init__(self, address: int, size: int, owner: Window) -> None:
        self.owner = owner
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


_BY_NAME: weakref.WeakValueDictionary[str, Window] = weakref.WeakValueDictionary()
_BY_BUFFER: weakref.WeakValueDictionary[int, Window] = weakref.WeakValueDictionary()  # By address.


def is_in_a_window(tensor: torch.Tensor) -> bool:
    """A tracer's tensors, which are of subclasses, have no address."""
    return type(tensor) is torch.Tensor and tensor.untyped_storage().data_ptr() in _BY_BUFFER


def note_overwritten(name: str) -> None:
    """Makes autograd refuse whatever views of that group's window it has saved."""
    if (window := _BY_NAME.get(name)) is not None:
        torch._C._increment_version(list(window._lent.values()))


def group_info(name: str) -> _native.GroupInfo:
    if (window := _BY_NAME.get(name)) is None:
        raise InvalidArgumentError(f"there is no open group named {name!r}")
    return window.info
