"""A case's description of a tensor, and the data that it stands for."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tilemoe import _native
from tilemoe._files import brief
from tilemoe.st import fields as f
from tilemoe.st.document import Fields

MAX_ELEMENTS = 1 << 28
MAX_SUB_CASES = 2000

Shape = tuple[int, ...]

_LAYOUT_KEYS = ("row_padding", "column_major", "offset", "transposed")
# For Ascend's compiler.
_IGNORED_KEYS = ("ori_format", "ori_shape", "shape_range", "is_const", "param_type")
_COMMON_KEYS = ("name", "format", "type", "shape", "typical_shape", "value", "per_rank")
INPUT_KEYS = (*_COMMON_KEYS, "data_distribute", "value_range", *_LAYOUT_KEYS, *_IGNORED_KEYS)
OUTPUT_KEYS = (*_COMMON_KEYS, "error_threshold", *_LAYOUT_KEYS, *_IGNORED_KEYS)

_OMITTED = ("RESERVED", "UNDEFINED")
_FORMATS = ("ND", "NCHW", "NHWC", "NCDHW", "NDHWC", "HWCN", *_OMITTED)  # All dense and row-major.


def _distinct(rng: np.random.Generator, low: float, high: float, shape: Shape) -> Any:
    count, columns = int(high - low), shape[-1] if shape else 1
    if count < columns:
        raise ValueError(f"[{low:g}, {high:g}) does not hold {columns} distinct integers")
    rows = [rng.choice(count, columns, replace=False) for _ in range(math.prod(shape[:-1]))]
    return low + np.array(rows).reshape(shape)


def _softmax(x: Any) -> Any:
    powers = np.exp(x - x.max(initial=-np.inf))
    return powers / powers.sum()


_DISTRIBUTIONS: dict[str, Callable[[np.random.Generator, float, float, Shape], Any]] = {
    "uniform": lambda rng, a, b, shape: rng.uniform(a, b, shape),
    "normal": lambda rng, a, b, shape: rng.normal(a, abs(b), shape),
    "beta": lambda rng, a, b, shape: rng.beta(abs(a) + 1e-4, abs(b) + 1e-4, shape),
    "laplace": lambda rng, a, b, shape: rng.laplace(a, abs(b), shape),
    "triangular": lambda rng, a, b, shape: a + (b - a) * rng.triangular(0, rng.random(), 1, shape),
    "relu": lambda rng, a, b, shape: np.maximum(rng.uniform(a, b, shape), 0),
    "sigmoid": lambda rng, a, b, shape: (1 + np.tanh(rng.uniform(a, b, shape) / 2)) / 2,
    "softmax": lambda rng, a, b, shape: _softmax(rng.uniform(a, b, shape)),
    "tanh": lambda rng, a, b, shape: np.tanh(rng.uniform(a, b, shape)),
    "distinct": _distinct,
}


@dataclass(frozen=True)
class Layout:
    """How a tensor lies in memory. All in elements."""

    row_padding: int = 0
    column_major: bool = False
    offset: int = 0  # From an aligned address.
    transposed: bool = False  # Whether the last two dimensions are swapped.

    def strides(self, shape: Shape) -> Shape:
        axes = list(range(len(shape)))[:: 1 if self.column_major else -1]
        if self.transposed:
            axes[:2] = axes[1::-1]
        strides, step = [0] * len(shape), 1
        for order, axis in enumerate(axes):
            strides[axis] = step
            step = step * max(shape[axis], 1) + (self.row_padding if order == 0 else 0)
        return tuple(strides)


@dataclass(frozen=True)
class TensorDesc:
    """What an output leaves as None, or as a size of -1, is inferred."""

    dtype: torch.dtype | None = None
    shape: Shape | None = None
    format: str = "ND"
    distribution: str = "uniform"
    range: tuple[float, float] = (0.1, 1.0)
    value: Any = None  # An array, or the path of raw bytes.
    layout: Layout = Layout()
    threshold: tuple[float, float] | None = None

    def literal(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        count = math.prod(shape)
        if isinstance(self.value, Path):
            if (size := self.value.stat().st_size) != count * dtype.itemsize:
                wanted = f"{f.dtype_name(dtype)}{list(shape)} is {count * dtype.itemsize}"
                raise ValueError(f"{self.value} has {size} bytes, but {wanted}")
            raw = torch.empty(size, dtype=torch.uint8)
            raw.numpy()[:] = np.fromfile(self.value, np.uint8)
            return raw.view(dtype).reshape(shape)
        if self.value.size == 1:
            return to_torch(np.full(shape, self.value.item()), dtype)
        if self.value.size != count or (self.value.ndim > 1 and self.value.shape != shape):
            raise ValueError(f"value is {list(self.value.shape)}, but the shape is {list(shape)}")
        return to_torch(self.value.reshape(shape), dtype)

    def generate(self, rng: np.random.Generator) -> torch.Tensor:
        assert self.shape is not None
        assert self.dtype is not None
        if self.value is not None:
            return self.literal(self.shape, self.dtype)
        data = _DISTRIBUTIONS[self.distribution](rng, *self.range, self.shape)
        if self.dtype == torch.bool:
            return to_torch(data >= 0.5, self.dtype)
        return to_torch(data if self.dtype.is_floating_point else np.floor(data), self.dtype)


def to_numpy(tensor: torch.Tensor) -> Any:
    """Floats that NumPy lacks become float32, which holds them exactly."""
    lacking = tensor.is_floating_point() and tensor.itemsize <= 2 and tensor.dtype != torch.float16
    return (tensor.float() if lacking else tensor).detach().cpu().numpy()


def to_torch(array: Any, dtype: torch.dtype) -> torch.Tensor:
    """Floats are rounded. An integer that the dtype cannot hold is an error."""
    array = np.array(to_numpy(array) if isinstance(array, torch.Tensor) else array, order="C")
    tensor = torch.from_numpy(array).to(dtype)
    if not dtype.is_floating_point and (wrong := tensor.numpy() != array).any():
        raise ValueError(f"{array[wrong][0]} is not a value of {f.dtype_name(dtype)}")
    return tensor


def _shape(value: Any) -> Shape:
    shape = tuple(f.list_of(f.within(-2, MAX_ELEMENTS))(value))
    if len(shape) > _native.MAX_DIMS:
        raise ValueError(f"{brief(value)} has more than {_native.MAX_DIMS} dimensions")
    if math.prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
        raise ValueError(f"{list(shape)} is over the limit of {MAX_ELEMENTS} elements")
    return shape


def threshold(value: Any) -> tuple[float, float]:
    tolerance, share = f.pair(value)
    if not (0 <= tolerance <= 1 and 0 <= share <= 1):
        raise ValueError(f"{value} must both lie in 0 to 1")
    return tolerance, share


def _value(value: Any, case_file: Path) -> Any:
    if isinstance(value, str):
        return f.find_file(value, case_file)
    try:
        array = np.array(value)
        # Strings are for "nan" and "inf", which JSON lacks.
        array = array.astype(np.float64) if array.dtype.kind == "U" else array
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{brief(value)} is not numbers in rows of equal length")
    return array


def variants(desc: Fields, *, is_input: bool) -> list[TensorDesc | None]:
    """The cross of the list-valued fields. None is an omitted tensor."""
    f.check_keys(desc, INPUT_KEYS if is_input else OUTPUT_KEYS)

    def dtype(value: Any) -> Any:
        return value if value == "UNDEFINED" else f.dtype(value)

    value = f.get(desc, "value", lambda value: _value(value, desc.path))
    shapes = f.one_or_more(_shape, of_lists=True)
    own_shape = value.shape if isinstance(value, np.ndarray) and is_input else None
    declared = f.get(desc, "shape", shapes, [own_shape])
    is_static = all(shape is not None and min(shape, default=0) >= 0 for shape in declared)
    crossed: list[list[Any]] = [
        f.get(desc, "format", f.one_or_more(f.named(_FORMATS)), ["ND"]),
        declared if is_static else f.get(desc, "typical_shape", shapes, declared),
        f.get(desc, "type", f.one_or_more(dtype), [None]),
        f.get(desc, "data_distribute", f.one_or_more(f.named(_DISTRIBUTIONS)), ["uniform"]),
        f.get(desc, "value_range", f.one_or_more(f.pair, of_lists=True), [TensorDesc.range]),
    ]
    if math.prod(map(len, crossed)) > MAX_SUB_CASES:
        raise desc.error(None, f"its lists cross to over {MAX_SUB_CASES} sub-cases")
    layout = Layout(
        f.get(desc, "row_padding", f.within(0, 4096), 0),
        f.get(desc, "column_major", f.flag, False),
        f.get(desc, "offset", f.within(0, 4096), 0),
        f.get(desc, "transposed", f.flag, False),
    )
    limit = f.get(desc, "error_threshold", threshold)

    found: list[TensorDesc | None] = []
    for form, shape, kind, distribution, bounds in itertools.product(*crossed):
        if kind == "UNDEFINED" or form in _OMITTED:
            found.append(None)
            continue
        if is_input and (kind is None or shape is None):
            raise desc.error(None, f"{'type' if kind is None else 'shape'} is missing")
        if is_input and min(shape, default=0) < 0:
            raise desc.error("shape", f"shape {list(shape)} is dynamic, so it needs typical_shape")
        shape = None if shape == (-2,) else shape
        found.append(TensorDesc(kind, shape, form, distribution, bounds, value, layout, limit))
    return found
