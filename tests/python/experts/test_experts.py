"""fused_experts and its relatives. tests/st has their options, against an exact golden."""

import mmap

import pytest
import torch
from experts_support import FP8, Experts, off_by_one

import tilemoe
from tilemoe import devices, ops
from tilemoe.compat.aiter import shuffle_weight

NARROW, MEDIUM, WIDE, HOPPER_NARROW, HOPPER_WIDE = range(500, 505)
HOPPER_TALL = 513
BY_ROW = (1, 1 << 20)
FORMS = {
    "bf16": {},
    "fp16": {"dtype": torch.float16},
    "fp8 blocks": {"dtype": FP8},
    "fp8 rows": {"dtype": FP8, "block": BY_ROW},
    "fnuz rows": {"dtype": torch.float8_e4m3fnuz, "block": BY_ROW},
    "int8 rows": {"dtype": torch.int8, "block": BY_ROW},
}
forms = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


HOPPER_DTYPES = (torch.bfloat16, torch.float16, FP8, torch.int8)
hopper_forms = pytest.mark.parametrize("dtype", HOPPER_DTYPES, ids=str)
hopper_keys = pytest.mark.parametrize("key", [HOPPER_NARROW, HOPPER_WIDE])


def check_hopper(experts, key, repeats):
    if key not in devices.tiling_keys(experts.device, "fused_experts"):
        pytest.skip("this device is not Hopper")
    y = experts.run(tiling_key=key)
    experts.check_closely(y)
    assert all(torch.equal(experts.run(tiling_key=key), y) for _ in range(repeats))


def portable_keys(experts):
    return (NARROW, MEDIUM, WIDE)[: 1 + experts.dtype.itemsize]


def keys_that_fit(experts):
    on_hopper = HOPPER_WIDE in devices.tiling_keys(experts.device, "fused_experts")
    hoppers = (HOPPER_NARROW, HOPPER_WIDE) if on_hopper and experts.dtype in HOPPER_DTYPES else ()
    return portable_keys(experts) + hoppers


def check_every_key(experts, y, repeats=1):
    """Keys of one kind give the same bits, and `y`, under tiling's choice, is of one of them."""
    kinds = [portable_keys(experts)]
    if experts.device.type != "cpu" and HOPPER_WIDE in keys_that_fit(experts):
        kinds.append((HOPPER_NARROW, HOPPER_WIDE))
    for keys in kinds:
        first = y if keys is kinds[-1] else experts.run(tiling_key=keys[0])
        experts.check_closely(first)
        assert all(torch.equal(experts.run(tiling_key=key), first) for key in keys * repeats)


@forms
def test_rows_are_accurate_and_the_same_under_any_key_batch_or_cap(device, form):
    experts = Experts(device, **form)
    y = experts.run(invariant=True)
    check_every_key(experts, y)
    assert torch.equal(experts.run(slice(7, 8), invariant=True), y[7:8])
    assert torch.equal(experts.run(max_workspace=20_000, invariant=True), y)


@hopper_keys
@hopper_forms
def test_hoppers_kernels_on_a_shuffled_schedule(device, dtype, key, monkeypatch):
    monkeypatch.setenv("TILEMOE_TWIN_SEED", str(key))
    check_hopper(Experts(device, dtype, tokens=70, experts=2, hidden=384), key, repeats=0)


@pytest.mark.parametrize(
    ("counts", "hidden", "intermediate"),
    [([385, 1], 1024, 264), ([257, 0, 3, 130], 520, 136), ([128 * 24 + 1], 64, 64)],
    ids=["clusters", "blocks alone", "two bands"],
)
def test_hoppers_wide_tiles_cover_every_row_and_column(
    device, counts, hidden, intermediate, monkeypatch
):
    monkeypatch.setenv("TILEMOE_TWIN_SEED", str(hidden))
    sizes = {"experts": len(counts), "hidden": hidden, "intermediate": intermediate}
    experts = Experts(device, tokens=sum(counts), topk=1, **sizes)
    experts.ids[:, 0] = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    check_hopper(experts, HOPPER_WIDE, repeats=0)


