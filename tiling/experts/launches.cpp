// Which launches make an expert op, and where their rows lie in the workspace.
#include "tiling/experts/launches.h"

#include <algorithm>
#include <array>

#include "tiling/experts/schedule.h"
#include "tiling/experts/sum.h"
#include "tiling/experts/training.h"
#include "tiling/gemm/launches.h"

namespace tilemoe::experts {
namespace {

using namespace gemm;

// The format that A needs to meet these weights: their dtype, and scales if they have scales.
Format a_format(const Format& weights, ScaleBlock scale_block) {
  return Format::of(weights.dtype, weights.scaled() ? scale_block : kUnscaled);
}

// A quantised x stays as it is. Another gets a scale for each group beside block scales, and
// otherwise one for each row. h always gets one for each group.
std::array<GemmDesc, 2> gemms_of(const Problem& problem) {
  std::array gemms{problem.first, problem.second};
  const Format& w1 = problem.first.b.format;
  const Format& x = problem.x.format;
  gemms[0].a = x.scaled() ? x : a_format(w1, w1.scaled_along_row() ? kScaledByGroup : kScaledByRow);
  gemms[1].a = a_format(problem.second.b.format, kScaledByGroup);
  return gemms;
}

// Whether most routes are expected to be another rank's.
bool is_sparse(const Problem& problem) {
  return 2 * problem.expected_routes <= problem.tokens * problem.choices;
}

// Their sum has a lane for each of a token's routes, and counts y's words in 32 bits.
bool allows_slabs(const Problem& problem, const Platform& platform) {
  return problem.summed && problem.identity_experts == 0 && !is_sparse(problem) &&
         cores_for(problem, platform) == platform.cores && problem.choices <= platform.wave &&
         problem.tokens * problem.choices * problem.second.n / kVector <= UINT32_MAX;
}

// The launches for one chunk of `tokens` of a problem's tokens.
class Chunk {
 public:
  Chunk(const Problem& problem, int64_t tokens, Plan& plan)
      : problem_(problem),
        tokens_(tokens),
        routes_(tokens * problem.choices),
        plan_(plan),
        gemms_(gemms_of(problem)),
        workload_{
            .gemms = {gemms_.data(), problem.second.b.values.present() ? 2U : 1U},
            .experts = problem.experts,
            .expected_routes =
                problem.expected_routes * tokens / std::max<int64_t>(problem.tokens, 1),
            .cores = cores_for(problem, plan.platform),
            .lacked_key = problem.lacked_key,
            .allows_slabs = allows_slabs(problem, plan.platform),
        },
        config_(choose_config(problem, workload_, plan)) {}

