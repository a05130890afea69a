// A team first moves its rows' codes and finds their largest scales, and then stores the scales
// relative to those.
#include "generated/pack_weights.h"

#include "op_kernel/experts/packed_rows.h"
#include "op_kernel/kernel_table.h"
#include "op_kernel/vectors.h"

namespace tilemoe::ops::pack_weights {
namespace {

using namespace pack;

// A row's peak is the bits of its largest |scale|. From this one up, the row is NaN.
constexpr uint32_t kNotFinite = 0x7f800000;

__device__ bool has_nan(const Word& fp8) {
  uint32_t carries = 0;
  TILEMOE_UNROLL
  for (const uint32_t part : fp8.parts) carries |= (part & 0x7f7f7f7f) + 0x01010101;
  return (carries & 0x80808080) != 0;
}

template <int kBits>
class Packer {
 public:
  __device__ Packer(const Tensors& t, const Tiling& tiling, int64_t first)
      : t_(t), tiling_(tiling), pair_{tiling, t.packed, first} {}

  __device__ void run() {
    for (const int record : pair_.records()) {
      TILEMOE_UNROLL
      for (int plane = 0; plane < kBits / 4; ++plane) write_codes(record, plane);
      for (const int slot : one_by_one(tiling_.packing.groups())) measure(record, slot);
    }
    TILEMOE_UNROLL
    for (int row = 0; row < 2; ++row) write_scales(row, team_max(peaks_[row]));
    if (t_.zero_points != nullptr) write_zero_points();
    if (pair_.in_panel() == 0) write_tag();
  }

 private:
  static constexpr int kWordColumns = 8 * sizeof(Word) / kBits;

  __device__ Format format() const { return tiling_.packing.format; }
  __device__ const uint8_t* scale_bytes() const { return static_cast<const uint8_t*>(t_.scales); }

  __device__ float scale(int row, int group) const {
    if (t_.scales == nullptr) return 1.0F;
    if (group >= tiling_.groups) return 0.0F;
    const int64_t index = pair_.index(row, group);
    if (tiling_.scale_dtype == DType::kFloat8E4M3Fn)
      return to_float(Float8Fn{scale_bytes()[index]});
    if (tiling_.scale_dtype == DType::kUInt8)  // The least E8M0 is a subnormal float.
      return bit_cast<float>(greatest(uint32_t{scale_bytes()[index]} << 23, 1U << 22));
    return with_float_type(tiling_.scale_dtype, [&](auto type) {
      return to_float(static_cast<const decltype(type)*>(t_.scales)[index]);
    });
  }

  __device__ uint32_t zero_point(int row, int group) const {
    if (t_.zero_points == nullptr) return format() == Format::kInt4 ? 8 : 0;
    return group < tiling_.groups ? t_.zero_points[pair_.index(row, group)] : 0;
  }

  // The word of codes that starts at `column`. Past the row's end they stand for zero.
  __device__ Word read_codes(int row, int column) const {
    if (column >= tiling_.k) {
      const uint32_t zeros = zero_point(row, tiling_.group_columns.quotient(column)) * 0x11111111;
      return {{zeros, zeros, zeros, zeros}};
    }
    const int64_t at = (pair_.first + row) * tiling_.k + column;
    const auto codes = load<Word>(static_cast<const uint8_t*>(t_.codes) + at / (8 / kBits));
    return format() == Format::kNvfp4 ? flip_signs(codes, scale_bytes() + at / 16) : codes;
  }

  __device__ void write_codes(int record, int plane) {
    Word lanes[4];
    TILEMOE_UNROLL
    for (int part = 0; part < 4; ++part) {
      const int row = part / 2;
      const Word codes =
          read_codes(row, record * kRecordColumns + (2 * plane + part % 2) * kWordColumns);
      if (format() >= Format::kFp8 && has_nan(codes)) peaks_[row] = kNotFinite;
      const Word dealt = deal<Way::kPack, kBits>(codes);
      TILEMOE_UNROLL
      for (int lane = 0; lane < 4; ++lane)
        lanes[lane].parts[part] = recode<Way::kPack, kBits>(dealt.parts[lane], format());
    }
    TILEMOE_UNROLL
    for (int lane = 0; lane < 4; ++lane)
      store(pair_.codes(record, plane) + lane * sizeof(Word), lanes[lane]);
  }

