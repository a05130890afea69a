#include "tiling/plan.h"

#include <algorithm>
#include <ostream>

namespace tilemoe {

void Plan::append(Appended call) {
  const Plan& inner = *call.plan;
  if (inner.workspace.size() > workspace.size()) workspace = inner.workspace;
  steps |= inner.steps;
  if (warning.empty()) warning = inner.warning;
  for (WindowUse use : inner.window_uses) {
    const bool passed_on = use.tensor != WindowUse::kNoTensor &&
                           call.tensors[use.tensor].home == Value::Home::kArgument;
    use.tensor = passed_on ? call.tensors[use.tensor].argument : WindowUse::kNoTensor;
    if (std::ranges::count(window_uses, use) == 0) window_uses.push_back(use);
  }
  call.position = launches.size();
  appended_.push_back(std::move(call));
}

void* Plan::add_tiling(size_t bytes, Writer write) {
  const Region<std::byte> region = tiling_space_.add<std::byte>(static_cast<int64_t>(bytes));
  if (tilings_.size() == kMaxLaunches || tiling_space_.size() > std::ssize(tiling_bytes_)) {
    fail(Status::kInvalidDefinition, "tiling makes ", tilings_.size() + 1, " structs of ",
         tiling_space_.size(), " bytes in all, but a plan holds ", kMaxLaunches, " of ",
         kMaxBytesOfAllTilings);
  }
  tilings_.push_back(
      {static_cast<int32_t>(launches.size()), static_cast<int32_t>(region.offset), write});
  return region.in(tiling_bytes_.data());
}

const Plan::StoredTiling& Plan::tiling_of(size_t launch) const {
  size_t index = tilings_.size() - 1;
  while (index > 0 && std::cmp_greater(tilings_[index].first_launch, launch)) --index;
  return tilings_[index];
}

const void* Plan::tiling_bytes(size_t launch) const {
  alignas(kTilingAlignment) static constexpr std::array<std::byte, kMaxTilingBytes> kZeros{};
  return tilings_.size() == 0 ? kZeros.data() : &tiling_bytes_[tiling_of(launch).offset];
}

void Plan::write_tiling(std::ostream& out, size_t launch) const {
  if (tilings_.size() == 0) {
    out << "{}";
  } else {
    tiling_of(launch).write(out, tiling_bytes(launch));
  }
}

}  // namespace tilemoe
