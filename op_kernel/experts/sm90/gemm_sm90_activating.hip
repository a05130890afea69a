// Hopper's wide GEMM of grad_y by w2, with SwiGLU's backward in the tensor cores' shadow.
//
// As an epilogue, that would move five times the bytes of a tile of D while the tensor cores wait.
// So a warp stores its 16 rows of grad_h as any GEMM does, beside the next tile's first k-blocks.
// Beside its later k-blocks it copies one of them back from L2, with that row of z, and writes
// grad_z and h of the row that it copied two steps before. h overwrites grad_h while that is still
// in L2.
//
// A warp has only the time of the other warpgroup's wgmmas for a row. That leaves no room for other
// activations, nor for plain loads, which wait behind the producers' copies.
#include "op_kernel/platform/has_hopper.h"

#if TILEMOE_HAS_HOPPER

#include "op_kernel/experts/vector_gradients.h"
#include "op_kernel/gemm/register.h"
#include "op_kernel/gemm/sm90/deferred_rows.h"
#include "op_kernel/gemm/sm90/kernel.h"

namespace tilemoe::experts {
namespace {

using namespace gemm;
using Deferred = DeferredRows<2>;

constexpr int kTileColumns = Pipeline<kHopperWide>::kBRows;
static_assert(kTileColumns == wave::kSize * kVector, "a lane takes one vector of a row");

// A warp's rows of a tile of grad_h, which await their activation. Lane i has the route of row i,
// and its weight.
struct PendingRows {
  int count = 0;
  int column = 0;    // The tile's first.
  int position = 0;  // Of row 0, in the schedule's order.
  int32_t route = 0;
  float weight = 0;
};

// A step activates a row. The first copies take one more k-block.
constexpr int kSteps = matrix::kRows;
static_assert(Deferred::kPieces + 1 + kSteps == kActivatingKBlocks);

// Sums a value of each lane for one row after another. Beside the wgmmas a shuffle is slow, and
// wave::sum has a chain of them. Here each level of that chain works on another row.
class RowSums {
 public:
  __device__ void add(float value) {
    TILEMOE_UNROLL
    for (int level = 0; level < kLevels; ++level) {
      const float partial = partials_[level];
      partials_[level] = value;
      value = partial + wave::shuffle(partial, wave::lane() ^ (wave::kSize / 2 >> level));
    }
    if (wave::lane() + kLevels == rows_++) own_ = value;
  }

  // Lane i gets the sum of row i.
  __device__ float finish() {
    for ([[maybe_unused]] const int level : one_by_one(kLevels)) add(0);
    return own_;
  }

 private:
  static constexpr int kLevels = 5;
  static_assert(1 << kLevels == wave::kSize);

  float partials_[kLevels] = {};
  float own_ = 0;
  int rows_ = 0;
};

// Activates pending rows step by step. With kAligned, all of its operands are.
template <class T, bool kAligned>
class RowActivation {
 public:
  __device__ RowActivation(const KernelArgs& args, const GemmParams& params,
                           const FusedActivation& fused, const PendingRows& rows)
      : columns_(params.desc.n),
        rows_(rows),
        z_(own_word(args.view(fused.z))),
        grad_h_(own_word(args.view(params.d.values))),
        grad_z_(own_word(args.view(fused.grad_z))),
        wants_grad_z_(fused.grad_z.present()),
        sorts_grad_z_(fused.grad_z.sorted),
        sorts_h_(params.d.values.sorted),
        wants_h_(fused.wants_h),
        shares_(args.view(fused.shares)),
        copies_(
            reinterpret_cast<Word*>(block::shared(fused.copies) + wave::index() * kCopiedBytes) +
            wave::lane()) {
    wave::sync();  // Other lanes stored what a lane loads.
    await_copies(0);
    for (const int row : one_by_one(kCopiedRows)) copy_row(row);
  }

  __device__ void step(int row) {
    const int32_t route = wave::broadcast(rows_.route, row);
    const float weight = wave::broadcast(rows_.weight, row);
    await_copies(kCopiedRows - 1);
    const GatesAndUps z{copied(row, kGate), copied(row, kUp)};
    const Float32x8 grad_h = copied(row, kGradH);
    copy_row(row + kCopiedRows);

    constexpr Activation kSilu{Function::kSilu};
    const auto [grad_z, h, share] =
        VectorGradients::of({kSilu, Gate::kHalves}, Clamps(kSilu), z, grad_h, weight);
    row_shares_.add(share);
    const bool here = has_word(row);
    const int32_t position = rows_.position + row;
    const int32_t place = sorts_grad_z_ ? position : route;
    store(grad_z.gate, in_z(grad_z_, place, 0), here && wants_grad_z_);
    store(grad_z.up, in_z(grad_z_, place, 1), here && wants_grad_z_);
    store(h, in_h(sorts_h_ ? position : route), here && wants_h_);
    if constexpr (kAligned) prefetch(row + 2 * kCopiedRows);
  }

