"""The ops in ONNX: as nodes for `torch.onnx.export`, and as kernels for ONNX Runtime.

framework/onnx/custom_ops.cpp reads the nodes that are written here.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tilemoe import _native
from tilemoe._outputs import Outputs, infer
from tilemoe.definitions import Definition, TensorSpec
from tilemoe.errors import UnavailableError

DOMAIN, VERSION = "tilemoe", 1


def library_path() -> Path:
    """The custom-op library, for ONNX Runtime's `register_custom_ops_library`."""
    path = _native.LIBRARY_DIR / "libtilemoe_onnx.so"
    if not path.exists():
        raise UnavailableError(
            "this tilemoe was built without ONNX Runtime's headers; "
            "run ./build.sh onnx-headers, and build again"
        )
    return path


def session(model: str | Path | bytes, options: Any = None, **keywords: Any) -> Any:
    """An `onnxruntime.InferenceSession` that knows the ops. It adds them to the `options`."""
    import onnxruntime

    options = options or onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(library_path()))
    return onnxruntime.InferenceSession(model, options, **keywords)


def is_exporting() -> bool:
    return torch.compiler.is_compiling() and torch.onnx.is_in_onnx_export()


def add_node(
    op: Definition, arguments: Sequence[Any], tiling_key: int, later: bool = False
) -> Outputs:
    """The node's outputs are the returned ones that the call has, the inputs that the op writes,
    and with `later` the outputs of later versions."""
    values = dict(zip(op.parameters, arguments, strict=True))
    inputs = [values[tensor["name"]] for tensor in op.inputs]
    attrs = {attr["name"]: _attribute(attr["type"], values[attr["name"]]) for attr in op.attrs}
    specs, returned = infer(op, arguments, remember=False), len(op.returned)
    first, last = specs[:returned], specs[returned:] if later else []
    written = [t for t, d in zip(inputs, op.inputs, strict=True) if d["written"] and t is not None]
    copies = [TensorSpec(t.shape, t.dtype) for t in written]
    made = [spec for spec in (*first, *copies, *last) if spec]
    results = iter(
        torch.onnx.ops.symbolic_multi_out(
            f"{DOMAIN}::{op.name}",
            inputs,
            attrs | {"tiling_key": tiling_key},
            dtypes=[spec.dtype for spec in made],
            shapes=[spec.shape for spec in made],
            version=VERSION,
        )
    )
    outputs = [next(results) if spec else None for spec in first]
    for tensor in written:
        tensor.copy_(next(results))
    return outputs + [next(results) if spec else None for spec in last]


def _attribute(kind: str, value: Any) -> Any:
    if kind == "dtype":
        return str(value).removeprefix("torch.")
    return float(value) if kind == "float" else int(value) if kind in ("int", "bool") else value
