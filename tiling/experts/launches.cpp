#include "tiling/experts/launches.h"

#include <algorithm>
#include <tuple>

#include "tiling/gemm/heuristics.h"

namespace tilemoe::experts {
namespace {

bool present(const Operand& operand) { return operand.space != Space::kNowhere; }

// The launches for `tokens` of a problem's tokens.
class Chunk {
 public:
  Chunk(const Problem& problem, int64_t tokens, Plan& plan)
      : problem_(problem),
        tokens_(tokens),
        routes_(tokens * problem.choices),
        expected_routes_(problem.expected_routes * tokens / std::max<int64_t>(problem.tokens, 1)),
        plan_(plan),
        tiling_(plan.make_tiling<Tiling>()) {
    plan.prefer(best_key(problem, expected_routes_, plan.platform));
    shape_ = shape_of(plan.key());
    if (plan.key() >= kHopperNarrow) require_hopper(plan.platform, plan.key());
    if (tokens == 0) return;
    schedule();
    shape_blocks();

    const GemmDesc& first = problem.first;
    const DType dtype = first.weights.dtype;
    const bool two_gemms = present(problem.second.weights);
    // Hopper's narrow blocks quantise a lone route's row themselves, by groups.
    const bool on_the_way =
        itemsize(dtype) == 1 && plan.key() == kHopperNarrow && tiling_.schedule.single_token;
    const Scaled h =
        two_gemms ? by_route(plan.workspace, on_the_way ? DType::kFloat32 : dtype, first.columns)
                  : problem.out;

    // What only the first product needs shares its place with y.
    Arena early = plan.workspace;
    const bool as_it_is = problem.x.values.dtype == dtype || (on_the_way && first.block_scales);
    const Scaled x = as_it_is ? problem.x : quantize_x(early);
    if (h.values.itemsize == 1 && tile_columns(first) % kGroupColumns != 0) {
      const Scaled exact = by_route(early, DType::kFloat32, first.columns);
      multiply(0, x, first, exact);
      // Rows of the workspace may be converted whether they are routed or not.
      const bool by_tile = !two_gemms || !has_ids(problem.routing.source);
      quantize(1, {exact.values, {}, h, first.columns, true, true, by_tile});
    } else if (first.splits() > 1) {
      const Scaled splits =
          by_route(early, DType::kFloat32, int64_t{first.splits()} * first.columns);
      multiply(0, x, first, splits);
      sum_splits(splits.values);
    } else {
      multiply(0, x, first, h);
    }

    if (problem.summed) {
      const Scaled y = by_route(plan.workspace, problem.out.values.dtype, problem.second.columns);
      multiply(1, h, problem.second, y);
      sum(y.values);
    } else if (two_gemms) {
      multiply(1, h, problem.second, problem.out);
    }
    if (early.size() > plan.workspace.size()) plan.workspace = early;
  }

 private:
  int32_t tile_columns(const GemmDesc& desc) const { return shape_.b_rows / desc.parts(); }
  int32_t work_per_tile(const GemmDesc& desc) const {
    return ceil_div(desc.columns, tile_columns(desc)) * desc.splits();
  }

  Scaled by_route(Arena& workspace, DType dtype, int64_t columns) const {
    const auto rows = [&](DType type, int64_t width) {
      return scratch(workspace, type, tokens_, {problem_.choices * width, width});
    };
    return {rows(dtype, columns), itemsize(dtype) == 1
                                      ? rows(DType::kFloat32, ceil_div(columns, kGroupColumns))
                                      : Operand{}};
  }

  // A GPU's blocks are many, for it to balance. The twin's loop.
  int32_t blocks_for(int64_t items, int64_t per_core) const {
    const Platform& platform = plan_.platform;
    const int64_t most = platform.cores * (platform.vendor == Vendor::kCpu ? 1 : per_core);
    return static_cast<int32_t>(std::clamp<int64_t>(items, 1, most));
  }

  int32_t threads_for(int64_t items) const {
    const Platform& platform = plan_.platform;
    return static_cast<int32_t>(
        std::clamp<int64_t>(round_up(items, platform.wave), platform.wave,
                            std::min(kHelperThreads, platform.max_threads)));
  }

