"""The Triton kernels of glue.py.

Those that move rows work on tiles of TILE groups. A group is GROUP columns of one row, which in
fp8 share a scale. `places` holds each route's row, or -1; where it is None, route i has row i.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

CHUNK = tl.constexpr(1024)  # The routes that one block sorts.
_FP8_MAX = tl.constexpr(448.0)


@triton.jit
def _begin(PDL: tl.constexpr):
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def _chunk_of_routes(ids, routes):
    route = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    return route, tl.load(ids + route, route < routes, -1).to(tl.int32)


@triton.jit(do_not_specialize=["routes"])
def count(ids, counts, routes, BINS: tl.constexpr, PDL: tl.constexpr):
    """counts[chunk, expert] is how many of the chunk's routes go to the expert."""
    _begin(PDL)
    _, expert = _chunk_of_routes(ids, routes)
    found = tl.histogram(expert, BINS, expert >= 0)
    tl.store(counts + tl.program_id(0) * BINS + tl.arange(0, BINS), found)


@triton.jit(do_not_specialize=["routes", "rows", "alignment"])
def place(
    ids,
    counts,
    cursors,
    places,
    ends,
    offsets,
    labels,
    block_experts,
    routes,
    rows,
    alignment,
    TOPK: tl.constexpr,
    LABEL: tl.constexpr,
    BINS: tl.constexpr,
    PDL: tl.constexpr,
):
    """Fills in a `Sorted`. A single chunk counts for itself, and `counts` is then None."""
    _begin(PDL)
    chunk, chunks, bins = tl.program_id(0), tl.num_programs(0), tl.arange(0, BINS)
    route, expert = _chunk_of_routes(ids, routes)
    routed = expert >= 0
    if counts is None:
        total = tl.histogram(expert, BINS, routed)
        before = tl.zeros_like(total)
    else:
        totals = tl.zeros([16, BINS], tl.int32)
        befores = tl.zeros([16, BINS], tl.int32)
        for first in range(0, chunks, 16):
            other = first + tl.arange(0, 16)[:, None]
            found = tl.load(counts + other * BINS + bins[None, :], other < chunks, 0)
            totals += found
            befores += tl.where(other < chunk, found, 0)
        total = tl.sum(totals, 0)
        before = tl.sum(befores, 0)
    padded = tl.cdiv(total, alignment) * alignment
    limit = tl.cumsum(padded, 0)
    start = limit - padded
    if chunk == 0:
        tl.store(ends + bins, start + total)
        tl.store(offsets + 1 + bins, limit)
        tl.store(offsets, 0)

    tl.store(cursors + chunk * BINS + bins, start + before)
    tl.debug_barrier()
    row = tl.atomic_add(cursors + chunk * BINS + expert, 1, routed, sem="relaxed")
    tl.store(places + route, tl.where(routed, row, -1), route < routes)

    if LABEL == "token":
        tl.store(labels + row, route // TOPK, routed)
    elif LABEL is not None:
        if LABEL == "route":
            tl.store(labels + row, route, routed)
            tl.store(block_experts + row // alignment, expert, routed & (row % alignment == 0))
            blank = routes
        else:
            tl.store(labels + row, expert, routed)
            blank = -1
            for unused in range(tl.sum(padded, 0) + chunk * CHUNK, rows, chunks * CHUNK):
                spare = unused + tl.arange(0, CHUNK)
                tl.store(labels + spare, blank, spare < rows)
        for step in range(chunk * 8, alignment, chunks * 8):
            padding = (start + total)[:, None] + step + tl.arange(0, 8)[None, :]
            tl.store(labels + padding, blank, padding < limit[:, None])


@triton.jit
def _tile(WIDTH: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr):
    """The row of each of this block's groups, and its number in the row.

    Both stay vectors: Triton would repeat a load of shape [TILE, 1] for each of a thread's columns.
    """
    flat = tl.program_id(0) * TILE + tl.arange(0, TILE)
    return flat // (WIDTH // GROUP), flat % (WIDTH // GROUP)


@triton.jit
def _groups(matrix, row, group, WIDTH: tl.constexpr, GROUP: tl.constexpr):
    first = row.to(tl.int64) * WIDTH + group * GROUP
    return matrix + first[:, None] + tl.arange(0, GROUP)[None, :]


@triton.jit
def _read(matrix, row, group, WIDTH: tl.constexpr, GROUP: tl.constexpr):
    """Zeros for row -1. Nothing is read twice."""
    source = _groups(matrix, row, group, WIDTH, GROUP)
    return tl.load(source, row[:, None] >= 0, 0.0, eviction_policy="evict_first")


@triton.jit
def _write(matrix, row, group, WIDTH: tl.constexpr, GROUP: tl.constexpr, values):
    tl.store(_groups(matrix, row, group, WIDTH, GROUP), values, row[:, None] >= 0)


@triton.jit
def _row_of(places, route, present):
    return tl.where(present, route, -1) if places is None else tl.load(places + route, present, -1)


@triton.jit
def _quantise(values):
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / _FP8_MAX
    return (values * (1 / scale)[:, None]).to(tl.float8e4nv), scale


@triton.jit(do_not_specialize=["tokens", "row_stride", "group_stride"])
def permute(
    x,
    places,
    out,
    scales,
    tokens,
    row_stride,
    group_stride,
    COPIES: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
):
    """Reads and quantises each token once, and writes it to the rows of its routes."""
    _begin(PDL)
    token, group = _tile(WIDTH, GROUP, TILE)
    present = token < tokens
    values = _read(x, tl.where(present, token, -1), group, WIDTH, GROUP)
    if scales is not None:
        values, scale = _quantise(values.to(tl.float32))
    for copy in tl.static_range(COPIES):
        row = _row_of(places, token * COPIES + copy, present)
        _write(out, row, group, WIDTH, GROUP, values)
        if scales is not None:
            target = scales + row * row_stride + group * group_stride
            tl.store(target, scale, row >= 0, eviction_policy="evict_last")


@triton.jit(do_not_specialize=["routes", "row_stride", "group_stride"])
def activate(
    gate_up,
    places,
    out,
    scales,
    routes,
    row_stride,
    group_stride,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
):
    """Goes by route, and so touches no padding."""
    _begin(PDL)
    route, group = _tile(WIDTH, GROUP, TILE)
    row = _row_of(places, route, route < routes)
    gate = _read(gate_up, row, group, 2 * WIDTH, GROUP).to(tl.float32)
    up = _read(gate_up + WIDTH, row, group, 2 * WIDTH, GROUP).to(tl.float32)
    values = gate * tl.sigmoid(gate) * up
    if scales is not None:
        values, scale = _quantise(values)
        tl.store(scales + row * row_stride + group * group_stride, scale, row >= 0)
    _write(out, row, group, WIDTH, GROUP, values)


@triton.jit(do_not_specialize=["tokens"])
def weighted_sum(
    rows,
    places,
    weights,
    y,
    tokens,
    BY_ROUTE: tl.constexpr,
    TOPK: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
):
    _begin(PDL)
    token, group = _tile(WIDTH, GROUP, TILE)
    present = token < tokens
    total = tl.zeros([TILE, GROUP], tl.float32)
    for choice in tl.static_range(TOPK):
        route = token * TOPK + choice
        row = _row_of(places, route, present)
        if BY_ROUTE:
            row = tl.where(row >= 0, route, -1)
        weight = tl.load(weights + route, present, 0.0)
        total += _read(rows, row, group, WIDTH, GROUP).to(tl.float32) * weight[:, None]
    _write(y, tl.where(present, token, -1), group, WIDTH, GROUP, total)