@hopper_keys
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8, torch.int8], ids=str)
def test_hoppers_keys_take_experts_with_no_gate(device, dtype, key):
    check_hopper(Experts(device, dtype, hidden=128, intermediate=384, gated=False), key, repeats=0)


@hopper_keys
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8, torch.int8], ids=str)
@pytest.mark.parametrize("place", [torch.clone, off_by_one], ids=["aligned", "unaligned"])
def test_hoppers_keys_give_shuffled_weights_the_same_bits(device, dtype, key, place):
    block = {} if dtype == FP8 else {"hidden": 288, "intermediate": 160, "block": BY_ROW}
    experts = Experts(device, dtype, tokens=9, experts=2, **block)
    check_hopper(experts, key, repeats=0)
    y = experts.run(tiling_key=key)
    experts.w1, experts.w2 = (place(shuffle_weight(w)) for w in (experts.w1, experts.w2))
    assert torch.equal(experts.run(tiling_key=key, shuffled=True), y)


@pytest.mark.parametrize("tokens", [1, 20])
def test_int8_has_the_same_bits_under_hoppers_keys(device, tokens):
    """Its k-blocks' sums are exact, however the matrix units order them."""
    experts = Experts(device, torch.int8, BY_ROW, tokens=tokens)
    y = experts.run(tiling_key=NARROW)
    assert all(torch.equal(experts.run(tiling_key=key), y) for key in keys_that_fit(experts))


@pytest.mark.parametrize("max_cores", [1, 3])
def test_a_limit_on_cores_changes_no_bit(device, max_cores):
    experts = Experts(device, tokens=140, experts=2, hidden=264, intermediate=64)
    for key in keys_that_fit(experts):
        y = experts.run(tiling_key=key)
        assert torch.equal(experts.run(tiling_key=key, max_cores=max_cores), y)


def test_the_closer_golden_tells_where_quantisation_happens():
    """Float64 without it is within 8%, and must not pass for a result within 2.5%."""
    experts = Experts(torch.device("cpu"), FP8)
    experts.check(experts.rounded())
    with pytest.raises(AssertionError, match="the worst row"):
        experts.check_closely(experts.exact())


def test_hoppers_keys_are_only_for_hopper(run):
    words = ["tiling", "fused_experts", "T=8192", "K=2", "E=8", "D=4096", "N=2048", "I=1024"]
    forced = [*words, "--tiling-key", "hopper_wide", "--platform"]
    assert run(*words, "--platform", "H100", "--json")["key"] == HOPPER_TALL
    assert run(*words, "shuffled=true", "--platform", "H100", "--json")["key"] == HOPPER_WIDE
    for other in ("A100", "MI300X", "cpu64"):
        assert "504 is for Hopper" in run(*forced, other, code=2)
    mixed = [*words, "shuffled=true", "interleaved=true"]
    assert "does not fit" in run(*mixed, "--tiling-key", 504, code=2)
    narrow = run(*words[:2], "T=1", *words[3:], "--platform", "H100", "--json")
    first, second = (launch["shared_bytes"] for launch in narrow["launches"][:2])
    assert first + second <= 226 << 10, "the second GEMM starts beside the first"


def test_chunks_keep_within_the_cap_and_may_overwrite_x(device, run):
    experts = Experts(device, tokens=23, hidden=64, intermediate=32)
    words = ["tiling", "fused_experts", "T=23", "K=2", "E=3", "D=64", "N=64", "I=32", "--json"]
    plan = run(*words, "max_workspace=4000")
    assert plan["workspace_bytes"] <= 4000 < run(*words)["workspace_bytes"]
    assert plan["rounds"] * plan["tiling"]["schedule"]["chunk_tokens"] > 23, "the last overlaps"
    y = experts.run()
    assert torch.equal(experts.run(max_workspace=4000, out=experts.x), y)


