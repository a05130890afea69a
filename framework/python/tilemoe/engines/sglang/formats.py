"""The weight formats of SGLang's quantisation methods, or of their schemes."""

from collections.abc import Callable
from typing import Any

from tilemoe.engines.report import Declined, decline_if
from tilemoe.engines.weights import (
    COMPRESSED_NVFP4,
    MODELOPT_NVFP4,
    MXFP4,
    Format,
    Fp8,
    compressed_integers,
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
    # SGLang's loader transposes all but the zero points, and then fails unless they are square.
    decline_if({"its integers have zero points": not scheme.sym})
    reordered = scheme.actorder not in (None, "static")
    sizes = scheme.num_bits, scheme.group_size
    return compressed_integers(*sizes, scheme.sym, reordered, transposed=True)


_FORMATS: dict[str, Callable[[Any], Format]] = {
    "UnquantizedFusedMoEMethod": lambda _: Format(),
    "Fp8MoEMethod": _fp8,
    "CompressedTensorsW8A8Fp8MoE": lambda _: Fp8(),
    "Mxfp4MoEMethod": lambda _: MXFP4,
    "ModelOptNvFp4FusedMoEMethod": _modelopt_nvfp4,
    "CompressedTensorsW4A16Nvfp4MoE": lambda _: COMPRESSED_NVFP4,
    "CompressedTensorsWNA16MoE": _compressed_integers,
    "CompressedTensorsWNA16TritonMoE": _compressed_integers,
}


def format_of(layer: Any) -> Format:
    method = getattr(layer, "scheme", None) or layer.quant_method
    if (name := type(method).__name__) not in _FORMATS:
        raise Declined(f"it does not know the weights of {name}")
    return _FORMATS[name](method)
