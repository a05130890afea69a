"""What a call costs the host. The clock covers enqueuing alone, on tensors of a decode step's size.

`launch-` cases launch a planned executor from C. Their floor is the driver's own launch of a kernel
that takes and does nothing. `eager-` cases call from Python. Their floor is a stable-ABI op with
the same schema that only allocates the outputs. Their peers are such an op with one argument, and
one of PyTorch's own.
"""

import ctypes
import statistics
import time
from collections.abc import Callable, Iterator
from ctypes import byref, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

import torch

from tilemoe import _native, devices, ops, routing
from tilemoe.definitions import DEFINITIONS
from tilemoe.errors import Error
from tilemoe.group import Group, LocalGroup

from ..bench import Bench, Row, verify

TOKENS, HIDDEN, EXPERTS, TOPK = 16, 512, 64, 8
_PROBE = str(_native.LIBRARY_DIR / "libtilemoe_host_probe.so")
_EMPTY_KERNEL = b".version 7.0\n.target sm_80\n.address_size 64\n.entry empty() { ret; }"

Repeat = Callable[[int], object]  # Makes that many calls.


@dataclass(frozen=True)
class Case:
    op: str
    arguments: tuple[Any, ...]  # Every input and attribute.
    is_right: Callable[[Any], bool]


def _cases(group: Group) -> list[Case]:
    """One rank, which holds every expert, so each token comes back as it went."""
    ids = routing.generate(TOKENS, EXPERTS, TOPK, skew=0, seed=0).topk_ids.to(group.device)
    x = torch.randn(TOKENS, HIDDEN, device=group.device).bfloat16()
    weights = torch.rand(TOKENS, TOPK, device=group.device)
    counts = ids.flatten().bincount(minlength=EXPERTS).int()
    handle = group.dispatch(x, ids).handle
    return [
        Case(
            "dispatch_layout",
            (ids, EXPERTS, 1),
            lambda out: torch.equal(out.tokens_per_expert, counts),
        ),
        Case(
            "notify_dispatch",
            (counts.new_empty(3 * EXPERTS), counts, None, group, TOKENS, "all"),
            lambda out: torch.equal(out.recv_data[::3], counts),
        ),
        Case(
            "dispatch",
            (x, ids, weights, None, None, None, group, EXPERTS, TOKENS, 0, "all"),
            lambda out: torch.equal(out.recv_x, x),
        ),
        Case("combine", (x, *handle, None, group, 0, "all"), lambda y: torch.equal(y, x)),
    ]


def _compare(bench: Bench, case: str, ours: Repeat, floor: Repeat, **peers: Repeat) -> Row:
    """Short bursts never fill the device's queue, and taking turns exposes all to one noise."""
    bursts, calls = (101, 100) if bench.on_gpu else (3, 10)

    def burst(repeat: Repeat) -> float:
        if bench.on_gpu:
            torch.cuda.synchronize(bench.device)
        start = time.perf_counter()
        repeat(calls)
        return (time.perf_counter() - start) * 1e6 / calls

    peers = peers if bench.peers else {}
    times = [list(map(burst, [ours, floor, *peers.values()])) for _ in range(bursts)]
    us, floor_us, *others = map(statistics.median, zip(*times, strict=True))
    return Row("host", case, bench.device_name, us, floor_us, dict(zip(peers, others, strict=True)))


def _from_python(function: Callable[..., object], *arguments: Any) -> Repeat:
    def repeat(calls: int) -> None:
        for _ in range(calls):
            function(*arguments)

    return repeat


def _tensors(result: Any) -> list[torch.Tensor | None]:
    return [result] if isinstance(result, torch.Tensor) else list(result)