  void add_launches() {
    if (tokens_ == 0) return;
    make_schedule();
    if (activates_apart()) gemms_[0] = gemms_[0].without_activation();
    Launches gemms(config_, workload_, schedule_, row_tiles_, plan_, slabs_);
    const auto add_gemm = [&](int32_t index, const Matrix& a, const Matrix& d,
                              const Operand& z = {}) {
      gemms.add(index, a, d, prefetch_, z);
      prefetch_ = PdlPrefetch::kWeights;
    };
    const auto& [first, second] = gemms_;
    const bool two_gemms = workload_.gemms.size() == 2;
    const Format float32 = Format::of(DType::kFloat32);

    const Matrix h = !two_gemms            ? problem_.out
                     : config_.a_by_tma    ? in_order(plan_.workspace, second.a, second.k)
                     : quantizes_a(second) ? by_route(plan_.workspace, float32, second.k)
                                           : by_route(plan_.workspace, second.a, second.k);

    // What only the first GEMM needs shares its place in the workspace with y. If the second is
    // chained to it, that is with the rows that it writes last. A quantised x needs 53% of y at
    // most.
    Arena before_y = plan_.workspace;
    const bool x_is_ready = problem_.x.format.scaled() == first.a.scaled() || quantizes_a(first);
    if (schedule_.chained && problem_.summed && !x_is_ready) {
      const int64_t positions = routes_ * 2 / 5;
      gemms.link_only(static_cast<int32_t>(positions));
      before_y.add<std::byte>(positions * problem_.out.format.bytes_of(second.n));
    }
    const Matrix x = x_is_ready ? problem_.x : quantize_x(before_y);
    if (quantizes_h_apart()) {
      const Matrix exact = by_route(before_y, float32, first.n);
      add_gemm(0, x, exact);
      // Rows of the workspace may be converted whether they are routed or not.
      quantize({.in = exact.values,
                .out = h,
                .columns = first.n,
                .per_route = true,
                .by_tile = !two_gemms || !has_ids(problem_.routing.source),
                .between_gemms = true});
    } else if (first.splits() > 1) {
      const Matrix splits = by_route(before_y, float32, int64_t{first.splits()} * first.n);
      add_gemm(0, x, splits);
      sum_splits(splits.values);
    } else if (activates_apart()) {
      const Matrix exact = by_route(before_y, float32, first.n);
      add_gemm(0, x, exact);
      activate(exact.values, h.values);
    } else {
      add_gemm(0, x, h, problem_.z);
    }

    if (problem_.summed) {
      Matrix y = by_route(plan_.workspace, problem_.out.format, second.n);
      y.values.sorted = schedule_.chained;
      add_gemm(1, h, y);
      sum_routes(y.values);
    } else if (two_gemms) {
      add_gemm(1, h, problem_.out);
    }
    if (before_y.size() > plan_.workspace.size()) plan_.workspace = before_y;
  }

 private:
  bool is_unsorted() const {
    // The first GEMM then writes the route weights, so it cannot also read them.
    if (!has_ids(problem_.routing.source) || problem_.first.weighted) return false;
    if (tokens_ == 1) return plan_.platform.abilities().spare_scalar_registers;
    // No launch but the GEMMs can then find the tiles.
    const bool only_gemms = problem_.summed && !problem_.x_smooth.present() && !activates_apart();
    return only_gemms && routes_ <= kFewRoutes &&
           gains_from_no_sort(config_, workload_, plan_.platform);
  }

  // A GEMM that quantises its A by groups as it loads it saves a launch. But each tile of columns
  // repeats the work, so that pays only for about one row to an expert.
  bool quantizes_a(const GemmDesc& desc) const {
    const bool few =
        has_ids(problem_.routing.source) && workload_.expected_routes <= workload_.experts;
    return config_.quantizes_a && desc.a.scaled_along_row() &&
           (few || (is_unsorted() && tokens_ == 1));
  }

  // Whether the first GEMM cannot quantise h, as a group of its columns spans tiles.
  bool quantizes_h_apart() const {
    const Format& h = workload_.gemms.size() == 2 ? gemms_[1].a : problem_.out.format;
    if (workload_.gemms.size() == 2 && quantizes_a(gemms_[1])) return false;
    return h.scaled() && config_.tile_columns(gemms_[0]) % h.scale_block.columns != 0;
  }

  bool activates_apart() const { return problem_.z.present() && !config_.saves_z(); }

  bool chains() const {
    const bool adjacent = workload_.gemms.size() == 2 && !quantizes_h_apart() && !activates_apart();
    // Rows by expert may be overwritten by their results, but a wider one would reach other rows.
    const bool may_clobber =
        !problem_.summed && !problem_.second.scatters && problem_.x.format.scaled();
    // Chained GEMMs compute at once, and so could take twice the cores that they are allowed.
    return config_.chains && adjacent && !may_clobber && workload_.cores == plan_.platform.cores;
  }

