"""SGLang imports its kernels whatever the device. Here any name exists, and raises if called."""

import importlib.abc
import importlib.util
import sys

__path__ = []


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def absent(*_arguments, **_keywords):
        raise NotImplementedError(f"sgl_kernel's {name} is not installed")

    return absent


class _Submodules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, _path, _target=None):
        ours = name.startswith("sgl_kernel.") and name != "sgl_kernel.scalar_type"
        return importlib.util.spec_from_loader(name, self, is_package=True) if ours else None

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.append(_Submodules())