  __device__ void measure(int record, int slot) {
    const int group = pair_.group(record, slot);
    TILEMOE_UNROLL
    for (int row = 0; row < 2; ++row) {
      const auto magnitude = bit_cast<uint32_t>(fabsf(scale(row, group)));
      peaks_[row] = greatest(peaks_[row], zero_point(row, group) > 15 ? kNotFinite : magnitude);
    }
  }

  __device__ void write_scales(int row, uint32_t peak) const {
    const bool finite = peak < kNotFinite;
    const int exponent = finite && peak > 0 ? ilogbf(bit_cast<float>(peak)) : 0;
    float factor = t_.row_scale == nullptr ? 1.0F : t_.row_scale[pair_.first + row];
    if (tiling_.packing.group == 0) {
      factor *= scale(row, 0);
    } else {
      if (format() != Format::kNvfp4) factor = peak == 0 ? 0.0F : ldexpf(factor, exponent);
      for (const int record : pair_.records()) {
        for (const int slot : one_by_one(tiling_.packing.groups()))
          write_scale(row, record, slot, exponent, finite);
      }
    }
    if (team_lane() == 0) store(pair_.factor(row), finite ? factor : NAN);
  }

  __device__ void write_scale(int row, int record, int slot, int exponent, bool finite) const {
    const int group = pair_.group(record, slot);
    uint8_t* scales = pair_.scales(record, row);
    if (tiling_.packing.has_float16_scales()) {
      const float scaled = ldexpf(scale(row, group), gemm::kTopFloat16Exponent - exponent);
      store(scales + 2 * slot, from_float<Half>(finite ? scaled : 0.0F));
    } else if (group >= tiling_.groups) {
      scales[slot] = 0;
    } else if (const uint8_t byte = scale_bytes()[pair_.index(row, group)];
               format() == Format::kNvfp4) {
      scales[slot] = byte;
    } else {
      scales[slot] = finite ? byte + gemm::kTopE8M0 - (exponent + 127) : 0;
    }
  }

  __device__ void write_zero_points() const {
    for (const int record : pair_.records()) {
      for (const int slot : one_by_one(tiling_.packing.groups())) {
        const int group = pair_.group(record, slot);
        pair_.zero_points(record)[slot] = (zero_point(0, group) & 15) | zero_point(1, group) << 4;
      }
    }
  }

  // With the zeros that end the panel.
  __device__ void write_tag() const {
    using gemm::PanelTag;
    const gemm::Packing& packing = tiling_.packing;
    const int bytes =
        gemm::kPanelRows * packing.row_bytes(tiling_.k) - packing.tag_offset(tiling_.k);
    constexpr int kStep = sizeof(PanelTag);
    for (const int at : Stride<int>{team_lane() * kStep, bytes, kTeam * kStep})
      store(pair_.tag() + at, at == 0 ? PanelTag::of(packing, tiling_.k) : PanelTag{});
  }

  const Tensors& t_;
  const Tiling& tiling_;
  const RowPair<uint8_t> pair_;
  uint32_t peaks_[2] = {};
};

template <int kBits>
TILEMOE_KERNEL(kThreads)
void pack_rows(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context /*context*/) {
  for (const int64_t lane : grid::by_thread(tiling.rows / 2 * kTeam))
    Packer<kBits>(t, tiling, lane / kTeam * 2).run();
}

const RegisterKernels kKernels(kOp, {
                                        {kFourBits, kernel_entry<pack_rows<4>>()},
                                        {kEightBits, kernel_entry<pack_rows<8>>()},
                                    });

}  // namespace
}  // namespace tilemoe::ops::pack_weights
