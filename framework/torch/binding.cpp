// Registers every op as torch.ops.tilemoe.<op>, with its overloads, through PyTorch's stable ABI.
// One boxed kernel serves them all: it reads the stack as the op's definition lays it out.
#include <dlfcn.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <array>
#include <bit>
#include <bitset>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "framework/torch/schema.h"
#include "op_host/api/guard.h"
#include "op_host/executor.h"
#include "op_host/tensor.h"

namespace tilemoe {
namespace {

using torch::stable::detail::from;
using torch::stable::detail::to;

void check(AOTITorchError error, const char* doing) {
  if (error != AOTI_TORCH_SUCCESS) fail(Status::kRuntime, "PyTorch failed at ", doing);
}

// torch::stable::Tensor shares its handle, which costs allocations on every call.
struct DeleteTensor {
  void operator()(AtenTensorHandle tensor) const { aoti_torch_delete_tensor_object(tensor); }
};
using Tensor = std::unique_ptr<AtenTensorOpaque, DeleteTensor>;

template <class T>
T read(AOTITorchError (*get)(AtenTensorHandle, T*), const Tensor& tensor) {
  T value{};
  check(get(tensor.get(), &value), "reading a tensor");
  return value;
}

Tensor contiguous(Tensor tensor) {
  const torch::stable::Tensor shared(tensor.release());
  return Tensor(to<AtenTensorHandle>(from(torch::stable::contiguous(shared))));
}

// In the order of DType.
const std::array<int32_t, kDTypes.size()>& torch_dtypes() {
  static const std::array<int32_t, kDTypes.size()> codes{
      aoti_torch_dtype_float32(),         aoti_torch_dtype_float16(),
      aoti_torch_dtype_bfloat16(),        aoti_torch_dtype_float8_e4m3fn(),
      aoti_torch_dtype_float8_e4m3fnuz(), aoti_torch_dtype_int8(),
      aoti_torch_dtype_uint8(),           aoti_torch_dtype_int32(),
      aoti_torch_dtype_int64(),           aoti_torch_dtype_bool()};
  return codes;
}

int32_t our_dtype(int32_t code, const Op& op, const std::string& name) {
  const auto* const found = std::ranges::find(torch_dtypes(), code);
  if (found == torch_dtypes().end()) {
    refuse(op.name, ": ", name, " is ",
           torch::headeronly::toString(static_cast<torch::headeronly::ScalarType>(code)),
           ", a dtype that no op takes");
  }
  return static_cast<int32_t>(found - torch_dtypes().begin());
}

// PyTorch for ROCm also calls its devices "cuda". The library that it has loaded tells which it is.
struct GpuRuntime {
  int32_t platform = TILEMOE_CUDA;
  AOTITorchError (*current_stream)(int32_t device, void** stream) = nullptr;

  static const GpuRuntime& get() {
    static const GpuRuntime runtime = [] {
      void* hip = dlopen("libtorch_hip.so", RTLD_NOW | RTLD_NOLOAD);
      void* library = hip != nullptr ? hip : dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
      void* symbol =
          library == nullptr ? nullptr : dlsym(library, "aoti_torch_get_current_cuda_stream");
      if (symbol == nullptr) fail(Status::kUnavailable, "this PyTorch has no GPU library loaded");
      return GpuRuntime{hip != nullptr ? TILEMOE_ROCM : TILEMOE_CUDA,
                        reinterpret_cast<decltype(current_stream)>(symbol)};
    }();
    return runtime;
  }
};

void* current_stream(tilemoeDevice device) {
  void* stream = nullptr;
  if (device.platform != TILEMOE_CPU)
    check(GpuRuntime::get().current_stream(device.index, &stream), "finding the stream");
  return stream;
}

tilemoeTensor describe(const Tensor& tensor, const Op& op, const std::string& name) {
  tilemoeTensor desc{.data = read(aoti_torch_get_data_ptr, tensor),
                     .dtype = our_dtype(read(aoti_torch_get_dtype, tensor), op, name),
                     .ndim = static_cast<int32_t>(read(aoti_torch_get_dim, tensor))};
  const int32_t device = read(aoti_torch_get_device_type, tensor);
  if (device == aoti_torch_device_type_cuda()) {
    desc.device = {GpuRuntime::get().platform, read(aoti_torch_get_device_index, tensor)};
  } else if (device != aoti_torch_device_type_cpu()) {
    refuse(op.name, ": ", name, " is on neither the CPU nor a GPU");
  }
  if (desc.ndim > TILEMOE_MAX_DIMS) refuse(op.name, ": ", name, " has ", desc.ndim, " dimensions");
  std::copy_n(read(aoti_torch_get_sizes, tensor), desc.ndim, desc.shape);
  std::copy_n(read(aoti_torch_get_strides, tensor), desc.ndim, desc.strides);
  return desc;
}

Tensor allocate(tilemoeTensor& desc) {
  const bool cpu = desc.device.platform == TILEMOE_CPU;
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(desc.ndim, desc.shape, desc.strides, torch_dtypes()[desc.dtype],
                               cpu ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda(),
                               cpu ? -1 : desc.device.index, &handle) != AOTI_TORCH_SUCCESS) {
    fail(Status::kRuntime, "PyTorch could not allocate ", to_string(desc), " on ",
         to_string(desc.device));
  }
  Tensor tensor(handle);
  desc.data = read(aoti_torch_get_data_ptr, tensor);
  return tensor;
}

// A thread's latest call of an op. The next one, a layer or a step later, is often planned alike.
struct LatestCall {
  std::vector<Argument> arguments;
  std::optional<Executor> executor;  // It must not keep the group alive, so it does not own it.
  std::weak_ptr<Group> group;
  int64_t key = kAnyKey;
  std::bitset<kMaxTensors> given;
  std::array<tilemoeAttr, kMaxAttrs> attrs{};
  std::array<std::string, kMaxAttrs> texts;