  int64_t named_experts() const { return std::max(problem_.experts, problem_.global_experts); }

  void schedule() {
    const Routing& routing = problem_.routing;
    // Without a sort the first product writes the shares, so it cannot also read them.
    const bool single_token = tokens_ == 1 && has_ids(routing.source) && !problem_.first.weighted &&
                              allows_single_token(plan_.platform.wave);
    const int64_t runs = single_token ? routes_ : std::min(named_experts(), routes_);
    most_tiles_ = (routes_ + runs * (shape_.rows - 1)) / shape_.rows;
    const bool listed = routing.source != Source::kDense && !single_token;
    const bool sorted = listed && has_ids(routing.source);
    tiling_.schedule = {
        .routing = routing,
        .experts = static_cast<int32_t>(problem_.experts),
        .named_experts = static_cast<int32_t>(named_experts()),
        .tokens = static_cast<int32_t>(problem_.tokens),
        .chunk_tokens = static_cast<int32_t>(tokens_),
        .choices = Divisor::of(problem_.choices),
        .tile_rows = Divisor::of(shape_.rows),
        .single_token = single_token,
        .tile_count = plan_.workspace.add<int32_t>(listed ? 1 : 0),
        .tile_counters = plan_.workspace.add<int32_t>(listed ? 2 : 0),
        .tiles = plan_.workspace.add<Tile>(listed ? most_tiles_ : 0),
        .order = plan_.workspace.add<int32_t>(sorted ? most_tiles_ * shape_.rows : 0),
        .route_weights = plan_.workspace.add<RouteWeight>(has_ids(routing.source) ? routes_ : 0),
    };
    if (routing.source == Source::kLists) unsort();
    if (routing.source == Source::kLogits) {
      choose_and_sort();
    } else if (sorted) {
      sort();
    } else if (listed) {
      cut();
    }
  }

  void make_room_for_ids() {
    Routing& routing = tiling_.schedule.routing;
    routing.ids = scratch(plan_.workspace, DType::kInt32, tokens_, {problem_.choices, 1});
    routing.weights = scratch(plan_.workspace, DType::kFloat32, tokens_, {problem_.choices, 1});
  }

  // One launch does both, if the block that sorts has a wave for each token.
  void choose_and_sort() {
    const Platform& platform = plan_.platform;
    make_room_for_ids();
    const router::Tiling router = router::tiling_for(problem_.router, platform);
    tiling_.choice = {problem_.logits, router, problem_.router.small_groups};
    const int32_t threads = sorting::threads_on(platform);
    const int64_t choosing_bytes = int64_t{threads / platform.wave} * router.wave_bytes;
    const bool single_token = tiling_.schedule.single_token;
    if (!single_token && tokens_ <= threads / platform.wave &&
        choosing_bytes <= platform.shared_bytes) {
      Arena shared(16);
      tiling_.sort = sorting::tile_for_one_block(sort_problem(), platform, shared);
      plan_.launches.push_back(
          {kChooseAndPlace, 1, threads, std::max(choosing_bytes, shared.size())});
      return;
    }
    Launch launch = router::launch_for(router, platform);
    launch.stage = kChoose;
    plan_.launches.push_back(launch);
    if (!single_token) sort();
  }

  // Part 0 clears the ids and part 1 fills them. A lone block does both.
  void unsort() {
    constexpr int64_t kLoneBlockRoutes = 4096;
    make_room_for_ids();
    tiling_.lists = problem_.lists;
    const int32_t threads = threads_for(problem_.lists.capacity);
    const int32_t blocks = routes_ <= kLoneBlockRoutes ? 1 : blocks_for(routes_ / threads, 1);
    for (int32_t part = 0; part < std::min(blocks, 2); ++part)
      plan_.launches.push_back({kUnsort, blocks, threads, 0, part});
  }

  sorting::Problem sort_problem() const {
    return {.rows = tokens_,
            .columns = problem_.choices,
            .experts = named_experts(),
            .wide_ids = tiling_.schedule.routing.ids.itemsize == 8,
            .block_size = shape_.rows};
  }