  // A matrix in the workspace, with a row for each route or else for each token.
  Matrix in_workspace(Arena& workspace, const Format& format, int64_t columns,
                      bool per_route) const {
    const auto rows = [&](DType dtype, int64_t width, int64_t column_stride) {
      return scratch(workspace, dtype, tokens_,
                     per_route ? Strides{problem_.choices * width, width, column_stride}
                               : Strides{width, 0, column_stride});
    };
    Matrix matrix{.values = rows(format.dtype, columns, 1), .format = format};
    if (format.scaled_along_row()) {
      matrix.scales = rows(DType::kFloat32, ceil_div(columns, format.scale_block.columns), 1);
    } else if (format.scaled()) {
      matrix.scales = rows(DType::kFloat32, 1, 0);
    }
    return matrix;
  }

  Matrix by_route(Arena& workspace, const Format& format, int64_t columns) const {
    return in_workspace(workspace, format, columns, true);
  }

  // A matrix in which a tile's rows are neighbours, and so are their scales for a k-block.
  Matrix in_order(Arena& workspace, const Format& format, int64_t columns) const {
    Matrix matrix = by_route(workspace, format, columns);
    if (format.scaled_along_row()) matrix.scales.strides = {problem_.choices, 1, routes_};
    matrix.values.sorted = matrix.scales.sorted = true;
    return matrix;
  }

  void make_schedule() {
    const auto gemms = static_cast<int32_t>(workload_.gemms.size());
    if (chains() && !is_unsorted()) slabs_ = slabs_for(config_, workload_, plan_.platform);
    const ScheduleShape shape{
        .tokens = tokens_,
        .tile_rows = tile_rows(config_, workload_),
        .gemms = gemms,
        .slabs = slabs_.count,
        .unsorted = is_unsorted(),
        .chains = chains(),
        .marks_routes = problem_.second.weighted,
    };
    const PlannedSchedule planned = add_schedule(problem_, shape, plan_);
    schedule_ = planned.schedule;
    row_tiles_ = planned.row_tiles;
    if (plan_.launches.size() > 0) prefetch_ = PdlPrefetch::kTensorMaps;
  }

  Matrix quantize_x(Arena& workspace) {
    const GemmDesc& first = gemms_[0];
    // A copy for each route lets TMA load x, and so speeds the GEMM up by a few percent.
    constexpr int32_t kBRowsForACopy = 16384;
    const bool sorts = config_.a_by_tma && first.b_rows() >= kBRowsForACopy;
    const bool per_route =
        sorts || problem_.x_smooth.present() || !has_ids(problem_.routing.source);
    const Matrix x = per_route && config_.a_by_tma
                         ? in_order(workspace, first.a, first.k)
                         : in_workspace(workspace, first.a, first.k, per_route);
    // With more routes, the GEMM gains as much by fetching weights beside this launch.
    constexpr int64_t kRoutesBesideSort = 4096;
    const bool few = routes_ <= kRoutesBesideSort;
    quantize({.in = problem_.x.values,
              .smooth = problem_.x_smooth,
              .out = x,
              .columns = first.k,
              .per_route = per_route,
              .by_tile = per_route,
              .beside_sort = few && !per_route && prefetch_ == PdlPrefetch::kTensorMaps});
    return x;
  }

  // Completes the tiling struct with the schedule and with how rows are cut.
  void quantize(const QuantizeTiling& given) {
    const int32_t wave = plan_.platform.wave;
    QuantizeTiling& tiling = plan_.make_tiling<QuantizeTiling>() = given;
    const int64_t rows = tiling.by_tile     ? row_tiles_ * config_.tile.rows
                         : tiling.per_route ? routes_
                                            : tokens_;
    tiling.schedule = schedule_;
    tiling.pieces = Divisor::of(ceil_div(tiling.columns, 2 * kVector * wave));
    const int64_t pieces = rows * tiling.pieces.value;
    tiling.by_pieces = tiling.out.format.scaled_along_row() && !tiling.smooth.present() &&
                       tiling.columns % (2 * kVector) == 0 && pieces <= INT32_MAX / 2;
    const int32_t threads = helper_threads(
        tiling.by_pieces ? kPieceThreads : ceil_div(tiling.columns, kVector), plan_.platform);
    const int32_t blocks =
        plan_.platform.blocks_for(tiling.by_pieces ? ceil_div(pieces, threads / wave) : rows,
                                  kHelperThreads / threads * (tiling.by_pieces ? 1 : 4));
    plan_.launches.push_back({kQuantize, blocks, threads, threads / wave * int64_t{sizeof(float)}});
    if (!tiling.beside_sort) prefetch_ = PdlPrefetch::kWeights;
  }