  static LatestCall& of(const Op& op, Overload overload) {
    thread_local std::vector<std::array<LatestCall, kOverloads.size()>> calls(all_ops().size());
    LatestCall& call = calls[&op - all_ops().data()][static_cast<size_t>(overload)];
    if (call.arguments.empty()) call.arguments = schema_arguments(op, overload);
    return call;
  }
};

class BoxedCall {
 public:
  // Takes over all that the stack owns, before anything can be refused.
  BoxedCall(const Op& op, Overload overload, StableIValue* stack)
      : op_(op), overload_(overload), stack_(stack), latest_(LatestCall::of(op, overload)) {
    for (const StableIValue* next = stack; const auto [kind, index] : latest_.arguments) {
      if (kind == Argument::kTensor) take_tensor(index, *next);
      if (kind == Argument::kAttr) take_attr(index, *next);
      if (kind == Argument::kKey) key_ = to<int64_t>(*next);
      ++next;
    }
  }

  void run() {
    if (key_ != static_cast<int32_t>(key_)) refuse(op_.name, ": there is no tiling key ", key_);
    for (size_t i = 0; i < op_.tensors.size(); ++i) describe_tensor(i);
    for (size_t i = 0; i < op_.attrs.size(); ++i) {
      if (op_.attrs[i].type == AttrType::kDType)
        attrs_[i].i = our_dtype(static_cast<int32_t>(attrs_[i].i), op_, op_.attrs[i].name);
    }
    const std::shared_ptr<Group> group =
        op_.group_attr < 0 ? nullptr : group_for(op_, texts_[op_.group_attr]);
    Executor& executor = repeats(latest_, group) ? reuse(*latest_.executor) : plan(latest_, group);
    if (const std::string& warning = executor.plan().warning; !warning.empty())
      aoti_torch_warn(op_.name.c_str(), "tilemoe", 0, warning.c_str());
    const auto bytes = static_cast<int64_t>(executor.workspace_bytes());
    tilemoeTensor scratch = tilemoeMakeTensor(nullptr, executor.device(), TILEMOE_UINT8, 1, &bytes);
    if (bytes > 0) workspace_ = allocate(scratch);
    executor.launch(scratch.data, bytes, current_stream(executor.device()));
    return_outputs();
  }

 private:
  size_t returned_end() const {
    return op_.input_count + (overload_ == Overload::kFilling ? 0 : op_.returned_count);
  }

  void take_tensor(size_t index, StableIValue value) {
    tensors_[index].reset(is_optional(op_, index, overload_)
                              ? to<std::optional<AtenTensorHandle>>(value).value_or(nullptr)
                              : to<AtenTensorHandle>(value));
    given_[index] = tensors_[index] != nullptr;
  }

  void take_attr(size_t index, StableIValue value) {
    tilemoeAttr& attr = attrs_[index];
    switch (op_.attrs[index].type) {
      case AttrType::kInt:
        attr.i = to<int64_t>(value);
        break;
      case AttrType::kFloat:
        attr.f = to<double>(value);
        break;
      case AttrType::kBool:
        attr.i = to<bool>(value) ? 1 : 0;
        break;
      case AttrType::kDType:
        attr.i = op_.attrs[index].since == 1 ? to<int32_t>(value) : later_dtype(index, value);
        break;
      case AttrType::kChoice:
      case AttrType::kGroup:
        texts_[index] = to<std::string>(value);
        attr.s = texts_[index].c_str();
        break;
    }
  }

  int32_t later_dtype(size_t index, StableIValue value) const {
    const auto fallback = default_of(op_.attrs[index], op_.scope).i;
    return to<std::optional<int32_t>>(value).value_or(torch_dtypes()[fallback]);
  }

  // An input whose strides the kernel cannot follow is copied.
  void describe_tensor(size_t index) {
    Tensor& tensor = tensors_[index];
    if (!tensor) return;
    const TensorDef& def = op_.tensors[index];
    descs_[index] = describe(tensor, op_, def.name);
    if (!def.written && !has_strides(descs_[index], def)) {
      tensor = contiguous(std::move(tensor));
      descs_[index] = describe(tensor, op_, def.name);
    }
    pointers_[index] = &descs_[index];
  }

