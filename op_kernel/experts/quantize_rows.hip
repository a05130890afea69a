// The launch that quantises a GEMM's A: x, or h.
#include "op_kernel/gemm/args.h"
#include "op_kernel/gemm/columns.h"
#include "op_kernel/gemm/register.h"
#include "op_kernel/routing/stream.h"
#include "tiling/experts/launches.h"

namespace tilemoe::experts {
namespace {

using namespace gemm;

// The rows that a launch quantises.
class RowList {
 public:
  struct Row {
    Route route;
    Route place;  // In the result.
    int expert;
    bool exists;
  };

  __device__ RowList(const KernelArgs& args, const QuantizeTiling& tiling)
      : args_(args), tiling_(tiling) {}

  __device__ int count() const {
    if (tiling_.by_tile) return args_.tile_count() * tiling_.schedule.tile_rows.value;
    return tiling_.schedule.chunk_tokens * (tiling_.per_route ? tiling_.schedule.choices.value : 1);
  }

  __device__ Row operator[](int i) const {
    const Route own = tiling_.per_route ? args_.route(i) : Route{0, i, 0};
    if (!tiling_.by_tile) return {own, own, 0, true};
    const RowTile tile = args_.tile(tiling_.schedule.tile_rows.quotient(i));
    const int row = tiling_.schedule.tile_rows.remainder(i);
    if (row >= tile.rows) return {};
    const Route route = args_.route(tile, row);
    const bool sorted = tiling_.out.values.sorted;
    return {route, sorted ? args_.route(tile.first + row) : route, tile.expert, true};
  }

 private:
  const KernelArgs& args_;
  const QuantizeTiling& tiling_;
};

// The schedule's launch has waited for the caller's kernel, and so beside it x can be read at once.
__device__ inline void await_input(const QuantizeTiling& tiling) {
  tiling.beside_sort ? grid::acquire_earlier() : grid::take_turn();
}

// The fast path, for aligned rows with a scale for each group: a wave converts a piece of a row.
template <class In, class Out>
__device__ void quantize_pieces(const KernelArgs& args, const QuantizeTiling& tiling,
                                const RowList& rows) {
  using Pair = VectorPair<In>;
  const View in = args.rows(tiling.in);
  const View out = args.rows(tiling.out.values);
  const View scales = args.rows(tiling.out.scales);
  // The broadcast tells the compiler that a wave's lanes take one path. Otherwise each shuffle has
  // a fallback for lanes that diverged, which spills on sm_86 and sm_89.
  const int first = wave::broadcast(streaming::wave_index(), 0);
  await_input(tiling);
  for (const int i : Stride<int>{first, rows.count() * tiling.pieces.value, grid::waves()}) {
    const RowList::Row row = rows[tiling.pieces.quotient(i)];
    if (!row.exists) continue;
    const Route route = row.route;
    const Route place = row.place;
    const int column = (tiling.pieces.remainder(i) * wave::kSize + wave::lane()) * Pair::kColumns;
    std::byte* first_scale = scales.at(place.token, place.choice);
    Pair::template convert<Out>(
        in.at(route.token, route.choice), out.at(place.token, place.choice), column, tiling.columns,
        [&](int group, float scale) {
          *reinterpret_cast<float*>(first_scale + group * scales.strides.column) = scale;
        });
  }
}

// The general path: a block converts one row. For a scale by row it reads the row twice.
__device__ void quantize_row(const KernelArgs& args, const QuantizeTiling& tiling,
                             const RowList::Row& row) {
  const Route route = row.route;
  const std::byte* in = args.rows(tiling.in).at(route.token, route.choice);
  const View smooth = args.view(tiling.smooth);
  const auto read = [&](int column) {
    Float32x8 vector = read_floats(tiling.in.dtype, in, column, tiling.columns);
    if (!smooth) return vector;
    const Float32x8 factors = read_as<float>(smooth.at(row.expert), column, tiling.columns);
    TILEMOE_UNROLL
    for (int i = 0; i < kVector; ++i) vector.values[i] *= factors.values[i];
    return vector;
  };
  const Stride<int> columns{block::thread() * kVector,
                            round_up(tiling.columns, wave::kSize * kVector),
                            block::threads() * kVector};

  const bool per_group = tiling.out.format.scaled_along_row();
  float peak = 0;
  if (!per_group) {
    for (const int column : columns) peak = fmaxf(peak, read(column).peak());
    auto* peaks = static_cast<float*>(block::shared_base());
    peak = wave_peak(peak);
    if (wave::lane() == 0) peaks[wave::index()] = peak;
    block::sync();
    peak = wave_peak(wave::lane() < wave::count() ? peaks[wave::lane()] : 0.0F);
    block::sync();
  }
  std::byte* out = args.rows(tiling.out.values).at(row.place.token, row.place.choice);
  auto* scales = args.rows(tiling.out.scales).at<float>(row.place.token, row.place.choice);
  for (const int column : columns) {
    const Float32x8 vector = read(column);
    if (per_group) peak = team_peak<kGroupLanes>(vector.peak());
    float* scale = per_group || column == 0
                       ? scales + column / kGroupColumns * tiling.out.scales.strides.column
                       : nullptr;
    write_scaled(tiling.out.format.dtype, out, scale, column, tiling.columns, vector, peak);
  }
}

TILEMOE_KERNEL(kHelperThreads)
void quantize(TILEMOE_IN Arguments arguments, TILEMOE_IN QuantizeTiling tiling,
              TILEMOE_IN Context context) {
  // Lets the next GEMM start before this kernel's own PDL wait: what it prefetches is nothing that
  // the launch before this one writes.
  if (tiling.between_gemms || tiling.beside_sort) grid::admit_next();
  const KernelArgs args(arguments, tiling.schedule, context);
  const RowList rows(args, tiling);
  const uint64_t alignment =
      args.rows(tiling.in).alignment() | args.rows(tiling.out.values).alignment();
  if (tiling.by_pieces && alignment % sizeof(Word) == 0) {
    with_float_type(tiling.in.dtype, [&](auto in) {
      with_eight_bit_type(tiling.out.format.dtype, [&](auto out) {
        quantize_pieces<decltype(in), decltype(out)>(args, tiling, rows);
      });
    });
  } else {
    await_input(tiling);
    for (const int i : Stride<int>{block::index(), rows.count(), block::count()}) {
      if (const RowList::Row row = rows[i]; row.exists) quantize_row(args, tiling, row);
    }
  }
  // The GEMM waits only for this launch, which therefore must not end before the sort.
  if (tiling.beside_sort) grid::outlast_previous();
}

const RegisterForEveryKey kQuantizeKernel({{kQuantize, kernel_entry<quantize>()}});

}  // namespace
}  // namespace tilemoe::experts
