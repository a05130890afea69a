// What the GEMM and the kernels around it start from: their operands, and the schedule of row
// tiles.
#pragma once

#include "op_kernel/platform/loops.h"
#include "op_kernel/platform/math.h"
#include "op_kernel/platform/matrix.h"
#include "tiling/arguments.h"
#include "tiling/gemm/schedule.h"

namespace tilemoe::gemm {

// An operand with its address resolved. Its strides count bytes.
struct View {
  std::byte* data;
  Strides strides;
  DType dtype;

  __device__ explicit operator bool() const { return data != nullptr; }

  template <class T = std::byte>
  __device__ T* at(int64_t outer, int64_t inner = 0) const {
    return as_global(reinterpret_cast<T*>(data + outer * strides.outer + inner * strides.inner));
  }

  // An element of any float dtype, or `otherwise` if the call lacks the operand.
  __device__ float value(int64_t outer, int64_t inner, float otherwise) const {
    if (data == nullptr) return otherwise;
    if (dtype == DType::kFloat32) return *at<float>(outer, inner);
    const uint16_t bits = *at<uint16_t>(outer, inner);
    return dtype == DType::kFloat16 ? to_float(Half{bits}) : to_float(BFloat16{bits});
  }

  // Every row's address is a multiple of the lowest bit set here.
  __device__ uint64_t alignment() const {
    return reinterpret_cast<uintptr_t>(data) | strides.outer | strides.inner;
  }
};

struct Route {
  int32_t index;
  int32_t token;
  int32_t choice;
};

class KernelArgs {
 public:
  __device__ KernelArgs(const Arguments& arguments, const Schedule& schedule,
                        const Context& context)
      : arguments_(arguments), schedule_(schedule), context_(context) {}

  __device__ View view(const Operand& operand) const {
    const int64_t* words = arguments_.words;
    const int word = operand.space == Space::kArguments ? operand.offset / sizeof(int64_t) : 0;
    const auto in_bytes = [&](int64_t stride) {
      return (stride < 0 ? words[word - stride] : stride) * operand.itemsize;
    };
    std::byte* data = nullptr;
    if (operand.space == Space::kArguments) data = global_at(words[word]);
    if (operand.space == Space::kWorkspace) data = context_.workspace + operand.offset;
    const Strides& strides = operand.strides;
    return {data,
            {in_bytes(strides.outer), in_bytes(strides.inner), in_bytes(strides.column)},
            operand.dtype};
  }

  // An operand that is indexed by token, from this chunk's first. The workspace holds one chunk.
  __device__ View rows(const Operand& operand) const {
    View rows = view(operand);
    if (rows && operand.space == Space::kArguments) rows.data += first_token() * rows.strides.outer;
    return rows;
  }

  // All chunks are of one size, so the last may begin with some tokens that are already done.
  __device__ int repeated_tokens() const {
    return context_.round * schedule_.chunk_tokens - first_token();
  }

  template <class T>
  __device__ T* scratch(Region<T> region) const {
    return as_global(region.in(context_.workspace));
  }

  __device__ int experts() const { return schedule_.experts; }

  __device__ bool is_unsorted() const {
    return kAbilities.spare_scalar_registers && schedule_.unsorted;
  }

  __device__ bool has_few_routes() const { return is_unsorted() && schedule_.chunk_tokens > 1; }

  // Whether an earlier launch listed the row tiles in the workspace. Otherwise they are computed.
  __device__ bool listed() const { return !is_dense() && !is_unsorted(); }

  __device__ int tiles_for(int rows) const {
    return schedule_.tile_rows.quotient(rows + schedule_.tile_rows.value - 1);
  }

  // If has_few_routes(), sm90/few_routes.h takes the place of this and the next two.
  __device__ int tile_count() const {
    if (listed()) return *scratch(schedule_.tile_count);
    return is_unsorted() ? schedule_.choices.value : tiles_for(schedule_.chunk_tokens);
  }

  // The run that a row tile belongs to. For a single token this calls `await()` just before it
  // reads the id, so that the address arithmetic comes before a PDL wait.
  template <class Await = NoWait>
  __device__ Run run(int tile, Await await = {}) const {
    if (listed()) return scratch(schedule_.runs)[tile];
    if (is_unsorted()) return single_token_run(tile, await);
    // Clang would merge a bare load with the list's, into one flat load on AMD.
    return {0, 0, least(schedule_.chunk_tokens, schedule_.tokens), 0};
  }

  template <class Await = NoWait>
  __device__ RowTile tile(int index, Await await = {}) const {
    const Run whole = run(index, await);
    const int32_t rows = schedule_.tile_rows.value;
    return whole.part((index - whole.first_tile) * rows, rows);
  }

  // All routes of one expert, found in the list, which is in the order of the experts. It is not
  // for an unsorted schedule.
  __device__ RowTile routes_of(int expert) const {
    if (is_dense()) return {expert, 0, schedule_.tokens};
    const Run* runs = scratch(schedule_.runs);
    for (int low = 0, high = *scratch(schedule_.tile_count); low < high;) {
      const int middle = low + (high - low) / 2;
      const Run run = runs[middle];
      if (run.expert == expert) return {expert, run.first, run.rows};
      low = run.expert < expert ? middle + 1 : low;
      high = run.expert < expert ? high : run.first_tile;
    }
    return {expert, 0, 0};
  }

