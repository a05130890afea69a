"""moe_align_block_size, moe_sorting and get_cutlass_moe_mm_data, and the sort that they share."""

import threading

import pytest
import torch
from sorting_support import check, random_ids

from tilemoe import ops
from tilemoe.errors import InvalidArgumentError

ALIGN, SORTING, CUTLASS = "moe_align_block_size", "moe_sorting", "get_cutlass_moe_mm_data"
FIRST_KEYS = {ALIGN: 300, SORTING: 310, CUTLASS: 330}
M = 2**31 - 1

every_way = pytest.mark.parametrize("way", [0, 1, 2], ids=["recount", "table", "scan"])
every_sorter = pytest.mark.parametrize("name", FIRST_KEYS)


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def arguments_of(name, ids, weights, experts, block_size):
    return {
        ALIGN: (ids, None, experts, block_size),
        SORTING: (ids, weights, None, experts, 3, torch.bfloat16, block_size),
        CUTLASS: (ids, experts, 48, 80, True, block_size % 2 == 0),
    }[name]


def sort(name, device, ids, experts, block_size=16, way=None, weights=None):
    weights = torch.rand(ids.shape) if weights is None else weights
    arguments = arguments_of(name, ids, weights, experts, block_size)
    return check(name, device, *arguments, key=-1 if way is None else FIRST_KEYS[name] + way)


@every_way
def test_the_contracts_example(device, way):
    order, experts, remaining, total = sort(
        ALIGN, device, int32([[0, 1], [0, 2], [0, 1]]), 3, 2, way
    )
    assert order.tolist() == [0, 2, 4, 6, 1, 5, 3, 6, 6]
    assert experts.tolist() == [0, 0, 1, 2, -1]
    assert remaining.tolist() == [3, 1, 2, 1, 0]
    assert total.tolist() == [8]


def test_moe_sorting_packs_routes_and_numbers_kept_experts(device):
    ids, weights = int32([[0, 1], [2, 0], [0, 1]]), torch.tensor([[1.0, 2], [3, 4], [5, 6]])
    order, sorted_weights, experts, total, buffer = check(
        SORTING, device, ids, weights, int32([1, 0, 1]), 3, 5, torch.float16, 2
    )
    padding = (2 << 24) + 3
    assert order.tolist() == [0, (1 << 24) + 1, 2, padding, 1] + [padding] * 5
    assert sorted_weights.tolist() == [1, 4, 5, 0, 3] + [0] * 5
    assert experts.tolist() == [0, 0, 1, -1, -1]
    assert total.tolist() == [6]
    assert buffer.tolist() == [[0] * 5] * 3


def test_cutlass_tables_and_permutations(device):
    out = check(CUTLASS, device, int32([[2, 0], [-1, 2], [7, 0]]), 3, 5, 7, True, True)
    assert [tensor.tolist() for tensor in out] == [
        [0, 2, 2, 4],
        [[2, 10, 7], [0, 10, 7], [2, 10, 7]],
        [[2, 7, 5], [0, 7, 5], [2, 7, 5]],
        [0, 2, 0, 1, -1, -1],
        [2, 0, 4, 3, -1, 1],
        [0, 128, 128, 256],
    ]


@pytest.mark.parametrize(
    ("routes", "is_gated", "blockscale", "first", "second"),
    [
        (64, True, False, [10, 64, 7], [7, 64, 5]),
        (64, False, False, [5, 64, 7], [7, 64, 5]),
        (65, True, False, [65, 10, 7], [65, 7, 5]),
        (64, False, True, [64, 5, 7], [64, 7, 5]),
    ],
)
def test_cutlass_swaps_small_problems(device, routes, is_gated, blockscale, first, second):
    out = check(CUTLASS, device, int32([[0]] * routes), 1, 5, 7, is_gated, blockscale)
    assert (out[1].tolist(), out[2].tolist()) == ([first], [second])
    assert (out[5] is not None) == blockscale


@every_sorter
@every_way
@pytest.mark.parametrize(
    ("tokens", "topk", "experts", "block_size"),
    [
        (0, 2, 4, 16),
        (1, 8, 256, 64),
        (1, 1, 1, 1),
        (333, 3, 7, 5),
        (700, 8, 130, 32),
        (9, 40, 3, 2),
    ],
)
def test_random_routes(device, name, way, tokens, topk, experts, block_size):
    sort(name, device, random_ids(tokens, topk, experts), experts, block_size, way)


