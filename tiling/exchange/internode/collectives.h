// The tiling of each collective for a group that spans nodes. Any of the op's keys will do.
#pragma once

#include "generated/combine.h"
#include "generated/dispatch.h"
#include "generated/ll_combine.h"
#include "generated/ll_dispatch.h"
#include "generated/ll_dispatch_by_expert.h"
#include "tiling/exchange/internode/frames.h"
#include "tiling/exchange/notify_dispatch.h"

namespace tilemoe::internode {

void tile(const ops::notify_dispatch::Call& call, Plan& plan);
void tile(const ops::dispatch::Call& call, Plan& plan);
void tile(const ops::ll_dispatch::Call& call, Plan& plan);
void tile(const ops::ll_dispatch_by_expert::Call& call, Plan& plan);
void tile(const ops::combine::Call& call, Plan& plan);
void tile(const ops::ll_combine::Call& call, Plan& plan);

}  // namespace tilemoe::internode
