"""The experts' backward ops against float64 autograd, and the forward that saves z for them."""

import itertools

import numpy as np
import pytest
import torch
from experts_support import FP8, Experts, packed_experts
from st_goldens import functions

import tilemoe
from tilemoe import devices, ops
from tilemoe.definitions import DEFINITIONS

NARROW, MEDIUM, WIDE, HOPPER_NARROW, HOPPER_WIDE = range(500, 505)
GRADIENTS = ("x", "w1", "w2", "topk_weights", "w1_bias", "w2_bias")
FROZEN = ("x", "topk_weights")
both_chips = pytest.mark.parametrize("key", [WIDE, HOPPER_WIDE])
# Each limit clamps a good share of the values, and none is a 16-bit number.
ACTIVATIONS = [
    {"activation": "silu"},
    {"activation": "gelu"},
    {"activation": "gelu_tanh"},
    {"activation": "relu2"},
    {"activation": "clamped_swiglu", "limit": 0.7, "alpha": 1.3},
    {"activation": "swiglu_limit", "limit": 0.9},
    {"activation": "swiglu_limit_after", "limit": 0.6},
    {"activation": "swiglu_softcap", "gate_cap": 1.5, "up_cap": 0.8},
]


def need(device, key):
    if key not in devices.tiling_keys(device, "fused_experts"):
        pytest.skip("this device is not Hopper")


def arguments_of(experts, biases=False, **options):
    """Those of fused_experts. Token 0 has no route, token 1 one expert only, and expert 1 none."""
    ids = experts.ids.masked_fill(experts.ids == 1, 0)
    ids[:1], ids[1:2] = -1, experts.experts - 1
    arguments = {"x": experts.x, "topk_ids": ids, "topk_weights": experts.weights}
    arguments |= {name: getattr(experts, name) for name in ("w1", "w2", "w1_scale", "w2_scale")}
    for name in ("w1", "w2") if biases else ():
        arguments[f"{name}_bias"] = torch.randn(arguments[name].shape[:2], device=ids.device) / 2
    return arguments | options


def transposed(arguments, *names):
    return arguments | {name: arguments[name].mT.contiguous().mT for name in names}


def backward(arguments, wanted, op="fused_experts_backward", **more):
    wants = {"wants_x": False} | {f"wants_{name}": True for name in wanted}
    results = getattr(ops, op)(**arguments, **wants, **more)
    named = zip((output["name"] for output in DEFINITIONS[op].outputs), results, strict=True)
    return {name: tensor for name, tensor in named if tensor is not None}


def exact(arguments, op="fused_experts_backward"):
    def described(value):
        if not torch.is_tensor(value):
            return value
        array = (value.double() if value.is_floating_point() else value).cpu().numpy()
        dtype = str(value.dtype).removeprefix("torch.")
        return {"value": array, "shape": array.shape, "dtype": dtype}

    values = dict.fromkeys(DEFINITIONS[op].parameters) | DEFINITIONS[op].defaults | arguments
    return functions("training")[op](**{name: described(v) for name, v in values.items()})


def check(gradients, expected):
    assert gradients
    for name, tensor in gradients.items():
        error = np.linalg.norm(tensor.double().cpu().numpy() - expected[name])
        assert error <= 0.01 * np.linalg.norm(expected[name]), name


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[n], second[n]) for n in first)


def check_training(arguments, key=-1, repeats=1):
    """The forward has the bits of inference, and the backward is right with its z and without."""
    wanted = [name for name in GRADIENTS if name in arguments]
    y, z = ops.fused_experts_forward(**arguments, tiling_key=key)
    assert torch.equal(y, ops.fused_experts(**arguments, tiling_key=key))
    # Rows of z that have no route are not written, and must not be read.
    z[(arguments["topk_ids"] < 0) | (arguments["topk_ids"] >= len(arguments["w1"]))] = torch.nan
    arguments = arguments | {"grad_y": torch.randn_like(y)}
    expected = exact(arguments)
    check(backward(arguments, wanted, tiling_key=key), expected)
    gradients = backward(arguments, wanted, z=z, tiling_key=key)
    check(gradients, expected)
    for _ in range(repeats):
        assert same(backward(arguments, wanted, z=z, tiling_key=key), gradients)