@every_way
@pytest.mark.parametrize("experts", [5, 300, 4096])
def test_expert_map_and_mask(device, way, experts):
    ids = random_ids(400, 4, experts)
    expert_map = random_ids(1, experts, experts)[0]
    check(ALIGN, device, ids, expert_map, experts, 4, key=300 + way)
    for mask in (expert_map % 3, torch.zeros_like(expert_map)):
        arguments = ids, torch.rand(ids.shape), mask, experts, 0, torch.float32, 4
        check(SORTING, device, *arguments, key=310 + way)


@every_sorter
@pytest.mark.parametrize("ids", [[[0, 0, 0, 0]], [[0, 1, 1, 1]]])
def test_repeated_ids_each_count(device, name, ids):
    sort(name, device, int32(ids), 2, block_size=2)


@every_sorter
@pytest.mark.parametrize(("experts", "way"), [(257, 0), (1023, 1), (1025, 2), (4096, 1), (4096, 2)])
def test_many_experts(device, name, experts, way):
    ids = random_ids(300, 4, experts)
    ids[::3, 1] = experts - 1
    sort(name, device, ids, experts, way=way)


@every_sorter
def test_65536_routes_to_one_expert(device, name):
    sort(name, device, torch.full((8192, 8), 256, dtype=torch.int32), 257)


@pytest.mark.parametrize(
    ("routes", "experts"),
    [(6144, 256), (6145, 256), (70000, 384), (131072, 256), (131073, 256)],
)
def test_both_sides_of_each_threshold(device, routes, experts):
    sort(ALIGN, device, random_ids(routes, 1, experts), experts)


@every_sorter
@every_way
def test_strided_and_wide_ids(device, name, way):
    ids = torch.full((40, 16), 1)
    ids[:, 1:9] = random_ids(40, 8, 6)
    ids[0, 1:4] = torch.tensor([2**32, 2**32 - 1, -(2**32) + 1])  # 0, -1 and 1 if truncated.
    weights = torch.full((40, 16), 1e9)
    weights[:, :8] = torch.rand(40, 8)
    sort(name, device, ids[:, 1:9], 6, way=way, weights=weights[:, :8])
    sort(name, device, ids.int().T, 6, way=way, weights=torch.rand(40, 16).T)


def test_unrouted_tokens_leak_nothing(device):
    weights = torch.tensor([[0.5, torch.nan], [torch.nan, torch.nan]])
    out = sort(SORTING, device, int32([[0, -1], [-1, -1]]), 2, 4, weights=weights)
    assert out[1].tolist() == [0.5] + [0] * 9


@pytest.mark.parametrize(("model_dim", "guard"), [(1, 1), (7, 3), (1001, 9)])
def test_moe_buf_may_have_any_size_and_alignment(device, model_dim, guard):
    arguments = random_ids(5, 2, 4), torch.rand(5, 2), None, 4, model_dim, torch.int8
    check(SORTING, device, *arguments, guard=guard)


@every_way
def test_every_run_gives_the_same_bits(gpu, way):
    ids = random_ids(8192, 8, 4).to(gpu)
    runs = [ops.moe_align_block_size(ids, None, 4, 16, tiling_key=300 + way)[0] for _ in range(50)]
    assert all(torch.equal(run, runs[0]) for run in runs)


