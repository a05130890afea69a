#include "op_host/launcher.h"

#include <algorithm>
#include <optional>

#include "op_host/exchange/internode/rail.h"
#include "tiling/error.h"
#include "tiling/exchange/internode/crossing.h"

namespace tilemoe {
namespace {

bool is_strided(const TensorDef& tensor) { return tensor.strides != Strides::kContiguous; }

// Where a tensor's pointer lies in the op's TensorWords.
int64_t first_word(const Op& op, int32_t index) {
  return index + 2 * std::count_if(op.tensors.begin(), op.tensors.begin() + index, is_strided);
}

}  // namespace

Launcher::Launcher(const Device& device, const Op& op, const Plan& plan)
    : Launcher(device, op, plan, plan.group) {}

Launcher::Launcher(const Device& device, const Op& op, const Plan& plan, const GroupShape* group)
    : device_(&device),
      op_(&op),
      shares_queues_(group != nullptr && group->one_device && group->rank_size > 1) {
  for (size_t i = 0; i < plan.launches.size(); ++i) {
    const int32_t stage = plan.launches[i].stage;
    if (plan.crossing && stage == internode::kSwap) continue;
    if (plan.crossing) {
      const int32_t key = internode::key_of(stage, plan.tiling<internode::Tiling>().dtype);
      kernels_[i] = device.find_kernel(internode::kKernels, key, stage);
    } else {
      kernels_[i] = device.find_kernel(op.kernels_of(plan.key()), plan.key(), stage);
    }
    if (kernels_[i] == nullptr) {
      fail(Status::kInvalidDefinition, op.name, ": ", device.info.name,
           " has no kernel for tiling key ", plan.key(), ", stage ", stage);
    }
  }
  for (const Plan::Appended& call : plan.appended())
    appended_.emplace_back(device, find_op(call.op), *call.plan, group);
}

// Outside a graph a branch costs the host more than it gains, unless it moves rows between ranks.
// Even then it must not get the hardware queue of a peer, which it could hold up for good.
bool Launcher::forks(const Plan& plan, void* stream) const {
  if (plan.branch.begin == plan.branch.end) return false;
  return (plan.steps != 0 && !shares_queues_) ||
         device_->backend->captures(device_->id.index, stream);
}

TensorWords Launcher::words_of(const Plan::Appended& call, const Op& callee, const TensorWords& own,
                               const Context& context) const {
  TensorWords words{};
  auto* word = words.begin();
  for (size_t i = 0; const Value& value : call.tensors) {
    const bool strided = is_strided(callee.tensors[i++]);
    if (!value) {
      word += strided ? 3 : 1;
      continue;
    }
    const bool passed_on = value.home == Value::Home::kArgument;
    const int64_t* given = passed_on ? &own[first_word(*op_, value.argument)] : nullptr;
    const std::byte* home = value.home == Value::Home::kWindow ? context.window : context.workspace;
    int64_t address = (passed_on ? given[0] : reinterpret_cast<int64_t>(home)) + value.offset;
    if (passed_on && is_strided(op_->tensors[value.argument]))
      address += (value.steps[0] * given[1] + value.steps[1] * given[2]) * itemsize(value.dtype);
    *word++ = address;
    if (!strided) continue;

    // A stride that is never stepped is given as if dense, as Executor does.
    Value dense = value;
    dense.make_contiguous();
    for (int32_t dim = 0; dim < 2; ++dim) {
      const int64_t stride =
          (value.shape[dim] > 1 && value.bytes() > 0 ? value : dense).strides[dim];
      *word++ = dim >= value.dims ? 1 : passed_on && stride < 0 ? given[-stride] : stride;
    }
  }
  return words;
}

void Launcher::launch_crossing(const Plan& plan, const TensorWords& tensors, Context context,
                               void* stream, internode::Rail& rail) const {
  using internode::Crossing;
  std::array<int64_t, Crossing::kWords> words{};
  std::ranges::transform(plan.crossing->words, words.begin(), [&](int16_t word) {
    return word == Crossing::kAbsent ? 0 : tensors[word];
  });
  const auto& tiling = plan.tiling<internode::Tiling>();
  if ((plan.steps & kFinish) != 0) rail.rejoin(stream);
  for (size_t turn = plan.crossing->begin; turn < plan.crossing->end; ++turn) {
    if (turn == plan.crossing->deferred) stream = rail.branch(stream);
    context.round = static_cast<int32_t>(turn / plan.launches.size());
    const size_t i = turn % plan.launches.size();
    const Launch& launch = plan.launches[i];
    std::array<void*, 3> arguments{words.data(), const_cast<void*>(plan.tiling_bytes(i)), &context};
    if (launch.stage == internode::kSwap) {
      rail.swap(tiling.legs.at(launch.part), tiling.exact && !context.captured, stream);
    } else {
      device_->backend->launch(device_->id.index, *kernels_[i], launch, arguments.data(), stream);
    }
  }
}

void Launcher::launch(const Plan& plan, const TensorWords& tensors, Context context, void* stream,
                      internode::Rail* rail) const {
  if (plan.crossing) return launch_crossing(plan, tensors, context, stream, *rail);
  Backend& backend = *device_->backend;
  const int device = device_->id.index;
  const Plan::Branch& branch = plan.branch;
  size_t item = 0;
  std::optional<void*> side;
  const auto in_turn = [&](const auto& enqueue) {
    if (item == branch.begin && forks(plan, stream)) side = backend.fork(device, stream);
    enqueue(item < branch.end ? side.value_or(stream) : stream);
    if (++item == branch.join && side) backend.join(device, *side, stream);
  };
  const auto launch_own = [&](size_t i) {
    context.part = plan.launches[i].part;
    std::array<void*, 3> arguments{const_cast<int64_t*>(tensors.data()),
                                   const_cast<void*>(plan.tiling_bytes(i)), &context};
    in_turn([&](void* on) {
      backend.launch(device, *kernels_[i], plan.launches[i], arguments.data(), on);
    });
  };
  const auto launch_appended = [&](size_t j) {
    const Plan::Appended& call = plan.appended()[j];
    const TensorWords words = words_of(call, *appended_[j].op_, tensors, context);
    in_turn([&](void* on) { appended_[j].launch(*call.plan, words, context, on, rail); });
  };
  for (context.round = 0; context.round < plan.rounds; ++context.round) {
    item = 0;
    side.reset();
    plan.in_order(launch_own, launch_appended);
  }
}

}  // namespace tilemoe
