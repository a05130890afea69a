// A dispatch by rank into the window, whose finish step regroups the received rows by expert.
//
// Only the device knows how many rows arrived, so the kernel divides the counting sort among its
// blocks. With few routes, each block counts them all. With more, each counts its share, and a grid
// barrier follows.
#include "tiling/exchange/dispatch_by_expert.h"

#include "op_kernel/exchange/convert_dispatch_output.h"
#include "op_kernel/exchange/dispatch.h"

namespace tilemoe::ops::dispatch_by_expert {
namespace {

namespace convert = convert_dispatch_output;

// Up to this many routes, each block counts them all.
constexpr int32_t kRecountedRoutes = 8192;

// The inner dispatch gets no row outputs, so its rows stay in the window.
__device__ dispatch::Tensors for_dispatch(const Tensors& t) {
  dispatch::Tensors by_rank{};
  by_rank.x = t.x;
  by_rank.topk_ids = t.topk_ids;
  by_rank.topk_weights = t.topk_weights;
  by_rank.scales = t.scales;
  by_rank.layer_id = t.layer_id;
  by_rank.recv_rows = t.recv_rows;
  by_rank.token_slots_out = t.token_slots;
  by_rank.rank_counts_out = t.rank_counts;
  by_rank.dispatch_id_out = t.dispatch_id;
  return by_rank;
}

__device__ convert::Tensors for_convert(const Tensors& t, const Tiling& tiling, const Link& link) {
  const WindowLayout& window = tiling.by_rank.link.window;
  return {
      .x = {link.own(window.recv_x), tiling.hidden, 1},
      .scales = {link.own(window.recv_scales), tiling.by_rank.scales, 1},
      .topk_ids = {link.own(window.recv_topk_ids), tiling.by_rank.layout.topk, 1},
      .src_pos = link.own(window.recv_src),
      .total = nullptr,
      .packed_x = t.packed_x,
      .packed_scales = t.packed_scales,
      .count = t.count,
      .src_info = t.src_info,
      .layout_range = t.layout_range,
      .slot_map = t.slot_map,
      .dropped = t.dropped,
  };
}

// Narrows the tiling for a full window to the `rows` that arrived. Each block gets whole rows.
__device__ convert::Tiling narrowed(convert::Tiling tiling, int rows) {
  sorting::Tiling& sort = tiling.sort;
  const int topk = sort.columns.value;
  tiling.rows = rows;
  sort.routes = {rows * topk, ceil_div(rows, block::count()) * topk};
  sort.per_ranker = round_up(ceil_div(sort.routes.per_block, sort.rankers), wave::kSize);
  if (sort.routes.total <= kRecountedRoutes) sort.way = sorting::Way::kRecount;
  return tiling;
}

// Returns whether all blocks came to the grid barrier.
__device__ bool regroup(const Tensors& t, const Tiling& whole, const Link& link, int rows) {
  const convert::Tensors arrived = for_convert(t, whole, link);
  const convert::Tiling tiling = narrowed(whole.regrouping, rows);
  std::byte* workspace = link.context.workspace;
  if (tiling.sort.way == sorting::Way::kTable) {
    sorting::count_share(tiling.sort, convert::Input(arrived, tiling), workspace);
    link.barrier_arrive(kThirdBarrier);
    if (!link.barrier_wait(kThirdBarrier)) return false;
  }
  convert::assign_slots(arrived, tiling, workspace, [&](int expert, int routes, int kept) {
    faults::warn(link, FaultKind::kOverflow, link.rank(), expert, routes, kept);
  });
  convert::scatter_share(arrived, tiling);

  const int routes = tiling.sort.routes.total;
  const float* weights = link.own(link.tiling.window.recv_topk_weights);
  sorting::for_range(0, whole.by_rank.has_weights ? routes : 0,
                     [&](int route) { t.recv_topk_weights[route] = weights[route]; });
  sorting::for_range(routes, whole.regrouping.sort.routes.total,
                     [&](int route) { t.slot_map[route] = convert::kNoSlot; });
  return true;
}

// Empties the outputs, so that kernels after a failed call find nothing to do. Each block that
// gives up writes them all: right at the deadline another block may still succeed, and then every
// word is either valid or empty.
__device__ void report_nothing(const Tensors& t, const convert::Tiling& tiling) {
  const auto fill = [](auto* words, int64_t count, int32_t value) {
    for (const int64_t i : block::by_thread(count)) store_relaxed(words + i, value);
  };
  fill(t.slot_map, tiling.sort.routes.total, convert::kNoSlot);
  fill(t.src_info, tiling.slots, -1);
  fill(t.layout_range, tiling.sort.experts, 0);
  fill(t.count, tiling.local_experts, 0);
  fill(t.dropped, 1, 0);
}

template <dispatch::Key kKey>
TILEMOE_KERNEL(kExchangeThreads)
void dispatch_by_expert(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling,
                        TILEMOE_IN Context context) {
  const dispatch::Tensors by_rank = for_dispatch(t);
  const dispatch::Dispatch<kKey, false> exchange(by_rank, tiling.by_rank, context);
  const Link& link = exchange.link();
  exchange.process([&](bool ok) {
    // The count is in shared memory, which the sort overwrites after await_done's block barrier.
    const int rows = exchange.received();
    if (ok && link.await_done() && regroup(t, tiling, link, rows)) {
      link.close();
    } else {
      if (block::index() == 0) exchange.write_counts(false);
      report_nothing(t, tiling.regrouping);
    }
  });
}

const RegisterEarlyKernels kKernels(
    kOp, {
             {kOneLaysOut, kernel_entry<dispatch_by_expert<dispatch::kOneLaysOut>>()},
             {kAllLayOut, kernel_entry<dispatch_by_expert<dispatch::kAllLayOut>>()},
         });

}  // namespace
}  // namespace tilemoe::ops::dispatch_by_expert
