"""The C API through ctypes, for all but launching ops, which goes through torch.ops."""

import ctypes
import threading
from collections.abc import Sequence
from ctypes import (
    POINTER,
    c_bool,
    c_char,
    c_char_p,
    c_double,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint64,
    c_void_p,
)
from pathlib import Path
from typing import Any

import torch

from tilemoe import _interrupts
from tilemoe.errors import BY_STATUS, Error, InvalidArgumentError

LIBRARY_DIR = Path(__file__).parent / "lib"
MAX_RANKS = 384
MAX_DIMS = 6
_INTERRUPTED = 8  # A tilemoeStatus.

# In the order of tilemoePlatform and tilemoeDtype.
PLATFORMS = ("cpu", "cuda", "rocm")
DTYPES = (
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.float8_e4m3fnuz,
    torch.int8,
    torch.uint8,
    torch.int32,
    torch.int64,
    torch.bool,
)


class Device(ctypes.Structure):
    _fields_ = (("platform", c_int32), ("index", c_int32))


class DeviceInfo(ctypes.Structure):
    _fields_ = (
        ("name", c_char * 128),
        ("arch", c_int32),
        ("cores", c_int32),
        ("wave", c_int32),
        ("max_threads", c_int32),
        ("shared_bytes", c_int32),
    )


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", Device),
        ("dtype", c_int32),
        ("ndim", c_int32),
        ("shape", c_int64 * MAX_DIMS),
        ("strides", c_int64 * MAX_DIMS),
    )


class Attr(ctypes.Union):
    _fields_ = (("i", c_int64), ("f", c_double), ("s", c_char_p), ("group", c_void_p))


class GroupConfig(ctypes.Structure):
    _fields_ = (
        ("device", Device),
        ("dtype", c_int32),
        ("hidden", c_int64),
        ("max_tokens", c_int64),
        ("max_topk", c_int64),
        ("max_scales", c_int64),
        ("blocks", c_int64),
        ("first_epoch", c_uint64),
        ("timeout_s", c_double),
        ("name", c_char_p),
        ("ll_max_tokens", c_int64),
        ("ll_combine_rows", c_int64),
    )


class GroupOption(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("value", Attr), ("pointer", c_void_p))


def group_options(values: dict[str, int], transport: "Transport | None" = None) -> Any:
    options = [GroupOption(name.encode(), Attr(i=value)) for name, value in values.items()]
    if transport is not None:
        options.append(GroupOption(b"transport", pointer=ctypes.addressof(transport)))
    return (GroupOption * (len(options) + 1))(*options)  # A null name ends them.


class Message(ctypes.Structure):
    _fields_ = (("peer", c_int32), ("send", c_bool), ("data", c_void_p), ("bytes", c_size_t))


class Transport(ctypes.Structure):
    _fields_ = (
        ("connect", ctypes.CFUNCTYPE(c_int, c_int32, c_void_p)),
        ("start", ctypes.CFUNCTYPE(c_int, POINTER(Message), c_size_t, c_void_p)),
        ("poll", ctypes.CFUNCTYPE(c_int, POINTER(c_int32), c_void_p)),
        ("abort", ctypes.CFUNCTYPE(None, c_void_p)),
        ("user", c_void_p),
    )


class PeerInfo(ctypes.Structure):
    _fields_ = (("access", c_bool), ("native_atomics", c_bool))


class Fault(ctypes.Structure):
    _fields_ = (
        ("kind", c_char_p),
        ("op", c_char_p),
        ("field", c_char_p),
        ("reporter", c_int32),
        ("peer", c_int32),
        ("index", c_int64),
        ("value", c_int64),
        ("limit", c_int64),
        ("epoch", c_uint64),
    )


class Target(ctypes.Structure):
    _fields_ = (
        ("platform", c_int32),
        ("device", DeviceInfo),
        ("group", GroupConfig),
        ("rank", c_int32),
        ("rank_size", c_int32),
    )


class GroupInfo(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("rank", c_int32),
        ("rank_size", c_int32),
        ("max_tokens", c_int32),
        ("max_row_bytes", c_int32),
        ("max_topk", c_int32),
        ("max_scales", c_int32),
        ("blocks", c_int32),
        ("max_blocks", c_int32),
        ("window_bytes", c_uint64),
        ("timeout_s", c_double),
        ("ll_max_tokens", c_int32),
        ("ll_combine_rows", c_int32),
        ("failed", c_bool * MAX_RANKS),
    )


class GroupStatus(ctypes.Structure):
    _fields_ = (
        ("op", c_char_p),
        ("epoch", c_uint64),
        ("poisoned", c_bool),
        ("awaited_count", c_int32),
        ("awaited", c_int32 * MAX_RANKS),
    )


AllGather = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, c_void_p)

lib = ctypes.CDLL(str(LIBRARY_DIR / "libtilemoe.so.0"))
lib.tilemoeLastError.restype = c_char_p
lib.tilemoeVersion.restype = c_char_p
lib.tilemoeGroupWithdraw.restype = None
lib.tilemoeGroupDestroy.restype = None
lib.tilemoeExecutorDestroy.restype = None
lib.tilemoeGroupRecover.argtypes = (c_void_p, c_double, POINTER(c_void_p))
lib.tilemoeGetDeviceInfo.argtypes = (Device, POINTER(DeviceInfo))
lib.tilemoeLastFault.restype = c_bool
lib.tilemoeSetInterruptCheck.restype = None
torch.ops.load_library(str(LIBRARY_DIR / "libtilemoe_torch.so"))


def version() -> str:
    return str(lib.tilemoeVersion().decode())


def last_error() -> Error:
    """This thread's latest failure."""
    message = lib.tilemoeLastError().decode(errors="replace")
    return BY_STATUS.get(lib.tilemoeLastStatus(), Error)(message)


def heed_signals() -> None:
    """Lets Ctrl-C end this thread's waits, if it is the one that runs signal handlers."""
    if threading.current_thread() is threading.main_thread():
        lib.tilemoeSetInterruptCheck(_interrupts.CHECK)


heed_signals()


def to_raise() -> BaseException:
    """The same, or what a signal handler raised if that ended the call."""
    return _interrupts.take() if lib.tilemoeLastStatus() == _INTERRUPTED else last_error()


def check(status: int) -> None:
    if status != 0:
        raise to_raise()


def dtype_code(dtype: torch.dtype) -> int:
    if dtype not in DTYPES:
        raise InvalidArgumentError(f"dtype is {dtype}, which no op takes")
    return DTYPES.index(dtype)


def describe_tensor(dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """On the CPU, and without data."""
    return Tensor(
        dtype=dtype_code(dtype), ndim=len(shape), shape=tuple(shape), strides=tuple(strides)
    )


def tensor_pointers(tensors: Sequence[Tensor | None]) -> Any:
    pointers: list[Any] = [None if tensor is None else ctypes.pointer(tensor) for tensor in tensors]
    return (POINTER(Tensor) * len(tensors))(*pointers)
