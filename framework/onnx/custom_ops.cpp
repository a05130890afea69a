// Registers every op with ONNX Runtime, in the domain "tilemoe". One kernel serves them all.
//
// A node has the definition's inputs and attributes, a dtype and a group being names. Its outputs
// are those that the call has, and then a written copy of each input that the op writes. It
// may stop there, or go on with the outputs of later versions.
#include <onnxruntime_c_api.h>

#include <algorithm>
#include <array>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "op_host/executor.h"
#include "op_host/tensor.h"

namespace tilemoe {
namespace {

constexpr uint32_t kApiVersion = 18;  // The first with scratch buffers.
const OrtApi* ort = nullptr;

struct Provider {
  const char* name;
  int32_t platform;
};
constexpr std::array kProviders{Provider{"CPUExecutionProvider", TILEMOE_CPU},
                                Provider{"CUDAExecutionProvider", TILEMOE_CUDA}};

// In the order of DType.
constexpr std::array<ONNXTensorElementDataType, kDTypes.size()> kElementTypes{
    ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,          ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16,
    ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16,       ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FN,
    ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FNUZ, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8,
    ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8,          ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32,
    ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64,          ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL};

void check(OrtStatus* status) {
  if (status == nullptr) return;
  const std::string message = ort->GetErrorMessage(status);
  ort->ReleaseStatus(status);
  fail(Status::kRuntime, "ONNX Runtime: ", message);
}

bool succeeded(OrtStatus* status) {
  if (status != nullptr) ort->ReleaseStatus(status);
  return status == nullptr;
}

// Calls a function of the API whose last parameter takes its result.
template <class T, class Function, class... Arguments>
T get(Function function, Arguments... arguments) {
  T result{};
  check(function(arguments..., &result));
  return result;
}

template <class Work>
OrtStatus* guarded(Work work) noexcept {
  try {
    work();
    return nullptr;
  } catch (const Error& error) {
    const bool refused = error.status() == Status::kInvalidArgument;
    return ort->CreateStatus(refused ? ORT_INVALID_ARGUMENT : ORT_FAIL, error.what());
  } catch (const std::exception& error) {
    return ort->CreateStatus(ORT_FAIL, error.what());
  }
}

// A node's attributes. Each is nothing if the node lacks it, or has it with another type.
struct Attributes {
  const OrtKernelInfo* info;

  std::optional<int64_t> integer(const char* name) const {
    int64_t value = 0;
    if (!succeeded(ort->KernelInfoGetAttribute_int64(info, name, &value))) return std::nullopt;
    return value;
  }

  std::optional<double> real(const char* name) const {
    float value = 0;
    if (!succeeded(ort->KernelInfoGetAttribute_float(info, name, &value))) return std::nullopt;
    return value;
  }

  std::optional<std::string> text(const char* name) const {
    size_t size = 0;  // With the terminator.
    if (!succeeded(ort->KernelInfoGetAttribute_string(info, name, nullptr, &size)))
      return std::nullopt;
    std::string value(size, '\0');
    check(ort->KernelInfoGetAttribute_string(info, name, value.data(), &size));
    value.pop_back();
    return value;
  }

  bool has(const char* name) const { return integer(name) || real(name) || text(name); }
};

// Its type and shape. The caller fills in the device and the data.
tilemoeTensor describe(const OrtValue* value, const std::string& name) {
  const std::unique_ptr<OrtTensorTypeAndShapeInfo, void (*)(OrtTensorTypeAndShapeInfo*)> info(
      get<OrtTensorTypeAndShapeInfo*>(ort->GetTensorTypeAndShape, value),
      ort->ReleaseTensorTypeAndShapeInfo);
  const auto type = get<ONNXTensorElementDataType>(ort->GetTensorElementType, info.get());
  const auto dims = get<size_t>(ort->GetDimensionsCount, info.get());
  const auto* const found = std::ranges::find(kElementTypes, type);
  if (found == kElementTypes.end())
    refuse(name, " has ONNX's element type ", type, ", which no op takes");
  if (dims > TILEMOE_MAX_DIMS) refuse(name, " has ", dims, " dimensions");

  tilemoeTensor desc{.dtype = static_cast<int32_t>(found - kElementTypes.begin()),
                     .ndim = static_cast<int32_t>(dims)};
  check(ort->GetDimensions(info.get(), desc.shape, dims));
  set_contiguous_strides(desc);
  return desc;
}

void* data_of(const OrtValue* value) {
  return get<void*>(ort->GetTensorMutableData, const_cast<OrtValue*>(value));
}

// From the session's allocator. On a GPU it belongs to the stream, and may be freed once enqueued.
class Workspace {
 public:
  Workspace(const OrtKernelContext* context, const OrtMemoryInfo* memory, void* stream,
            uint64_t bytes) {
    if (bytes == 0) return;
    allocator_.reset(get<OrtAllocator*>(ort->KernelContext_GetAllocator, context, memory));
    data_ = stream == nullptr
                ? get<void*>(ort->AllocatorAlloc, allocator_.get(), bytes)
                : get<void*>(ort->KernelContext_GetScratchBuffer, context, memory, bytes);
  }
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace() {
    if (data_ != nullptr) allocator_->Free(allocator_.get(), data_);
  }