@pytest.mark.parametrize("tokens", [800, 1100], ids=["table", "scan"])
def test_routes_enough_for_the_sort_to_take_several_launches(device, tokens):
    experts = Experts(device, torch.float16, tokens=tokens, topk=8, hidden=16, intermediate=8)
    experts.check(experts.run(tiling_key=NARROW))


@forms
@pytest.mark.parametrize("id_type", [torch.int32, torch.int64])
def test_a_single_token_has_its_bits_in_a_batch_whatever_its_ids(device, form, id_type):
    """It goes without a sort, so its ids are read by other code."""
    experts = Experts(device, tokens=2, topk=7, **form)
    far = 2**32 + 1 if id_type == torch.int64 else 2**31 - 1
    experts.ids = torch.tensor([[4, -1, 1, 5, far, 4, 0]] * 2, dtype=id_type, device=device)
    for expert_map in None, torch.tensor([-1, 2, 0, 1, 1], dtype=torch.int32, device=device):
        for key in keys_that_fit(experts):
            options = {"expert_map": expert_map, "tiling_key": key}
            assert torch.equal(experts.run(slice(1), **options), experts.run(**options)[:1])
    assert torch.equal(experts.run(slice(1), weight_first=True), experts.run(weight_first=True)[:1])


@hopper_forms
@pytest.mark.parametrize(("tokens", "topk"), [(2, 7), (4, 8), (32, 1), (11, 3)])
@pytest.mark.parametrize("experts_named", [1, 7])
def test_so_have_a_few_tokens_on_hopper(device, dtype, tokens, topk, experts_named):
    """Up to 32 routes go without a sort. One expert may have them all, and so two tiles."""
    experts = Experts(device, dtype, tokens=40, topk=topk, hidden=128)
    if HOPPER_NARROW not in keys_that_fit(experts):
        pytest.skip("this device is not Hopper")
    experts.ids = torch.randint(experts_named, (40, topk), device=device) - experts_named // 7
    expert_map = torch.tensor([2, -1, 0, 1, 1], dtype=torch.int32, device=device)
    options = {"expert_map": expert_map, "tiling_key": HOPPER_NARROW}
    sorted_first = experts.run(**options)[:tokens]
    assert sorted_first.count_nonzero() > 0
    assert torch.equal(experts.run(slice(tokens), **options), sorted_first)


@pytest.mark.parametrize("unaligned", [None, "x", "w1", "w2"])
def test_a_few_tokens_are_quantised_inside_hoppers_products(device, unaligned):
    """Both depths are more than the eight k-blocks that the row producers take at once."""
    experts = Experts(device, FP8, tokens=9, experts=2, hidden=1280, intermediate=1152)
    if HOPPER_NARROW not in keys_that_fit(experts):
        pytest.skip("this device is not Hopper")
    experts.ids[:2], experts.ids[2:] = 0, 1  # Tiles of 1, 2, 4, 6 and 14 routes.
    in_a_batch = experts.run(tiling_key=HOPPER_NARROW)
    if unaligned:
        setattr(experts, unaligned, off_by_one(getattr(experts, unaligned)))
    for tokens in (1, 3) if unaligned else (1, 3, 5, 9):
        y = experts.run(slice(tokens), tiling_key=HOPPER_NARROW, expected_routes=2)
        assert torch.equal(y, in_a_batch[:tokens])


@hopper_forms
@pytest.mark.parametrize("tokens", [1, 9])
def test_a_short_k_goes_through_strips_of_columns(device, dtype, tokens):
    """The last strip is short, and in 16 bits so is its last tile."""
    hidden, intermediate = (4752, 48) if dtype.itemsize == 2 else (4736, 128)
    experts = Experts(
        device, dtype, tokens=tokens, topk=8, hidden=hidden, intermediate=intermediate
    )
    if HOPPER_NARROW not in keys_that_fit(experts):
        pytest.skip("this device is not Hopper")
    y = experts.run(tiling_key=HOPPER_NARROW)
    experts.check(y)
    assert torch.equal(y, experts.run(tiling_key=HOPPER_WIDE))