@pytest.mark.parametrize("weight_first", [False, True])
@pytest.mark.parametrize("options", ACTIVATIONS, ids=lambda options: options["activation"])
def test_every_activation_at_odd_sizes(device, options, weight_first):
    experts = Experts(device, tokens=37, topk=3, hidden=45, intermediate=27)
    options = options | {"weight_first": weight_first, "interleaved": weight_first}
    check_training(arguments_of(experts, biases=True, **options))


@pytest.mark.parametrize("options", ACTIVATIONS[:4], ids=lambda options: options["activation"])
def test_experts_with_no_gate(device, options):
    experts = Experts(device, torch.float16, tokens=9, hidden=24, intermediate=35, gated=False)
    check_training(arguments_of(experts, weight_first=options["activation"] == "gelu", **options))


@pytest.mark.parametrize(
    ("dtype", "gated", "names", "options"),
    [
        (torch.bfloat16, True, (), {}),
        (torch.bfloat16, True, ("w1", "w2"), ACTIVATIONS[4] | {"interleaved": True}),
        (torch.bfloat16, True, ("w1",), ACTIVATIONS[6] | {"weight_first": True}),
        (torch.float16, True, ("w2",), ACTIVATIONS[5] | {"interleaved": True}),
        (torch.float16, False, (), ACTIVATIONS[3]),
    ],
)
def test_hoppers_wide_key_saves_z_itself(device, dtype, gated, names, options):
    need(device, HOPPER_WIDE)
    experts = Experts(device, dtype, tokens=45, hidden=64, intermediate=192, gated=gated)
    arguments = transposed(arguments_of(experts, biases=bool(options), **options), *names)
    check_training(arguments, HOPPER_WIDE, repeats=0)


def unaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)


@pytest.mark.parametrize(
    ("dtype", "tokens", "wanted", "placed"),
    [
        (torch.bfloat16, 100, ["topk_weights", "operands"], torch.clone),
        (torch.float16, 5, ["topk_weights", "x"], unaligned),
        pytest.param(torch.bfloat16, 40, ["w1"], unaligned, marks=pytest.mark.slow),
        pytest.param(torch.float16, 300, GRADIENTS[:4], torch.clone, marks=pytest.mark.slow),
    ],
)
def test_hoppers_wide_key_activates_beside_its_gemm(device, dtype, tokens, wanted, placed):
    """The least hidden size for that. On one core, each tile is activated beside the next."""
    need(device, HOPPER_WIDE)
    experts = Experts(device, dtype, tokens=tokens, hidden=1344, intermediate=320)
    arguments = arguments_of(experts, grad_y=torch.randn_like(experts.x), identity_experts=1)
    arguments["topk_ids"][2, 0] = experts.experts
    routed = (arguments["topk_ids"] >= 0) & (arguments["topk_ids"] < experts.experts)
    every_z = torch.einsum("td,end->ten", experts.x.float(), experts.w1.float())
    z = every_z.take_along_dim((arguments["topk_ids"] * routed).long()[..., None], 1)
    z = placed(z.masked_fill(~routed[..., None], torch.nan).to(dtype))
    found = backward(arguments, wanted, z=z, tiling_key=HOPPER_WIDE, max_cores=1)
    expected = exact(arguments)
    for name in {"grad_z", "h"} & found.keys():
        found[name][~routed] = 0
        expected[name][~routed.cpu()] = 0
    check(found, expected)


def test_weight_gradients_of_sorted_rows_have_the_bits_of_gathered_ones(device):
    """In the workspace grad_z and h are sorted. Two blocks then share them, and that of w1 is
    computed transposed. Both end in a cut tile."""
    need(device, HOPPER_WIDE)
    experts = Experts(device, tokens=50, hidden=1472, intermediate=64)
    arguments = arguments_of(experts, grad_y=torch.randn_like(experts.x), tiling_key=HOPPER_WIDE)
    gathered = backward(arguments, ["w1", "w2", "operands"])
    del gathered["grad_z"], gathered["h"]
    assert same(backward(arguments, ["w1", "w2"]), gathered)


def test_the_gradient_of_w1_sums_that_of_x_beside_its_products(device):
    """The least sizes for that, with more choices than are loaded at once."""
    need(device, HOPPER_WIDE)
    experts = Experts(device, tokens=5, topk=9, experts=1, hidden=1344, intermediate=512)
    arguments = arguments_of(experts, grad_y=torch.randn_like(experts.x), tiling_key=HOPPER_WIDE)
    arguments["topk_ids"][2, ::2] = -1
    arguments["z"] = torch.randn(5, 9, 1024, device=device).bfloat16()
    beside = backward(arguments, ["x", "w1"], max_cores=2)
    assert torch.equal(beside["grad_x"], backward(arguments, ["x"])["grad_x"])