  void* data() const { return data_; }

 private:
  std::unique_ptr<OrtAllocator, void (*)(OrtAllocator*)> allocator_{nullptr, ort->ReleaseAllocator};
  void* data_ = nullptr;
};

// One node. Several runs of a session may be in it at once, so a call changes nothing here.
class Node {
 public:
  Node(const Op& op, int32_t platform, Attributes given) : op_(op), platform_(platform) {
    in_op(op, [&] {
      for (size_t i = 0; i < op.attrs.size(); ++i) read_attr(i, given);
      const int64_t key = given.integer("tiling_key").value_or(kAnyKey);
      key_ = static_cast<int32_t>(key);
      if (key_ != key) refuse("there is no tiling key ", key);
    });
  }

  void compute(OrtKernelContext* context) const {
    Call call{context, get<void*>(ort->KernelContext_GetGPUComputeStream, context)};
    in_op(op_, [&] { read_inputs(call); });
    const std::shared_ptr<Group> group =
        op_.group_attr < 0 ? nullptr : group_for(op_, texts_[op_.group_attr]);
    const Binding binding(op_, call.pointers.data(), attrs_.data(),
                          group ? &group->shape() : nullptr);
    for (size_t i = op_.input_count; i < op_.tensors.size(); ++i) {
      if (const std::optional<tilemoeTensor> output = binding.output(i)) call.set(i, *output);
    }
    in_op(op_, [&] { allocate_outputs(call); });

    Executor executor(binding, call.pointers.data(), group, key_);
    const Workspace workspace(context, call.memory, call.stream, executor.workspace_bytes());
    executor.launch(workspace.data(), executor.workspace_bytes(), call.stream);
  }

 private:
  struct Call {
    OrtKernelContext* context;
    void* stream;
    const OrtMemoryInfo* memory = nullptr;  // The inputs'.
    std::array<tilemoeTensor, kMaxTensors> descs{};
    std::array<const tilemoeTensor*, kMaxTensors> pointers{};

    void set(size_t index, const tilemoeTensor& desc) { pointers[index] = &(descs[index] = desc); }
  };

  void read_attr(size_t index, Attributes given) {
    const AttrDef& def = op_.attrs[index];
    const char* name = def.name.c_str();
    tilemoeAttr& attr = attrs_[index];
    const auto typed = [&](const auto& value, const char* type) {
      if (!value) refuse("the node needs the attribute ", name, ", as ", type);
      return *value;
    };

    if (def.fallback && !given.has(name)) {
      attr = default_of(def, op_.scope);
    } else if (def.type == AttrType::kInt || def.type == AttrType::kBool) {
      attr.i = typed(given.integer(name), "an integer");
    } else if (def.type == AttrType::kFloat) {
      attr.f = typed(given.real(name), "a float");
    } else {
      texts_[index] = typed(given.text(name), "a string");
      attr.s = texts_[index].c_str();
      if (def.type != AttrType::kDType) return;
      const std::optional<DType> dtype = parse_dtype(texts_[index]);
      if (!dtype) refuse(name, " is '", texts_[index], "', which is not a dtype");
      attr.i = static_cast<int64_t>(*dtype);
    }
  }

  void read_inputs(Call& call) const {
    const auto count = get<size_t>(ort->KernelContext_GetInputCount, call.context);
    for (size_t i = 0; i < std::min(count, op_.input_count); ++i) {
      const auto* value = get<const OrtValue*>(ort->KernelContext_GetInput, call.context, i);
      if (value == nullptr) continue;
      call.memory = get<const OrtMemoryInfo*>(ort->GetTensorMemoryInfo, value);
      tilemoeTensor desc = describe(value, op_.tensors[i].name);
      desc.data = data_of(value);
      desc.device = {platform_,
                     platform_ == TILEMOE_CPU ? 0 : get<int>(ort->MemoryInfoGetId, call.memory)};
      call.set(i, desc);
    }
  }

