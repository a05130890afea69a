#include "op_kernel/exchange/dispatch.h"

#include "op_kernel/kernel_table.h"

namespace tilemoe::ops::dispatch {
namespace {

template <Key kKey>
TILEMOE_KERNEL(kExchangeThreads)
void dispatch(TILEMOE_IN Tensors tensors, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  Dispatch<kKey>(tensors, tiling, context).process();
}

const RegisterEarlyKernels kKernels(kOp, {
                                             {kOneLaysOut, kernel_entry<dispatch<kOneLaysOut>>()},
                                             {kAllLayOut, kernel_entry<dispatch<kAllLayOut>>()},
                                             {kReplay, kernel_entry<dispatch<kReplay>>()},
                                         });

}  // namespace
}  // namespace tilemoe::ops::dispatch