  // The launch that lists the row tiles calls this for each.
  __device__ void list(int tile, const Run& run) const {
    scratch(schedule_.runs)[tile] = run;
    if (schedule_.chained) *finished(tile) = 0;
  }

  __device__ bool chained() const { return schedule_.chained; }
  __device__ int32_t* finished(int tile) const { return scratch(schedule_.finished) + tile; }
  __device__ bool is_first_gemm() const { return context_.part == 0; }

  // One thread of the launch that lists the row tiles gives their count, and resets the counters.
  __device__ void close_list(int tiles) const {
    *scratch(schedule_.tile_count) = tiles;
    for (const int i : one_by_one(schedule_.gemms + schedule_.slabs))
      scratch(schedule_.tile_counters)[i] = 0;
  }

  // How many work tiles this GEMM's blocks have drawn, beyond the one that each starts on.
  __device__ int32_t* tile_counter() const {
    return scratch(schedule_.tile_counters) + context_.part;
  }

  __device__ int32_t* stored_tiles(int slab) const {
    return scratch(schedule_.tile_counters) + schedule_.gemms + slab;
  }

  __device__ Route route(int32_t index) const {
    return {index, schedule_.choices.quotient(index), schedule_.choices.remainder(index)};
  }

  __device__ Route last_route() const {
    return route(schedule_.chunk_tokens * schedule_.choices.value - 1);
  }

  __device__ Route route(const RowTile& tile, int row) const {
    return checked(unchecked_route(tile.first + row));
  }

  // Its two halves, for a caller that has work to do while the load is under way.
  __device__ uint32_t unchecked_route(int32_t position) const {
    const bool sorted = has_ids(schedule_.routing.source) && listed();
    return sorted ? scratch(schedule_.order)[position] : position;
  }

  // Ids that change while they are sorted, as a late peer's can after a timeout, leave positions
  // unwritten. Whatever those hold must still name a route.
  __device__ Route checked(uint32_t index) const {
    return route(static_cast<int32_t>(least<uint32_t>(index, last_route().index)));
  }

  __device__ RouteWeight& route_weight(int32_t route) const {
    return scratch(schedule_.route_weights)[route];
  }

  // As the caller gave it.
  __device__ float topk_weight(Route route) const {
    return rows(schedule_.routing.weights).value(route.token, route.choice, 1);
  }

  // Whether the route's id is one of the `count` that follow the named experts.
  __device__ bool is_identity(Route route, int count) const {
    const View ids = rows(schedule_.routing.ids);
    const int64_t id = ids.dtype == DType::kInt64 ? *ids.at<int64_t>(route.token, route.choice)
                                                  : *ids.at<int32_t>(route.token, route.choice);
    const int32_t first = schedule_.named_experts;
    return id >= first && id < first + count;
  }

  // The expert here that a route's id names, or -1. `await` is as for run().
  template <class Await = NoWait>
  __device__ int32_t expert_of(Route route, Await await = {}) const {
    const Routing& routing = schedule_.routing;
    const std::byte* at = rows(routing.ids).at(route.token, route.choice);
    const View map = view(routing.map);
    await();
    uint64_t id = routing.ids.itemsize == 8 ? *reinterpret_cast<const int64_t*>(at)
                                            : int64_t{*reinterpret_cast<const int32_t*>(at)};
    if (map && id < static_cast<uint64_t>(schedule_.named_experts))
      id = *map.at<uint32_t>(static_cast<int64_t>(id));
    return id < static_cast<uint64_t>(schedule_.experts) ? static_cast<int32_t>(id) : -1;
  }

  // With no sort to write the route weights, the first GEMM's block 0 does, with its first
  // `threads`. Without kTokens there is only one token.
  template <bool kTokens = false>
  __device__ void write_route_weights(int threads) const {
    if (!is_unsorted() || context_.part != 0 || block::index() != 0) return;
    const int routes = schedule_.choices.value * (kTokens ? schedule_.chunk_tokens : 1);
    for (const int i : Stride<int>{block::thread(), routes, threads})
      route_weight(i) = {topk_weight(route(i)),
                         expert_of(kTokens ? route(i) : Route{i, 0, i}) >= 0};
  }

 private:
  // It has no rows if the route's expert is not here.
  template <class Await>
  __device__ Run single_token_run(int choice, Await await) const {
    const int32_t expert = expert_of({choice, 0, choice}, await);
    return {greatest(expert, 0), choice, expert >= 0 ? 1 : 0, choice};
  }

  __device__ bool is_dense() const { return schedule_.routing.source == Source::kDense; }

  __device__ int first_token() const {
    return least(context_.round * schedule_.chunk_tokens,
                 schedule_.tokens - schedule_.chunk_tokens);
  }

  const Arguments& arguments_;
  const Schedule& schedule_;
  const Context& context_;
};

}  // namespace tilemoe::gemm
