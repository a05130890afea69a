// The buffer where a rank's routes land, when their owners' second GEMMs send them home.
// op_kernel/layer/return_routes.hip has the protocol.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "tiling/layer/routes.h"

namespace tilemoe::ops::moe_layer {

// What a dispatch has brought.
struct Arrivals {
  Arrived kind;
  int64_t rows;
  Value round;
  Value slot_map;
  int64_t slots;  // The routes that the experts are given.

  // For kReceived: the ids in the window, and room for the copy that the experts must be given.
  Value ids;
  Value copied_ids;
  Range experts;  // Those that the copy keeps.
};

class Landing {
 public:
  Landing(const Call& call, Buffer<std::byte> buffer, int64_t tokens, int64_t topk)
      : call_(call), buffer_(buffer), tokens_(tokens), topk_(topk) {}

  // What an expert op needs to scatter its rows here, on every rank: kUnlisted, and a y that shows
  // their alignment.
  Value addresses(Composer& c, const Arrivals& arrivals) const;
  Value y(std::initializer_list<int64_t> shape) const {
    return Composer::in_window(buffer_, call_.Row, shape);
  }

  // Waits for every owner, and sums each token's rows. `routes` must be dense, in the workspace.
  // With `by_owner` the bits are those of a combine by rank.
  void sum(Composer& c, const Routes& routes, bool by_owner, const Value& y) const;

 private:
  int64_t row_bytes() const { return call_.D * itemsize(call_.Row); }

  const Call& call_;
  const Buffer<std::byte> buffer_;
  const int64_t tokens_;
  const int64_t topk_;
};

}  // namespace tilemoe::ops::moe_layer
