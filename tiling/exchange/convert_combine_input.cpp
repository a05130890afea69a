#include "tiling/exchange/convert_combine_input.h"

#include "tiling/exchange/rows_in_use.h"

namespace tilemoe::ops::convert_combine_input {
namespace {

// The 16-byte words that a lane sums of a long piece. Its slots load once for four loads of rows.
constexpr int32_t kLargeDepth = 4 * streaming::kSumDepth;
// Long pieces are used once they fill the device this many times, so that the last, partly idle
// round costs little. On an H100 they win from there on: `tilemoe bench convert --filter sweep`.
constexpr int64_t kLargeFills = 2;

}  // namespace

void tile(const Call& call, Plan& plan) {
  const Platform& platform = plan.platform;
  const int64_t row_bytes = call.H * itemsize(call.Row);
  const Pieces long_pieces = Pieces::cut(row_bytes, platform, kLargeDepth);
  const int64_t resident_waves = int64_t{platform.cores} * streaming::kSumResidents / platform.wave;
  // Unless the caller forced a key, plan.key() is still the small key of the dtype.
  if (call.N * long_pieces.per_row >= kLargeFills * resident_waves)
    plan.prefer(plan.key() + (kLargeFloat16 - kSmallFloat16));
  const Pieces pieces = plan.key() >= kLargeFloat16
                            ? long_pieces
                            : Pieces::cut(row_bytes, platform, streaming::kSumDepth);

  Launch launch = launch_for_rows(0, call, pieces, platform);
  Arena shared(alignof(Term));
  plan.make_tiling<Tiling>() = {
      .pieces = pieces,
      .rows = call.N,
      .topk = static_cast<int32_t>(call.K),
      .slots = static_cast<int32_t>(call.G * call.C),
      .capacity = Divisor::of(call.C),
      .terms = shared.add<Term>(launch.threads / platform.wave * call.K),
  };
  launch.shared_bytes = shared.size();
  plan.launches.push_back(launch);
}

}  // namespace tilemoe::ops::convert_combine_input
