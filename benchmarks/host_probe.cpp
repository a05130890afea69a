// What suites/host.py cannot do from Python: be an empty PyTorch op, and launch in a tight loop.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <array>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "framework/torch/schema.h"
#include "op_host/registry.h"
#include "tilemoe/core.h"

namespace tilemoe {
namespace {

using torch::stable::Tensor;
using torch::stable::detail::from;
using torch::stable::detail::to;

// A new, unwritten tensor of that shape, for the stack to own.
StableIValue allocate(const Tensor& like) {
  const int32_t device =
      like.is_cpu() ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda();
  AtenTensorHandle output = nullptr;
  if (aoti_torch_empty_strided(like.dim(), like.sizes().data(), like.strides().data(),
                               aoti_torch_dtype_float32(), device, like.get_device_index(),
                               &output) != AOTI_TORCH_SUCCESS) {
    fail(Status::kRuntime, "PyTorch could not allocate");
  }
  return torch::stable::detail::from(output);
}

// allocate<N>(Tensor like), which has N outputs.
void allocate_only(StableIValue* stack, uint64_t /*inputs*/, uint64_t outputs) {
  const auto like = to<Tensor>(stack[0]);
  for (uint64_t i = 0; i < outputs; ++i) stack[i] = allocate(like);
}

// An op's schema with no op behind it. In place of a tiling key it takes a bit for each output.
[[gnu::noinline]] void hollow(const Op& op, StableIValue* stack) {
  thread_local std::vector<std::vector<Argument>> schemas(all_ops().size());
  std::vector<Argument>& arguments = schemas[&op - all_ops().data()];
  if (arguments.empty()) arguments = schema_arguments(op, Overload::kReturning);

  const auto like = to<Tensor>(stack[0]);
  int64_t present = 0;
  for (size_t i = 1; i < arguments.size(); ++i) {
    const auto [kind, index] = arguments[i];
    if (kind == Argument::kKey) {
      present = to<int64_t>(stack[i]);
    } else if (kind == Argument::kAttr) {
      const AttrType type = op.attrs[index].type;
      if (type == AttrType::kChoice || type == AttrType::kGroup) to<std::string>(stack[i]);
    } else if (op.tensors[index].may_be_absent()) {
      to<std::optional<Tensor>>(stack[i]);
    } else {
      to<Tensor>(stack[i]);
    }
  }
  for (size_t i = 0; i < op.returned_count; ++i) {
    stack[i] = (present >> i & 1) != 0 ? allocate(like) : from(std::nullopt);
    if ((present >> i & 1) != 0 && op.tensors[op.input_count + i].when)
      stack[i] = from(new StableIValue(stack[i]));
  }
}

std::string allocate_name(size_t outputs) { return concat("allocate", outputs); }

template <class Library, size_t... kOps>
void register_kernels(Library& library, std::index_sequence<kOps...> /*ops*/) {
  constexpr std::array kHollow{
      +[](StableIValue* stack, uint64_t, uint64_t) { hollow(all_ops()[kOps], stack); }...};
  for (size_t i = 0; const Op& op : all_ops()) {
    if (op.tensors[0].presence < 0) library.impl(op.name.c_str(), kHollow.at(i));
    ++i;
  }
  for (size_t outputs = 1; outputs < kMaxTensors; ++outputs)
    library.impl(allocate_name(outputs).c_str(), allocate_only);
}

}  // namespace

STABLE_TORCH_LIBRARY(tilemoe_host_probe, library) {
  for (const Op& op : all_ops()) library.def(schema(op, Overload::kReturning).c_str());
  std::string returns = "Tensor";
  for (size_t outputs = 1; outputs < kMaxTensors; ++outputs, returns += ", Tensor")
    library.def(concat(allocate_name(outputs), "(Tensor like) -> (", returns, ')').c_str());
}

STABLE_TORCH_LIBRARY_IMPL(tilemoe_host_probe, CPU, library) {
  register_kernels(library, std::make_index_sequence<kMaxOps>());
}

STABLE_TORCH_LIBRARY_IMPL(tilemoe_host_probe, CUDA, library) {
  register_kernels(library, std::make_index_sequence<kMaxOps>());
}

}  // namespace tilemoe

// Both loops return the first failure, or 0.

TILEMOE_API int launch_executor(int times, const char* op, tilemoeExecutor* executor,
                                void* workspace, uint64_t bytes, void* stream) {
  int status = 0;
  for (int i = 0; i < times && status == 0; ++i)
    status = tilemoeLaunch(op, workspace, bytes, executor, stream);
  return status;
}

// The driver's own entry: kernel, grid, block, shared bytes, stream, arguments, extras.
using DriverLaunch = int (*)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                             unsigned, void*, void**, void**);

TILEMOE_API int launch_bare(int times, DriverLaunch launch, void* kernel, void* stream) {
  int status = 0;
  for (int i = 0; i < times && status == 0; ++i)
    status = launch(kernel, 1, 1, 1, 1, 1, 1, 0, stream, nullptr, nullptr);
  return status;
}