  void activate(const Operand& exact, const Operand& h) {
    plan_.make_tiling<ActivateTiling>() = {schedule_, ActivationDesc::of(problem_.first), exact,
                                           problem_.z, h};
    plan_.launches.push_back(streaming::launch(kActivate, routes_, plan_.platform));
  }

  void sum_routes(const Operand& y) {
    const SumTiling tiling{.schedule = schedule_,
                           .in = y,
                           .out = problem_.out.values,
                           .weighted = !problem_.first.weighted,
                           .x = problem_.x.values,
                           .identity_experts = static_cast<int32_t>(problem_.identity_experts)};
    if (slabs_) return add_sum_of_slabs(tiling, problem_.second.n, plan_);
    add_sum(tiling, problem_.second.n, plan_,
            {.sparse = is_sparse(problem_),
             .discards = gains_from_discards(workload_, plan_.platform)});
  }

  void sum_splits(const Operand& splits) {
    const GemmDesc& desc = problem_.first;
    const Pieces pieces = Pieces::cut(desc.n * splits.itemsize, plan_.platform, 1);
    plan_.make_tiling<SumTiling>() = {
        .schedule = schedule_,
        .in = splits,
        .out = problem_.out.values,
        .rows = {routes_, desc.splits(), pieces},
    };
    plan_.launches.push_back(
        streaming::launch(kSumSplits, routes_ * pieces.per_row, plan_.platform));
  }

  const Problem& problem_;
  const int64_t tokens_;
  const int64_t routes_;
  Plan& plan_;
  std::array<GemmDesc, 2> gemms_;
  const Workload workload_;
  const Config& config_;
  Schedule schedule_{};
  Slabs slabs_;
  int64_t row_tiles_ = 0;                         // The most that the schedule can have.
  PdlPrefetch prefetch_ = PdlPrefetch::kNothing;  // What a GEMM may do if it is the next launch.
};

// The tokens of a chunk, for the fewest chunks whose workspace is within the cap.
int64_t chunk_tokens(const Problem& problem, const Plan& plan) {
  const auto bytes = [&](int64_t chunks) {
    Plan trial = plan;
    Chunk(problem, ceil_div(problem.tokens, chunks), trial).add_launches();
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

int32_t cores_for(const Problem& problem, const Platform& platform) {
  if (problem.max_cores == 0) return platform.cores;
  return static_cast<int32_t>(std::min<int64_t>(problem.max_cores, platform.cores));
}

// In 8 bits Hopper's keys round otherwise than the portable ones. So that a row's bits do not
// depend on the batch, the chip is chosen by the weights alone, and only the tile by the cost.
const Config& choose_config(const Problem& problem, const Workload& workload, Plan& plan) {
  const bool fits_hopper =
      problem.fits_hopper && std::ranges::none_of(workload.gemms, &GemmDesc::parts_scales);
  const Chip chip = fits_hopper && plan.platform.arch_kernels ? Chip::kSm90 : Chip::kAny;
  plan.prefer(best_config(workload, chip, plan.platform).key);
  const Config& config = config_of(plan.key());
  require_fit(config, workload, plan.platform);
  return config;
}

void tile(const Problem& problem, Plan& plan) {
  const int64_t tokens = chunk_tokens(problem, plan);
  Chunk(problem, tokens, plan).add_launches();
  if (tokens > 0) plan.rounds = static_cast<int32_t>(ceil_div(problem.tokens, tokens));
}

}  // namespace tilemoe::experts
