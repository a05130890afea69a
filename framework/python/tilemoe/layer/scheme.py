"""What a checkpoint says of its quantisation, and its tensors' names and shapes cannot."""

from collections.abc import Iterator
from typing import Any

from tilemoe._files import brief, suggest
from tilemoe.layer.families import ModelConfig
from tilemoe.layer.sources import Folder
from tilemoe.layer.weights import SCALE_BLOCK

_METHODS = (
    *("awq", "compressed-tensors", "fbgemm_fp8", "fp8", "gptq", "modelopt"),
    *("mxfp4", "mxfp8", "quark", "w4afp8", "w8a8_int8"),
)
_GPTQ_FORMATS = ("gptq", "gptq_v2")
# For each method, the keys that are known only with some values.
_FIXED: dict[str, dict[str, tuple[Any, ...]]] = {
    "awq": {"version": ("gemm", "GEMM"), "format": ("gemm",), "bits": (4,), "w_bit": (4,)},
    "gptq": {
        "checkpoint_format": _GPTQ_FORMATS,
        "format": _GPTQ_FORMATS,
        "is_marlin_format": (False,),
        "bits": (4, 8),
    },
    "compressed-tensors": {
        "format": (
            *("dense", "mixed-precision", "float-quantized", "int-quantized", "naive-quantized"),
            *("pack-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized", "mxfp8-quantized"),
        )
    },
}


class Scheme:
    """`method` is None if nothing is quantised."""

    def __init__(self, model: ModelConfig, source: Folder) -> None:
        self._model, self.block = model, model.scale_block()
        settings = model.quantization()
        self.settings = settings or {}
        self.method: str | None = self.settings.get("quant_method")
        # ModelOpt's older exports keep their settings in a file of their own.
        if self.method is None and source.has("hf_quant_config.json"):
            self.method = "modelopt"
        if settings is not None and self.method not in _METHODS:
            hint = suggest(str(self.method), _METHODS)
            cause = f"quant_method is {brief(self.method)}, which tilemoe cannot load; {hint}"
            raise model.error(cause)
        for name, allowed in _FIXED.get(self.method or "", {}).items():
            if (value := self.settings.get(name)) is not None and value not in allowed:
                only = " or ".join(map(repr, allowed))
                raise model.error(f"{name} is {brief(value)}, but {self.method} loads with {only}")
        if any(place in ("input", "output") for place in self._values("location")):
            raise model.error("transform_config rotates activations, which tilemoe cannot do")

        sizes = [*self._values("group_size"), *self._values("q_group_size")]
        self.group_sizes = sorted({size for size in sizes if type(size) is int and size > 0})
        self.has_fp4_experts = "fp4" in (
            model.anywhere("expert_dtype"),
            *self._values("expert_dtype"),
        )
        self.is_gptq_v2 = "gptq_v2" in map(self.settings.get, ("checkpoint_format", "format"))
        self.is_reordered = "order" not in self._values("pack_method")
        groups = [group for group in self._values("weights") if isinstance(group, dict)]
        self.has_zero_points = bool(groups) and not any(g.get("symmetric", True) for g in groups)
        # Whether 8-bit weights are meant for 16-bit tokens.
        inputs = [*self._values("input_activations"), *self._values("input_tensors")]
        self.is_weight_only = bool(inputs) and not any(inputs)

    def _values(self, key: str) -> Iterator[Any]:
        """Those of a key at any depth. Which of them is a tensor's is left to its shape."""
        pending: list[Any] = [self.settings]
        while pending:
            if isinstance(item := pending.pop(), dict):
                yield from [item[key]] if key in item else ()
                pending += item.values()
            elif isinstance(item, list):
                pending += item

    def was_widened(self, width: int) -> bool:
        """Whether the first release loaded experts of that width, and held them in 16 bits."""
        if self.method != "fp8" or "weight_block_size" not in self.settings or self.has_fp4_experts:
            return False
        return self.block != (SCALE_BLOCK, SCALE_BLOCK) or width % SCALE_BLOCK != 0

    def are_words_signed(self) -> bool:
        """Quark's int4 and uint4 look alike."""
        kinds = [kind for kind in ("int4", "uint4") if kind in self._values("dtype")]
        if len(kinds) != 1:
            found = " and ".join(kinds) or "neither"
            raise self._model.error(
                f"of int4 and uint4 one must be the weights' dtype, not {found}"
            )
        return kinds == ["int4"]
