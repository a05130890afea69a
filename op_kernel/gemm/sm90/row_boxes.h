// A's rows by TMA, where a tile's are neighbours in memory. That leaves the consumers more issue
// slots and more of shared memory's bandwidth than a gather does.
#pragma once

#include "op_kernel/gemm/sm90/ragged_rows.h"
#include "op_kernel/gemm/sm90/tma.h"

namespace tilemoe::gemm {

// Past a tile's last row lie the next expert's. Zeros draw less power, so the tensor map hides
// them.
template <int32_t kKey>
class RowBoxes {
 public:
  __device__ RowBoxes(const KernelArgs& args, const GemmParams& params, const TmaParams& tma,
                      const Pipeline<kKey>& pipeline) {
    const int64_t pitch = kWanted && params.a_in_order ? pitch_of(args, params) : 0;
    if (pitch <= 0) return;
    std::byte* map = tensor_map(args, tma, 1);
    map_ = uniform(map);
    if (!loads_) return;
    if (params.prefetch == PdlPrefetch::kNothing) grid::await_previous();
    RaggedRows::write_map(map, pipeline.tensor_map_scratch(1), tma.blank[wave::lane()],
                          args.rows(params.a.values).data, params.row_bytes,
                          {args.last_route().index + 1U, kBoxRows, static_cast<uint64_t>(pitch)});
  }

  __device__ explicit operator bool() const { return kWanted && map_ != nullptr; }

  // Both row producer warps call it, before they arrive at `full`. The rows end at position `end`.
  __device__ void load(int k_block, int rows, int end, std::byte* to, hopper::Barrier full) const {
    if (!loads_ || !hopper::elected()) return;
    TILEMOE_UNROLL
    for (int first = 0; first < kRows; first += kBoxRows) {
      if (first >= rows) break;
      full.expect(kBoxRows * kKBlockBytes);
      const auto corner = RaggedRows::corner(k_block * kKBlockBytes, end - rows + first, end);
      hopper::tma_load(to + first * kKBlockBytes, map_, corner.coordinates, full, false);
    }
  }

 private:
  static constexpr bool kWanted = config_of(kKey).a_by_tma;
  static constexpr int kRows = Pipeline<kKey>::kRows;
  static constexpr int kBoxRows = Pipeline<kKey>::kGroupRows;

  // The bytes from one of A's rows to the next, or 0 if they have to be gathered.
  __device__ static int64_t pitch_of(const KernelArgs& args, const GemmParams& params) {
    const View a = args.rows(params.a.values);
    const Route last = args.last_route();
    const int64_t pitch = last.choice == 0 ? a.strides.outer : a.strides.inner;
    const bool even = a.at(last.token, last.choice) - a.at(0) == last.index * pitch;
    return is_aligned(args, params) && even && pitch < RaggedRows::kMaxPitch ? pitch : 0;
  }

  const bool loads_ = uniform(wave::index() % kRowProducerWarps) == 0;
  const std::byte* map_ = nullptr;
};

}  // namespace tilemoe::gemm
