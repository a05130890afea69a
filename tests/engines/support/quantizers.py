"""Experts as their makers store them. A quantiser gives the tensors, and what they stand for."""

from functools import partial

import torch

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def _fp8(matrix, rows, columns):
    blocks = matrix.unflatten(0, (-1, rows)).unflatten(2, (-1, columns))
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    scale = scale * (1 + 3 * torch.rand(scale.shape))  # So that no scale can stand for another.
    values = (blocks / scale).to(torch.float8_e4m3fn)
    return values.view(matrix.shape), scale[:, 0, :, 0], (values.float() * scale).view(matrix.shape)


def fp8_by_block(name, matrix):
    values, scale, restored = _fp8(matrix, 128, 128)
    return {name: values, f"{name}_scale_inv": scale}, restored


def fp8_by_row(name, matrix):
    values, scale, restored = _fp8(matrix, 1, matrix.shape[1])
    return {name: values, f"{name}_scale": scale}, restored


def fp8_by_tensor(name, matrix):
    values, scale, restored = _fp8(matrix, *matrix.shape)
    return {name: values, f"{name}_scale": scale.view(())}, restored


def _nibbles(codes):
    codes = codes.flatten(-2).to(torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4


def _e2m1(groups, scale):
    index = ((groups / scale).abs()[..., None] - _E2M1).abs().argmin(-1)
    return _nibbles(index + 8 * (groups < 0)), (_E2M1[index] * groups.sign() * scale).flatten(-2)


def mxfp4(name, stack):
    """GPT-OSS, whose 16-bit experts are transposed."""
    groups = stack.mT.unflatten(-1, (-1, 32))
    exponent = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    codes, restored = _e2m1(groups, exponent.exp2())
    scales = (exponent[..., 0] + 127).to(torch.uint8)
    return {f"{name}_blocks": codes.unflatten(-1, (-1, 16)), f"{name}_scales": scales}, restored.mT


def _nvfp4(matrix):
    groups = matrix.unflatten(-1, (-1, 16))
    whole = matrix.abs().max() / 6 / 448 * (1 + torch.rand(()))
    scales = (groups.abs().amax(-1, keepdim=True) / 6 / whole).to(torch.float8_e4m3fn)
    codes, restored = _e2m1(groups, scales.float() * whole)
    return codes, scales[..., 0], whole, restored


def nvfp4_modelopt(name, matrix):
    codes, scales, whole, restored = _nvfp4(matrix)
    inputs = {name.replace(".weight", ".input_scale"): torch.ones(())}
    return {name: codes, f"{name}_scale": scales, f"{name}_scale_2": whole} | inputs, restored


def nvfp4_compressed(name, matrix):
    codes, scales, whole, restored = _nvfp4(matrix)
    parts = {"packed": codes, "scale": scales, "global_scale": 1 / whole[None]}
    return {f"{name}_{part}": tensor for part, tensor in parts.items()}, restored


def _integers(matrix, symmetric):
    """Codes and zero points from 0 to 15, in groups of 32."""
    groups = matrix.unflatten(-1, (-1, 32))
    scales = (groups.abs().amax(-1, keepdim=True) / 6).bfloat16()
    zeros = torch.full(scales.shape, 8) if symmetric else torch.randint(6, 10, scales.shape)
    codes = (groups / scales).round() + zeros
    restored = ((codes - zeros) * scales).flatten(-2)
    return codes.flatten(-2), scales[..., 0], zeros[..., 0], restored


def _words(values, order=range(8)):
    """Eight of the last dimension in each."""
    return _nibbles(values.unflatten(-1, (-1, 8))[..., list(order)]).contiguous().view(torch.int32)


def compressed_integers(name, matrix, symmetric):
    codes, scales, zeros, restored = _integers(matrix, symmetric)
    parts = {"packed": _words(codes), "scale": scales, "shape": torch.tensor(matrix.shape)}
    parts |= {} if symmetric else {"zero_point": _words(zeros.T).T}
    return {f"{name}_{part}": tensor for part, tensor in parts.items()}, restored


def gptq(name, matrix):
    codes, scales, zeros, restored = _integers(matrix, symmetric=True)
    parts = {"qweight": _words(codes).T, "scales": scales.T, "qzeros": _words(zeros.T - 1)}
    return {name.replace("weight", part): tensor for part, tensor in parts.items()}, restored


def awq(name, matrix):
    codes, scales, zeros, restored = _integers(matrix, symmetric=False)
    order = 0, 2, 4, 6, 1, 3, 5, 7
    parts = {
        "qweight": _words(codes.T, order),
        "scales": scales.T,
        "qzeros": _words(zeros.T, order),
    }
    return {name.replace("weight", part): tensor for part, tensor in parts.items()}, restored


def _declared_fp8(**settings):
    common = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    return lambda dense: common | settings | {"ignored_layers": dense}


def _declared_compressed(layout, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    common = {"quant_method": "compressed-tensors", "format": layout}
    return lambda dense: common | {"config_groups": {"group_0": group}, "ignore": dense}


_FLOAT8, _BITS4 = {"type": "float", "num_bits": 8}, {"num_bits": 4, "symmetric": True}
_INT4 = _BITS4 | {"type": "int", "strategy": "group", "group_size": 32}
_GROUPS = {"bits": 4, "group_size": 32}

# Each with the quantization_config of a model whose other modules, `dense`, have 16 bits.
SCHEMES = {
    "fp8_by_block": (fp8_by_block, _declared_fp8(weight_block_size=[128, 128])),
    "fp8_by_tensor": (fp8_by_tensor, _declared_fp8()),
    "fp8_by_row": (
        fp8_by_row,
        _declared_compressed(
            "float-quantized",
            _FLOAT8 | {"strategy": "channel"},
            _FLOAT8 | {"strategy": "token", "dynamic": True},
        ),
    ),
    "mxfp4": (mxfp4, lambda dense: {"quant_method": "mxfp4", "modules_to_not_convert": dense}),
    "nvfp4_modelopt": (
        nvfp4_modelopt,
        lambda dense: {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": dense},
    ),
    "nvfp4_compressed": (
        nvfp4_compressed,
        _declared_compressed(
            "nvfp4-pack-quantized",
            _BITS4 | {"type": "float", "strategy": "tensor_group", "group_size": 16},
        ),
    ),
    "int4": (
        partial(compressed_integers, symmetric=True),
        _declared_compressed("pack-quantized", _INT4),
    ),
    "uint4": (
        partial(compressed_integers, symmetric=False),
        _declared_compressed("pack-quantized", _INT4 | {"symmetric": False}),
    ),
    "gptq": (gptq, lambda _: _GROUPS | {"quant_method": "gptq", "sym": True, "desc_act": False}),
    "awq": (
        awq,
        lambda dense: (
            _GROUPS | {"quant_method": "awq", "zero_point": True, "modules_to_not_convert": dense}
        ),
    ),
}
