// A dispatch's rows in two parts, so that some experts run while the others' rows travel.
// op_kernel/layer/send_rows.hip has the protocol.
#pragma once

#include <cstdint>

#include "tiling/layer/experts.h"

namespace tilemoe::ops::moe_layer {

// Whether the time that is hidden exceeds that of the further launches. All ranks get one answer.
bool parts_pay(const Call& call, const Plan& plan, int64_t bound, const Tokens& tokens,
               int64_t topk);

// How many of a rank's experts the first part is for.
int32_t early_experts(const Call& call);

// Some steps of sending a part. `routed` are the outputs of the dispatch of `ids`, which must be
// dense, in the workspace.
void send_rows(Composer& c, const Call& call, const Tokens& tokens, const Value& ids,
               const Outputs& routed, Range experts, uint32_t steps);

}  // namespace tilemoe::ops::moe_layer
