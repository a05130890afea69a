#pragma once

#include <cstdint>

#include "generated/combine_backward.h"
#include "tiling/routing/stream.h"

namespace tilemoe::ops::combine_backward {

struct Tiling {
  int64_t rows;
  int64_t row_bytes;
  Region<int32_t> received;  // [1]: dispatch's recv_rows
};

}  // namespace tilemoe::ops::combine_backward
