// A combine of rows that are grouped by expert: an owner sums a token's local routes as it stages
// or pushes the row.
#include "tiling/exchange/combine_by_expert.h"

#include "op_kernel/exchange/combine.h"
#include "op_kernel/kernel_table.h"

namespace tilemoe::ops::combine_by_expert {
namespace {

using combine::Way;

// The answer to each received row is the weighted sum of its routes' rows of packed_x.
template <class T>
struct Sums {
  struct Return {
    int row;
    std::byte* to;
  };

  const Tensors& t;
  const Tiling& tiling;

  __device__ int from(int row) const { return row; }
  __device__ bool lie_in(const std::byte* /*buffer*/) const { return false; }
  __device__ void prefetch(int /*row*/, const Pieces& /*pieces*/, int /*piece*/) const {}

  // Software-pipelined: the next piece's routes load while this piece is summed.
  template <class Find>
  __device__ void write(int count, const Pieces& pieces, Find find) const {
    const Rows<const std::byte> groups = rows_of(t.packed_x, sizeof(T));
    const int64_t row_pitch = t.packed_x.column_stride * sizeof(T);
    const uint64_t alignment = groups.alignment() | row_pitch | pieces.row_bytes;
    const int items = count * pieces.per_row;
    const auto job_for = [&](int item) {
      return item < items ? load(find(item / pieces.per_row)) : Job{};
    };

    Job next = job_for(grid::wave());
    for (const int item : grid::by_wave(items)) {
      const Job job = next;
      const int piece = item % pieces.per_row;
      const int offset = pieces.offset(piece);
      const bool adds = job.slot >= 0 && job.slot < tiling.slots;
      const int32_t slot = adds ? job.slot : 0;
      const std::byte* row =
          groups[tiling.capacity.quotient(slot)] + tiling.capacity.remainder(slot) * row_pitch;
      const wave::Mask carriers = wave::ballot(adds);
      // Any earlier, and NVIDIA's assembler waits for these loads before it issues the rows'.
      next = job_for(item + grid::waves());
      sum_piece<T, kOwnerRows>(carriers, {adds ? row + offset : nullptr, job.weight},
                               job.to + offset, pieces.bytes(piece), alignment);
    }
  }

  // One returned row's destination and, in lane k, the slot and weight of its route k.
  struct Job {
    std::byte* to = nullptr;
    int32_t slot = -1;
    float weight = 1;
  };

  __device__ Job load(Return found) const {
    Job job{found.to};
    const int topk = tiling.by_rank.topk;
    if (wave::lane() >= topk) return job;
    job.slot = t.slot_map[int64_t{found.row} * topk + wave::lane()];
    if (t.recv_topk_weights.data != nullptr)
      job.weight = t.recv_topk_weights(found.row, wave::lane());
    return job;
  }
};

template <class T, Way kWay>
TILEMOE_KERNEL(kExchangeThreads)
void combine_by_expert(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  combine::Tensors by_rank{};
  by_rank.token_slots = t.token_slots;
  by_rank.rank_counts = t.rank_counts;
  by_rank.dispatch_id = t.dispatch_id;
  by_rank.y = t.y;
  combine::prefetch_handle(by_rank, tiling.by_rank.link.rank_size);
  combine::Combine<T, kWay, Sums<T>>(by_rank, tiling.by_rank, context, t, tiling).process();
}

const RegisterEarlyKernels kKernels(
    kOp, {
             {kPullFloat16, kernel_entry<combine_by_expert<Half, Way::kPull>>()},
             {kPullBFloat16, kernel_entry<combine_by_expert<BFloat16, Way::kPull>>()},
             {kPullFloat32, kernel_entry<combine_by_expert<float, Way::kPull>>()},
             {kPushFloat16, kernel_entry<combine_by_expert<Half, Way::kPush>>()},
             {kPushBFloat16, kernel_entry<combine_by_expert<BFloat16, Way::kPush>>()},
             {kPushFloat32, kernel_entry<combine_by_expert<float, Way::kPush>>()},
         });

}  // namespace
}  // namespace tilemoe::ops::combine_by_expert
