"""What the probes of gates and routers share."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

_SCALARS = (bool, int, float, str, type(None))
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_MARKS = ("_is_torch_compile", "_is_hf_initialized")  # What other libraries note on a module.


def origin(thing: Any) -> str:
    return f"{getattr(thing, '__module__', '')}.{getattr(thing, '__qualname__', thing)}"


def _attribute_names(address: int) -> tuple[str, ...]:
    """Of the module at `address`. PyTorch 2.11 cannot trace a loop over a module's attributes."""
    held = vars(ctypes.cast(address, ctypes.py_object).value)
    own = (name for name in held if name not in _OF_EVERY_MODULE and name not in _MARKS)
    return tuple(name for name in own if type(held[name]) in _SCALARS)


_attribute_names._dynamo_marked_constant = True  # type: ignore[attr-defined]


def settings_of(module: Any) -> tuple[Any, ...]:
    """The plain attributes of a module and of its children, and the children's classes. What a
    probe found holds until these change."""
    found = [getattr(module, name) for name in _attribute_names(id(module))]
    for name, child in module._modules.items():
        if child is not None and name != "parametrizations":  # peft adds those during a call.
            found += [type(child).__name__, *settings_of(child)]
    return tuple(found)


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    """Real tensors on the CPU, whatever the caller is doing."""
    no_autocast = torch.autocast("cpu", enabled=False)
    with _disable_current_modes(), torch.no_grad(), torch.device("cpu"), no_autocast:
        yield