def test_x_is_copied_for_each_route_before_a_long_first_product(device):
    experts = Experts(device, FP8, tokens=3, experts=2, hidden=128, intermediate=8192)
    check_hopper(experts, HOPPER_WIDE, repeats=0)


@hopper_forms
@pytest.mark.parametrize("name", ["x", "w1", "w2"])
def test_an_unaligned_view_has_the_same_bits(device, dtype, name):
    experts = Experts(device, dtype, tokens=5, experts=2, hidden=128)
    view = off_by_one(getattr(experts, name))
    for key in keys_that_fit(experts)[-2:]:
        assert torch.equal(experts.run(**{name: view}, tiling_key=key), experts.run(tiling_key=key))


def test_many_experts_and_repeated_ids(device):
    experts = Experts(
        device, torch.float16, tokens=2, topk=4, experts=4096, hidden=8, intermediate=8
    )
    experts.ids[0], experts.ids[1] = 0, 4095
    experts.check(experts.run())


def test_weights_that_lie_past_4_gib(device):
    def as_the_last_of(count, weights):
        size = count * weights.nbytes
        if device.type == "cpu":  # Only the pages that are touched take memory.
            no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
            memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | no_reserve)
            stack = torch.frombuffer(memory, dtype=weights.dtype).view(count, *weights.shape[1:])
        else:
            stack = weights.new_empty(count, *weights.shape[1:])
        stack[-1:] = weights
        return stack

    experts = Experts(device, tokens=1, topk=1, experts=1, hidden=1024, intermediate=512)
    far = {"w1": as_the_last_of(4100, experts.w1), "w2": as_the_last_of(4100, experts.w2)}
    assert far["w2"][:-1].nbytes > 2**32
    for key in set(devices.tiling_keys(device, "fused_experts")) & set(
        range(NARROW, HOPPER_WIDE + 1)
    ):
        experts.check(experts.run(**far, topk_ids=experts.ids + 4099, tiling_key=key))


@forms
def test_an_unrouted_nan_stays_out(device, form):
    experts = Experts(device, tokens=2, **form)
    experts.ids = torch.tensor([[0, -1], [3, -1]], device=device)
    experts.x[1] = experts.weights[1] = experts.weights[0, 1] = torch.nan
    y = experts.run()
    experts.check(y)
    assert y[1].count_nonzero() == 0


@pytest.mark.parametrize(
    ("activation", "expected"),
    [("silu", -0.26894), ("gelu", -0.15866), ("gelu_tanh", -0.15881), ("relu2", 0)],
)
def test_activations_of_minus_one(device, activation, expected):
    identity = torch.eye(8, dtype=torch.float16, device=device)[None]
    one = torch.ones(1, 1, device=device)
    x, ids = -torch.ones_like(identity[0, :1]), 0 * one.int()
    y = ops.fused_experts(x, identity, identity, ids, one, activation=activation)
    assert y[0].tolist() == [torch.tensor(expected).half().item()] * 8


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("granularity", [None, "per_1x128"])
def test_rows_by_expert_have_the_bits_of_routes(device, layout, granularity):
    experts = Experts(device, FP8, topk=1)
    experts.weights[:] = 1
    ids, order = experts.ids[:, 0].long().sort()
    count = ids.bincount().int()
    places = torch.arange(20, device=device)
    if layout == "padded":
        places += 20 * ids - (count.cumsum(0) - count)[ids]
    x = torch.full((60, 256), torch.nan, dtype=torch.bfloat16, device=device)
    x[places] = experts.x[order]
    shape = (3 if layout == "padded" else 1, -1)
    out = torch.full_like(x, 7).unflatten(0, shape)
    x, scale = ops.quantize(x, granularity=granularity) if granularity else (x, None)
    ops.fused_experts_by_expert(
        x.unflatten(0, shape), experts.w1, experts.w2, count, experts.w1_scale, experts.w2_scale,
        scale if scale is None else scale.unflatten(0, shape), out=out,
    )  # fmt: skip
    expected = torch.full_like(out, 7)
    expected.view(60, 256)[places] = experts.run()[order]
    assert torch.equal(out, expected)


