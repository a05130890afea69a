"""Which state dicts a layer takes. PyTorch would copy and convert whatever has the right shape."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from tilemoe.errors import InvalidArgumentError
from tilemoe.layer.config import LayerConfig
from tilemoe.layer.weights import DTYPES, Experts
from tilemoe.quantization import PLAIN, Packing, Quantized
from tilemoe.quantization.matrix import PANEL_ROWS

# In the state dict of a layer that holds only some experts: the first, and the one after the last.
EXPERTS_KEY = "local_experts"
# The kernels take these in either width, and the config does not say which a layer had.
_FLOATS, _IDS = (*DTYPES, torch.float32), (torch.int32, torch.int64)
_ANY_WIDTH: dict[str, tuple[torch.dtype, ...]] = {
    **dict.fromkeys(("router", "router_bias", "w1_bias", "w2_bias"), _FLOATS),
    "token_experts": _IDS,
}


def check_experts(name: str, stored: torch.Tensor, held: range) -> None:
    if stored.is_meta or stored.tolist() == [held.start, held.stop]:
        return
    raise InvalidArgumentError(
        f"layer: {name} is {stored.tolist()}, but this rank holds experts [{held.start}, "
        f"{held.stop}); each rank must load the state dict that it saved"
    )


def stacks(config: LayerConfig) -> dict[str, tuple[Packing, int, int]]:
    """By how their tensors' names start: the experts' packing, and the columns of w1 and w2."""
    return {
        "": (config.packing(), config.expert_hidden, config.intermediate),
        "shared_": (config.packing(shared=True), config.hidden, config.shared_intermediate),
    }


def has_wide_experts(state: Mapping[str, Any], start: str) -> bool:
    """Whether it has both a w1 and a w2 in 16 bits or more, and no scales for them."""
    w1, w2, *scales = (state.get(start + name) for name in Experts._fields)
    wide = (isinstance(w, torch.Tensor) and _is_wide(w.dtype) for w in (w1, w2))
    return all(wide) and all(scale is None for scale in scales)


@torch.inference_mode(False)
def room_for_wide(
    held: Mapping[str, Any],
    config: LayerConfig,
    starts: list[str],
    dtype: torch.dtype,
    assign: bool,
) -> tuple[LayerConfig, dict[str, torch.nn.Parameter | None]]:
    """The first release widened some fp8 checkpoints, so their layers' state dicts have 16 bits.
    Such `stacks` replace the layer's: this gives its config and parameters for that."""
    room = dict[str, torch.nn.Parameter | None]()
    for start in starts:
        if (own := held[f"{start}w1"]).dtype in DTYPES:
            continue
        _, hidden, width = stacks(config)[start]
        config = config.packed_as(PLAIN, shared=bool(start))
        for name, shape in ("w1", (config.w1_rows(width), hidden)), ("w2", (hidden, width)):
            device = "meta" if assign else own.device
            empty = torch.empty(len(own), *shape, dtype=dtype, device=device)
            room[start + name] = torch.nn.Parameter(empty, False)
            room[f"{start}{name}_scale"] = None
    return config, room


def check_tensors(
    state: Mapping[str, Any], prefix: str, held: Mapping[str, torch.Tensor | None], assign: bool
) -> None:
    """Missing and unexpected keys are left to `strict`, but for a scale that would be dropped."""
    for name, own in held.items():
        given = state.get(prefix + name)
        if not isinstance(given, torch.Tensor):
            continue
        found = f"layer: {prefix}{name} is {given.dtype} {list(given.shape)}"
        if own is None:
            if name.endswith("_scale"):
                raise InvalidArgumentError(f"{found}, but the layer holds no scaled weights there")
            continue
        converts = given.dtype in _ANY_WIDTH.get(name, ())
        converts = converts or _converts(given.dtype, own.dtype, assign)
        if given.shape != own.shape or not converts:
            raise InvalidArgumentError(
                f"{found}, but the layer holds {own.dtype} {list(own.shape)}"
            )


def warn_of_rounding(name: str, router: Any, dtype: torch.dtype) -> None:
    if not isinstance(router, torch.Tensor) or router.dtype != torch.float32 or router.is_meta:
        return
    if not torch.equal(router.to(dtype).float(), router):
        warnings.warn(
            f"layer: {name} is rounded from float32 to {dtype}, which may change its choices; "
            "assign=True keeps it",
            stacklevel=1,
        )


def check_packing(state: Mapping[str, Any], prefix: str, config: LayerConfig) -> None:
    """Other bytes may have the right shape, but a packed matrix says what it is."""
    for start, (packing, hidden, width) in stacks(config).items():
        for name, columns in (f"{prefix}{start}w1", hidden), (f"{prefix}{start}w2", width):
            given = state.get(name)
            if packing == PLAIN or not isinstance(given, torch.Tensor):
                continue
            if len(given) and not given.is_meta:
                panel = Quantized.unpacked(given[0, :PANEL_ROWS].detach().cpu(), packing)
                if panel.columns != columns or panel.widened().isnan().all():
                    raise InvalidArgumentError(
                        f"layer: {name} was not packed from {columns} columns of {packing}, "
                        "in this version of the packed order"
                    )


def _converts(given: torch.dtype, own: torch.dtype, assign: bool) -> bool:
    """Whether values of one dtype mean the same in the place of the other."""
    if given == own:
        return True
    if assign:  # Nothing is converted, so the kernels must take it as it is.
        return given in DTYPES and own in DTYPES
    return _is_wide(given) and _is_wide(own)


def _is_wide(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1