  bool repeats(const LatestCall& latest, const std::shared_ptr<Group>& group) const {
    if (!latest.executor || latest.key != key_ || latest.given != given_ ||
        latest.group.lock() != group)
      return false;
    for (size_t i = 0; i < op_.attrs.size(); ++i) {
      const bool is_text = !texts_[i].empty() || !latest.texts[i].empty();
      if (is_text ? texts_[i] != latest.texts[i]
                  : std::bit_cast<int64_t>(attrs_[i]) != std::bit_cast<int64_t>(latest.attrs[i]))
        return false;
    }
    return latest.executor->fits(pointers_.data());
  }

  Executor& reuse(Executor& executor) {
    allocate_outputs([&](size_t i) { return executor.tensor(i); });
    executor.set_data(pointers_.data());
    return executor;
  }

  Executor& plan(LatestCall& latest, const std::shared_ptr<Group>& group) {
    const Binding binding(op_, pointers_.data(), attrs_.data(), group ? &group->shape() : nullptr);
    allocate_outputs([&](size_t i) { return binding.output(i); });
    latest.executor.reset();
    latest.group = group;
    latest.key = key_;
    latest.given = given_;
    latest.attrs = attrs_;
    std::copy_n(texts_.begin(), op_.attrs.size(), latest.texts.begin());
    const std::shared_ptr<Group> unowned(std::shared_ptr<void>(), group.get());
    return latest.executor.emplace(binding, pointers_.data(), unowned, static_cast<int32_t>(key_));
  }

  template <class Describe>
  void allocate_outputs(Describe describe_output) {
    for (size_t i = op_.input_count; i < returned_end(); ++i) {
      if (given_[i]) continue;
      if (const std::optional<tilemoeTensor> output = describe_output(i)) {
        descs_[i] = *output;
        tensors_[i] = allocate(descs_[i]);
        pointers_[i] = &descs_[i];
      }
    }
  }

  void return_outputs() {
    for (size_t i = op_.input_count; i < returned_end(); ++i) {
      StableIValue& result = stack_[i - op_.input_count];
      if (AtenTensorHandle tensor = given_[i] ? nullptr : tensors_[i].release();
          tensor == nullptr) {
        result = from(std::nullopt);
      } else {
        result = is_optional(op_, i, overload_) ? torch::stable::detail::from(std::optional(tensor))
                                                : torch::stable::detail::from(tensor);
      }
    }
  }

  const Op& op_;
  Overload overload_;
  StableIValue* stack_;
  LatestCall& latest_;
  int64_t key_ = kAnyKey;
  std::bitset<kMaxTensors> given_;
  Tensor workspace_;
  std::array<Tensor, kMaxTensors> tensors_;
  std::array<tilemoeTensor, kMaxTensors> descs_;
  std::array<const tilemoeTensor*, kMaxTensors> pointers_{};
  std::array<tilemoeAttr, kMaxAttrs> attrs_{};
  std::array<std::string, kMaxAttrs> texts_;
};

// The error also goes to tilemoeLastStatus, from which Python picks the exception's class.
[[gnu::noinline]] void run_boxed(size_t op, Overload overload, StableIValue* stack) {
  try {
    BoxedCall(all_ops()[op], overload, stack).run();
  } catch (const Error& error) {
    report(error);
    throw;
  }
}

template <size_t kOp, Overload kOverload>
void boxed(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  run_boxed(kOp, kOverload, stack);
}

template <Overload kOverload>
void define(torch::stable::detail::StableLibrary& library) {
  for (const Op& op : all_ops()) {
    if (has_overload(op, kOverload)) library.def(schema(op, kOverload).c_str());
  }
}

template <Overload kOverload>
void implement(torch::stable::detail::StableLibrary& library) {
  constexpr auto kKernels = []<size_t... kOps>(std::index_sequence<kOps...>) {
    return std::array{&boxed<kOps, kOverload>...};
  }(std::make_index_sequence<kMaxOps>());
  for (size_t i = 0; const Op& op : all_ops()) {
    if (has_overload(op, kOverload))
      library.impl(overload_name(op, kOverload).c_str(), kKernels.at(i));
    ++i;
  }
}

}  // namespace

STABLE_TORCH_LIBRARY(tilemoe, library) {
  define<Overload::kReturning>(library);
  define<Overload::kFilling>(library);
}

STABLE_TORCH_LIBRARY_IMPL(tilemoe, CPU, library) {
  implement<Overload::kReturning>(library);
  implement<Overload::kFilling>(library);
}

STABLE_TORCH_LIBRARY_IMPL(tilemoe, CUDA, library) {
  implement<Overload::kReturning>(library);
  implement<Overload::kFilling>(library);
}

STABLE_TORCH_LIBRARY(tilemoe_partial, library) { define<Overload::kPartial>(library); }
STABLE_TORCH_LIBRARY_IMPL(tilemoe_partial, CPU, library) { implement<Overload::kPartial>(library); }
STABLE_TORCH_LIBRARY_IMPL(tilemoe_partial, CUDA, library) {
  implement<Overload::kPartial>(library);
}

}  // namespace tilemoe