@pytest.mark.parametrize("columns", [60, 128, 288])
def test_linear_has_the_portable_bits_under_hoppers_keys(gpu, columns):
    x, w = (torch.randn(rows, 1024, device=gpu).bfloat16() for rows in (5000, columns))
    portable = ops.linear(x, w, out_dtype="float32", tiling_key=NARROW)
    for tokens in 1, 100, 5000:
        assert torch.equal(ops.linear(x[:tokens], w, out_dtype="float32"), portable[:tokens])


def test_a_row_of_linear_does_not_depend_on_the_batch(device):
    x, w = (torch.randn(rows, 200, device=device).bfloat16() for rows in (70, 24))
    y = ops.linear(x, w, out_dtype="float32", tiling_key=WIDE)
    assert (y - x.double() @ w.double().T).abs().max() < 1e-4
    assert torch.equal(ops.linear(x[69:], w, out_dtype="float32"), y[69:])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda e: {"w1": e.w1[:, :200]}, "w1 has 200 rows an expert, but w2 has 128 columns"),
        (lambda e: {"w2": e.w2[:, :128]}, r"w2 is float8_e4m3fn\[3, 128, 128\], but must be"),
        (lambda e: {"w2_scale": None}, "w1_scale and w2_scale go with 8-bit weights"),
        (
            lambda e: {"w2_scale": e.w2_scale.repeat(1, 1, 3)},
            r"w2_scale is \[3, 2, 3\], but must end in",
        ),
        (lambda e: {"x": e.x.to(FP8)}, "x_scale goes with an 8-bit x"),
        (lambda e: {"x": e.x.to(torch.int8)}, "x is int8, but the weights are float8_e4m3fn"),
        (lambda e: {"x": e.x.to(FP8), "x_scale": torch.ones(20, 3)}, "x_scale has 3 columns"),
        (lambda e: {"expert_map": torch.zeros(2).int()}, "expert_map has 2 entries"),
        (
            lambda e: {"max_workspace": 100},
            r"max_workspace is 100 bytes, but a single token needs \d",
        ),
        (lambda e: {"tiling_key": WIDE}, "tiling key 502 does not fit"),
    ],
)
def test_bad_arguments_are_named(change, message):
    experts = Experts(torch.device("cpu"), FP8)
    with pytest.raises(tilemoe.InvalidArgumentError, match=message):
        experts.run(**change(experts))


@pytest.mark.parametrize("platform", ["A100", "H100", "MI300X"])
@pytest.mark.parametrize("sizes", [(128, 8, 2048, 768), (8, 2, 4096, 14336), (32, 4, 2880, 2944)])
def test_tiles_grow_with_the_batch_and_the_workspace_holds_only_h_and_y(run, platform, sizes):
    experts, topk, hidden, intermediate = sizes
    words = [
        f"E={experts}",
        f"K={topk}",
        f"D={hidden}",
        f"I={intermediate}",
        f"N={2 * intermediate}",
    ]
    few, many = (
        run("tiling", "fused_experts", f"T={tokens}", *words, "--platform", platform, "--json")
        for tokens in (1, 8192)
    )
    keys = (HOPPER_NARROW, HOPPER_TALL) if platform == "H100" else (NARROW, WIDE)
    assert (few["key"], many["key"]) == keys
    assert many["workspace_bytes"] < 1.01 * 8192 * topk * (hidden + intermediate) * 2