@both_chips
def test_rounding_z_takes_no_value_across_a_limit(device, key):
    need(device, key)
    experts = Experts(device, tokens=8, experts=1, hidden=64, intermediate=64)
    # With no weights z is the bias, which lies a hair to either side of the limit.
    bias = 7 + torch.tensor([1e-3, -1e-3], device=device).repeat(1, 64)
    bias[:, 96:] *= -1
    arguments = arguments_of(experts, w1=experts.w1 * 0, w1_bias=bias, activation="swiglu_limit")
    _, z = ops.fused_experts_forward(**arguments, tiling_key=key)
    assert torch.equal(z[1, 0].abs() > 7, bias[0].abs() > 7)
    check_training(arguments, key, repeats=0)


def test_a_single_token_and_chunks_save_the_same_z(device):
    experts = Experts(device, hidden=64, intermediate=32)
    arguments = arguments_of(experts, topk_ids=experts.ids)
    y, z = ops.fused_experts_forward(**arguments)
    assert all(map(torch.equal, ops.fused_experts_forward(**arguments, max_workspace=8000), (y, z)))
    one = arguments | {name: arguments[name][7:8] for name in ("x", "topk_ids", "topk_weights")}
    assert all(map(torch.equal, ops.fused_experts_forward(**one), (y[7:8], z[7:8])))
    one["grad_y"] = torch.randn_like(y[7:8])
    check(backward(one, GRADIENTS[:4], z=z[7:8]), exact(one))


def test_each_gradient_alone_has_the_bits_that_it_has_among_all(device):
    experts = Experts(device, tokens=9, hidden=40, intermediate=24)
    arguments = arguments_of(experts, biases=True, grad_y=torch.randn_like(experts.x))
    together = backward(arguments, GRADIENTS)
    for name in GRADIENTS:
        assert same(backward(arguments, [name]), {f"grad_{name}": together[f"grad_{name}"]})
    assert not any(together[f"grad_{name}"][1].any() for name in ("w1", "w2", "w1_bias", "w2_bias"))
    assert not together["grad_x"][0].any()
    assert not together["grad_topk_weights"][0].any()


def test_a_token_with_no_route_may_hold_anything(device):
    experts = Experts(device, tokens=9, hidden=40, intermediate=24)
    arguments = arguments_of(experts, biases=True, grad_y=torch.randn_like(experts.x))
    clean = backward(arguments, GRADIENTS)
    for name in "x", "grad_y", "topk_weights":
        arguments[name][0] = torch.nan
    assert same(backward(arguments, GRADIENTS), clean)


@pytest.mark.parametrize(
    ("dtype", "block"), [(FP8, (128, 128)), (FP8, (32, 64)), (torch.int8, (1, 1 << 20))], ids=str
)
def test_frozen_experts_in_8_bits(device, dtype, block):
    experts = Experts(device, dtype, block, tokens=6)
    arguments = arguments_of(experts, grad_y=torch.randn_like(experts.x))
    check(backward(arguments, FROZEN), exact(arguments))
    with pytest.raises(tilemoe.Error, match="only those in bfloat16 or float16 have a gradient"):
        backward(arguments, ["w1"])


PACKINGS = [("mxfp4", 0), ("nvfp4", 0), ("mxfp8", 0), ("int4", 32), ("uint4", 64), ("int8", 0)]


@pytest.mark.parametrize(
    ("packing", "dtype"),
    list(zip([*PACKINGS, ("fp8", 32)], itertools.cycle([torch.bfloat16, torch.float16]))),
    ids=str,
)
def test_frozen_packed_experts(device, packing, dtype):
    experts, options = packed_experts(device, dtype, *packing, 6, 288, 32, "interleaved")
    arguments = arguments_of(experts, topk_ids=experts.ids, **options)
    y, z = ops.fused_experts_forward(**arguments)
    assert z is None
    assert torch.equal(y, ops.fused_experts(**arguments))
    arguments["grad_y"] = torch.randn_like(y)
    check(backward(arguments, FROZEN), exact(arguments))


