"""Runs each peer's module and the glue on the CPU, with PyTorch in place of the peer's GEMMs.

The stand-ins insist on the layouts that the real libraries do, and leave NaN wherever those write
nothing of use. Triton reads TRITON_INTERPRET when it is imported, so this is a program of its own.
"""

import importlib
import json
import sys
from types import SimpleNamespace

import torch
from tilemoe.benchmarks.experts_case import TRAIN, Case, Experts, Model
from tilemoe.benchmarks.peers import glue, pytorch
from torch.nn.functional import silu
from triton.runtime import interpreter

from tilemoe import routing

CPU = torch.device("cpu")
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
CODES = {
    "uint4": torch.arange(16.0) - 8,
    "uint8": torch.arange(256.0) - 128,
    "float4e2m1": torch.cat([E2M1, -E2M1]),
    "float8e4m3": torch.arange(256).byte().view(torch.float8_e4m3fn).float(),
}


def convert_float(data, source, target, rounding):
    """The interpreter's own truncates to bfloat16, and drops the carry when it rounds to fp8."""
    dtypes = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}
    values = torch.frombuffer(bytearray(data.tobytes()), dtype=dtypes[source.name])
    bits = getattr(torch, f"uint{target.primitive_bitwidth}")
    return values.to(dtypes[target.name]).view(bits).view(data.shape).numpy()


