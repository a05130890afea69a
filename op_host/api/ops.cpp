// The C API: planning and launching. The typed entry points are generated, and call these.
#include <algorithm>
#include <cstring>
#include <string>

#include "op_host/api/guard.h"
#include "op_host/api/named_call.h"
#include "op_host/definition/describe.h"
#include "op_host/executor.h"

using namespace tilemoe;

struct tilemoeExecutor : Executor {
  using Executor::Executor;
};

namespace {

struct Bound {
  std::shared_ptr<Group> group;
  Binding binding;
};

Bound bind_call(const NamedCall& call) {
  const Op& op = call.op;
  const tilemoeGroup* handle = op.group_attr < 0 ? nullptr : call.attrs()[op.group_attr].group;
  const std::shared_ptr<Group> group = handle == nullptr ? nullptr : handle->member->group();
  return {group, Binding(op, call.tensors(), call.attrs(), group ? &group->shape() : nullptr)};
}

template <class ReadCall>
tilemoeStatus plan_call(ReadCall read_call, uint64_t* workspace_bytes, tilemoeExecutor** executor) {
  return guard([&] {
    *required(executor, "executor") = nullptr;
    required(workspace_bytes, "workspace_bytes");
    const NamedCall call = read_call();
    const auto [group, binding] = bind_call(call);
    *executor = new tilemoeExecutor(binding, call.tensors(), group);
    *workspace_bytes = (*executor)->workspace_bytes();
  });
}

}  // namespace

tilemoeStatus tilemoeDescribeOps(const char** json) {
  return guard([&] {
    static const std::string text = concat('[', join(all_ops(), describe), ']');
    *required(json, "json") = text.c_str();
  });
}

tilemoeStatus tilemoeHasKernel(tilemoeDevice device, const char* op, int32_t key, bool* has) {
  return guard([&] {
    const std::string_view name = OpVersion::named(required(op, "op")).op.kernels_of(key);
    *required(has, "has") = std::ranges::any_of(
        open_device(device).kernels,
        [&](const Kernel& kernel) { return kernel.key == key && kernel.op == name; });
  });
}

tilemoeStatus tilemoeInferOutputs(const char* op, const tilemoeTensor* const* inputs,
                                  const tilemoeAttr* attrs, tilemoeTensor* outputs) {
  return guard([&] {
    const NamedCall call(op, inputs, NamedCall::Given::kInputs, attrs);
    const auto [group, binding] = bind_call(call);
    required(outputs, "outputs");
    for (size_t i = call.op.input_count; i < call.op.tensors.size(); ++i) {
      if (call.op.tensors[i].since <= call.version)
        *outputs++ = binding.output(i).value_or(tilemoeTensor{.ndim = -1});
    }
  });
}

tilemoeStatus tilemoeGetWorkspaceSize(const char* op, const tilemoeTensor* const* tensors,
                                      const tilemoeAttr* attrs, uint64_t* workspace_bytes,
                                      tilemoeExecutor** executor) {
  return plan_call(
      [&] { return NamedCall(op, tensors, NamedCall::Given::kInputsAndOutputs, attrs); },
      workspace_bytes, executor);
}

tilemoeStatus tilemoeGetWorkspaceSizeNamed(const char* op, const tilemoeArgument* arguments,
                                           int32_t count, uint64_t* workspace_bytes,
                                           tilemoeExecutor** executor) {
  const auto read_call = [&] {
    if (count < 0) refuse("count is ", count, ", but cannot be negative");
    return NamedCall(op, {required(arguments, "arguments"), static_cast<size_t>(count)});
  };
  return plan_call(read_call, workspace_bytes, executor);
}

tilemoeStatus tilemoeLaunch(const char* op, void* workspace, uint64_t workspace_bytes,
                            tilemoeExecutor* executor, tilemoeStream stream) {
  return guard([&] {
    const std::string& planned = required(executor, "executor")->op().name;
    if (op != nullptr && planned != std::string_view(op, std::strcspn(op, ".")))
      refuse(op, ": the executor was planned for ", planned);
    executor->launch(workspace, workspace_bytes, stream);
  });
}

tilemoeStatus tilemoeExecutorSetTilingKey(tilemoeExecutor* executor, int32_t key,
                                          uint64_t* workspace_bytes) {
  return guard([&] {
    required(workspace_bytes, "workspace_bytes");
    required(executor, "executor")->set_key(key);
    *workspace_bytes = executor->workspace_bytes();
  });
}

tilemoeStatus tilemoeExecutorGetTilingKey(const tilemoeExecutor* executor, int32_t* key) {
  return guard([&] { *required(key, "key") = required(executor, "executor")->plan().key(); });
}

tilemoeStatus tilemoeExecutorGetWarning(const tilemoeExecutor* executor, const char** warning) {
  return guard([&] {
    *required(warning, "warning") = required(executor, "executor")->plan().warning.c_str();
  });
}

tilemoeStatus tilemoeExecutorSetTensor(tilemoeExecutor* executor, const char* name,
                                       const tilemoeTensor* tensor) {
  return guard([&] {
    required(executor, "executor")->set_tensor(required(name, "name"), *required(tensor, "tensor"));
  });
}

void tilemoeExecutorDestroy(tilemoeExecutor* executor) { delete executor; }