@pytest.mark.parametrize("platform", ["A100", "H100"])
@pytest.mark.parametrize("tokens", [1, 8192])
def test_gemms_have_no_more_blocks_than_max_cores(run, platform, tokens):
    words = f"T={tokens} E=128 K=8 D=2048 I=768 N=1536 max_cores=21".split()
    plan = run("tiling", "fused_experts", *words, "--platform", platform, "--json")
    first, second = (launch["blocks"] for launch in plan["launches"][-3:-1])
    assert {first, second} <= {20, 21}, "clusters round it down"


def test_blocks_are_paired_only_for_experts_of_several_tiles(run):
    def clusters(tokens):
        words = f"T={tokens} E=2 K=1 D=1024 I=264 N=528 --tiling-key {HOPPER_WIDE}".split()
        plan = run("tiling", "fused_experts", *words, "--platform", "H100", "--json")
        return [launch["cluster_blocks"] for launch in plan["launches"][-3:-1]]

    assert (clusters(386), clusters(256)) == ([2, 1], [1, 1])


def test_bench_checks_and_times(run):
    words = ["--device", "cpu", "--filter", "qwen3-.*-1$", "--every-key", "--json"]
    rows = run("bench", "experts", *words)
    assert [row["case"] for row in rows] == ["qwen3-bf16-1", "qwen3-fp8-1", "qwen3-int8-1"]
    assert all(row["us"] > row["floor_us"] > 0 and row["notes"]["medium"] > 0 for row in rows)
    assert rows[0]["peers"]["torch"] > 0


@forms
def test_a_model_sized_layer(gpu, form):
    experts = Experts(gpu, tokens=1000, topk=6, experts=16, hidden=2048, intermediate=1408, **form)
    check_every_key(experts, experts.run(), repeats=50)


@hopper_keys
@hopper_forms
@pytest.mark.parametrize("tokens", [1, 3000])
def test_a_model_sized_layer_on_hopper(gpu, dtype, key, tokens):
    sizes = {"topk": 6, "experts": 16, "hidden": 2048, "intermediate": 1408}
    check_hopper(Experts(gpu, dtype, tokens=tokens, **sizes), key, repeats=50)


def test_a_graph_follows_new_routes(gpu):
    experts, graph = Experts(gpu, FP8), torch.cuda.CUDAGraph()
    experts.run()
    with torch.cuda.graph(graph):
        y = experts.run()
    experts.ids.fill_(2)
    graph.replay()
    experts.check(y)


@forms
@pytest.mark.parametrize("tokens", [1, 9, 300])
def test_calls_that_overlap_on_the_device_follow_each_other(gpu, form, tokens):
    """In a graph each launch starts early, and each call reuses the workspace of the last."""
    experts = Experts(gpu, tokens=tokens, topk=4, experts=16, hidden=1024, intermediate=512, **form)
    routes = [(experts.ids + shift) % 16 for shift in range(4)]

    def chain(between):
        y = experts.x
        for ids in routes:
            y = experts.run(x=y, topk_ids=ids)
            between()
        return y

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    assert expected.isfinite().all()
    assert expected.count_nonzero() > 0
    with torch.cuda.graph(graph):
        y = chain(lambda: None)
    for _ in range(200):
        graph.replay()
        assert torch.equal(y, expected)


def test_an_expert_past_2_to_the_31(gpu):
    if torch.cuda.mem_get_info(gpu)[0] < 26 << 30:
        pytest.skip("it needs 26 GiB")
    last = Experts(gpu, tokens=3, topk=1, experts=1, hidden=7168, intermediate=2048)
    w1, w2 = (w.new_empty(256, *w.shape[1:]) for w in (last.w1, last.w2))
    w1[255], w2[255] = last.w1[0], last.w2[0]
    last.check(last.run(w1=w1, w2=w2, topk_ids=last.ids + 255))
