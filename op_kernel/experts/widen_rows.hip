// The launches that turn a matrix into 16 bits in the workspace. A backward GEMM reduces over the
// rows of its weights, which no mainloop can do with scales or in the packed order.
#include "op_kernel/gemm/columns.h"
#include "op_kernel/gemm/dequantize.h"
#include "op_kernel/gemm/register.h"
#include "op_kernel/gemm/stage.h"
#include "tiling/experts/training.h"
#include "tiling/gemm/params.h"

namespace tilemoe::experts {
namespace {

using namespace gemm;

// The grid calls `work(expert, first_row)` in one block for each panel of an expert with routes.
template <class Work>
__device__ void for_each_panel(const KernelArgs& args, const WidenTiling& tiling, Work work) {
  for (const int i : Stride<int>{block::index(), args.experts() * tiling.panels, block::count()}) {
    const int expert = i / tiling.panels;
    if (args.routes_of(expert).rows > 0) work(expert, i % tiling.panels * kPanelRows);
  }
}

// A vector lies within one scale block.
__device__ inline Float32x8 read_scaled(const KernelArgs& args, const WidenTiling& tiling,
                                        int expert, int row, int column) {
  const Format& format = tiling.in.format;
  const std::byte* from = args.view(tiling.in.values).at(expert, row) + column;
  const bool whole =
      reinterpret_cast<uintptr_t>(from) % kVector == 0 && column + kVector <= tiling.columns;
  Word bytes{};
  if (whole) {
    const uint64_t both = *reinterpret_cast<const uint64_t*>(from);
    bytes = {{static_cast<uint32_t>(both), static_cast<uint32_t>(both >> 32)}};
  } else {
    bytes = read_bytes(from, least(tiling.columns - column, kVector));
  }

  const ScaleBlock& block = format.scale_block;
  const int gap = row >= tiling.first_up ? -tiling.first_up & (block.rows - 1) : 0;
  const View scales = args.view(tiling.in.scales);
  const int along = format.scaled_along_row() ? column / block.columns : 0;
  const float scale = *reinterpret_cast<const float*>(scales.at(expert, (row + gap) / block.rows) +
                                                      along * scales.strides.column);
  return with_eight_bit_type(format.dtype, [&](auto type) {
    Float32x8 vector;
    TILEMOE_UNROLL
    for (int i = 0; i < kVector; ++i) {
      const auto byte = static_cast<uint8_t>(bytes.parts[i / 4] >> i % 4 * 8);
      vector.values[i] = to_float(bit_cast<decltype(type)>(byte)) * scale;
    }
    return vector;
  });
}

TILEMOE_KERNEL(kTrainingThreads)
void widen_rows(TILEMOE_IN Arguments arguments, TILEMOE_IN WidenTiling tiling,
                TILEMOE_IN Context context) {
  grid::take_turn();
  const KernelArgs args(arguments, tiling.schedule, context);
  const int vectors = ceil_div(tiling.columns, kVector);
  for_each_panel(args, tiling, [&](int expert, int first_row) {
    for (const int i : block::by_thread(least(tiling.rows - first_row, kPanelRows) * vectors)) {
      const int row = first_row + i / vectors;
      const int column = i % vectors * kVector;
      const Float32x8 vector =
          tiling.in.format.scaled()
              ? read_scaled(args, tiling, expert, row, column)
              : read_as<float>(args.view(tiling.in.values).at(expert, row), column, tiling.columns);
      write_floats(tiling.out.dtype, args.view(tiling.out).at(expert, row), column, tiling.columns,
                   vector);
    }
  });
}

// A wave's copy in shared memory, of bytes that may start anywhere.
__device__ inline const std::byte* aligned_copy(const std::byte* from, int bytes) {
  Word* to = static_cast<Word*>(block::shared_base()) +
             wave::index() * (kLargestRecordBytes / sizeof(Word));
  const bool aligned = reinterpret_cast<uintptr_t>(from) % sizeof(Word) == 0;
  wave::sync();
  for (const int i : wave::by_lane(bytes / sizeof(Word))) {
    to[i] = aligned ? reinterpret_cast<const Word*>(from)[i]
                    : read_bytes(from + i * sizeof(Word), sizeof(Word));
  }
  wave::sync();
  return reinterpret_cast<const std::byte*>(to);
}

// A wave takes a record at a time. Weights pass through float16, which has the more precision.
template <class Dequantizer>
__device__ void widen_panel(const Dequantizer& dequantizer, const WidenTiling& tiling,
                            const std::byte* panel, const View& out, int expert, int first_row) {
  constexpr int kLanesAPair = 4;
  const Packing& packing = tiling.packing;
  const int q = wave::lane() % kLanesAPair;
  for (const int pair :
       Stride<int>{wave::lane() / kLanesAPair, kPanelRows / 2, wave::kSize / kLanesAPair}) {
    const std::byte* trailer =
        aligned_copy(panel + packing.factors_offset(tiling.columns), kTrailerBytes);
    const PanelTag tag = PanelTag::of(packing, tiling.columns);
    const float factors[] = {factor_of(trailer, 2 * pair, tag) * Dequantizer::unit(),
                             factor_of(trailer, 2 * pair + 1, tag) * Dequantizer::unit()};
    for (const int index : block::by_wave(ceil_div(tiling.columns, kRecordColumns))) {
      const int bytes = dequantizer.record_bytes();
      const auto stored = dequantizer.load(aligned_copy(panel + int64_t{index} * bytes, bytes),
                                           dequantizer.offsets(pair, q));
      dequantizer.widen(stored, [&](int row, int j, uint32_t halves) {
        const int column = index * kRecordColumns + kVector * j + 2 * q;
        if (column >= tiling.columns) return;
        const float low = to_float(Half{static_cast<uint16_t>(halves)}) * factors[row];
        const float high = to_float(Half{static_cast<uint16_t>(halves >> 16)}) * factors[row];
        out.at<uint32_t>(expert, first_row + 2 * pair + row)[column / 2] =
            out.dtype == DType::kFloat16 ? pack_pair<Half>(low, high)
                                         : pack_pair<BFloat16>(low, high);
      });
    }
  }
}

TILEMOE_KERNEL(kTrainingThreads)
void widen_packed(TILEMOE_IN Arguments arguments, TILEMOE_IN WidenTiling tiling,
                  TILEMOE_IN Context context) {
  grid::take_turn();
  const KernelArgs args(arguments, tiling.schedule, context);
  for_each_panel(args, tiling, [&](int expert, int first_row) {
    with_dequantizer<Half>(tiling.packing, [&](const auto& dequantizer) {
      widen_panel(dequantizer, tiling, args.view(tiling.in.values).at(expert, first_row),
                  args.view(tiling.out), expert, first_row);
    });
  });
}

const RegisterForEveryKey kWidenKernels({
    {kWiden, kernel_entry<widen_rows>()},
    {kWidenPacked, kernel_entry<widen_packed>()},
});

}  // namespace
}  // namespace tilemoe::experts
