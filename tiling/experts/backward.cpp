#include "tiling/experts/backward.h"

#include <algorithm>
#include <array>

#include "tiling/experts/schedule.h"
#include "tiling/experts/sum.h"
#include "tiling/experts/training.h"
#include "tiling/gemm/launches.h"

namespace tilemoe::experts {
namespace {

using namespace gemm;

// What widening gives for a forward GEMM's B; or that GEMM itself, if its B is in 16 bits.
GemmDesc on_widened(GemmDesc desc, DType dtype, const Operand& widened) {
  desc.a = Format::of(dtype);
  if (!widened.present()) return desc;
  desc.b = Matrix::plain(widened);
  desc.b.values.strides = {int64_t{desc.b_rows()} * desc.k, desc.k};
  desc.packing = {};
  return desc;
}

// The GEMM that takes the gradient of a forward GEMM's product to that of its A.
GemmDesc adjoint_of(const GemmDesc& forward) {
  Matrix b = forward.b;
  std::swap(b.values.strides.inner, b.values.strides.column);
  return {.a = forward.a,
          .b = b,
          .n = forward.k,
          .k = forward.b_rows(),
          .transposed = !forward.transposed};
}

// The launches that the backward ops are made of, which share one schedule.
class BackwardLaunches {
 public:
  BackwardLaunches(const Problem& problem, Plan& plan) : problem_(problem), plan_(plan) {}

  bool has_routes() const { return routes() > 0; }
  const Schedule& schedule() const { return planned_.schedule; }

  Workload workload(std::span<const GemmDesc> gemms) const {
    return {gemms, problem_.experts, problem_.expected_routes, cores_for(problem_, plan_.platform)};
  }

  // With no routes nothing is launched, and every expert's sums are empty.
  void add_schedule(const Config& config, int32_t gemms) {
    Problem routed = problem_;
    if (!has_routes()) routed = {.routing = {Source::kDense}, .experts = problem_.experts};
    planned_ = experts::add_schedule(routed,
                                     {.tokens = routed.tokens,
                                      .tile_rows = config.tile.rows,
                                      .gemms = gemms,
                                      .marks_routes = gemms > 0},
                                     plan_);
    if (plan_.launches.size() > 0) prefetch_ = PdlPrefetch::kTensorMaps;
  }

  Launches gemm_launches(const Config& config, const Workload& workload) const {
    return {config, workload, planned_.schedule, planned_.row_tiles, plan_};
  }

  void multiply(Launches& gemms, int32_t index, const Operand& a, const Operand& d,
                const Operand& z = {}) {
    gemms.add(index, Matrix::plain(a), Matrix::plain(d), prefetch_, z);
    prefetch_ = PdlPrefetch::kWeights;
  }

  // In the workspace.
  Operand by_route(Arena& workspace, DType dtype, int64_t columns) const {
    return scratch(workspace, dtype, problem_.tokens, {problem_.choices * columns, columns});
  }

  void widen(const GemmDesc& from, const Operand& to) {
    const int32_t rows = from.b_rows();
    const int32_t panels = ceil_div(rows, kPanelRows);
    const int64_t items = problem_.experts * panels;
    if (items > INT32_MAX / 2)
      refuse(problem_.experts, " experts of ", rows, " rows are too many for one call");
    plan_.make_tiling<WidenTiling>() = {
        .schedule = schedule(),
        .in = from.b,
        .packing = from.packing,
        .out = to,
        .rows = rows,
        .columns = from.k,
        .first_up = from.gate == Gate::kHalves ? from.n : rows,
        .panels = panels,
    };
    const Platform& platform = plan_.platform;
    const int32_t threads = helper_threads(kTrainingThreads, platform);
    const bool packed = from.packing.packed();
    plan_.launches.push_back({packed ? kWidenPacked : kWiden,
                              platform.blocks_for(items, kBlocksPerCore), threads,
                              packed ? threads / platform.wave * kLargestRecordBytes : 0});
    prefetch_ = PdlPrefetch::kTensorMaps;  // It writes the next GEMM's B.
  }

  void activate_backward(const ActivateBackwardTiling& tiling) {
    plan_.make_tiling<ActivateBackwardTiling>() = tiling;
    plan_.launches.push_back(streaming::launch(kActivateBackward, routes(), plan_.platform));
    prefetch_ = PdlPrefetch::kWeights;
  }

