#include "op_host/executor.h"

#include <algorithm>
#include <utility>

#include "op_host/exchange/host_call.h"
#include "op_host/overlap.h"
#include "op_host/tensor.h"
#include "tiling/arguments.h"
#include "tiling/error.h"

namespace tilemoe {
namespace {

constexpr uintptr_t kWorkspaceAlignment = 16;

const Device& device_of(const Binding& binding, const Group* group) {
  if (group == nullptr) return *in_op(binding.op(), [&] { return &open_device(binding.device()); });
  binding.check_group_device(group->device().id);
  return group->device();
}

bool same_but_for_data(const tilemoeTensor& a, const tilemoeTensor& b) {
  return a.dtype == b.dtype && same_device(a.device, b.device) &&
         std::ranges::equal(shape_of(a), shape_of(b)) &&
         std::ranges::equal(strides_of(a), strides_of(b));
}

}  // namespace

std::shared_ptr<Group> group_for(const Op& op, const std::string& name) {
  if (name.empty() && op.attrs[op.group_attr].fallback) return nullptr;
  return in_op(op, [&] { return find_group(name); });
}

Executor::Executor(const Binding& binding, const tilemoeTensor* const* tensors,
                   std::shared_ptr<Group> group, int32_t key)
    : binding_(binding),
      group_(std::move(group)),
      device_(&device_of(binding, group_.get())),
      plan_(binding.plan(device_->info.platform, key)),
      launcher_(*device_, op(), plan_) {
  for (size_t i = 0; i < op().tensors.size(); ++i) {
    if (i >= op().input_count) binding_.check_output(i, tensors[i]);
    if (tensors[i] != nullptr) tensors_[i] = *tensors[i];
  }
  check_memory(plan_);
  pack_arguments();
}

void Executor::check_memory(const Plan& plan) const {
  for (size_t i = 0; i < op().tensors.size(); ++i) {
    if (const auto& tensor = tensors_[i]) check_memory(plan, i, *tensor);
  }
}

void Executor::check_memory(const Plan& plan, size_t index, const tilemoeTensor& tensor) const {
  if (is_empty(tensor)) return;
  const std::string& name = op().tensors[index].name;
  const auto address = reinterpret_cast<uintptr_t>(tensor.data);
  if (address == 0)
    refuse(op().name, ": ", name, " is ", to_string(tensor), ", but its data is null");
  if (address % itemsize(static_cast<DType>(tensor.dtype)) != 0) {
    refuse(op().name, ": ", name, " is at ", tensor.data, ", which is not aligned for ",
           dtype_name(tensor.dtype));
  }
  for (const WindowUse& use : plan.window_uses) {
    const uintptr_t offset = address - reinterpret_cast<uintptr_t>(group_->window() + use.offset);
    if (offset >= static_cast<uintptr_t>(use.bytes)) continue;
    if (use.tensor != static_cast<int32_t>(index) || offset != 0 ||
        !has_strides(tensor, Strides::kContiguous)) {
      refuse(op().name, ": ", name, " lies in ",
             use.tensor == WindowUse::kNoTensor
                 ? "a buffer of the group"
                 : "the group's buffer for " + op().tensors[use.tensor].name,
             ", which the exchange overwrites; copy it first");
    }
  }
}

void Executor::check_overlaps() {
  std::array<const tilemoeTensor*, kMaxTensors> present{};
  for (size_t i = 0; i < op().tensors.size(); ++i) {
    if (const auto& tensor = tensors_[i]) present[i] = &*tensor;
  }
  binding_.check_overlaps(present.data());
  moved_ = false;
}

void Executor::check_workspace(const void* workspace, uint64_t bytes) const {
  const uint64_t needed = workspace_bytes();
  if (needed == 0) return;
  const auto start = reinterpret_cast<uintptr_t>(workspace);
  if (bytes < needed || start == 0 || start % kWorkspaceAlignment != 0) {
    refuse(op().name, ": the workspace is ", bytes, " bytes at ", workspace, ", but must be ",
           needed, " bytes, aligned to ", kWorkspaceAlignment);
  }
  for (size_t i = 0; i < op().tensors.size(); ++i) {
    const auto& tensor = tensors_[i];
    if (tensor && extent_of(*tensor).meets({start, start + needed}))
      refuse(op().name, ": the workspace overlaps ", op().tensors[i].name);
  }
}

void Executor::pack_arguments() {
  auto* word = arguments_.begin();
  for (size_t i = 0; i < op().tensors.size(); ++i) {
    const tilemoeTensor tensor = tensors_[i].value_or(tilemoeTensor{});
    *word++ = reinterpret_cast<intptr_t>(tensor.data);
    if (op().tensors[i].strides == Strides::kContiguous) continue;
    // A stride that is never stepped is given as if dense, so that kernels can trust its alignment.
    tilemoeTensor dense = tensor;
    set_contiguous_strides(dense);
    for (int dim = 0; dim < 2; ++dim) {
      *word++ = dim >= tensor.ndim
                    ? 1
                    : (tensor.shape[dim] > 1 && !is_empty(tensor) ? tensor : dense).strides[dim];
    }
  }
}

bool Executor::fits(const tilemoeTensor* const* tensors) const {
  return std::equal(tensors, tensors + op().tensors.size(), tensors_.begin(),
                    [](const tilemoeTensor* given, const std::optional<tilemoeTensor>& planned) {
                      return given == nullptr || (planned && same_but_for_data(*given, *planned));
                    });
}

void Executor::set_data(const tilemoeTensor* const* tensors) {
  auto* word = arguments_.begin();
  for (size_t i = 0; i < op().tensors.size(); ++i) {
    if (std::optional<tilemoeTensor>& tensor = tensors_[i]) {
      moved_ |= std::exchange(tensor->data, tensors[i]->data) != tensors[i]->data;
      check_memory(plan_, i, *tensor);
      *word = reinterpret_cast<intptr_t>(tensor->data);
    }
    word += op().tensors[i].strides == Strides::kContiguous ? 1 : 3;
  }
}

void Executor::set_key(int32_t key) {
  const Plan plan = binding_.plan(device_->info.platform, key);
  check_memory(plan);
  launcher_ = Launcher(*device_, op(), plan);
  plan_ = plan;
}

void Executor::set_tensor(std::string_view name, const tilemoeTensor& tensor) {
  const size_t index =
      std::ranges::find(op().tensors, name, &TensorDef::name) - op().tensors.begin();
  std::optional<tilemoeTensor> absent;
  std::optional<tilemoeTensor>& planned = index < op().tensors.size() ? tensors_[index] : absent;
  if (!planned) refuse(op().name, ": the executor was planned without a tensor '", name, "'");
  if (tensor.ndim != planned->ndim) {
    refuse(op().name, ": ", name, " has ", tensor.ndim, " dimensions, but was planned as ",
           to_string(*planned));
  }
  if (!same_but_for_data(tensor, *planned)) {
    const auto in_full = [](const tilemoeTensor& t) {
      return concat(to_string(t), " with strides [", join(strides_of(t)), "] on ",
                    to_string(t.device));
    };
    refuse(op().name, ": ", name, " is ", in_full(tensor), ", but was planned as ",
           in_full(*planned));
  }
  check_memory(plan_, index, tensor);
  planned = tensor;
  moved_ = true;
  pack_arguments();
}

void Executor::launch(void* workspace, uint64_t bytes, void* stream) {
  check_workspace(workspace, bytes);
  if (moved_) check_overlaps();
  Context context{.workspace = static_cast<std::byte*>(workspace)};
  const auto enqueue = [&] {
    launcher_.launch(plan_, arguments_, context, stream, group_ ? group_->rail() : nullptr);
  };
  if (!group_) {
    in_op(op(), enqueue);
    return;
  }
  const HostCall call(*group_, op().name);
  group_->admit(op().name, plan_, stream, context);
  in_op(op(), enqueue);
  group_->launched(op().name, plan_.steps);
  HostCall::throw_if_interrupted();
}

}  // namespace tilemoe
