"""DeepEP's Buffer and ElasticBuffer, as of its revision dd758ca, and 2.5's EPBuffer."""

import torch

from tilemoe.compat.deep_ep._buffer import Buffer
from tilemoe.compat.deep_ep._config import Config
from tilemoe.compat.deep_ep._elastic import ElasticBuffer, EPBuffer
from tilemoe.compat.deep_ep._ep_handle import EPHandle
from tilemoe.compat.deep_ep._shim import install_shim
from tilemoe.compat.deep_ep._streams import EventHandle, EventOverlap

__all__ = [
    "Buffer",
    "Config",
    "EPBuffer",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "install_shim",
    "topk_idx_t",
]

topk_idx_t = torch.int64  # int32 works too.
