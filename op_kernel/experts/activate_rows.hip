// The activation as launches of its own, forwards and backwards. A wave takes a route at a time.
#include "op_kernel/experts/vector_gradients.h"
#include "op_kernel/gemm/args.h"
#include "op_kernel/gemm/columns.h"
#include "op_kernel/gemm/register.h"
#include "op_kernel/routing/stream.h"
#include "tiling/experts/training.h"

namespace tilemoe::experts {
namespace {

using namespace gemm;

// The grid calls `work(route, expert)` in one wave for each route whose expert is here.
template <class Work>
__device__ void for_each_routed(const KernelArgs& args, const Schedule& schedule, Work work) {
  const Divisor& tile_rows = schedule.tile_rows;
  for (const int i :
       Stride<int>{streaming::wave_index(), args.tile_count() * tile_rows.value, grid::waves()}) {
    const RowTile tile = args.tile(tile_rows.quotient(i));
    const int row = tile_rows.remainder(i);
    if (row < tile.rows) work(args.route(tile, row), tile.expert);
  }
}

// A lane's vectors of a row.
__device__ inline Stride<int> vectors_of(int columns) {
  return {wave::lane() * kVector, columns, wave::kSize * kVector};
}

// Where the gates and the ups of a vector of h lie in a row that has both: in two vectors.
class GatedVectors {
 public:
  __device__ GatedVectors(Gate gate, int columns, int column)
      : gate_(gate),
        first_(gate == Gate::kInterleaved ? 2 * column : column),
        second_(first_ + (gate == Gate::kInterleaved ? kVector : columns)),
        first_end_(gate == Gate::kInterleaved ? 2 * columns : columns),
        second_end_(gate == Gate::kNone ? 0 : 2 * columns) {}

  // Both loads start before either is used.
  template <class T>
  __device__ GatesAndUps read(const std::byte* row) const {
    const T* values = reinterpret_cast<const T*>(row);
    const bool words = Stored<T>::has_words(values, first_end_);
    const Stored<T> stored[] = {words ? Stored<T>::by_words(values, first_, first_end_)
                                      : Stored<T>::by_elements(values, first_, first_end_),
                                words ? Stored<T>::by_words(values, second_, second_end_)
                                      : Stored<T>::by_elements(values, second_, second_end_)};
    GatesAndUps both{stored[0].floats(), stored[1].floats()};
    if (gate_ == Gate::kNone) both.up = {{1, 1, 1, 1, 1, 1, 1, 1}};
    if (gate_ != Gate::kInterleaved) return both;
    TILEMOE_UNROLL
    for (int i = 0; i < kVector; ++i) {
      both.gate.values[i] = stored[2 * i / kVector][2 * i % kVector];
      both.up.values[i] = stored[2 * i / kVector][2 * i % kVector + 1];
    }
    return both;
  }

  __device__ void write(DType dtype, std::byte* row, const GatesAndUps& both) const {
    Float32x8 vectors[] = {both.gate, both.up};
    TILEMOE_UNROLL
    for (int i = 0; i < 2 * kVector && gate_ == Gate::kInterleaved; ++i)
      vectors[i / kVector].values[i % kVector] = (i % 2 == 0 ? both.gate : both.up).values[i / 2];
    write_floats(dtype, row, first_, first_end_, vectors[0]);
    write_floats(dtype, row, second_, second_end_, vectors[1]);
  }

