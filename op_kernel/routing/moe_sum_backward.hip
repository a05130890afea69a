#include "tiling/routing/moe_sum_backward.h"

#include "op_kernel/kernel_table.h"
#include "op_kernel/routing/stream.h"

namespace tilemoe::ops::moe_sum_backward {
namespace {

TILEMOE_KERNEL(streaming::kThreads)
void repeat(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context /*context*/) {
  const Pieces& pieces = tiling.pieces;
  const Rows<const std::byte> tokens = rows_of(t.grad_output, tiling.itemsize);
  const Rows<std::byte> routes{static_cast<std::byte*>(t.grad_input), pieces.row_bytes};
  with_widest_unit(tokens.alignment() | routes.alignment(), [&](auto unit) {
    streaming::for_each_piece(tiling.tokens, pieces, [&](int64_t token, int piece) {
      const int offset = pieces.offset(piece);
      copy_piece<decltype(unit)>(tokens[token] + offset, pieces.bytes(piece), [&](auto store) {
        for (const int k : one_by_one(tiling.topk)) store(routes[token * tiling.topk + k] + offset);
      });
    });
  });
}

const RegisterKernels kKernels(kOp, {{kAny, kernel_entry<repeat>()}});

}  // namespace
}  // namespace tilemoe::ops::moe_sum_backward
