// What dispatch_by_expert and combine_by_expert share. Each is an exchange and a conversion.
#pragma once

#include <string_view>
#include <utility>

#include "tiling/compose.h"
#include "tiling/exchange/window.h"

namespace tilemoe {

// Calls a collective that signs its headers, and reports its faults, as `caller`.
inline Outputs call_as(Collective caller, Composer& composer, std::string_view op,
                       const NamedValues& tensors, const NamedAttrs& attrs, int32_t key) {
  GroupShape group = *composer.plan().group;
  group.caller = caller;
  const GroupShape* own = std::exchange(composer.plan().group, &group);
  Outputs outputs = composer.call(op, tensors, attrs, key);
  composer.plan().group = own;
  return outputs;
}

}  // namespace tilemoe
