#include "op_host/registry.h"

#include <algorithm>
#include <vector>

#include "tiling/error.h"

namespace tilemoe {

std::string_view Op::kernels_of(int32_t key) const {
  const auto found = std::ranges::find(keys, key, &KeyDef::key);
  return found == keys.end() ? std::string_view() : found->kernels;
}

std::span<const Op> all_ops() {
  static const std::vector<Op> ops = [] {
    std::vector<Op> parsed;
    for (const EmbeddedOp& op : embedded_ops()) {
      const auto included = [&](const std::string& path) {
        return std::string(op.included.at(path));
      };
      parsed.push_back({parse_definition(op.file, op.yaml, included), op.tile});
    }
    return parsed;
  }();
  return ops;
}

const Op& find_op(std::string_view name) {
  const std::span<const Op> ops = all_ops();
  const auto found = std::ranges::find(ops, name, &Op::name);
  if (found == ops.end()) {
    refuse("there is no op '", name, "'; there are ",
           join(ops, [](const Op& op) { return op.name; }));
  }
  return *found;
}

}  // namespace tilemoe
