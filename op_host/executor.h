// A planned call, ready to launch any number of times.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "op_host/binding.h"
#include "op_host/device.h"
#include "op_host/exchange/group.h"
#include "op_host/launcher.h"

namespace tilemoe {

// The group that a front end names in a call of `op`. An empty name leaves an optional group out.
std::shared_ptr<Group> group_for(const Op& op, const std::string& name);

class Executor {
 public:
  // `tensors` are the binding's inputs followed by the outputs.
  Executor(const Binding& binding, const tilemoeTensor* const* tensors,
           std::shared_ptr<Group> group, int32_t key = kAnyKey);

  const Op& op() const { return binding_.op(); }
  const Plan& plan() const { return plan_; }
  uint64_t workspace_bytes() const { return plan_.workspace.size(); }

  tilemoeDevice device() const { return device_->id; }
  const std::optional<tilemoeTensor>& tensor(size_t index) const { return tensors_[index]; }

  // Whether those of the tensors that are not null were planned, with all but the same data.
  bool fits(const tilemoeTensor* const* tensors) const;

  // Takes the data of tensors that all fit. If it throws, nothing may launch until it succeeds.
  void set_data(const tilemoeTensor* const* tensors);

  // Both leave the executor as it was if they throw.
  void set_key(int32_t key);
  void set_tensor(std::string_view name, const tilemoeTensor& tensor);

  void launch(void* workspace, uint64_t bytes, void* stream);

 private:
  void check_memory(const Plan& plan, size_t index, const tilemoeTensor& tensor) const;
  void check_memory(const Plan& plan) const;
  void check_overlaps();
  void check_workspace(const void* workspace, uint64_t bytes) const;
  void pack_arguments();

  Binding binding_;
  std::shared_ptr<Group> group_;
  const Device* device_;
  Plan plan_;
  Launcher launcher_;
  std::array<std::optional<tilemoeTensor>, kMaxTensors> tensors_;
  TensorWords arguments_{};
  // Overlaps are sought at the next launch, since a caller may swap tensors one at a time.
  bool moved_ = true;
};

}  // namespace tilemoe
