"""A projection as each maker stores it, and the weights that it stands for.

compressed-tensors and transformers make their own goldens. The others are heavy to install, so
their tensors are built from integers here, and test_layouts.py pins their bytes.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


class Maker(NamedTuple):
    held_as: str
    settings: dict  # Its quantization_config.
    store: Callable  # From a number of rows and of columns, to tensors by suffix and the weights.


def words(values, bits=4, order=None):
    """int32, of the values along the last dimension, from the lowest bits on."""
    groups = values.long().unflatten(-1, (-1, 32 // bits)) % 2**bits
    groups = groups if order is None else groups[..., order]
    return (groups << torch.arange(0, 32, bits)).sum(-1).int()


def pairs(codes):
    return (codes[..., ::2] % 16 + 16 * (codes[..., 1::2] % 16)).to(torch.uint8)


def uneven(*shape):
    """Scales so unlike that a misplaced one shows."""
    return (1 + torch.rand(shape)) * 2.0 ** torch.randint(-8, -5, shape)


def wide(scales, columns):
    return scales.float().repeat_interleave(columns // scales.shape[1], 1)


def compressed(held_as, kind, **weights):
    def store(rows, columns):
        pytest.importorskip("compressed_tensors")
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, utils

        arguments = QuantizationArgs(**weights)
        scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
        groups = columns // (arguments.group_size or columns)
        w = 4 * (torch.randn(rows, columns) + 0.5) * wide(uneven(rows, groups), columns)
        w = (w * (1 - 2 * torch.randint(2, (rows, 1)))).bfloat16()
        state, whole = {"weight": w}, None
        if arguments.strategy == "tensor_group":
            whole = state["weight_global_scale"] = utils.generate_gparam(w.min(), w.max())
        bounds = w.view(rows, groups, -1).aminmax(dim=2)
        scales = utils.calculate_qparams(*bounds, arguments, global_scale=whole)
        state["weight_scale"], state["weight_zero_point"] = scales
        compressor = BaseCompressor.get_value_from_registry(kind)
        stored = compressor.compress(state, scheme)
        return stored, compressor.decompress(stored, scheme)["weight"].float()

    group = {"weights": weights | {"scale_dtype": None}, "input_activations": None}
    settings = {"quant_method": "compressed-tensors", "format": kind, "config_groups": {"a": group}}
    return Maker(held_as, settings, store)


def integers(rows, columns, size, symmetric, bits=4):
    """Unsigned codes, scales, zero points and weights."""
    codes, groups = torch.randint(2**bits, (rows, columns)), columns // (size or columns)
    scales, zeros = (
        (uneven(rows, groups) / 2 ** (bits - 4)).half(),
        torch.randint(2**bits, (rows, groups)),
    )
    zeros = torch.full_like(zeros, 2 ** (bits - 1)) if symmetric else zeros
    return codes, scales, zeros, (codes - wide(zeros, columns)) * wide(scales, columns)


def gptq(held_as, size, sym, bits=4, version="gptq"):
    def store(rows, columns):
        codes, scales, zeros, exact = integers(rows, columns, size, sym, bits)
        ones = words(torch.ones_like(zeros.T), bits) if version == "gptq" else 0
        stored = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T, bits) - ones}
        order = torch.arange(columns).int() // (size or columns)
        return stored | {"scales": scales.T, "g_idx": order, "bias": torch.zeros(rows)}, exact

    settings = {"bits": bits, "group_size": size or -1, "sym": sym, "checkpoint_format": version}
    return Maker(held_as, {"quant_method": "gptq", "desc_act": False} | settings, store)


def awq(rows, columns):
    codes, scales, zeros, exact = integers(rows, columns, 64, False)
    qweight, qzeros = (words(values.T, order=AWQ_ORDER) for values in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, exact


def quark(held_as, dtype, size, method="reorder"):
    def store(rows, columns):
        codes, scales, zeros, exact = integers(rows, columns, size, dtype == "int4")
        if dtype == "int4":
            codes, zeros = codes - 8, zeros - 8
        if size:
            codes, scales, zeros = codes.T, scales.T, zeros.T
        else:
            scales, zeros = scales[:, 0], zeros[:, 0]
        pack = functools.partial(words, order=AWQ_ORDER if method == "reorder" else None)
        stored = {"weight": pack(codes), "weight_scale": scales, "weight_zero_point": pack(zeros)}
        return stored, exact

    weight = {"dtype": dtype, "group_size": size or None}
    settings = {"global_quant_config": {"weight": weight}, "export": {"pack_method": method}}
    return Maker(held_as, {"quant_method": "quark"} | settings, store)


def w4afp8(rows, columns):
    codes, scales, _, exact = integers(rows, columns, 128, True)
    weight = pairs(codes - 8).view(torch.int8)
    return {
        "weight": weight,
        "weight_scale_inv": scales.float(),
        "input_scale": torch.ones(1),
    }, exact


def mxfp4(rows, columns):
    """Bytes, exponents, and what transformers takes them for."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
    scales = torch.randint(120, 124, (rows, columns // 32), dtype=torch.uint8)
    exact = convert_moe_packed_tensors(codes.view(1, rows, -1, 16), scales[None])
    return codes, scales, exact[0].T.float()


def deepseek_v4(rows, columns):
    codes, scales, exact = mxfp4(rows, columns)
    return {"weight": codes.view(torch.int8), "scale": scales.view(torch.float8_e8m0fnu)}, exact


def quark_mxfp4(rows, columns):
    codes, scales, exact = mxfp4(rows, columns)
    return {"weight": codes, "weight_scale": scales}, exact


def modelopt(rows, columns):
    codes, whole = torch.randint(16, (rows, columns)), uneven() / 32
    scales = (uneven(rows, columns // 16) * 2**12).to(FP8)
    stored = {"weight": pairs(codes), "weight_scale": scales, "weight_scale_2": whole}
    return stored | {"input_scale": torch.ones(())}, E2M1[codes] * wide(scales, columns) * whole


def mxfp8(rows, columns):
    codes = (16 * torch.randn(rows, columns)).to(FP8)
    scales = torch.randint(117, 121, (rows, columns // 32), dtype=torch.uint8)
    exact = codes.float() * wide(2.0 ** (scales - 127.0), columns)
    return {"weight": codes, "weight_scale_inv": scales}, exact


_INT4, _MX = {"num_bits": 4, "type": "int"}, {"type": "float", "group_size": 32}
_MX |= {"strategy": "group", "scale_dtype": torch.uint8}
_NV = {"type": "float", "group_size": 16, "strategy": "tensor_group", "scale_dtype": FP8}
_ROWS = {"strategy": "channel"}
MAKERS = {
    "tensors-int4": compressed("int4 in groups of 32", "pack-quantized", **_INT4, group_size=32),
    "tensors-uint4": compressed(
        "uint4 in groups of 128", "pack-quantized", **_INT4, group_size=128, symmetric=False
    ),
    "tensors-int4-rows": compressed("int4 by channel", "pack-quantized", **_INT4, **_ROWS),
    "tensors-int8": compressed("int8 in groups of 64", "pack-quantized", num_bits=8, group_size=64),
    "tensors-fp8-rows": compressed(
        "fp8 by channel", "float-quantized", num_bits=8, type="float", **_ROWS
    ),
    "tensors-mxfp4": compressed("mxfp4", "mxfp4-pack-quantized", num_bits=4, **_MX),
    "tensors-nvfp4": compressed("nvfp4", "nvfp4-pack-quantized", num_bits=4, **_NV),
    "tensors-mxfp8": compressed("mxfp8", "mxfp8-quantized", num_bits=8, **_MX),
    "gptq": gptq("int4 in groups of 128", 128, True),
    "gptq-zeros": gptq("uint4 in groups of 32", 32, False),
    "gptq-v2-rows": gptq("uint4 by channel", 0, False, version="gptq_v2"),
    "gptq-int8": gptq("int8 in groups of 128", 128, True, bits=8),
    "awq": Maker(
        "uint4 in groups of 64", {"quant_method": "awq", "version": "gemm", "group_size": 64}, awq
    ),
    "quark-int4": quark("int4 in groups of 32", "int4", 32),
    "quark-uint4-rows": quark("uint4 by channel", "uint4", 0, "order"),
    "quark-mxfp4": Maker("mxfp4", {"quant_method": "quark"}, quark_mxfp4),
    "w4afp8": Maker("int4 in groups of 128", {"quant_method": "w4afp8"}, w4afp8),
    "deepseek-v4": Maker(
        "mxfp4", {"quant_method": "fp8", "weight_block_size": [128, 128]}, deepseek_v4
    ),
    "modelopt": Maker("nvfp4", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, modelopt),
    "mxfp8": Maker("mxfp8", {"quant_method": "mxfp8"}, mxfp8),
}
