"""The Mixture-of-Experts layer as one operator package, for AMD, NVIDIA and a CPU twin."""

from tilemoe import _moved, onnx, ops
from tilemoe._native import version as _version
from tilemoe.errors import (
    Error,
    InvalidArgumentError,
    InvalidDataError,
    MismatchError,
    RankTimeoutError,
    UnavailableError,
)
from tilemoe.group import (
    ByExpert,
    Group,
    GroupStatus,
    Handle,
    LocalGroup,
    LowLatencyHandle,
    Received,
    Regrouped,
    RegroupedHandle,
    Slots,
)
from tilemoe.integrations import transformers_experts as _transformers_experts
from tilemoe.integrations import transformers_models as _transformers_models
from tilemoe.integrations.transformers_routers import replace_routers
from tilemoe.layer import LayerConfig, MoELayer

__version__ = _version()
_moved.install()
_transformers_experts.install()
_transformers_models.install()

__all__ = [
    "ByExpert",
    "Error",
    "Group",
    "GroupStatus",
    "Handle",
    "InvalidArgumentError",
    "InvalidDataError",
    "LayerConfig",
    "LocalGroup",
    "LowLatencyHandle",
    "MismatchError",
    "MoELayer",
    "RankTimeoutError",
    "Received",
    "Regrouped",
    "RegroupedHandle",
    "Slots",
    "UnavailableError",
    "onnx",
    "ops",
    "replace_routers",
]