  void sort() {
    const sorting::Problem problem = sort_problem();
    tiling_.sort = sorting::add_launches(problem, best_way(problem, plan_.platform), plan_);
  }

  void cut() {
    const int64_t waves = ceil_div(problem_.choices, shape_.rows);
    plan_.launches.push_back({kCut, 1, threads_for(waves * plan_.platform.wave)});
  }

  // Beside block scales x gets a scale for each group, and otherwise one for each row.
  Scaled quantize_x(Arena& workspace) {
    const GemmDesc& desc = problem_.first;
    const bool per_route = present(problem_.x_smooth) || !has_ids(problem_.routing.source);
    const auto rows = [&](DType dtype, int64_t width, int64_t k_block) {
      return scratch(workspace, dtype, tokens_,
                     per_route ? Strides{problem_.choices * width, width, k_block}
                               : Strides{width, 0, k_block});
    };
    const Scaled x{rows(desc.weights.dtype, desc.k, 1),
                   desc.block_scales ? rows(DType::kFloat32, ceil_div(desc.k, kGroupColumns), 1)
                                     : rows(DType::kFloat32, 1, 0)};
    quantize(0, {problem_.x.values, problem_.x_smooth, x, desc.k, per_route, desc.block_scales,
                 per_route});
    return x;
  }

  void quantize(int32_t part, const Quantization& given) {
    const int32_t wave = plan_.platform.wave;
    Quantization& what = tiling_.quantizations[part] = given;
    const int64_t rows = what.by_tile     ? most_tiles_ * shape_.rows
                         : what.per_route ? routes_
                                          : tokens_;
    what.pieces = Divisor::of(ceil_div(what.columns, 2 * kVector * wave));
    const int64_t pieces = rows * what.pieces.value;
    what.by_pieces = what.per_group && !present(what.smooth) && what.columns % (2 * kVector) == 0 &&
                     pieces <= INT32_MAX / 2;
    const int32_t threads =
        threads_for(what.by_pieces ? kPieceThreads : ceil_div(what.columns, kVector));
    const int64_t blocks = what.by_pieces ? ceil_div(pieces, threads / wave) : rows;
    plan_.launches.push_back(
        {kQuantize, blocks_for(blocks, kHelperThreads / threads * (what.by_pieces ? 1 : 4)),
         threads, threads / wave * int64_t{sizeof(float)}, part});
  }

  // Hopper's blocks work ahead from item to item, so there are only as many as fit at once. All
  // blocks may have more threads than the twin offers to other ops.
  void shape_blocks() {
    const Platform& platform = plan_.platform;
    const int32_t key = plan_.key();
    const bool hopper = key >= kHopperNarrow;
    const int64_t items =
        most_tiles_ * std::max(work_per_tile(problem_.first), work_per_tile(problem_.second));
    const int32_t sharing = key == kHopperNarrow
                                ? narrow_blocks_a_core(items, problem_.second.k_blocks(), platform)
                                : 1;
    std::tie(tiling_.layout, gemm_launch_.shared_bytes) = lay_out(key, platform, sharing);
    const bool scaled = key == kHopperWide && problem_.first.weights.itemsize == 1;
    gemm_launch_.stage = scaled ? kGemmScaled : kGemm;
    gemm_launch_.blocks = blocks_for(items, hopper ? sharing : 16);
    gemm_launch_.threads = shape_.waves() * platform.wave + (hopper ? kProducerThreads : 0);
    if (!hopper) return;
    tiling_.layout.maps = plan_.workspace.add<std::byte>((4 * gemm_launch_.blocks + 1) * kMapBytes);

    // Weights that serve one tile come from memory in long reads, and need not stay in L2. But once
    // other rows fill that, they would leave it before they are used.
    constexpr int64_t kRoomyBytes = 12 << 20;
    if (expected_routes_ > problem_.experts * shape_.rows) return;
    const int64_t route_bytes = problem_.second.row_bytes() + 2 * problem_.second.columns;
    tiling_.layout.blank_map = platform.streaming_map;
    tiling_.layout.evict_first = expected_routes_ * route_bytes <= kRoomyBytes;
  }