 private:
  const Gate gate_;
  const int first_;
  const int second_;
  const int first_end_;
  const int second_end_;
};

// It repeats Epilogue::store's arithmetic, so h has the bits that inference gives.
TILEMOE_KERNEL(kTrainingThreads)
void activate_rows(TILEMOE_IN Arguments arguments, TILEMOE_IN ActivateTiling tiling,
                   TILEMOE_IN Context context) {
  grid::take_turn();
  const KernelArgs args(arguments, tiling.schedule, context);
  const ActivationDesc& desc = tiling.desc;
  const DType dtype = tiling.z.dtype;
  const Clamps clamps(desc.activation);
  for_each_routed(args, tiling.schedule, [&](Route route, int /*expert*/) {
    const auto row = [&](const Operand& operand) {
      return args.rows(operand).at(route.token, route.choice);
    };
    const float weight = desc.weighted ? args.route_weight(route.index).weight : 1;
    for (const int column : vectors_of(desc.columns)) {
      const GatesAndUps z =
          GatedVectors(desc.gate, desc.columns, column).read<float>(row(tiling.exact));
      GatesAndUps taken = z.times(weight, desc.gate);
      activate(desc.activation, taken.gate.values, taken.up.values);
      write_floats(dtype, row(tiling.h), column, desc.columns, taken.gate);
      const auto save = [&](bool is_up, const Float32x8& vector) {
        Word word = dtype == DType::kFloat16 ? bit_cast<Floats<Half>>(vector).pack()
                                             : bit_cast<Floats<BFloat16>>(vector).pack();
        TILEMOE_UNROLL
        for (int i = 0; i < 4 && clamps.any(); ++i) {
          word.parts[i] = clamps.mended(dtype, is_up, word.parts[i], vector.values[2 * i],
                                        vector.values[2 * i + 1], weight);
        }
        write_word(reinterpret_cast<uint16_t*>(row(tiling.z)) + (is_up ? desc.columns : 0) + column,
                   desc.columns - column, word);
      };
      save(false, z.gate);
      if (desc.gate != Gate::kNone) save(true, z.up);
    }
  });
}

class ActivationBackward {
 public:
  __device__ ActivationBackward(const KernelArgs& args, const ActivateBackwardTiling& tiling,
                                Route route)
      : args_(args), tiling_(tiling), route_(route) {}

  __device__ void routed(int expert, const Clamps& clamps) const {
    const ActivationDesc& desc = tiling_.desc;
    const float weight = args_.route_weight(route_.index).weight;
    float sum = 0;
    for (const int column : vectors_of(desc.columns)) {
      Stored<Half> bits{};  // Converted after z's loads have started.
      if (tiling_.grad_h.present()) bits = read_bits(row(tiling_.grad_h), column);
      const GatesAndUps z = read_z(column);
      const Float32x8 grad_h =
          dtype() == DType::kFloat16 ? bits.floats() : bit_cast<Stored<BFloat16>>(bits).floats();
      const auto [grad_z, h, share] = VectorGradients::of(desc, clamps, z, grad_h, weight);
      sum += share;
      if (tiling_.grad_z.present())
        GatedVectors(desc.gate, desc.columns, column).write(dtype(), row(tiling_.grad_z), grad_z);
      if (tiling_.h.present()) write_floats(dtype(), row(tiling_.h), column, desc.columns, h);
    }
    if (!tiling_.grad_weights.present()) return;
    if (const View bias = args_.view(tiling_.w2_bias); bias && !desc.weighted)
      sum += dot_with_grad_y(bias.dtype, bias.at(expert));
    write_grad_weight(sum);
  }

  // One lane takes a route whose activation the GEMM has done.
  __device__ void sum_shares() const {
    const auto* shares = reinterpret_cast<const float*>(row(tiling_.shares));
    float sum = 0;
    for (const int i : one_by_one(static_cast<int>(tiling_.shares.strides.inner))) sum += shares[i];
    *reinterpret_cast<float*>(row(tiling_.grad_weights)) = sum;
  }

  __device__ void unrouted() const {
    if (tiling_.cleared.present()) {
      streaming::zero_bytes(row(tiling_.cleared), tiling_.hidden * int64_t{sizeof(uint16_t)},
                            wave::lane(), wave::kSize);
    }
    if (!tiling_.grad_weights.present()) return;
    const bool identity =
        tiling_.identity_experts > 0 && args_.is_identity(route_, tiling_.identity_experts);
    write_grad_weight(identity ? dot_with_grad_y(dtype(), row(tiling_.x)) : 0);
  }