  void allocate_outputs(Call& call) const {
    std::vector<size_t> written;
    const auto add = [&](size_t begin, size_t end) {
      for (size_t i = begin; i < end; ++i) {
        if (call.pointers[i] != nullptr && op_.tensors[i].written) written.push_back(i);
      }
    };
    const size_t first_later = op_.input_count + op_.returned_count;
    add(op_.input_count, first_later);
    add(0, op_.input_count);
    const size_t least = written.size();
    add(first_later, op_.tensors.size());
    const auto count = get<size_t>(ort->KernelContext_GetOutputCount, call.context);
    if (count < least || count > written.size()) {
      refuse("the node has ", count, " outputs, but this call gives ",
             join(written, [&](size_t i) { return op_.tensors[i].name; }));
    }
    for (size_t place = count; place < written.size(); ++place)
      call.pointers[written[place]] = nullptr;

    for (size_t place = 0; place < count; ++place) {
      const std::string& name = op_.tensors[written[place]].name;
      tilemoeTensor& desc = call.descs[written[place]];
      const auto* value = get<OrtValue*>(ort->KernelContext_GetOutput, call.context, place,
                                         desc.shape, static_cast<size_t>(desc.ndim));
      if (value == nullptr) refuse("the node leaves ", name, " without a name");
      // The graph declares the type, and the size of the memory follows from that.
      if (const tilemoeTensor declared = describe(value, name); declared.dtype != desc.dtype)
        refuse("the graph has ", name, " as ", to_string(declared), ", not ", to_string(desc));
      const void* input = std::exchange(desc.data, data_of(value));
      if (input != nullptr && !is_empty(desc)) copy(desc, input, call.stream);
    }
  }

  static void copy(const tilemoeTensor& to, const void* from, void* stream) {
    size_t bytes = itemsize(static_cast<DType>(to.dtype));
    for (const int64_t size : shape_of(to)) bytes *= size;
    if (tilemoeMemcpy(to.device, to.data, from, bytes, stream) != TILEMOE_SUCCESS)
      fail(Status::kRuntime, tilemoeLastError());
  }

  const Op& op_;
  int32_t platform_;
  int32_t key_ = kAnyKey;
  std::array<tilemoeAttr, kMaxAttrs> attrs_{};
  std::array<std::string, kMaxAttrs> texts_;
};

// To ONNX Runtime any type goes, and the outputs are one list. The definition checks each call.
struct CustomOp : OrtCustomOp {
  CustomOp(const Op& definition, Provider where) : OrtCustomOp{}, op(definition), provider(where) {
    using Self = const OrtCustomOp*;
    const auto any_type = [](Self, size_t) { return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED; };
    version = kApiVersion;
    GetName = [](Self self) { return of(self).op.name.c_str(); };
    GetExecutionProviderType = [](Self self) { return of(self).provider.name; };

    GetInputTypeCount = [](Self self) { return of(self).op.input_count; };
    GetInputType = any_type;
    GetInputMemoryType = [](Self, size_t) { return OrtMemTypeDefault; };
    GetInputCharacteristic = [](Self self, size_t i) {
      return of(self).op.tensors[i].presence >= 0 ? INPUT_OUTPUT_OPTIONAL : INPUT_OUTPUT_REQUIRED;
    };

    GetOutputTypeCount = [](Self) { return size_t{1}; };
    GetOutputType = any_type;
    GetOutputCharacteristic = [](Self, size_t) { return INPUT_OUTPUT_VARIADIC; };
    GetVariadicOutputMinArity = [](Self) { return 1; };
    GetVariadicOutputHomogeneity = [](Self) { return 0; };

    CreateKernelV2 = [](Self self, const OrtApi*, const OrtKernelInfo* info, void** node) {
      return guarded([&] { *node = new Node(of(self).op, of(self).provider.platform, {info}); });
    };
    KernelComputeV2 = [](void* node, OrtKernelContext* context) {
      return guarded([&] { static_cast<const Node*>(node)->compute(context); });
    };
    KernelDestroy = [](void* node) { delete static_cast<Node*>(node); };
  }

  static const CustomOp& of(const OrtCustomOp* base) { return *static_cast<const CustomOp*>(base); }

  const Op& op;
  Provider provider;
};

// It serves every session, and is never released.
OrtCustomOpDomain* make_domain() {
  static std::deque<CustomOp> tables;
  auto* domain = get<OrtCustomOpDomain*>(ort->CreateCustomOpDomain, "tilemoe");
  for (const Op& op : all_ops()) {
    for (const Provider& provider : kProviders)
      check(ort->CustomOpDomain_Add(domain, &tables.emplace_back(op, provider)));
  }
  return domain;
}

}  // namespace
}  // namespace tilemoe

TILEMOE_API OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  using namespace tilemoe;
  static const OrtApi* const api = ort = base->GetApi(kApiVersion);
  if (api == nullptr)
    return base->GetApi(1)->CreateStatus(ORT_FAIL, "tilemoe needs ONNX Runtime 1.18 or later");
  return guarded([&] {
    static OrtCustomOpDomain* const domain = make_domain();
    check(ort->AddCustomOpDomain(options, domain));
  });
}