def _eager(bench: Bench, name: str, case: Case) -> Row:
    function = getattr(ops, case.op)
    result = function(*case.arguments)
    verify(name, case.is_right(result))
    present = [i for i, tensor in enumerate(_tensors(result)) if tensor is not None]
    hollow = getattr(torch.ops.tilemoe_host_probe, case.op).default
    least = getattr(torch.ops.tilemoe_host_probe, f"allocate{len(present)}").default
    plain = (a.name if isinstance(a, Group) else a for a in case.arguments)
    like = torch.rand(TOKENS, TOPK, device=bench.device)
    return _compare(
        bench,
        name,
        _from_python(function, *case.arguments),
        _from_python(hollow, *plain, sum(1 << i for i in present)),
        one_argument=_from_python(least, like),
        torch_neg=_from_python(torch.neg, like),
    )


def _bare_launch(stream: c_void_p) -> Repeat:
    def check(status: int) -> None:
        if status != 0:
            raise Error(f"bench: the CUDA driver returned {status} for an empty kernel")

    driver, probe = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(_PROBE)
    module, kernel = c_void_p(), c_void_p()
    check(driver.cuModuleLoadData(byref(module), _EMPTY_KERNEL))
    check(driver.cuModuleGetFunction(byref(kernel), module, b"empty"))
    return lambda calls: check(probe.launch_bare(calls, driver.cuLaunchKernel, kernel, stream))


def _plan(case: Case, outputs: list[torch.Tensor | None]) -> tuple[c_void_p, c_uint64]:
    def describe(tensor: torch.Tensor) -> _native.Tensor:
        native = _native.describe_tensor(tensor.dtype, tensor.shape, tensor.stride())
        native.data, native.device = tensor.data_ptr(), devices.to_native(tensor.device)
        return native

    op = DEFINITIONS[case.op]
    inputs = case.arguments[: sum(tensor["since"] == 1 for tensor in op.inputs)]
    tensors = _native.tensor_pointers(
        [t if t is None else describe(t) for t in [*inputs, *outputs]]
    )
    values = (a._window.pointer if isinstance(a, Group) else a for a in case.arguments)
    attrs = op.native_attrs(op.defaults | dict(zip(op.parameters, values, strict=False)))
    executor, size = c_void_p(), c_uint64()
    plan = _native.lib.tilemoeGetWorkspaceSize
    _native.check(plan(op.name.encode(), tensors, attrs, byref(size), byref(executor)))
    return executor, size


def _launch(bench: Bench, name: str, case: Case) -> Row:
    result = getattr(ops, case.op)(*case.arguments)
    outputs = _tensors(result)
    executor, size = _plan(case, outputs)
    workspace = torch.empty(size.value, dtype=torch.uint8, device=bench.device)
    stream = c_void_p(torch.cuda.current_stream(bench.device).cuda_stream)
    launch = ctypes.CDLL(_PROBE).launch_executor
    arguments = (case.op.encode(), executor, c_void_p(workspace.data_ptr()), size, stream)
    try:
        for output in outputs:
            if output is not None:
                output.zero_()
        _native.check(launch(1, *arguments))
        verify(name, case.is_right(result))
        return _compare(
            bench,
            name,
            lambda calls: _native.check(launch(calls, *arguments)),
            _bare_launch(stream),
        )
    finally:
        torch.cuda.synchronize(bench.device)
        _native.lib.tilemoeExecutorDestroy(executor)


def run(bench: Bench) -> Iterator[Row]:
    torch.ops.load_library(_PROBE)
    # The twin runs a kernel as it launches it, and the empty kernel is NVIDIA's.
    kinds = {"launch": _launch} if devices.platform_of(bench.device) == "cuda" else {}
    kinds["eager"] = _eager
    settings = {"num_experts": EXPERTS, "hidden": HIDDEN, "max_tokens": TOKENS}
    with LocalGroup(1, device=bench.device, **settings) as ranks:
        cases = _cases(ranks[0])
        for kind, measure in kinds.items():
            for case in cases:
                if bench.wants(name := f"{kind}-{case.op}"):
                    yield measure(bench, name, case)
                    ranks.check()