@both_chips
def test_weight_gradients_apart_and_added_into_float32(device, key):
    need(device, key)
    experts = Experts(device, tokens=9, hidden=64, intermediate=64)
    arguments = arguments_of(experts, grad_y=torch.randn_like(experts.x))
    whole = backward(arguments, ["w1", "w2", "operands"], tiling_key=key)
    routes = {"topk_ids": arguments["topk_ids"], "num_experts": 3, "tiling_key": key}
    for name, rows in (
        ("grad_w1", (whole["grad_z"], arguments["x"][:, None])),
        ("grad_w2", (arguments["grad_y"][:, None], whole["h"])),
    ):
        assert torch.equal(ops.experts_weight_gradient(*rows, **routes), whole[name])
        main = torch.zeros_like(whole[name], dtype=torch.float32)
        for _ in range(2):
            ops.experts_weight_gradient(*rows, into=main, **routes)
        assert torch.equal((main / 2).bfloat16(), whole[name])


@both_chips
def test_whole_and_cut_tiles_of_several_bands_are_added_exactly(device, key):
    need(device, key)
    a, b = (torch.randint(-1, 2, (1, 9, n), device=device).half() for n in (136, 2184))
    count = torch.tensor([0, 9], dtype=torch.int32, device=device)
    main = torch.ones(2, 136, 2184, device=device)
    ops.experts_weight_gradient(a, b, count=count, into=main, num_experts=2, tiling_key=key)
    assert torch.equal(main[1], 1 + a[0].float().T @ b[0].float())
    assert (main[0] == 1).all()


@pytest.mark.parametrize("which", ["a", "b", "out"])
def test_two_blocks_of_a_weight_gradient_take_unaligned_tensors(device, which):
    need(device, HOPPER_WIDE)
    shapes = {"a": (1, 20, 136), "b": (1, 20, 72), "out": (2, 136, 72)}
    given = {name: torch.randint(-1, 2, s, device=device).half() for name, s in shapes.items()}
    a, b, out = (given | {which: unaligned(given[which])}).values()
    count = torch.tensor([20, 0], dtype=torch.int32, device=device)
    ops.experts_weight_gradient(a, b, count=count, num_experts=2, out=out, tiling_key=HOPPER_WIDE)
    assert torch.equal(out[0].float(), a[0].float().T @ b[0].float())
    assert not out[1].any()


def test_tma_touches_nothing_before_the_rows_that_it_loads(device):
    """The rows are so far apart that no memory lies a tile of them before the first."""
    need(device, HOPPER_WIDE)
    experts = Experts(device, torch.float16, tokens=2, experts=1, hidden=64, intermediate=64)
    far = experts.x.new_empty(2**27 + 64).as_strided((1, 2, 64), (2**28, 2**27, 1)).copy_(experts.x)
    rest = {"count": torch.tensor([2], dtype=torch.int32, device=device), "tiling_key": HOPPER_WIDE}
    for op in (
        lambda x: ops.fused_experts_by_expert(x, experts.w1, experts.w2, **rest),
        lambda x: ops.experts_weight_gradient(x, x, num_experts=1, **rest),
    ):
        assert torch.equal(op(far), op(far.contiguous()))


def test_a_block_takes_more_tiles_than_it_looks_up_at_once(device):
    need(device, HOPPER_WIDE)
    a, b = (torch.randint(-1, 2, (40, 1, 8), device=device).half() for _ in range(2))
    ids = torch.randint(70, (40, 1), dtype=torch.int32, device=device)
    options = {"num_experts": 70, "max_cores": 1, "tiling_key": HOPPER_WIDE}
    expected = a.new_zeros(70, 8, 8).index_add(0, ids[:, 0], a.mT * b)
    assert torch.equal(ops.experts_weight_gradient(a, b, ids, **options), expected)


def test_a_compiled_graph_adds_into_the_callers_buffer(device):
    a, b = (torch.randint(-3, 4, (5, 1, n), device=device).bfloat16() for n in (8, 16))
    ids, main = torch.zeros(5, 1, device=device).int(), torch.ones(1, 8, 16, device=device)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def add(main):
        ops.experts_weight_gradient(a, b, ids, into=main, num_experts=1)

    add(main)
    assert torch.equal(main[0], 1 + a[:, 0].float().T @ b[:, 0].float())


@both_chips
def test_long_and_short_runs_of_routes_sum_exactly(device, key):
    """Small integers leave no rounding. The runs end on both sides of every step of the kernels."""
    need(device, key)
    count = torch.tensor([577, 0, 256, 1, 81, 353, 512, 63], dtype=torch.int32, device=device)
    a, b = (torch.randint(-1, 2, (1, 1850, n), device=device).half() for n in (8, 264))
    a[0, count.sum() :] = b[0, count.sum() :] = torch.nan
    runs = zip(*(t[0, : count.sum()].float().split(count.tolist()) for t in (a, b)), strict=True)
    sums = ops.experts_weight_gradient(a, b, count=count, num_experts=8, tiling_key=key)
    assert torch.equal(sums.float(), torch.stack([own_a.T @ own_b for own_a, own_b in runs]))