 private:
  __device__ DType dtype() const { return tiling_.grad_y.dtype; }

  __device__ std::byte* row(const Operand& operand) const {
    return args_.view(operand).at(route_.token, route_.choice);
  }

  __device__ Stored<Half> read_bits(const std::byte* from, int column) const {
    const auto* values = reinterpret_cast<const Half*>(from);
    const int columns = tiling_.desc.columns;
    return Stored<Half>::has_words(values, columns)
               ? Stored<Half>::by_words(values, column, columns)
               : Stored<Half>::by_elements(values, column, columns);
  }

  __device__ GatesAndUps read_z(int column) const {
    const Gate gate = tiling_.desc.gate;
    const bool parted = gate == Gate::kInterleaved && tiling_.z.dtype != DType::kFloat32;
    const GatedVectors place(parted ? Gate::kHalves : gate, tiling_.desc.columns, column);
    return with_float_type(tiling_.z.dtype,
                           [&](auto type) { return place.read<decltype(type)>(row(tiling_.z)); });
  }

  // The lane's share.
  __device__ float dot_with_grad_y(DType other_dtype, const std::byte* other) const {
    float sum = 0;
    for (const int column : vectors_of(tiling_.hidden)) {
      sum += read_floats(dtype(), row(tiling_.grad_y), column, tiling_.hidden)
                 .dot(read_floats(other_dtype, other, column, tiling_.hidden));
    }
    return sum;
  }

  __device__ void write_grad_weight(float share) const {
    const float total = wave::sum(share);
    if (wave::lane() == 0) *reinterpret_cast<float*>(row(tiling_.grad_weights)) = total;
  }

  const KernelArgs& args_;
  const ActivateBackwardTiling& tiling_;
  const Route route_;
};

TILEMOE_KERNEL(2 * streaming::kThreads)
void activate_rows_backward(TILEMOE_IN Arguments arguments,
                            TILEMOE_IN ActivateBackwardTiling tiling, TILEMOE_IN Context context) {
  grid::take_turn();
  const KernelArgs args(arguments, tiling.schedule, context);
  const Clamps clamps(tiling.desc.activation);
  for_each_routed(args, tiling.schedule, [&](Route route, int expert) {
    ActivationBackward(args, reread(tiling), route).routed(expert, clamps);
  });
  for (const int i :
       Stride<int>{streaming::wave_index(), args.last_route().index + 1, grid::waves()}) {
    if (!args.route_weight(i).routed) ActivationBackward(args, tiling, args.route(i)).unrouted();
  }
}

// What is left after a GEMM that activates. A lane takes a route, and its wave one with no expert.
TILEMOE_KERNEL(streaming::kSumResidents)
void finish_routes(TILEMOE_IN Arguments arguments, TILEMOE_IN ActivateBackwardTiling tiling,
                   TILEMOE_IN Context context) {
  grid::take_turn();
  const KernelArgs args(arguments, tiling.schedule, context);
  const int routes = args.last_route().index + 1;
  for (const int batch :
       Stride<int>{streaming::wave_index(), ceil_div(routes, wave::kSize), grid::waves()}) {
    const auto route_of = [&](int lane) {
      return ActivationBackward(args, tiling, args.route(batch * wave::kSize + lane));
    };
    const int own = batch * wave::kSize + wave::lane();
    const bool routed = own < routes && args.route_weight(own).routed;
    if (routed && tiling.shares.present()) route_of(wave::lane()).sum_shares();
    for (wave::Mask left = wave::ballot(own < routes && !routed); left != 0; left &= left - 1)
      route_of(wave::first(left)).unrouted();
  }
}

const RegisterForKey kFinishRoutesKernel(kHopperWide,
                                         {{kFinishRoutes, kernel_entry<finish_routes>()}});

const RegisterForEveryKey kActivateKernels({
    {kActivate, kernel_entry<activate_rows>()},
    {kActivateBackward, kernel_entry<activate_rows_backward>()},
});

}  // namespace
}  // namespace tilemoe::experts