  __device__ void finish() {
    const float share = row_shares_.finish();
    if (shares_ && wave::lane() < rows_.count)
      shares_.at<float>(0, rows_.route)[static_cast<unsigned>(rows_.column) / kTileColumns] = share;
  }

 private:
  enum Part { kGate, kUp, kGradH, kParts };
  static_assert(kCopiedRows * kParts * wave::kSize * sizeof(Word) == kCopiedBytes);

  __device__ int own_column() const { return rows_.column + wave::lane() * kVector; }
  __device__ bool has_word(int row) const { return row < rows_.count && own_column() < columns_; }

  // Of route 0.
  __device__ std::byte* own_word(const View& rows) const {
    return computed_once(rows ? rows.data + own_column() * sizeof(T) : nullptr);
  }

  // A row of z has two halves, the gates and the ups, and one of h is as long as either.
  __device__ std::byte* in_half(std::byte* first, uint32_t half) const {
    return as_global(first + uint64_t{half} * (columns_ * uint32_t{sizeof(T)}));
  }
  __device__ std::byte* in_h(int32_t route) const { return in_half(grad_h_, route); }
  __device__ std::byte* in_z(std::byte* first, int32_t route, int up) const {
    return in_half(first, 2U * route + up);
  }

  __device__ Word* slot(unsigned row, Part part) const {
    return copies_ + (row % kCopiedRows * kParts + part) * wave::kSize;
  }

  __device__ Float32x8 copied(int row, Part part) const {
    return Stored<T>{*slot(row, part)}.floats();
  }

  // That row of z, into L2.
  __device__ void prefetch(int row) const {
    const int32_t route = wave::broadcast(rows_.route, row);
    const int bytes = row < rows_.count ? least(columns_ - rows_.column, kTileColumns) * 2 : 0;
    wave::prefetch(in_z(z_, route, 0), bytes);
    wave::prefetch(in_z(z_, route, 1), bytes);
  }

  // A lane with no word gets zeros.
  __device__ void copy_row(int row) const {
    const int32_t route = wave::broadcast(rows_.route, row);
    const auto copy = [&](Part part, const std::byte* from) {
      if (kAligned || reinterpret_cast<uintptr_t>(from) % sizeof(Word) == 0) {
        start_copy(slot(row, part), reinterpret_cast<const Word*>(from), has_word(row));
      } else {
        *slot(row, part) = read_bytes(from, has_word(row) ? sizeof(Word) : 0);
      }
    };
    copy(kGate, in_z(z_, route, 0));
    copy(kUp, in_z(z_, route, 1));
    copy(kGradH, in_h(sorts_h_ ? rows_.position + row : route));
    commit_copies();
  }

  __device__ static void store(const Float32x8& vector, std::byte* to, bool wanted) {
    const Word word = bit_cast<Floats<T>>(vector).pack();
    if (!wanted) return;
    if constexpr (kAligned) {
      store_once(reinterpret_cast<Word*>(to), word);
    } else {
      write_word(reinterpret_cast<uint16_t*>(to), kVector, word);
    }
  }

  const int32_t& columns_;
  const PendingRows rows_;
  std::byte* const z_;
  std::byte* const grad_h_;
  std::byte* const grad_z_;
  const bool wants_grad_z_;
  const bool sorts_grad_z_;
  const bool sorts_h_;
  const bool wants_h_;
  const View shares_;
  Word* const copies_;
  RowSums row_shares_;
};

template <class T>
class ActivatingConsumer : WideLayout {
 public:
  static constexpr bool kTransposed = true;
  static constexpr Registers kRegisters{.at_launch = 168, .producer = 56, .consumer = 224};
  using Pipe = Pipeline<kHopperWide>;

  __device__ ActivatingConsumer(const KernelArgs& args, const GemmParams& params,
                                const Pipe& pipeline, const GemmActivateBackwardTiling& given)
      : args_(args), params_(params), pipeline_(pipeline), fused_(given.activation) {}

  // A warpgroup that has no rows here keeps those of its last tile for a later one.
  __device__ void consume(int rows, const PipelineState& slot, PipelineState& stage) {
    if (warpgroup_row_ >= rows) {
      if (uniform(int{pipeline_.work(slot.index).has_stages()}) != 0)
        pipeline_.skip_stages(params_.k_blocks, stage);
      pipeline_.prepared(slot.index).wait(slot.phase);
      return;
    }
    if (!aligned_) [[unlikely]]
      flush();
    Accumulators acc = {};
    mainloop(acc, pipeline_.work(slot.index), stage);
    pipeline_.prepared(slot.index).wait(slot.phase);
    defer(acc, slot.index);
  }