@every_sorter
@every_way
def test_a_sort_that_starts_early_waits_for_its_router(gpu, name, way):
    logits = torch.randn(2048, 256, device=gpu)

    def route_and_sort(between):
        weights, ids = ops.topk_softmax(logits, 8)[:2]
        between()
        arguments = arguments_of(name, ids, weights, 256, 16)
        return getattr(ops, name)(*arguments, tiling_key=FIRST_KEYS[name] + way)

    route_and_sort(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = route_and_sort(lambda: None)
    for _ in range(50):
        logits.normal_()
        graph.replay()
        torch.testing.assert_close(got, route_and_sort(torch.cuda.synchronize), rtol=0, atol=0)


def huge(tokens, topk):
    return torch.zeros(1, 1, dtype=torch.int32).expand(tokens, topk)


IDS, WEIGHTS, F32 = huge(3, 2), torch.zeros(3, 2), torch.float32


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        (ALIGN, (IDS, None, 0, 4), "num_experts is 0"),
        (ALIGN, (IDS, None, 4, 0), "block_size is 0"),
        (ALIGN, (IDS, None, 60000, 1), r"60000 experts, but .* memory can sort for \d{4}"),
        (ALIGN, (IDS, int32([0, 1]), 4, 4), r"expert_map is int32\[2\], but must be .*int32\[4\]"),
        (ALIGN, (WEIGHTS, None, 4, 4), "topk_ids is float32"),
        (ALIGN, (huge(M, 1), None, 1, 2), "2147483648 positions, which overflows"),
        (SORTING, (IDS, WEIGHTS[:2], None, 4, 8, F32), r"topk_weights is float32\[2, 2\]"),
        (SORTING, (IDS, WEIGHTS, None, 4, -1, F32), "model_dim is -1"),
        (SORTING, (huge(1, 128), huge(1, 128).float(), None, 4, 8, F32), "128 columns"),
        (SORTING, (huge(2**24, 1), huge(2**24, 1).view(F32), None, 4, 0, F32), "16777216 tokens"),
        (CUTLASS, (IDS[0], 4, 8, 8), "topk_ids has 1 dimensions"),
        (CUTLASS, (IDS, 0, 8, 8), "num_experts is 0"),
        (CUTLASS, (IDS, M // 3 + 1, 8, 8), "num_experts is 715827883"),
        (CUTLASS, (IDS, 4, 0, 8), "n is 0"),
        (CUTLASS, (IDS, 4, M // 2 + 1, 8), "n is 1073741824, outside 1 to 1073741823"),
        (CUTLASS, (IDS, 4, M + 1, 8, False), "n is 2147483648, outside 1 to 2147483647"),
        (CUTLASS, (IDS, 4, 8, 0), "k is 0"),
        (CUTLASS, (IDS, 4, 8, M + 1), "k is 2147483648"),
        (CUTLASS, (huge(2**30, 2), 4, 8, 8), "1073741824 × 2 routes, which overflows"),
        (CUTLASS, (huge(M - 507, 1), 4, 8, 8, True, True), "2147483140 routes, padded to 128"),
    ],
)
def test_bad_arguments_are_refused_with_their_values(name, arguments, message):
    with pytest.raises(InvalidArgumentError, match=f"{name}: .*{message}"):
        getattr(ops, name)(*arguments)


@pytest.mark.parametrize(("n", "is_gated"), [(M // 2, True), (M, False)])
def test_cutlass_takes_the_largest_sizes(device, n, is_gated):
    check(CUTLASS, device, int32([[0, 1]]), 2, n, M, is_gated)


def test_cutlass_takes_tokens_with_no_routes(device):
    assert sort(CUTLASS, device, huge(3, 0), 2)[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ({"expert_offsets": int32([0] * 4)}, r"expert_offsets is int32\[4\], .* int32\[5\]"),
        ({"problem_sizes1": int32([0] * 12)}, "problem_sizes1 has 1 dimensions"),
        ({"problem_sizes2": int32([[0] * 4] * 3).T}, "problem_sizes2 .* must be contiguous"),
        ({"input_permutation": torch.zeros(6).long()}, r"input_permutation is int64\[6\]"),
        ({"output_permutation": int32([0] * 7)}, r"output_permutation is int32\[7\]"),
        ({"blockscale_offsets": int32([0] * 5)}, "an output only when blockscale"),
    ],
)
def test_cutlass_refuses_outputs_that_do_not_fit(out, message):
    with pytest.raises(InvalidArgumentError, match=message):
        ops.get_cutlass_moe_mm_data(IDS, 4, 8, 8, out=out)


def test_cutlass_refuses_tensors_on_two_devices(gpu):
    with pytest.raises(InvalidArgumentError, match="expert_offsets is on cpu"):
        ops.get_cutlass_moe_mm_data(IDS.to(gpu), 4, 8, 8, out={"expert_offsets": int32([0] * 5)})


def test_a_short_output_is_refused():
    with pytest.raises(InvalidArgumentError, match=r"sorted_token_ids is int32\[17\].*\[18\]"):
        ops.moe_align_block_size(IDS, None, 4, 4, out={"sorted_token_ids": int32([0] * 17)})


@every_way
def test_ids_that_change_during_the_sort_cause_no_write_out_of_bounds(way):
    """A late peer's can, in a window. Routes that were counted for the first expert, and are placed
    for the last, would lie past the end."""
    routes, ended = 2000, threading.Event()
    ids, weights = torch.zeros(routes, 1, dtype=torch.int32), torch.ones(routes, 1)
    room = torch.full((2 * routes + 1,), -7, dtype=torch.int32)

    def flip(values):
        while not ended.is_set():
            values ^= 1

    thread = threading.Thread(target=flip, args=(ids.numpy(),))
    thread.start()
    try:
        for _ in range(10):
            out, key = {"sorted_token_ids": room[: routes + 1]}, FIRST_KEYS[SORTING] + way
            ops.moe_sorting(ids, weights, None, 2, 0, torch.bfloat16, 1, out=out, tiling_key=key)
    finally:
        ended.set()
        thread.join()
    assert (room[routes + 1 :] == -7).all()