@pytest.mark.parametrize(
    ("key", "hidden"),
    [(NARROW, 64), (HOPPER_WIDE, 64), pytest.param(HOPPER_WIDE, 1344, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("groups", [1, 3])
def test_rows_by_expert_with_a_weight_each(device, groups, key, hidden):
    need(device, key)
    experts = Experts(device, tokens=groups * 11, topk=1, hidden=hidden, intermediate=64)
    arguments = {
        "x": experts.x.view(groups, 11, hidden),
        "w1": experts.w1,
        "w2": experts.w2,
        "count": torch.tensor([6, 0, 3], dtype=torch.int32, device=device),
        "row_weights": experts.weights.view(groups, 11),
    }
    used = torch.arange(11, device=device) < (arguments["count"][:, None] if groups > 1 else 9)
    used = used.view(groups, 11)
    arguments["x"][~used] = torch.nan
    y, z = ops.fused_experts_by_expert_forward(**arguments, tiling_key=key)
    assert torch.equal(y[used], ops.fused_experts_by_expert(**arguments, tiling_key=key)[used])
    arguments["grad_y"] = torch.randn_like(y).masked_fill(~used[..., None], torch.nan)
    op, wanted = "fused_experts_by_expert_backward", ("x", "w1", "w2", "row_weights")
    check(backward(arguments, wanted, op, z=z, tiling_key=key), exact(arguments, op))


@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_linear(device, weight_dtype):
    torch.manual_seed(0)
    arguments = {
        "grad_y": torch.randn(131, 19, device=device),
        "x": torch.randn(131, 150, device=device).bfloat16(),
        "w": torch.randn(19, 150, device=device).to(weight_dtype),
    }
    gradients = backward(arguments, ("x", "w", "bias"), "linear_backward")
    assert gradients["grad_w"].dtype == weight_dtype
    grad_y, x, w = (tensor.double().cpu().numpy() for tensor in arguments.values())
    check(gradients, {"grad_x": grad_y @ w, "grad_w": grad_y.T @ x, "grad_bias": grad_y.sum(0)})


@pytest.mark.parametrize(
    ("card", "key"), [("H100", HOPPER_WIDE), ("MI300X", WIDE), ("L40S", MEDIUM)]
)
@pytest.mark.parametrize("frozen", [False, True])
def test_the_longest_backward_passes_fit_a_plan_on_each_card(run, card, key, frozen):
    words = ["T=65536", "K=8", "E=128", "D=2048", "N=1536", "Dw=2048", "Iw=768", "Row=bfloat16"]
    words += ["w1_bias=float32[128,1536]", "w2_bias=float32[128,2048]"]
    words += [f"wants_{name}=true" for name in GRADIENTS if not (frozen and name in ("w1", "w2"))]
    if frozen:
        words += ["Weight=int8", "w1_scale=float32[128,1,1]", "w2_scale=float32[128,1,1]"]
    plan = run("tiling", "fused_experts_backward", *words, "--platform", card, "--json")
    assert (plan["key"], len(plan["launches"])) == (key, 12)


@pytest.mark.parametrize(
    ("key", "biases"),
    [*((key, True) for key in (MEDIUM, WIDE, HOPPER_NARROW, HOPPER_WIDE)), (HOPPER_WIDE, False)],
)
def test_a_models_sizes_on_a_gpu(gpu, key, biases):
    need(gpu, key)
    experts = Experts(gpu, tokens=3001, topk=4, experts=16, hidden=1536, intermediate=768)
    check_training(arguments_of(experts, biases=biases), key, repeats=20)


@both_chips
def test_weight_gradients_past_2_to_the_31(gpu, key):
    need(gpu, key)
    a, b = (torch.randint(-1, 2, (70, 1, n), device=gpu).bfloat16() for n in (4096, 7168))
    ids = torch.full((70, 1), 79, dtype=torch.int32, device=gpu)
    sums = ops.experts_weight_gradient(a, b, ids, num_experts=80, tiling_key=key)
    assert torch.equal(sums[79].float(), a[:, 0].float().T @ b[:, 0].float())
    assert not sums[:79].any()