def patch_tensor(tensor, scope, own=interpreter._patch_lang_tensor):
    """Triton 3.6 takes int() of an array of one element, which NumPy refuses since 2.4."""
    own(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


interpreter._convert_float = convert_float
interpreter._patch_lang_tensor = patch_tensor


def real(values, scales=None):
    if scales is None:
        return values.float()
    scales = scales.repeat_interleave(values.shape[-2] // scales.shape[-2], -2)
    return values.float() * scales.repeat_interleave(128, -1)


def multiply(a, b, out, starts, ends):
    out.fill_(torch.nan)
    for expert, (start, end) in enumerate(zip(starts, ends, strict=True)):
        assert start <= end <= len(a)
        out[start:end] = a[start:end] @ b[expert].T
    return out


class DeepGemm:
    def set_pdl(self, on):
        assert on

    def set_mk_alignment_for_contiguous_layout(self, alignment):
        self.alignment = alignment

    def m_grouped_bf16_gemm_nt_contiguous(
        self, a, b, out, layout, *, use_psum_layout, expected_m_for_psum_layout
    ):
        assert layout.dtype == torch.int32
        assert layout.is_contiguous()
        assert len(layout) == len(b if use_psum_layout else a)
        if use_psum_layout:
            ends = layout.tolist()
            starts = [0, *(end + -end % self.alignment for end in ends[:-1])]
        else:
            assert expected_m_for_psum_layout is None
            counts = torch.bincount(layout + 1, minlength=len(b) + 1)[1:]
            padded = counts + -counts % self.alignment
            starts = padded.cumsum(0) - padded
            ends, wanted = starts + counts, torch.full_like(layout, -1)
            for expert in range(len(b)):
                wanted[starts[expert] : ends[expert]] = expert
            assert torch.equal(layout, wanted)
        multiply(a.float(), b.float(), out, starts, ends)

    def m_grouped_fp8_gemm_nt_contiguous(self, a, b, out, layout, **options):
        assert a[1].stride() == (1, len(out) + -len(out) % 4)
        self.m_grouped_bf16_gemm_nt_contiguous(real(*a), real(*b), out, layout, **options)


class HummingLayer:
    locks = None

    def __init__(self, shape_n, shape_k, num_experts, weight_config, **_):
        self.num_experts, self.humming_config = num_experts, shape_n
        self.config = weight_config

    def load_state_dict(self, tensors, assign):
        codes, scales = tensors["weight"].view(torch.uint8), tensors["weight_scale"]
        if "group_size_n" in self.config:
            self.b = real(codes.view(torch.float8_e4m3fn), scales)
            return
        assert self.config["scale_dtype"] in str(scales.dtype).replace("_", "")
        if self.config["dtype"] in ("uint4", "float4e2m1"):
            codes = torch.stack([codes % 16, codes // 16], -1).flatten(2)
        values = CODES[self.config["dtype"]][codes.long()]
        self.b = values * scales.float().repeat_interleave(
            self.config["group_size"] or codes.shape[2], 2
        )
        if self.config.get("scale_2_type") == "tensor":
            self.b *= tensors["weight_scale_2"][:, None, None]

    def transform(self):
        pass

    def __call__(self, a, input_scale, compute_config, tuning_config, valid_shape_m, **layout):
        assert (input_scale is None) == (a.dtype == torch.bfloat16)
        assert input_scale is None or input_scale.is_contiguous()
        m_major = compute_config.get("use_m_major_input_scale")
        assert not m_major or input_scale.shape[1] % 4 == 0
        a = real(a, input_scale.T if m_major else input_scale)
        out = torch.full((len(a) * layout.get("top_k", 1), self.b.shape[1]), torch.nan).bfloat16()
        if compute_config["gemm_type"] == "grouped_contiguous":
            return multiply(
                a, self.b, out, layout["expert_layout"][:-1], layout["expert_layout"][1:]
            )
        blocks = layout["sorted_ids"][: layout["num_tokens_padded"]]
        for block, routes in enumerate(blocks.view(-1, tuning_config["block_shape"][0])):
            routes = routes[routes != len(out)]
            products = a[routes // layout["top_k"]] @ self.b[layout["expert_ids"][block]].T
            out[routes] = products.bfloat16()
        return out


def get_heuristics_config(rows, routes, **_):
    return {"block_shape": (24 if rows == 256 else 8, 128, 128)}


def gemm(a, b, out, cu_seqlens_m):
    return multiply(a.float(), b.mT.float(), out, cu_seqlens_m[:-1], cu_seqlens_m[1:])


def gemm_gated(x, b, activation, cu_seqlens_m, A_idx, postact_out, store_preact):
    rows = x[A_idx[: cu_seqlens_m[-1]]]
    z = gemm(rows, b, torch.empty(len(A_idx), b.shape[2]), cu_seqlens_m)
    postact_out.copy_(silu(z[:, 0::2]) * z[:, 1::2])


def sonic_sort(ids, experts, counts, offsets, tokens, routes, places):
    offsets.copy_(torch.searchsorted(ids.flatten().sort().values, torch.arange(experts + 1)))
    routes.copy_(ids.flatten().argsort())
    tokens.copy_(routes // ids.shape[1])
    places.copy_(routes.argsort())


def sonic_sum(rows, weights, y, places, offsets, tokens, topk, hidden, varies):
    y.copy_((rows[places] * weights[:, None]).view(tokens, topk, hidden).sum(1))


def by_sonics_experts(rows, weights, offsets):
    assert weights.stride(1) == 1
    runs = rows.float().split(offsets.diff().tolist())
    return torch.cat([run @ weights[:, :, e].float().T for e, run in enumerate(runs)])


def sonic_up(x, w1, b1, offsets, routes, topk, tokens, order, places, starts, varies, kind, *flags):
    assert (b1, routes, starts, varies, kind) == (None, len(x) * topk, None, False, "swiglu")
    assert flags == (False, False)  # It trains, on interleaved gates.
    z = by_sonics_experts(x[tokens], w1, offsets)
    return silu(z[:, 0::2]) * z[:, 1::2], z


def sonic_down(h, z, w2, b2, weights, offsets, count, topk, tokens, order, places, *rest):
    assert (b2, *rest) == (None, None, False, "swiglu")
    rows = by_sonics_experts(h, w2, offsets)[places].view(count, topk, -1)
    return (rows * weights[:, :, None]).sum(1).bfloat16()


sys.modules |= {
    "sonicmoe": SimpleNamespace(
        functional=SimpleNamespace(
            _UpProjection=SimpleNamespace(apply=sonic_up),
            _DownProjection=SimpleNamespace(apply=sonic_down),
        )
    ),
    "sonicmoe.enums": SimpleNamespace(ActivationType=SimpleNamespace(SWIGLU="swiglu")),
    "deep_gemm": DeepGemm(),
    "humming.layer": SimpleNamespace(HummingLayer=HummingLayer),
    "humming.tune": SimpleNamespace(get_heuristics_config=get_heuristics_config),
    "quack.gemm_interface": SimpleNamespace(gemm=gemm, gemm_gated=gemm_gated),
    "sonicmoe.functional.triton_kernels": SimpleNamespace(
        TC_topk_router_metadata_triton=sonic_sort
    ),
    "sonicmoe.functional.reduction_over_k_gather": SimpleNamespace(
        token_gather_and_sum_varlen_K_triton=sonic_sum
    ),
}


def settings_of(peer, experts):
    if peer == "pytorch":
        return {
            "fused": lambda *given: pytorch.fused(
                experts.first.values, experts.second.values, *given
            )
        }
    return importlib.import_module(f"tilemoe.benchmarks.peers.{peer}").load(experts)


def verdicts():
    """Whether each setting is right, by the benchmark's own check."""
    peers = {"bf16": ["deep_gemm", "sonic", "pytorch"], "fp8": ["deep_gemm", "humming"]}
    peers |= {form: ["humming"] for form in ("mxfp4", "nvfp4", "int4/32", "int8a16", "mxfp8")}
    for form, names in peers.items():
        model = Model(5, 3, 384, 128) if len(names) > 1 else Model(5, 3, 320, 192)
        experts = Experts(model, form, CPU)
        for tokens in (1, 7) if len(names) > 1 else [3]:
            routes = routing.generate(tokens, 5, 3, skew=1, seed=0)
            routes.topk_ids[1::2, 1] = -1
            [inputs] = Case("", model, form, routes).inputs(CPU)
            expected = experts.expected(inputs)
            for peer in names:
                for setting, function in settings_of(peer, experts).items():
                    if setting != "its-glue" or tokens == 1:
                        yield (
                            f"{form} {peer} {setting} {tokens}",
                            expected.matches(function(*inputs)),
                        )
    case = Case("", Model(5, 3, 64, 32), TRAIN, routing.generate(20, 5, 3, skew=1, seed=0))
    experts, [inputs] = Experts(case.model, TRAIN, CPU), case.inputs(CPU)
    sonic = importlib.import_module("tilemoe.benchmarks.peers.sonic")
    for setting, step in sonic.load_training(experts).items():
        yield f"train sonic {setting}", experts.expected(inputs).matches(step(*inputs))


def check_a_sort_of_many_chunks(label, alignment):
    ids = routing.generate(3000, 40, 6, skew=2, seed=0).topk_ids
    ids[::5, 2] = -1
    order, routed = glue.sort(ids, 40, alignment, label), ids >= 0
    counts = torch.bincount(ids[routed], minlength=40)
    assert order.offsets.tolist() == [0, *(counts + -counts % alignment).cumsum(0).tolist()]
    assert torch.equal(order.ends - order.offsets[:-1], counts)
    rows, experts = order.places[routed], ids[routed]
    assert (order.places[~routed] == -1).all()
    assert len(rows.unique()) == len(rows)
    assert ((order.offsets[experts] <= rows) & (rows < order.ends[experts])).all()
    if label == "expert":
        wanted = torch.full((order.rows,), -1).index_put((rows,), experts.long())
    else:
        wanted = torch.full((order.offsets[-1],), ids.numel())
        wanted[rows] = routed.flatten().nonzero()[:, 0]
        assert torch.equal(order.block_experts[rows // alignment], experts)
    assert torch.equal(order.labels[: len(wanted)], wanted)


if __name__ == "__main__":
    torch.use_deterministic_algorithms(True)  # Fills every new tensor with NaN or the largest int.
    check_a_sort_of_many_chunks("expert", 128)
    check_a_sort_of_many_chunks("route", 24)
    print(json.dumps(dict(verdicts())))