  // The GEMM that gives grad_h and activates it, and a launch for what that leaves of `tiling`.
  void multiply_and_activate(const Launches& gemms, int32_t index,
                             const ActivateBackwardTiling& tiling) {
    auto [gemm, launch] = gemms.describe(index, Matrix::plain(tiling.grad_y),
                                         Matrix::plain(tiling.grad_h), prefetch_);
    launch.stage = tiling.grad_y.dtype == DType::kFloat16 ? kGemmActivateBackwardFp16
                                                          : kGemmActivateBackwardBf16;
    // This GEMM has no terms by B row, and the copies need their room. What follows them moves.
    SharedLayout& layout = gemm.shared;
    Arena shared(16);
    shared.add<std::byte>(layout.factors.offset);
    const auto copies = shared.add<std::byte>(config_of(kHopperWide).waves() * kCopiedBytes);
    layout.work = shared.add<WorkTile>(kTileSlots);
    layout.drawn = shared.add<int32_t>(1);
    layout.barriers = shared.add<uint64_t>(kTileBarriers + 2 * layout.stages);
    launch.shared_bytes = shared.size();
    plan_.make_tiling<GemmActivateBackwardTiling>() = {
        gemm, {tiling.z, tiling.grad_z, tiling.shares, tiling.h.present(), copies}};
    plan_.launches.push_back(launch);
    prefetch_ = PdlPrefetch::kWeights;
    if (!tiling.grad_weights.present() && !tiling.cleared.present()) return;
    plan_.make_tiling<ActivateBackwardTiling>() = tiling;
    const Platform& platform = plan_.platform;
    plan_.launches.push_back(
        streaming::launch(kFinishRoutes, ceil_div(routes(), platform.wave), platform));
  }

  void weight_gradient(const WeightGradientDesc& desc) {
    if (!desc.d.present()) return;
    add_weight_gradient(desc, schedule(), cores_for(problem_, plan_.platform), operands_ready_,
                        plan_);
    operands_ready_ = true;
  }

  // Says that the latest launch writes nothing that a weight gradient multiplies.
  void note_operands_ready() { operands_ready_ = true; }

  void sum_columns(const Operand& in, int32_t columns, bool weighted, const Operand& out) {
    if (!out.present()) return;
    const Platform& platform = plan_.platform;
    const int32_t spans = ceil_div(columns, kVector * platform.wave);
    const int32_t threads = helper_threads(kHelperThreads, platform);
    plan_.make_tiling<SumColumnsTiling>() = {schedule(), in, out, columns, spans, weighted};
    plan_.launches.push_back({kSumColumns,
                              platform.blocks_for(problem_.experts * spans, kBlocksPerCore),
                              threads, int64_t{threads} * kVector * int64_t{sizeof(float)}});
  }

 private:
  static constexpr int64_t kBlocksPerCore = 64;

  int64_t routes() const { return problem_.tokens * problem_.choices; }

  const Problem& problem_;
  Plan& plan_;
  PlannedSchedule planned_{};
  PdlPrefetch prefetch_ = PdlPrefetch::kNothing;  // What a GEMM may do if it is the next launch.
  bool operands_ready_ = false;
};

// The launches of tile_backward.
class ExpertsBackward {
 public:
  ExpertsBackward(const Problem& problem, const Gradients& wanted, Plan& plan)
      : problem_(problem), wanted_(wanted), plan_(plan), launches_(problem, plan) {}

  void add_launches() {
    if (first_.b.values.itemsize == 1) {
      widened_ = scratch(plan_.workspace, dtype_, launches_.has_routes() ? problem_.experts : 0,
                         {int64_t{first_.b_rows()} * first_.k, 0});
    }
    // z is computed as a GEMM with no gate, unless the key can save it.
    const GemmDesc first = on_widened(first_, dtype_, widened_);
    std::array<GemmDesc, kGemms> gemms{adjoint_of(on_widened(second_, dtype_, widened_)),
                                       first.without_activation(), adjoint_of(first)};
    const Workload workload = launches_.workload(gemms);
    const Config& config = choose_config(problem_, workload, plan_);
    launches_.add_schedule(config, kGemms);

    if (launches_.has_routes()) {
      if (config.saves_z()) gemms[kZ] = first;
      Launches products = launches_.gemm_launches(config, workload);
      by_routes(products, config.saves_z());
    }
    const Operand& grad_y = problem_.out.values;
    const int32_t z_columns = first_.b_rows();
    launches_.weight_gradient({.a = grad_z_,
                               .b = problem_.x.values,
                               .d = wanted_.w1,
                               .m = z_columns,
                               .n = first_.k,
                               .sums = sums_});
    launches_.weight_gradient({grad_y, h_, wanted_.w2, second_.n, second_.k});
    launches_.sum_columns(grad_z_, z_columns, false, wanted_.w1_bias);
    launches_.sum_columns(grad_y, second_.n, !first_.weighted, wanted_.w2_bias);
  }