  __device__ void flush() {
    deferred_.flush(aligned_);
    RowActivation<T, false> activation(args_, params_, fused_, pending_);
    for (const int row : one_by_one(pending_.count)) activation.step(row);
    activation.finish();
    await_copies(0);
    pending_ = {};
  }

 private:
  using Accumulators = float[2][kAccumulators];

  // There are two loops, so that the second has the registers of the deferred rows.
  __device__ void mainloop(Accumulators& acc, const WorkTile& work, PipelineState& stage) {
    hopper::Wgmma<T, false, kTransposed> wgmma;
    int in_flight = 0;
    const auto multiply = [&](bool releases) {
      pipeline_.full(stage.index).wait(stage.phase);
      hopper::acquire_for_wgmma();
      wgmma.start(acc, Pipe::operand(stage.index, warpgroup_row_),
                  Pipe::operand<kTransposed>(stage.index, Pipe::kRows), true);
      wgmma.template wait<1>(acc);
      if (releases) Pipe::arrive_as_warp(pipeline_.empty(in_flight));
      in_flight = stage.index;
      stage.advance();
    };
    for (const int piece : one_by_one(Deferred::kPieces)) {
      multiply(piece > 0);
      deferred_.store(piece);
    }
    RowActivation<T, true> activation(args_, params_, fused_, pending_);
    const uint32_t listed = look_up(work.tile);
    // The steps are spread evenly, as is then their load on memory. The warpgroups take turns.
    const int k_blocks = uniform(params_.k_blocks) - Deferred::kPieces;
    const int lead = warpgroup_row_ > 0 ? least((k_blocks - 1) / 2, kSteps - 1) : 0;
    const int rows = uniform(pending_.count);
    int step = 0;
    for (const int k_block : one_by_one(k_blocks)) {
      multiply(true);
      if (step < rows && (step + 1) * (k_blocks - 1) <= k_block * kSteps + lead)
        activation.step(step++);
    }
    activation.finish();
    pending_ = own_rows(work, listed);
    wgmma.template wait<0>(acc);
    Pipe::arrive_as_warp(pipeline_.empty(in_flight));
  }

  __device__ void defer(const Accumulators& acc, int slot) {
    const EpilogueParams loaded = pipeline_.epilogue_params(args_, params_, slot);
    Deferred packed;
    TILEMOE_UNROLL
    for (int half = 0; half < 2; ++half) {
      packed.add([&](int second) { return loaded.row(row(second)).values; }, params_.desc.n,
                 std::is_same_v<T, Half> ? DType::kFloat16 : DType::kBFloat16, half,
                 pending_.column, acc[half]);
    }
    deferred_ = packed;
  }

  __device__ uint32_t alignment() const {
    const auto of = [&](const Operand& operand) { return args_.view(operand).alignment(); };
    return static_cast<uint32_t>(of(params_.d.values) | of(fused_.z) | of(fused_.grad_z));
  }

  // The lane's route, or any of the tile. KernelArgs::route would wait for the load, to bound it.
  __device__ uint32_t look_up(const RowTile& tile) const {
    const int row = least(wave::index() * matrix::kRows + wave::lane(), tile.rows - 1);
    return args_.unchecked_route(tile.first + row);
  }

  __device__ PendingRows own_rows(const WorkTile& work, uint32_t listed) const {
    const int first = wave::index() * matrix::kRows;
    const int32_t route = args_.checked(listed).index;
    return {uniform(least(work.tile.rows - first, matrix::kRows)), uniform(work.column),
            uniform(work.tile.first + first), route, args_.route_weight(route).weight};
  }

  const KernelArgs& args_;
  const GemmParams& params_;
  const Pipe& pipeline_;
  const FusedActivation& fused_;
  const int warpgroup_row_ = uniform(block::thread() / hopper::kWarpgroupThreads * 64);
  const bool aligned_ = uniform(alignment()) % sizeof(Word) == 0;
  Deferred deferred_;
  PendingRows pending_;
};

template <class T>
const void* activating() {
  return kernel_entry<gemm_sm90<kHopperWide, ActivatingConsumer<T>, GemmActivateBackwardTiling>>();
}

const RegisterForKey kActivatingKernels(kHopperWide,
                                        {
                                            {kGemmActivateBackwardFp16, activating<Half>()},
                                            {kGemmActivateBackwardBf16, activating<BFloat16>()},
                                        });

}  // namespace
}  // namespace tilemoe::experts

#endif
