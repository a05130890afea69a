// Whether tensors share memory.
#pragma once

#include <cstdint>

#include "tilemoe/core.h"

namespace tilemoe {

// The addresses from a tensor's first byte to past its last.
struct Extent {
  uintptr_t begin;
  uintptr_t end;

  bool meets(Extent other) const { return begin < other.end && other.begin < end; }
};

// Zeros if it has no elements.
Extent extent_of(const tilemoeTensor& tensor);

// Whether two of its elements might be one address.
bool overlaps_itself(const tilemoeTensor& tensor);

// For tensors whose extents meet. It is false for those that only interleave, such as different
// columns of one matrix.
bool may_overlap(const tilemoeTensor& a, const tilemoeTensor& b);

// Whether each row of one starts where the same row of the other does.
bool rows_coincide(const tilemoeTensor& a, const tilemoeTensor& b);

}  // namespace tilemoe
