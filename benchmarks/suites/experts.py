"""fused_experts with SwiGLU, from top-k ids to the summed output."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, silu
from torch.profiler import ProfilerActivity

from tilemoe import devices, ops, routing
from tilemoe.definitions import DEFINITIONS
from tilemoe.errors import InvalidArgumentError
from tilemoe.timing import time_us

from ..bench import Bench, Row, verify

_BLOCK = 128
_ROTATION_BYTES = 400 << 20  # Between two uses of a weight, several times any L2 goes by.
_CHECKED_TOKENS = 64

Function = Callable[[Tensor, Tensor, Tensor], Tensor]  # Of x, ids and weights.


@dataclass(frozen=True)
class Model:
    experts: int
    topk: int
    hidden: int
    intermediate: int


MODELS = {
    "qwen3": Model(128, 8, 2048, 768),
    "mixtral": Model(8, 2, 4096, 14336),
    "deepseek": Model(32, 8, 7168, 2048),
}
FURTHER_MODELS = {
    "olmoe": Model(64, 8, 2048, 1024),
    # No constant of the kernels or of tiling was set by these two. Keep it so.
    "dbrx": Model(16, 4, 6144, 10752),
    "glm": Model(128, 8, 4096, 1408),
}


def _dtype(bench: Bench, form: str) -> torch.dtype:
    on_amd = devices.platform_of(bench.device) == "rocm"
    fp8 = torch.float8_e4m3fnuz if on_amd else torch.float8_e4m3fn
    return {"bf16": torch.bfloat16, "fp8": fp8, "int8": torch.int8}[form]


class _Matrices:
    """Random weights that keep a row's size. fp8 has block scales, and int8 one for each row."""

    def __init__(self, bench: Bench, dtype: torch.dtype, experts: int, rows: int, depth: int):
        self.values = torch.empty(experts, rows, depth, dtype=dtype, device=bench.device)
        self.scales: Tensor | None = None
        spread = depth**-0.5
        if dtype.itemsize == 1:
            shape = (rows, 1) if dtype == torch.int8 else (rows // _BLOCK, depth // _BLOCK)
            self.scales = (0.5 + torch.rand(experts, *shape, device=bench.device)) * spread / 32
            spread = 32
        for matrix in self.values:
            matrix.copy_((torch.randn(rows, depth, device=bench.device) * spread).clamp(-127, 127))

    def real(self, expert: int) -> Tensor:
        matrix = self.values[expert].float()
        if self.scales is None:
            return matrix
        scales = self.scales[expert]
        blocks = matrix.view(len(scales), -1, scales.shape[1], matrix.shape[1] // scales.shape[1])
        return (blocks * scales[:, None, :, None]).view_as(matrix)


class _Experts:
    def __init__(self, bench: Bench, model: Model, dtype: torch.dtype) -> None:
        self.first = _Matrices(bench, dtype, model.experts, 2 * model.intermediate, model.hidden)
        self.second = _Matrices(bench, dtype, model.experts, model.hidden, model.intermediate)
        self.w1, self.w2 = self.first.values, self.second.values

    def ours(self, x: Tensor, ids: Tensor, weights: Tensor, key: int = -1) -> Tensor:
        scales = self.first.scales, self.second.scales
        y: Tensor = ops.fused_experts(x, self.w1, self.w2, ids, weights, *scales, tiling_key=key)
        return y

    def exact(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        y = torch.zeros_like(x, dtype=torch.float64)
        for expert in ids[ids >= 0].unique().tolist():
            tokens, choices = torch.where(ids == expert)
            gate, up = (x[tokens].double() @ self.first.real(expert).double().T).chunk(2, 1)
            rows = (silu(gate) * up) @ self.second.real(expert).double().T
            y.index_add_(0, tokens, rows * weights[tokens, choices, None])
        return y

    def grouped(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        experts, order = ids.flatten().sort()
        every = torch.arange(len(self.w1), dtype=ids.dtype, device=x.device)
        ends = torch.searchsorted(experts, every, right=True, out_int32=True)
        gate, up = grouped_mm(x[order // ids.shape[1]], self.w1.mT, offs=ends).chunk(2, 1)
        rows = grouped_mm(silu(gate) * up, self.w2.mT, offs=ends)
        by_route = rows[order.argsort()].unflatten(0, ids.shape)
        return torch.sum(by_route * weights[:, :, None], 1).to(x.dtype)

    def liger(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        fused = importlib.import_module("liger_kernel.ops.fused_moe").LigerFusedMoEFunction
        y: Tensor = fused.apply(x, self.w1, self.w2, ids, weights)
        return y


def _dense_flops_per_us(bench: Bench, dtype: torch.dtype) -> float:
    """Of PyTorch's large dense product, or in 16 bits if the device has none in 8."""
    size = 8192 if bench.on_gpu else 128
    a, b = ((torch.randn(size, size, device=bench.device) * 32).to(dtype) for _ in range(2))
    one = torch.ones((), device=bench.device)
    product: Callable[[], object] = functools.partial(torch.mm, a, b.T)
    if dtype == torch.int8:
        product = functools.partial(torch._int_mm, a, b.T)
    elif dtype.itemsize == 1:
        product = functools.partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16)
    try:
        product()
    except RuntimeError:
        if dtype.itemsize > 1:
            raise
        return _dense_flops_per_us(bench, torch.bfloat16)
    return 2 * size**3 / time_us(product, bench.device)


def _kernels_us(work: Callable[[], object], device: torch.device, calls: int) -> float:
    """For a peer that waits on the host, and so cannot be in a graph: only its kernels count."""
    with torch.profiler.profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profile:
        for _ in range(3):
            work()
        torch.cuda.synchronize(device)
    kernels = (event for event in profile.events() or () if event.device_type.name == "CUDA")
    return float(sum(kernel.time_range.elapsed_us() for kernel in kernels) / (3 * calls))


def _row(bench: Bench, case: str, experts: _Experts, routes: routing.Routing, rate: float) -> Row:
    """The calls of a graph shift the ids, so that each reads other experts than the last."""
    count, _, hidden = experts.w1.shape
    ids, weights = routes.topk_ids.to(bench.device), routes.topk_weights.to(bench.device)
    expert_elements = experts.w1[0].numel() + experts.w2[0].numel()
    weight_bytes = len(ids[ids >= 0].unique()) * expert_elements * experts.w1.itemsize
    calls = min(max(-(-_ROTATION_BYTES // weight_bytes), 4), 16) if bench.on_gpu else 1
    inputs = [
        (
            torch.randn(len(ids), hidden, dtype=torch.bfloat16, device=bench.device),
            torch.where(ids >= 0, (ids + i * max(count // calls, 1)) % count, ids),
            weights,
        )
        for i in range(calls)
    ]
    checked = slice(None, None, max(len(ids) // _CHECKED_TOKENS, 1))
    expected = experts.exact(*(tensor[checked] for tensor in inputs[0]))
    tolerance = (0.01 if experts.w1.itemsize == 2 else 0.08) * expected.norm(dim=1)

    def time(function: Function, timer: Callable[..., float] = time_us) -> float:
        errors = (function(*inputs[0])[checked] - expected).norm(dim=1)
        verify(case, bool((errors <= tolerance).all()))
        return timer(lambda: [function(*given) for given in inputs], bench.device, calls)

    def time_grouped() -> float:
        torch.compiler.reset()  # Or the later shapes would exceed its limit and run eagerly.
        best = torch.compile(experts.grouped, dynamic=False) if bench.on_gpu else experts.grouped
        return time(best)

    def time_liger() -> float | None:
        installed = bench.on_gpu and importlib.util.find_spec("liger_kernel")
        return time(experts.liger, _kernels_us) if installed else None

    us, notes = time(experts.ours), {}
    available = devices.tiling_keys(bench.device, "fused_experts") if bench.every_key else []
    for key in (key for key in DEFINITIONS["fused_experts"].keys if key["key"] in available):
        try:
            notes[key["name"]] = round(time(functools.partial(experts.ours, key=key["key"])), 1)
        except InvalidArgumentError:  # It does not fit these arguments.
            continue
    peers = {"torch": time_grouped, "liger": time_liger} if experts.w1.itemsize == 2 else {}
    floor = max(bench.floor_us(weight_bytes), 2 * int((ids >= 0).sum()) * expert_elements / rate)
    return Row("experts", case, bench.device_name, us, floor, bench.time_peers(peers), notes)


def run(bench: Bench) -> Iterator[Row]:
    rate = functools.cache(functools.partial(_dense_flops_per_us, bench))

    def rows(
        name: str, model: Model, form: str, loads: dict[str, routing.Routing]
    ) -> Iterator[Row]:
        cases = {
            c: load for label, load in loads.items() if bench.wants(c := f"{name}-{form}-{label}")
        }
        if cases:
            torch.manual_seed(0)
            experts = _Experts(bench, model, dtype := _dtype(bench, form))
            yield from (_row(bench, c, experts, load, rate(dtype)) for c, load in cases.items())

    for name, model in (MODELS | FURTHER_MODELS).items():
        sizes = [1, 16, 128, 1024, 8192] if name in MODELS else [16, 1024, 8192]
        if not bench.on_gpu:  # The twin shows that the suite works, on a small model.
            model, sizes = Model(min(model.experts, 8), 2, 256, 128), sizes[:-2]
        loads = {
            str(t): routing.generate(t, model.experts, model.topk, skew=0, seed=t) for t in sizes
        }
        for form in ("bf16", "fp8", "int8") if name == "qwen3" else ("bf16", "fp8"):
            yield from rows(name, model, form, loads)

    if bench.routing:
        routes = routing.load(bench.routing, layer=bench.layer)
        shape = (2048, 1408) if bench.on_gpu else (128, 128)
        model = Model(routes.num_experts, routes.topk_ids.shape[1], *shape)
        for form in ("bf16", "fp8"):
            yield from rows("recorded", model, form, {str(len(routes.topk_ids)): routes})
