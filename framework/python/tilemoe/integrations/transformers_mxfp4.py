"""A quantizer that keeps GPT-OSS's experts in MXFP4 for tilemoe. transformers' own would hand them
to other kernels, or widen them. This imports transformers, so it is imported only for them.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.quantizers.auto import AutoHfQuantizer
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from tilemoe.quantization import Packing, Quantized, empty_stack, layouts

_MXFP4 = Packing("mxfp4")
_MATRICES = ("gate_up_proj", "down_proj")


def _only(tensors: Tensor | list[Tensor]) -> Tensor:
    return tensors[0] if isinstance(tensors, list) else tensors


class _Pack(ConversionOps):
    def __init__(self, matrix: str) -> None:
        self.matrix = matrix

    def convert(self, input_dict: Any, full_layer_name: str = "", **_: Any) -> dict[str, Any]:  # type: ignore[override]
        stored = (_only(input_dict[f"{self.matrix}_{part}"]) for part in ("blocks", "scales"))
        return {full_layer_name: layouts.mxfp4(*stored).packed()}

    @property
    def reverse_op(self) -> ConversionOps:
        return _Unpack(self.matrix)


class _Unpack(_Pack):
    def convert(self, input_dict: Any, full_layer_name: str = "", **_: Any) -> dict[str, Any]:  # type: ignore[override]
        [packed] = map(_only, input_dict.values())
        codes, scales = Quantized.unpacked(packed, _MXFP4)[1:3]
        blocks = codes.unflatten(-1, (scales.shape[-1], -1))
        return {f"{self.matrix}_blocks": blocks, f"{self.matrix}_scales": scales}

    @property
    def reverse_op(self) -> ConversionOps:
        return _Pack(self.matrix)


class _Quantizer(HfQuantizer):
    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        exempt = self.quantization_config.modules_to_not_convert  # type: ignore[attr-defined]
        for name, module in model.named_modules():
            if type(module).__name__ == "GptOssExperts" and should_convert_module(name, exempt):
                for matrix in _MATRICES:
                    count, columns, rows = getattr(module, matrix).shape
                    room = empty_stack(count, rows, columns, _MXFP4, torch.device("meta"))
                    setattr(module, matrix, torch.nn.Parameter(room, requires_grad=False))
                module.weight_format, module.is_transposed = _MXFP4.weight_format, False

    def get_weight_conversions(self) -> list[WeightConverter]:
        # Saving must not take a bias for its matrix. transformers 5.17 needs a $ for that, and
        # later ones, which match whole names, would keep it as part of the name.
        end = "$" if "$" not in WeightConverter("a", "b$", [_Pack("")]).target_patterns[0] else ""
        return [
            WeightConverter([f"{name}_blocks", f"{name}_scales"], name + end, [_Pack(name)])
            for name in _MATRICES
        ]

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True  # Gradients pass through the frozen experts, as adapters elsewhere need.


def quantizer_for(config: Any, given: Any) -> HfQuantizer | None:
    """None if the caller's `given` settings ask for widened weights."""
    settings: Any = AutoHfQuantizer.merge_quantization_configs(config.quantization_config, given)
    if settings.dequantize:
        return None
    config.quantization_config = settings
    return _Quantizer(settings, pre_quantized=True)
