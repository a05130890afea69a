// The epilogue for accumulators in a PairLayout. It stays in registers.
#pragma once

#include <array>

#include "op_kernel/gemm/activation.h"
#include "op_kernel/gemm/sm90/pair_layout.h"

namespace tilemoe::gemm {

template <int32_t kKey>
class PairEpilogue : PairLayout<kKey> {
  using Layout = PairLayout<kKey>;
  using Layout::kM, Layout::accumulator, typename Layout::Accumulators, typename Layout::Factors;

 public:
  // Whether D is so aligned that a lane may store all its columns of a row at once.
  __device__ static bool stores_whole(const View& d) {
    return d.alignment() % (2 * kM * sizeof(uint16_t)) == 0;
  }

  __device__ PairEpilogue(const GemmParams& params, const EpilogueParams& loaded, int first_column,
                          bool aligned)
      : params_(params),
        loaded_(loaded),
        column_(first_column + Layout::column(params.desc.gate)),
        aligned_(aligned) {}

  // Applies the B rows' factors and biases.
  __device__ void scale(Accumulators& acc, const Factors& factors, bool biased) const {
    const Gate gate = params_.desc.gate;
    TILEMOE_UNROLL
    for (int own = 0; own < 2 * kM; ++own) {
      const int m = own / 2;
      const int second = own % 2;
      const int b_row = Layout::b_row(gate, Layout::pair(gate, m), second);
      const float bias = biased ? loaded_.biases()[b_row] : 0;
      TILEMOE_UNROLL
      for (int route = 0; route < kSteps * kRoutes; ++route) {
        float& sum = acc[m][accumulator(route, second)];
        sum = fmaf(sum, factors[m][second], bias);
      }
    }
  }

  // The loop is rolled, so that its many options stay in the instruction cache.
  __device__ void store(const Accumulators& acc, int rows) const {
    const GemmDesc& desc = params_.desc;
    for (const int step : one_by_one(kSteps == 1 ? 1 : ceil_div(rows, kRowStep))) {
      const auto row = [&](int route) -> const OutputRow& {
        return loaded_.row(step * kRowStep +
                           matrix::accumulator_at(lane_, accumulator(route, 0)).column);
      };
      float values[kRoutes * 2 * kM];  // By route, and then by B row.
      take<0, kSteps>(acc, step, values);
      if (desc.weighted) [[unlikely]] {
        TILEMOE_UNROLL
        for (int i = 0; i < kRoutes * 2 * kM; ++i) values[i] *= row(i / (2 * kM)).weight;
      }
      if (desc.gate == Gate::kNone) {
        if (desc.activation.function != Function::kNone) activate(desc.activation, values);
        write<2 * kM>(row, values);
      } else {
        float gates[kRoutes * kM];
        float ups[kRoutes * kM];
        part_gates_from_ups(values, gates, ups);
        activate(desc.activation, gates, ups);
        write<kM>(row, gates);
      }
    }
  }

 private:
  static constexpr int kRowStep = least(Pipeline<kKey>::kRows, 16);  // The routes taken at a time.
  static constexpr int kSteps = Pipeline<kKey>::kRows / kRowStep;
  static constexpr int kRoutes = kRowStep / 4;  // A lane's, in a step.

  // A step's accumulators. Registers cannot be indexed, so this searches the steps from kFirst to
  // kEnd.
  template <int kFirst, int kEnd>
  __device__ void take(const Accumulators& acc, int step, float (&values)[kRoutes * 2 * kM]) const {
    if constexpr (constexpr int kMiddle = (kFirst + kEnd) / 2; kMiddle > kFirst) {
      step < kMiddle ? take<kFirst, kMiddle>(acc, step, values)
                     : take<kMiddle, kEnd>(acc, step, values);
    } else {
      TILEMOE_UNROLL
      for (int i = 0; i < kRoutes * 2 * kM; ++i) {
        values[i] = acc[i / 2 % kM][accumulator(kFirst * kRoutes + i / (2 * kM), i % 2)];
        hopper::keep_here(values[i]);
      }
    }
  }

  __device__ void part_gates_from_ups(const float (&values)[kRoutes * 2 * kM],
                                      float (&gates)[kRoutes * kM],
                                      float (&ups)[kRoutes * kM]) const {
    const bool halves = params_.desc.gate == Gate::kHalves;
    TILEMOE_UNROLL
    for (int i = 0; i < kRoutes * kM; ++i) {
      const auto [gate, up] = Layout::gate_and_up(&values[i / kM * 2 * kM], i % kM, lane_);
      gates[i] = halves ? gate : values[2 * i];
      ups[i] = halves ? up : values[2 * i + 1];
    }
  }

  // kCount columns of each route.
  template <int kCount, class Row>
  __device__ void write(Row row, const float (&values)[kRoutes * kCount]) const {
    std::array<uint32_t, kRoutes * kCount / 2> pairs;
    const auto pack = [&](auto type) {
      TILEMOE_UNROLL
      for (int i = 0; i < kRoutes * kCount / 2; ++i)
        pairs[i] = pack_pair<decltype(type)>(values[2 * i], values[2 * i + 1]);
    };
    params_.d.format.dtype == DType::kFloat16 ? pack(Half{}) : pack(BFloat16{});
    const auto each_route = [&](auto unit) {
      using Unit = decltype(unit);
      constexpr int kUnits = kCount * sizeof(uint16_t) / sizeof(Unit);
      const auto units = bit_cast<std::array<Unit, kRoutes * kUnits>>(pairs);
      TILEMOE_UNROLL
      for (int i = 0; i < kRoutes * kUnits; ++i) {
        auto* out = reinterpret_cast<uint16_t*>(row(i / kUnits).values);
        if (out != nullptr && column_ < params_.desc.n)
          reinterpret_cast<Unit*>(as_global(out) + column_)[i % kUnits] = units[i];
      }
    };
    using Whole = std::conditional_t<kCount == 4, uint64_t,
                                     std::conditional_t<kCount == 2, uint32_t, uint16_t>>;
    aligned_ ? each_route(Whole{}) : each_route(uint16_t{});
  }

  const GemmParams& params_;
  const EpilogueParams& loaded_;
  const int lane_ = hopper::fresh_thread() % wave::kSize;
  const int column_;
  const bool aligned_;
};

}  // namespace tilemoe::gemm
