// Puts what kernels report into words, and into the C API's struct.
#pragma once

#include <cstdint>

#include "tilemoe/group.h"
#include "tiling/error.h"
#include "tiling/exchange/window.h"

namespace tilemoe {

const char* collective_name(int64_t op);

class FaultError : public Error {
 public:
  // `advice` goes after the fault's own words.
  explicit FaultError(const Fault& fault, const std::string& advice = "");

  const Fault& fault() const { return fault_; }

 private:
  Fault fault_;
};

tilemoeFault to_c(const Fault& fault);
Fault from_c(const tilemoeFault& fault);

}  // namespace tilemoe
