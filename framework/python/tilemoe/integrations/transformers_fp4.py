"""A quantizer that packs DeepSeek V4's fp4 experts for tilemoe, once they are loaded. This imports
transformers, so it is imported only for them.
"""

from typing import Any

import torch
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from tilemoe.integrations.transformers_experts import matrices_of, packed_fp4
from tilemoe.quantization import Packing, Quantized

_MXFP4 = Packing("mxfp4")


def _is_whole(weight: torch.Tensor) -> bool:
    """Neither offloaded nor sharded."""
    return not weight.is_meta and not hasattr(weight, "placements")


class Fp4Quantizer(FineGrainedFP8HfQuantizer):
    @classmethod
    def in_place_of(cls, usual: Any, config: Any) -> Any:
        """`usual` stays unless it keeps experts in fp4. Older configs say that at their top."""
        settings = usual.quantization_config
        kinds = (getattr(each, "expert_dtype", None) for each in (settings, config))
        is_fp4 = "fp4" in kinds and usual.pre_quantized and not settings.dequantize
        return cls(settings) if is_fp4 else usual

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        for module in filter(lambda each: hasattr(each, "is_concatenated"), model.modules()):
            if module.down_proj.dtype == torch.int8 and _is_whole(module.down_proj):
                for name in matrices_of(module):
                    packed = torch.nn.Parameter(packed_fp4(module, name), requires_grad=False)
                    setattr(module, name, packed)
                    delattr(module, f"{name}_scale_inv")
                module.weight_format = _MXFP4.weight_format
        return super()._process_model_after_weight_loading(model, **options)

    def get_state_dict_and_metadata(self, model: Any) -> Any:
        """What is saved has the original layout. It is gathered on the CPU."""
        state = model.state_dict()
        as_bytes = getattr(self.quantization_config, "scale_fmt", None) == "ue8m0"
        for prefix, module in model.named_modules():
            for name in matrices_of(module) if hasattr(module, "weight_format") else ():
                codes, scales = Quantized.unpacked(state[f"{prefix}.{name}"], _MXFP4)[1:3]
                scales = scales.cpu().view(torch.float8_e8m0fnu)
                state[f"{prefix}.{name}"] = codes.cpu().view(torch.int8)
                state[f"{prefix}.{name}_scale_inv"] = scales if as_bytes else scales.float()
        return state, {}
