// From tokens to routes.
#pragma once

#include "tiling/compose.h"
#include "tiling/layer/moe_layer.h"

namespace tilemoe::ops::moe_layer {

// Each is [tokens, top-k].
struct Routes {
  Value weights;
  Value ids;
  Value slots;  // These two come from split_routes().
  Value identity_slots;

  int64_t topk() const { return ids.shape[1]; }
  Routes of_tokens(int64_t first, int64_t count) const;
};

// A launch whose threads each take some of the `items`.
Launch launch_for(Stage stage, int64_t items, const Platform& platform);

// The router's routes, or those that the caller gave.
Routes find_routes(Composer& c, const Call& call);

// See SplitRoutesTiling. The weights become float32.
Routes split_routes(Composer& c, const Call& call, const Routes& routes);

// A route of this weight for each token, to expert 0. Its slot is the token's number.
Routes unit_routes(Composer& c, const Call& call, double weight);

Routes routes_to_shared(Composer& c, const Call& call);

}  // namespace tilemoe::ops::moe_layer