 private:
  enum Gemm : int32_t { kGradH, kZ, kGradX, kGemms };

  // All that gives a row for each route.
  void by_routes(Launches& products, bool saves_z) {
    Arena& workspace = plan_.workspace;
    const bool needs_grad_z = wanted_.x.present() || wanted_.w1.present() ||
                              wanted_.w1_bias.present() || wanted_.z.present();
    const bool needs_grad_h = needs_grad_z || wanted_.route_weights.present();
    const bool needs_h = wanted_.w2.present() || wanted_.h.present();
    if (!needs_grad_h && !needs_h) return;
    const int32_t z_columns = first_.b_rows();
    grad_z_ = wanted_.z;
    const bool fused = needs_grad_h && saves_z && gemm_can_activate();
    if (needs_grad_z && !grad_z_.present()) {
      grad_z_ = launches_.by_route(workspace, dtype_, z_columns);
      // TMA can then load it, as it does h. Only the GEMMs know of sorted rows.
      grad_z_.sorted = fused && !wanted_.w1_bias.present();
    }
    h_ = wanted_.h;
    if (needs_h && !h_.present()) {
      h_ = launches_.by_route(workspace, dtype_, first_.n);
      h_.sorted = fused;
    }

    // What only the activation needs shares its place with the routes' rows of grad_x.
    Arena early = workspace;
    Operand grad_h = fused ? h_ : Operand{};
    if (needs_grad_h && !grad_h.present()) grad_h = launches_.by_route(early, dtype_, first_.n);
    if (needs_grad_h && !fused) {
      widen(second_);
      launches_.multiply(products, kGradH, problem_.out.values, grad_h);
    }
    if (!problem_.z.present() || wanted_.x.present()) widen(first_);
    ActivateBackwardTiling activation{
        .schedule = launches_.schedule(),
        .desc = ActivationDesc::of(first_),
        .z = problem_.z.present() ? problem_.z : recomputed_z(products, saves_z, early),
        .grad_h = grad_h,
        .grad_y = problem_.out.values,
        .w2_bias = second_.bias,
        .x = problem_.x.values,
        .hidden = first_.k,
        .identity_experts = static_cast<int32_t>(problem_.identity_experts),
        .grad_z = grad_z_,
        .h = h_,
        .grad_weights = wanted_.route_weights,
        .cleared = problem_.summed ? Operand{} : wanted_.x,
    };
    if (fused && wanted_.route_weights.present()) {
      const int32_t tiles = ceil_div(first_.n, config_of(kHopperWide).tile.b_rows);
      activation.shares = launches_.by_route(early, DType::kFloat32, tiles);
    }
    fused ? launches_.multiply_and_activate(products, kGradH, activation)
          : launches_.activate_backward(activation);
    if (wanted_.x.present()) to_grad_x(products);
    if (early.size() > workspace.size()) workspace = early;
  }

  // Widened weights take turns in one place, and w1's turn lasts from z to grad_x. A bias adds a
  // term to the gradients of the routes' weights that the GEMM does not have.
  bool gemm_can_activate() const {
    return first_.activation.function == Function::kSilu && first_.gate == Gate::kHalves &&
           !first_.weighted && !widened_.present() && !second_.transposed &&
           !(second_.bias.present() && wanted_.route_weights.present()) &&
           second_.n >= kActivatingKBlocks * kKBlockBytes / itemsize(dtype_);
  }

  Operand recomputed_z(Launches& products, bool saves_z, Arena& workspace) {
    const Operand z =
        launches_.by_route(workspace, saves_z ? dtype_ : DType::kFloat32, first_.b_rows());
    if (saves_z) {
      launches_.multiply(products, kZ, problem_.x.values, {.dtype = dtype_}, z);
    } else {
      launches_.multiply(products, kZ, problem_.x.values, z);
    }
    return z;
  }

