#include "tests/ut/support/call.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <functional>
#include <numeric>
#include <utility>

#include "op_host/registry.h"
#include "tests/ut/support/floats.h"

namespace tilemoe::test {
namespace {

int element_bytes(int32_t dtype) { return itemsize(static_cast<DType>(dtype)); }

// Copies need a stream on which no rank is waiting.
tilemoeStream copy_stream() {
  static thread_local const std::shared_ptr<void> stream = [] {
    tilemoeStream made = nullptr;
    check(tilemoeStreamCreate(device(), &made));
    return std::shared_ptr<void>(made, [](void* owned) { tilemoeStreamDestroy(device(), owned); });
  }();
  return stream.get();
}

void copy(void* to, const void* from, size_t bytes) {
  check(tilemoeMemcpy(device(), to, from, bytes, copy_stream()));
}

tilemoeAttr to_attr(const Op& op, const AttrDef& def, const Call::Attrs& attrs) {
  const auto given = attrs.find(def.name);
  if (given == attrs.end()) {
    if (!def.fallback) refuse("the test gave no ", def.name);
    return default_of(def, op.scope);
  }
  return std::visit([](auto value) { return std::bit_cast<tilemoeAttr>(value); }, given->second);
}

}  // namespace

tilemoeDevice device() {
  const char* setting = std::getenv("TILEMOE_TEST_DEVICE");
  const std::string name = setting == nullptr ? "cpu" : setting;
  if (name == "cuda") return {TILEMOE_CUDA, 0};
  if (name == "rocm") return {TILEMOE_ROCM, 0};
  if (name != "cpu") refuse("TILEMOE_TEST_DEVICE is '", name, "', but must be cpu, cuda or rocm");
  return {TILEMOE_CPU, 0};
}

bool on_gpu() { return device().platform != TILEMOE_CPU; }

void check(tilemoeStatus status) {
  if (status != TILEMOE_SUCCESS) throw Error(static_cast<Status>(status), tilemoeLastError());
}

testing::AssertionResult SameBytes(const Bytes& actual, const Bytes& expected, int64_t row_bytes) {
  if (actual.size() != expected.size())
    return testing::AssertionFailure() << actual.size() << " bytes, not " << expected.size();
  const auto [got, wanted] = std::ranges::mismatch(actual, expected);
  if (got == actual.end()) return testing::AssertionSuccess();
  const int64_t at = got - actual.begin();
  return testing::AssertionFailure() << "row " << at / row_bytes << ", byte " << at % row_bytes
                                     << " is " << int{*got} << ", not " << int{*wanted};
}

Bytes encode(int32_t dtype, const std::vector<double>& values) {
  const int size = element_bytes(dtype);
  const bool integer = dtype == TILEMOE_INT32 || dtype == TILEMOE_INT64;
  Bytes bytes(values.size() * size);
  for (size_t i = 0; i < values.size(); ++i) {
    const int64_t bits =
        integer ? static_cast<int64_t>(values[i]) : format_of(dtype).encode(values[i]);
    std::memcpy(&bytes[i * size], &bits, size);
  }
  return bytes;
}

std::vector<double> decode(int32_t dtype, const Bytes& bytes) {
  const int size = element_bytes(dtype);
  std::vector<double> values(bytes.size() / size);
  for (size_t i = 0; i < values.size(); ++i) {
    int64_t bits = 0;
    std::memcpy(&bits, &bytes[i * size], size);
    if (dtype == TILEMOE_INT32) {
      values[i] = static_cast<int32_t>(bits);
    } else {
      values[i] =
          size == 8 || size == 1 ? static_cast<double>(bits) : format_of(dtype).decode(bits);
    }
  }
  return values;
}

Tensor::Tensor(int32_t dtype, const Shape& shape, Placement placement)
    : Tensor(view(nullptr, dtype, shape)) {
  desc_.strides[0] += placement.padding;
  if (shape[0] * row_bytes() == 0) return;
  const int64_t skew = placement.skew * element_bytes(dtype);
  const int64_t bytes = skew + (shape[0] - 1) * pitch() + row_bytes();
  void* data = nullptr;
  check(tilemoeMalloc(device(), bytes, &data));
  memory_.reset(data, tilemoeFree);
  copy(data, Bytes(bytes, kPoison).data(), bytes);
  desc_.data = static_cast<uint8_t*>(data) + skew;
}

Tensor::Tensor(int32_t dtype, const Shape& shape, const Bytes& contents, Placement placement)
    : Tensor(dtype, shape, placement) {
  write(contents);
}

Tensor Tensor::view(void* data, int32_t dtype, const Shape& shape) {
  Tensor tensor;
  tensor.desc_ =
      tilemoeMakeTensor(data, device(), dtype, static_cast<int32_t>(shape.size()), shape.data());
  return tensor;
}

int64_t Tensor::row_bytes() const {
  return std::accumulate(desc_.shape + 1, desc_.shape + desc_.ndim,
                         int64_t{element_bytes(desc_.dtype)}, std::multiplies());
}

int64_t Tensor::pitch() const { return desc_.strides[0] * element_bytes(desc_.dtype); }

void Tensor::write(const Bytes& contents, int64_t first_row) const {
  if (contents.empty()) return;
  const int64_t width = row_bytes();
  const int64_t rows = std::ssize(contents) / width;
  Bytes image((rows - 1) * pitch() + width, kPoison);
  for (int64_t row = 0; row < rows; ++row)
    std::copy_n(&contents[row * width], width, &image[row * pitch()]);
  copy(static_cast<uint8_t*>(desc_.data) + first_row * pitch(), image.data(), image.size());
}

Bytes Tensor::read(int64_t rows, int64_t first_row) const {
  if (rows < 0) rows = desc_.shape[0];
  const int64_t width = row_bytes();
  if (rows * width == 0) return {};
  Bytes image((rows - 1) * pitch() + width);
  copy(image.data(), static_cast<uint8_t*>(desc_.data) + first_row * pitch(), image.size());
  Bytes contents(rows * width);
  for (int64_t row = 0; row < rows; ++row) {
    std::copy_n(&image[row * pitch()], width, &contents[row * width]);
    std::fill_n(&image[row * pitch()], width, kPoison);
  }
  EXPECT_TRUE(image == Bytes(image.size(), kPoison)) << "the padding between rows was written";
  return contents;
}

Tensor numbers(int32_t dtype, const Shape& shape, const std::vector<double>& values,
               Placement placement) {
  return {dtype, shape, encode(dtype, values), placement};
}

Call::Call(std::string op, Tensors tensors, Attrs attrs, int32_t key)
    : op_(std::move(op)), tensors_(std::move(tensors)), attrs_(std::move(attrs)) {
  const Op& def = find_op(op_);
  std::vector<tilemoeAttr> values;
  values.reserve(def.attrs.size());
  for (const AttrDef& attr : def.attrs) values.push_back(to_attr(def, attr, attrs_));
  const auto pointers = [&] {
    std::vector<const tilemoeTensor*> all;
    all.reserve(def.tensors.size());
    for (const TensorDef& tensor : def.tensors)
      all.push_back(tensors_.contains(tensor.name) ? &tensors_[tensor.name].desc() : nullptr);
    return all;
  };

  const std::string latest = concat(op_, ".v", def.version);
  std::vector<tilemoeTensor> outputs(def.tensors.size() - def.input_count);
  check(tilemoeInferOutputs(latest.c_str(), pointers().data(), values.data(), outputs.data()));
  for (size_t i = def.input_count; const tilemoeTensor& output : outputs) {
    const std::string& name = def.tensors[i++].name;
    if (output.ndim >= 0 && !tensors_.contains(name))
      tensors_[name] = Tensor(output.dtype, Shape(output.shape, output.shape + output.ndim));
  }

  uint64_t bytes = 0;
  tilemoeExecutor* executor = nullptr;
  check(
      tilemoeGetWorkspaceSize(latest.c_str(), pointers().data(), values.data(), &bytes, &executor));
  executor_.reset(executor, tilemoeExecutorDestroy);
  if (key != TILEMOE_ANY_KEY) check(tilemoeExecutorSetTilingKey(executor, key, &bytes));
  workspace_ = Tensor(TILEMOE_UINT8, {1, static_cast<int64_t>(bytes)});
}

Call Call::with(const std::string& name, Attr value) const {
  Attrs attrs = attrs_;
  attrs[name] = value;
  return {op_, tensors_, attrs, key()};
}

void Call::launch(tilemoeStream stream) const {
  check(tilemoeLaunch(op_.c_str(), workspace_.desc().data, workspace_.row_bytes(), executor_.get(),
                      stream));
}

const Call& Call::run() const {
  launch(copy_stream());
  check(tilemoeStreamSynchronize(device(), copy_stream()));
  return *this;
}

int32_t Call::key() const {
  int32_t key = 0;
  check(tilemoeExecutorGetTilingKey(executor_.get(), &key));
  return key;
}

}  // namespace tilemoe::test
