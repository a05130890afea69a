"""The weight formats of SGLang's quantisation methods, or of their schemes."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from tilemoe.engines.report import Declined, decline_if
from tilemoe.engines.weights import (
    COMPRESSED_NVFP4,
    MATRICES,
    MODELOPT_NVFP4,
    MXFP4,
    Format,
    Fp8,
    awq,
    compressed_integers,
    gptq,
)


def _fp8(method: Any) -> Format:
    decline_if(
        {
            "SGLang quantises it": not method.quant_config.is_checkpoint_fp8_serialized,
            "its weights are MXFP8 or FP4": method.use_mxfp8 or method.is_fp4_expert,
        }
    )
    return Fp8("weight_scale_inv" if method.block_quant else "weight_scale")


def _modelopt_nvfp4(method: Any) -> Format:
    """For any kernel but Marlin, SGLang pads or reorders the weights while it loads them."""
    kernel = method._moe_runner_backend.value
    decline_if(
        {
            "SGLang quantises it": not method.quant_config.is_checkpoint_nvfp4_serialized,
            f"SGLang lays its weights out for {kernel}": kernel != "marlin",
        }
    )
    return MODELOPT_NVFP4


def _compressed_integers(scheme: Any) -> Format:
    reordered = scheme.actorder not in (None, "static")
    sizes = scheme.num_bits, scheme.group_size
    return compressed_integers(*sizes, scheme.sym, reordered, transposed=True)


def _gptq(scheme: Any) -> Format:
    config = scheme.quant_config
    return gptq(config.weight_bits, config.group_size, config.is_sym, config.desc_act)


_FORMATS: dict[str, Callable[[Any], Format]] = {
    "UnquantizedFusedMoEMethod": lambda _: Format(),
    "Fp8MoEMethod": _fp8,
    "CompressedTensorsW8A8Fp8MoE": lambda _: Fp8(),
    "Mxfp4MoEMethod": lambda _: MXFP4,
    "ModelOptNvFp4FusedMoEMethod": _modelopt_nvfp4,
    "CompressedTensorsW4A16Nvfp4MoE": lambda _: COMPRESSED_NVFP4,
    "CompressedTensorsWNA16MoE": _compressed_integers,
    "CompressedTensorsWNA16TritonMoE": _compressed_integers,
    "GPTQMarlinMoEScheme": _gptq,
    "AWQMoEScheme": lambda s: awq(s.quant_config.group_size, s.quant_config.zero_point),
}


def format_of(layer: Any) -> Format:
    method = getattr(layer, "scheme", None) or layer.quant_method
    if (name := type(method).__name__) not in _FORMATS:
        raise Declined(f"it does not know the weights of {name}")
    return _FORMATS[name](method)


def mend_loaders(layer: Any) -> None:
    """SGLang has room for all of compressed-tensors' integer weights transposed, but does not
    transpose their zero points as it loads them."""
    for matrix in MATRICES:
        if (zeros := getattr(layer, f"{matrix}_weight_zero_point", None)) is not None:
            zeros.weight_loader = partial(_load_transposed, zeros.weight_loader)


def _load_transposed(load: Any, parameter: Tensor, stored: Tensor, *rest: Any, **named: Any) -> Any:
    return load(parameter, stored.mT.contiguous(), *rest, **named)
