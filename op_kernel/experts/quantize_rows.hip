// The launch that quantises a GEMM's rows.
#include "op_kernel/gemm/columns.h"
#include "op_kernel/routing/stream.h"

namespace tilemoe::experts {
namespace {

// The rows that a launch quantises.
class RowList {
 public:
  struct Row {
    Route route;
    int expert;
    bool exists;
  };

  __device__ RowList(const KernelArgs& args, const Schedule& schedule, const Quantization& what)
      : args_(args), schedule_(schedule), what_(what) {}

  __device__ int count() const {
    if (what_.by_tile) return args_.tile_count() * schedule_.tile_rows.value;
    return schedule_.chunk_tokens * (what_.per_route ? schedule_.choices.value : 1);
  }

  __device__ Row operator[](int i) const {
    if (!what_.per_route) return {{0, i, 0}, 0, true};
    if (!what_.by_tile) return {args_.route(i), 0, true};
    const Tile tile = args_.tile(schedule_.tile_rows.quotient(i));
    const int row = schedule_.tile_rows.remainder(i);
    if (row >= tile.rows) return {{}, 0, false};
    return {args_.route(tile, row), tile.expert, true};
  }

 private:
  const KernelArgs& args_;
  const Schedule& schedule_;
  const Quantization& what_;
};

// A wave converts a piece of a row.
template <class In, class Out>
__device__ void quantize_pieces(const KernelArgs& args, const Quantization& what,
                                const RowList& rows) {
  using Pair = VectorPair<In>;
  const View in = args.rows(what.in);
  const View out = args.rows(what.out.values);
  const View scales = args.rows(what.out.scales);
  grid::take_turn();
  for (const int i :
       Stride<int>{streaming::wave_index(), rows.count() * what.pieces.value, grid::waves()}) {
    const RowList::Row row = rows[what.pieces.quotient(i)];
    if (!row.exists) continue;
    const Route route = row.route;
    const int column = (what.pieces.remainder(i) * wave::kSize + wave::lane()) * Pair::kColumns;
    Pair::template convert<Out>(in.at(route.token, route.choice), out.at(route.token, route.choice),
                                column, what.columns, [&](int group, float scale) {
                                  scales.at<float>(route.token, route.choice)[group] = scale;
                                });
  }
}

// A block converts one row.
__device__ void quantize_row(const KernelArgs& args, const Quantization& what, Route route,
                             int expert) {
  const std::byte* in = args.rows(what.in).at(route.token, route.choice);
  const View smooth = args.view(what.smooth);
  const auto read = [&](int column) {
    Float32x8 vector = read_floats(what.in.dtype, in, column, what.columns);
    if (!smooth) return vector;
    const Float32x8 factors = read_as<float>(smooth.at(expert), column, what.columns);
    TILEMOE_UNROLL
    for (int i = 0; i < kVector; ++i) vector.values[i] *= factors.values[i];
    return vector;
  };
  const Stride<int> columns{block::thread() * kVector,
                            round_up(what.columns, wave::kSize * kVector),
                            block::threads() * kVector};

  float peak = 0;
  if (!what.per_group) {
    for (const int column : columns) peak = fmaxf(peak, read(column).peak());
    auto* peaks = static_cast<float*>(block::shared_base());
    peak = wave_peak(peak);
    if (wave::lane() == 0) peaks[wave::index()] = peak;
    block::sync();
    peak = wave_peak(wave::lane() < wave::count() ? peaks[wave::lane()] : 0.0F);
    block::sync();
  }
  std::byte* out = args.rows(what.out.values).at(route.token, route.choice);
  auto* scales = args.rows(what.out.scales).at<float>(route.token, route.choice);
  for (const int column : columns) {
    const Float32x8 vector = read(column);
    if (what.per_group) peak = team_peak<kGroupLanes>(vector.peak());
    float* scale = what.per_group || column == 0 ? scales + column / kGroupColumns : nullptr;
    write_scaled(what.out.values.dtype, out, scale, column, what.columns, vector, peak);
  }
}

TILEMOE_KERNEL(kHelperThreads)
void quantize(TILEMOE_IN Arguments arguments, TILEMOE_IN Tiling tiling,
              TILEMOE_IN Context context) {
  // Out of turn: the second product leads with nothing that the first writes.
  if (context.part == 1) grid::admit_next();
  const KernelArgs args(arguments, tiling, context);
  const Quantization& what = tiling.quantizations[context.part];
  const RowList rows(args, tiling.schedule, what);
  const uint64_t alignment =
      args.rows(what.in).alignment() | args.rows(what.out.values).alignment();
  if (what.by_pieces && alignment % sizeof(Word) == 0) {
    with_float_type(what.in.dtype, [&](auto in) {
      with_eight_bit_type(what.out.values.dtype, [&](auto out) {
        quantize_pieces<decltype(in), decltype(out)>(args, what, rows);
      });
    });
    return;
  }
  grid::take_turn();
  for (const int i : Stride<int>{block::index(), rows.count(), block::count()}) {
    if (const RowList::Row row = rows[i]; row.exists)
      quantize_row(args, what, row.route, row.expert);
  }
}

const RegisterFamily kQuantizeKernel(kNarrow, TILEMOE_HAS_HOPPER ? kHopperWide : kWide,
                                     {{kQuantize, kernel_entry<quantize>()}});

}  // namespace
}  // namespace tilemoe::experts
