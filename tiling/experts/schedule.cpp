#include "tiling/experts/schedule.h"

#include <algorithm>

namespace tilemoe::experts {
namespace {

using namespace gemm;

class Scheduling {
 public:
  Scheduling(const Problem& problem, const ScheduleShape& shape, Plan& plan)
      : problem_(problem),
        shape_(shape),
        tokens_(shape.tokens),
        routes_(shape.tokens * problem.choices),
        plan_(plan) {}

  PlannedSchedule add_launches() {
    const Source source = problem_.routing.source;
    const int32_t tile_rows = shape_.tile_rows;
    Arena& workspace = plan_.workspace;
    const bool unsorted = shape_.unsorted;
    const int64_t runs = unsorted && tokens_ == 1 ? routes_ : std::min(named_experts(), routes_);
    const int64_t row_tiles = (routes_ + runs * (tile_rows - 1)) / tile_rows;
    const bool listed = source != Source::kDense && !unsorted;
    const bool sorted = listed && has_ids(source);
    const bool marked = listed && !sorted && shape_.marks_routes;
    const bool chained = shape_.chains && listed;
    const Region<int32_t> counts =
        workspace.add<int32_t>(listed ? 1 + shape_.gemms + shape_.slabs : 0);
    schedule_ = {
        .routing = problem_.routing,
        .experts = static_cast<int32_t>(problem_.experts),
        .named_experts = static_cast<int32_t>(named_experts()),
        .tokens = static_cast<int32_t>(problem_.tokens),
        .chunk_tokens = static_cast<int32_t>(tokens_),
        .choices = Divisor::of(problem_.choices),
        .tile_rows = Divisor::of(tile_rows),
        .gemms = shape_.gemms,
        .unsorted = unsorted,
        .chained = chained,
        .slabs = static_cast<int16_t>(shape_.slabs),
        .tile_count = counts,
        .tile_counters = {counts.offset + int64_t{sizeof(int32_t)}},
        .runs = workspace.add<Run>(listed ? row_tiles : 0),
        .finished = workspace.add<int32_t>(chained ? row_tiles : 0),
        .order = workspace.add<int32_t>(sorted ? routes_ : 0),
        .route_weights = workspace.add<RouteWeight>(has_ids(source) || marked ? routes_ : 0),
    };
    const bool makes_ids = source == Source::kLogits || source == Source::kLists;
    if (makes_ids) {
      schedule_.routing.ids = scratch(workspace, DType::kInt32, tokens_, {problem_.choices, 1});
      schedule_.routing.weights =
          scratch(workspace, DType::kFloat32, tokens_, {problem_.choices, 1});
    }
    if (!makes_ids && !listed) return {schedule_, row_tiles};

    ScheduleTiling& tiling = plan_.make_tiling<ScheduleTiling>();
    tiling.schedule = schedule_;
    if (source == Source::kLists) unsort(tiling);
    if (source == Source::kLogits) {
      choose_and_sort(tiling);
    } else if (sorted) {
      sort(tiling);
    } else if (listed) {
      cut();
    }
    if (marked) mark_routes();
    return {schedule_, row_tiles};
  }

 private:
  int64_t named_experts() const { return std::max(problem_.experts, problem_.global_experts); }

  // One launch does both, if the block that sorts has a wave for each token.
  void choose_and_sort(ScheduleTiling& tiling) {
    const Platform& platform = plan_.platform;
    const router::Tiling router = router::tiling_for(problem_.router, platform);
    tiling.choice = {router, problem_.logits};
    const bool general = problem_.router.general;
    const int32_t threads = sorting::threads_on(platform);
    const int64_t choosing_bytes = int64_t{threads / platform.wave} * router.wave_bytes;
    const bool sorts = !schedule_.unsorted;
    if (sorts && tokens_ <= threads / platform.wave && choosing_bytes <= platform.shared_bytes) {
      Arena shared(16);
      tiling.sort = sorting::tile_for_one_block(sort_problem(), platform, shared);
      plan_.launches.push_back({general ? kChooseGeneralAndPlace : kChooseAndPlace, 1, threads,
                                std::max(choosing_bytes, shared.size())});
      return;
    }
    Launch launch = router::launch_for(router, platform);
    launch.stage = general ? kChooseGeneral : kChoose;
    plan_.launches.push_back(launch);
    if (sorts) sort(tiling);
  }

  // Part 0 clears the ids and part 1 fills them. If one block is enough, part 0 does both.
  void unsort(ScheduleTiling& tiling) {
    constexpr int64_t kOneBlockRoutes = 4096;
    tiling.lists = problem_.lists;
    const int32_t threads = helper_threads(problem_.lists.capacity, plan_.platform);
    const int32_t blocks =
        routes_ <= kOneBlockRoutes ? 1 : plan_.platform.blocks_for(routes_ / threads, 1);
    for (int32_t part = 0; part < std::min(blocks, 2); ++part)
      plan_.launches.push_back({kUnsort, blocks, threads, 0, part});
  }

  sorting::Problem sort_problem() const {
    return {.rows = tokens_,
            .columns = problem_.choices,
            .experts = named_experts(),
            .wide_ids = schedule_.routing.ids.dtype == DType::kInt64,
            .spare_block = true};
  }

  void sort(ScheduleTiling& tiling) {
    const sorting::Problem problem = sort_problem();
    tiling.sort = sorting::add_launches(problem, best_way(problem, plan_.platform), plan_);
  }

  void cut() {
    const int64_t waves = ceil_div(problem_.choices, shape_.tile_rows);
    plan_.launches.push_back(
        {kCut, 1, helper_threads(waves * plan_.platform.wave, plan_.platform)});
  }

  void mark_routes() {
    const int32_t threads = helper_threads(routes_, plan_.platform);
    plan_.launches.push_back(
        {kMarkRoutes, plan_.platform.blocks_for(ceil_div(routes_, threads), 1), threads});
  }

  const Problem& problem_;
  const ScheduleShape& shape_;
  const int64_t tokens_;
  const int64_t routes_;
  Plan& plan_;
  Schedule schedule_{};
};

}  // namespace

PlannedSchedule add_schedule(const Problem& problem, const ScheduleShape& shape, Plan& plan) {
  return Scheduling(problem, shape, plan).add_launches();
}

int32_t helper_threads(int64_t items, const Platform& platform) {
  return static_cast<int32_t>(std::clamp<int64_t>(round_up(items, platform.wave), platform.wave,
                                                  std::min(kHelperThreads, platform.max_threads)));
}

}  // namespace tilemoe::experts
