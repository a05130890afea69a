// A row's factor is split in two: a power of two, which goes back into the scales, and row_scale.
#include "generated/unpack_weights.h"

#include <cfloat>

#include "op_kernel/experts/packed_rows.h"
#include "op_kernel/kernel_table.h"

namespace tilemoe::ops::unpack_weights {
namespace {

using namespace pack;

template <int kBits>
class Unpacker {
 public:
  __device__ Unpacker(const Tensors& t, const Tiling& tiling, int64_t first)
      : t_(t), tiling_(tiling), pair_{tiling, t.packed, first} {}

  __device__ void run() const {
    for (const int record : pair_.records()) {
      TILEMOE_UNROLL
      for (int plane = 0; plane < kBits / 4; ++plane) write_codes(record, plane);
    }
    const bool ours =
        load<gemm::PanelTag>(pair_.tag()) == gemm::PanelTag::of(tiling_.packing, tiling_.k);
    for (const int row : one_by_one(2)) {
      const float row_scale = write_scales(row, load<float>(pair_.factor(row)));
      if (team_lane() == 0) t_.row_scale[pair_.first + row] = ours ? row_scale : NAN;
      if (t_.zero_points == nullptr) continue;
      for_each_group(row, [&](int record, int slot, int64_t index) {
        t_.zero_points[index] = pair_.zero_points(record)[slot] >> 4 * row & 15;
      });
    }
  }

 private:
  static constexpr int kWordColumns = 8 * sizeof(Word) / kBits;

  __device__ Format format() const { return tiling_.packing.format; }

  __device__ void write_codes(int record, int plane) const {
    Word lanes[4];
    TILEMOE_UNROLL
    for (int lane = 0; lane < 4; ++lane)
      lanes[lane] = load<Word>(pair_.codes(record, plane) + lane * sizeof(Word));
    TILEMOE_UNROLL
    for (int part = 0; part < 4; ++part) {
      const int row = part / 2;
      const int column = record * kRecordColumns + (2 * plane + part % 2) * kWordColumns;
      if (column >= tiling_.k) continue;
      Word dealt;
      TILEMOE_UNROLL
      for (int lane = 0; lane < 4; ++lane)
        dealt.parts[lane] = recode<Way::kUnpack, kBits>(lanes[lane].parts[part], format());
      Word codes = deal<Way::kUnpack, kBits>(dealt);
      if (format() == Format::kNvfp4)
        codes = flip_signs(codes, pair_.scales(record, row) + part % 2 * 2);
      const int64_t at = (pair_.first + row) * tiling_.k + column;
      store(static_cast<uint8_t*>(t_.codes) + at / (8 / kBits), codes);
    }
  }

  // For this lane's groups: `use(record, slot, index)`. A long one is found in its first record.
  template <class Use>
  __device__ void for_each_group(int row, Use use) const {
    for (const int record : pair_.records()) {
      if (tiling_.group_columns.remainder(record * kRecordColumns) != 0) continue;
      for (const int slot : one_by_one(tiling_.packing.groups())) {
        const int group = pair_.group(record, slot);
        if (group < tiling_.groups) use(record, slot, pair_.index(row, group));
      }
    }
  }

  // Returns the row_scale. A wave collective.
  __device__ float write_scales(int row, float factor) const {
    auto* floats = static_cast<float*>(t_.scales);
    if (tiling_.packing.group == 0) {
      if (team_lane() == 0) floats[pair_.first + row] = factor;
      return 1.0F;
    }
    int exponent = factor != 0.0F && fabsf(factor) <= FLT_MAX ? ilogbf(factor) : 0;
    if (tiling_.packing.has_float16_scales()) {
      for_each_group(row, [&](int record, int slot, int64_t index) {
        const float stored = to_float(load<Half>(pair_.scales(record, row) + 2 * slot));
        floats[index] =
            factor == 0.0F ? 0.0F : ldexpf(stored, exponent - gemm::kTopFloat16Exponent);
      });
      return factor == 0.0F ? 1.0F : ldexpf(factor, -exponent);
    }

    // The least E8M0 of the row must not fall below byte 0.
    const bool e8m0 = format() != Format::kNvfp4;
    exponent = e8m0 ? greatest(exponent, e8m0_spread(row) - 127) : 0;
    for_each_group(row, [&](int record, int slot, int64_t index) {
      const int stored = pair_.scales(record, row)[slot];
      static_cast<uint8_t*>(t_.scales)[index] =
          e8m0 ? stored - gemm::kTopE8M0 + (exponent + 127) : stored;
    });
    return ldexpf(factor, -exponent);
  }

  // From the row's largest scale down to its least.
  __device__ int e8m0_spread(int row) const {
    int spread = 0;
    for_each_group(row, [&](int record, int slot, int64_t /*index*/) {
      spread = greatest(spread, gemm::kTopE8M0 - pair_.scales(record, row)[slot]);
    });
    return static_cast<int>(team_max(spread));
  }

  const Tensors& t_;
  const Tiling& tiling_;
  const RowPair<const uint8_t> pair_;
};

template <int kBits>
TILEMOE_KERNEL(kThreads)
void unpack_rows(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context /*context*/) {
  for (const int64_t lane : grid::by_thread(tiling.rows / 2 * kTeam))
    Unpacker<kBits>(t, tiling, lane / kTeam * 2).run();
}

const RegisterKernels kKernels(kOp, {
                                        {kFourBits, kernel_entry<unpack_rows<4>>()},
                                        {kEightBits, kernel_entry<unpack_rows<8>>()},
                                    });

}  // namespace
}  // namespace tilemoe::ops::unpack_weights