  PdlPrefetch prefetch() const {
    if (plan_.launches.size() == 0) return PdlPrefetch::kNothing;
    const int32_t last = plan_.launches[plan_.launches.size() - 1].stage;
    return last == kQuantize || last == gemm_launch_.stage ? PdlPrefetch::kWeights
                                                           : PdlPrefetch::kTensorMaps;
  }

  void multiply(int32_t part, const Scaled& in, const GemmDesc& desc, const Scaled& out) {
    tiling_.gemms[part] = {
        .in = in,
        .desc = desc,
        .out = out,
        .k_blocks = desc.k_blocks(),
        .tile_columns = tile_columns(desc),
        .work_per_tile = work_per_tile(desc),
        .prefetch = prefetch(),
    };
    const int64_t items = most_tiles_ * work_per_tile(desc);
    if (items > INT32_MAX / 2)
      refuse(routes_, " routes of ", desc.columns, " columns are too many for one call");
    Launch launch = gemm_launch_;
    launch.blocks = std::min(launch.blocks, static_cast<int32_t>(items));
    launch.part = part;
    plan_.launches.push_back(launch);
  }

  void sum(const Operand& y) {
    const bool many = problem_.choices > streaming::kSumRows && tokens_ <= plan_.platform.cores;
    const Pieces pieces = Pieces::cut(problem_.second.columns * y.itemsize, plan_.platform,
                                      many ? 1 : streaming::kSumDepth);
    tiling_.sum = {
        .in = y,
        .out = problem_.out.values,
        .weighted = !problem_.first.weighted,
        .rows = {tokens_, static_cast<int32_t>(problem_.choices), pieces},
    };
    const int32_t stage = (many ? kSumManyFp16 : kSumFp16) + (y.dtype == DType::kFloat16 ? 0 : 1);
    plan_.launches.push_back(streaming::launch(stage, tokens_ * pieces.per_row, plan_.platform));
  }

  void sum_splits(const Operand& splits) {
    const GemmDesc& desc = problem_.first;
    const Pieces pieces = Pieces::cut(desc.columns * splits.itemsize, plan_.platform, 1);
    tiling_.sum = {
        .in = splits, .out = problem_.out.values, .rows = {routes_, desc.splits(), pieces}};
    plan_.launches.push_back(
        streaming::launch(kSumSplits, routes_ * pieces.per_row, plan_.platform));
  }

  const Problem& problem_;
  const int64_t tokens_;
  const int64_t routes_;
  const int64_t expected_routes_;
  Plan& plan_;
  Tiling& tiling_;
  Shape shape_{};
  Launch gemm_launch_;  // With the most blocks that are of use.
  int64_t most_tiles_ = 0;
};

// The tokens of a round, in the fewest rounds whose workspace is within the cap.
int64_t chunk_tokens(const Problem& problem, const Plan& plan) {
  const auto bytes = [&](int64_t rounds) {
    Plan trial = plan;
    const Chunk round(problem, ceil_div(problem.tokens, rounds), trial);
    return trial.workspace.size();
  };
  const int64_t cap = problem.max_workspace_bytes;
  if (cap == 0 || bytes(1) <= cap) return problem.tokens;
  int64_t too_few = 1;
  int64_t enough = problem.tokens;
  if (bytes(enough) > cap)
    refuse("max_workspace is ", cap, " bytes, but a single token needs ", bytes(enough));
  while (enough - too_few > 1) {
    const int64_t middle = (too_few + enough) / 2;
    (bytes(middle) <= cap ? enough : too_few) = middle;
  }
  return ceil_div(problem.tokens, enough);
}

}  // namespace

void tile(const Problem& problem, Plan& plan) {
  const int64_t tokens = chunk_tokens(problem, plan);
  const Chunk round(problem, tokens, plan);
  if (tokens > 0) plan.rounds = static_cast<int32_t>(ceil_div(problem.tokens, tokens));
}

}  // namespace tilemoe::experts