  void to_grad_x(Launches& products) {
    launches_.note_operands_ready();
    if (!problem_.summed) return launches_.multiply(products, kGradX, grad_z_, wanted_.x);
    const Operand rows = launches_.by_route(plan_.workspace, dtype_, first_.k);
    launches_.multiply(products, kGradX, grad_z_, rows);
    if (gradient_can_sum()) {
      sums_ = {rows, wanted_.x, first_.k};
      return;
    }
    add_sum({.schedule = launches_.schedule(),
             .in = rows,
             .out = wanted_.x,
             .x = problem_.out.values,
             .identity_experts = static_cast<int32_t>(problem_.identity_experts)},
            first_.k, plan_);
  }

  // The GEMM of w1's gradient has a warp to spare if TMA loads grad_z. That sums slowly, the more
  // so with fewer routes a token, so the products must take long enough.
  bool gradient_can_sum() const {
    constexpr int64_t kRowsInFlight = 8;
    constexpr int64_t kFewestColumns = 1024;
    const int64_t in_flight = std::min(problem_.expected_routes, kRowsInFlight * problem_.tokens);
    return grad_z_.sorted && wanted_.w1.present() && problem_.identity_experts == 0 &&
           problem_.choices <= plan_.platform.wave &&
           first_.b_rows() * in_flight >= kFewestColumns * kRowsInFlight * problem_.tokens;
  }

  void widen(const GemmDesc& desc) {
    if (widened_.present()) launches_.widen(desc, on_widened(desc, dtype_, widened_).b.values);
  }

  const Problem& problem_;
  const Gradients& wanted_;
  Plan& plan_;
  BackwardLaunches launches_;
  const GemmDesc& first_ = problem_.first;
  const GemmDesc& second_ = problem_.second;
  const DType dtype_ = problem_.x.values.dtype;
  Operand widened_;  // One matrix of each expert: w2, and then w1.
  Operand grad_z_;
  Operand h_;
  TokenSums sums_{};  // Of grad_x, if they are left to the gradient of w1.
};

}  // namespace

void tile_backward(const Problem& problem, const Gradients& wanted, Plan& plan) {
  ExpertsBackward(problem, wanted, plan).add_launches();
}

void tile_linear_backward(const Problem& problem, const Gradients& wanted, Plan& plan) {
  const DType dtype = problem.x.values.dtype;
  const GemmDesc& forward = problem.first;
  BackwardLaunches launches(problem, plan);
  const bool rounds_w = forward.b.values.dtype != dtype;
  const Operand rounded_w =
      rounds_w ? scratch(plan.workspace, dtype, forward.n, {forward.k, 0}) : Operand{};
  const GemmDesc w = on_widened(forward, dtype, rounded_w);
  const std::array gemms{adjoint_of(w)};
  const Workload workload = launches.workload(gemms);
  const Config& config = choose_config(problem, workload, plan);
  launches.add_schedule(config, 1);

  // To the widening launch, grad_y is one expert's matrix.
  Operand grad_y = problem.out.values;
  if (grad_y.dtype != dtype && launches.has_routes() &&
      (wanted.x.present() || wanted.w1.present())) {
    const auto as_matrix = [](Operand rows) {
      std::swap(rows.strides.outer, rows.strides.inner);
      return rows;
    };
    grad_y = scratch(plan.workspace, dtype, problem.tokens, {forward.n, 0});
    launches.widen({.b = Matrix::plain(as_matrix(problem.out.values)),
                    .n = static_cast<int32_t>(problem.tokens),
                    .k = forward.n},
                   as_matrix(grad_y));
  }
  if (wanted.x.present() && launches.has_routes()) {
    if (rounds_w) launches.widen(forward, w.b.values);
    Launches products = launches.gemm_launches(config, workload);
    launches.multiply(products, 0, grad_y, wanted.x);
  }
  launches.weight_gradient({grad_y, problem.x.values, wanted.w1, forward.n, forward.k});
  launches.sum_columns(problem.out.values, forward.n, false, wanted.w1_bias);
}

void tile_weight_gradient(const Problem& problem, const WeightGradientDesc& desc, Plan& plan) {
  plan.prefer(problem.fits_hopper && plan.platform.arch_kernels ? kHopperWide : kWide);
  const Config& config = config_of(plan.key());
  require_fit(config, {}, plan.platform);
  BackwardLaunches launches(problem, plan);
  launches.add_schedule(config, 0);
  launches.weight_gradient(desc);
}

}  // namespace tilemoe::experts
