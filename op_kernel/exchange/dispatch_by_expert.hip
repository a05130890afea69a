// convert_dispatch_output has no group to report to. So before it runs, one wave finds from the
// dispatch's counts whether an expert will lose routes, and reports the first that does.
#include "tiling/exchange/dispatch_by_expert.h"

#include "op_kernel/exchange/faults.h"
#include "op_kernel/kernel_table.h"

namespace tilemoe::ops::dispatch_by_expert {
namespace {

TILEMOE_KERNEL(wave::kSize)
void report_overflow(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  grid::take_turn();
  int32_t earlier = 0;  // The routes of the experts before `first`.
  for (const int first : Stride<int>{0, tiling.local_experts, wave::kSize}) {
    const int expert = first + wave::lane();
    const int32_t routes = expert < tiling.local_experts ? t.count[expert] : 0;
    const int32_t through = earlier + wave::inclusive_sum(routes);
    const int32_t room = tiling.capacity - (tiling.padded ? 0 : through - routes);
    if (const wave::Mask lacking = wave::ballot(routes > room); lacking != 0) {
      if (wave::lane() != wave::first(lacking)) return;
      const Epoch ended = *tiling.link.window.epochs.in(context.window) - 1;
      faults::warn({tiling.link, context, ended}, FaultKind::kOverflow, tiling.link.rank, expert,
                   routes, room);
      return;
    }
    earlier = wave::broadcast(through, wave::kSize - 1);
  }
}

const RegisterEarlyKernels kKernels(kOp, {
                                             {kOneLaysOut, kernel_entry<report_overflow>()},
                                             {kAllLayOut, kernel_entry<report_overflow>()},
                                         });

}  // namespace
}  // namespace tilemoe::ops::dispatch_by_expert
