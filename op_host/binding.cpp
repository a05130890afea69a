#include "op_host/binding.h"

#include <algorithm>
#include <bit>
#include <bitset>
#include <utility>

#include "op_host/callees.h"
#include "op_host/overlap.h"
#include "op_host/tensor.h"
#include "tiling/error.h"

namespace tilemoe {
namespace {

// No tensor is this large, and products of sizes and strides below it do not overflow.
constexpr int64_t kMaxElements = int64_t{1} << 48;

void check_shape(const TensorDef& def, const tilemoeTensor& tensor) {
  if (tensor.ndim != std::ssize(def.dims)) {
    refuse(def.name, " has ", tensor.ndim, " dimensions, but must be ", def.type);
  }
  int64_t elements = 1;
  for (const int64_t size : shape_of(tensor)) {
    if (size < 0 || __builtin_mul_overflow(elements, std::max<int64_t>(size, 1), &elements) ||
        elements > kMaxElements) {
      refuse(def.name, " is ", to_string(tensor), ", which is not a possible shape");
    }
  }
}

bool alike(const tilemoeTensor& a, const tilemoeTensor& b) {
  return a.dtype == b.dtype && std::ranges::equal(shape_of(a), shape_of(b));
}

void check_shared_memory(const Plan& plan) {
  for (const Launch& launch : plan.launches) {
    if (launch.shared_bytes > plan.platform.shared_bytes) {
      refuse("these sizes need ", launch.shared_bytes, " bytes of shared memory, but a block has ",
             plan.platform.shared_bytes);
    }
  }
}

}  // namespace

Binding::Binding(const Op& op, const tilemoeTensor* const* inputs, const tilemoeAttr* attrs,
                 const GroupShape* group)
    : op_(&op), group_(group) {
  in_op(op, [&] {
    for (size_t i = 0; i < op.attrs.size(); ++i) bind_attr(op.attrs[i], attrs[i]);
    bind_inputs(inputs);
    check_requirements();
    for (size_t i = 0; i < op.input_count; ++i) check_input(i, inputs);
  });
}

void Binding::bind_attr(const AttrDef& attr, tilemoeAttr value) {
  int64_t& slot = slots_[attr.slot];
  switch (attr.type) {
    case AttrType::kInt:
      slot = value.i;
      break;
    case AttrType::kFloat:
      slot = std::bit_cast<int64_t>(value.f);
      break;
    case AttrType::kBool:
      slot = value.i != 0 ? 1 : 0;
      break;
    case AttrType::kDType:
      if (!is_dtype(value.i)) refuse(attr.name, " is ", value.i, ", which is not a dtype");
      slot = value.i;
      break;
    case AttrType::kChoice:
      if (value.s == nullptr || std::ranges::count(attr.choices, std::string_view(value.s)) == 0) {
        refuse(attr.name, " is '", value.s == nullptr ? "" : value.s, "', but must be one of ",
               join(attr.choices));
      }
      slot = op_->scope.find_choice(value.s).value_or(0);
      break;
    case AttrType::kGroup: {
      if (group_ == nullptr && !attr.fallback) refuse(attr.name, " is null");
      const GroupShape group = group_ == nullptr ? GroupShape{} : *group_;
      const std::array<int64_t, kGroupSymbols.size()> values{
          group.rank,     group.rank_size,  group.max_tokens,   group.max_row_bytes,
          group.max_topk, group.max_scales, group.ll_max_tokens};
      std::ranges::copy(values, &slot);
      break;
    }
  }
}

// The first input to name a size or a type variable decides it. check_input holds the rest to that.
void Binding::bind_inputs(const tilemoeTensor* const* inputs) {
  for (const TypeVariable& type : op_->types)
    slots_[type.slot] = static_cast<int64_t>(type.allowed[0]);
  std::bitset<kMaxSymbols> bound;
  const auto bind = [&](int slot, int64_t value) {
    if (!bound[slot]) slots_[slot] = value;
    bound[slot] = true;
  };

  bool placed = false;
  for (size_t i = 0; i < op_->input_count; ++i) {
    const TensorDef& def = op_->tensors[i];
    const tilemoeTensor* tensor = inputs[i];
    if (def.presence >= 0) slots_[def.presence] = tensor != nullptr ? 1 : 0;
    if (tensor == nullptr) {
      if (def.presence < 0) refuse(def.name, " is required");
      continue;
    }
    check_shape(def, *tensor);
    if (def.transposed >= 0) slots_[def.transposed] = is_transposed(*tensor) ? 1 : 0;
    if (!std::exchange(placed, true)) device_ = tensor->device;
    if (def.type_variable >= 0) {
      const TypeVariable& type = op_->types[def.type_variable];
      if (std::ranges::count(type.allowed, static_cast<DType>(tensor->dtype)) == 0) {
        refuse(def.name, " is ", dtype_name(tensor->dtype), ", but must be one of ",
               join(type.allowed, name));
      }
      bind(type.slot, tensor->dtype);
    }
    for (size_t dim = 0; dim < def.dims.size(); ++dim) {
      if (def.dims[dim].binds >= 0) bind(def.dims[dim].binds, tensor->shape[dim]);
    }
  }
}

// A `let` is evaluated as late as possible, so that requirements can guard it.
void Binding::check_requirements() {
  auto let = op_->lets.begin();
  const auto evaluate_through = [&](int last_slot) {
    for (; let != op_->lets.end() && let->slot <= last_slot; ++let)
      slots_[let->slot] = let->value.evaluate(slots_);
  };
  for (const Requirement& rule : op_->requirements) {
    evaluate_through(rule.last_symbol);
    if (rule.condition.evaluate(slots_) == 0) refuse(rule.message.format(op_->scope, slots_));
  }
  evaluate_through(kMaxSymbols);
}

void Binding::check_input(size_t index, const tilemoeTensor* const* inputs) const {
  if (inputs[index] == nullptr) return;
  const TensorDef& def = op_->tensors[index];
  const tilemoeTensor wanted = expected(def);
  if (!alike(*inputs[index], wanted)) {
    std::string earlier;
    for (size_t i = 0; i < index; ++i) {
      if (inputs[i] != nullptr)
        earlier += concat(earlier.empty() ? ", given " : ", ", op_->tensors[i].name, ' ',
                          to_string(*inputs[i]));
    }
    refuse(def.name, " is ", to_string(*inputs[index]), ", but must be ", def.type, " = ",
           to_string(wanted), earlier);
  }
  check_layout(def, *inputs[index]);
}

void Binding::check_layout(const TensorDef& def, const tilemoeTensor& tensor) const {
  if (!same_device(tensor.device, device_)) {
    refuse(def.name, " is on ", to_string(tensor.device), ", but the first input is on ",
           to_string(device_));
  }
  const char* problem = nullptr;
  if (!has_strides(tensor, def)) {
    constexpr std::array kNeeds{"must be contiguous", "must have contiguous rows",
                                "cannot have negative strides"};
    problem = kNeeds[static_cast<size_t>(def.strides)];
  } else if (def.written && def.strides != Strides::kContiguous && overlaps_itself(tensor)) {
    problem = "is written and cannot overlap itself";
  }
  if (problem != nullptr) {
    refuse(def.name, " is ", to_string(tensor), " with strides [", join(strides_of(tensor)),
           "], but ", problem);
  }
}

tilemoeTensor Binding::expected(const TensorDef& def) const {
  tilemoeTensor tensor{};
  tensor.device = device_;
  tensor.dtype = static_cast<int32_t>(def.dtype.evaluate(slots_));
  for (const Dim& dim : def.dims) tensor.shape[tensor.ndim++] = dim.size.evaluate(slots_);
  return tensor;
}

bool Binding::holds(const std::optional<Expression>& condition) const {
  return !condition || condition->evaluate(slots_) != 0;
}

std::optional<tilemoeTensor> Binding::output(size_t index) const {
  return in_op(*op_, [&]() -> std::optional<tilemoeTensor> {
    const TensorDef& def = op_->tensors[index];
    if (!holds(def.when)) return std::nullopt;
    tilemoeTensor tensor = expected(def);
    check_shape(def, tensor);
    set_contiguous_strides(tensor);
    return tensor;
  });
}

std::optional<tilemoeTensor> Binding::form(size_t index) const {
  const TensorDef& def = op_->tensors.at(index);
  if (def.presence >= 0 && slots_[def.presence] == 0) return std::nullopt;
  std::optional<tilemoeTensor> tensor = output(index);
  if (tensor && def.transposed >= 0 && slots_[def.transposed] != 0) {
    tensor->strides[tensor->ndim - 1] = tensor->shape[tensor->ndim - 2];
    tensor->strides[tensor->ndim - 2] = 1;
  }
  return tensor;
}

void Binding::check_group_device(tilemoeDevice device) const {
  if (same_device(device, device_)) return;
  refuse(op_->name, ": the tensors are on ", to_string(device_), ", but the group is on ",
         to_string(device));
}

void Binding::check_output(size_t index, const tilemoeTensor* tensor) const {
  const std::optional<tilemoeTensor> wanted = output(index);
  in_op(*op_, [&] {
    const TensorDef& def = op_->tensors[index];
    if (!wanted) {
      if (tensor != nullptr && def.when)
        refuse(def.name, " was given, but is an output only when ", def.when->text());
      return;
    }
    if (tensor == nullptr && def.since > 1) return;
    if (tensor == nullptr)
      refuse("the output ", def.name, ", ", to_string(*wanted), ", is missing");
    check_shape(def, *tensor);
    if (!alike(*tensor, *wanted)) {
      refuse(def.name, " is ", to_string(*tensor), ", but must be ", def.type, " = ",
             to_string(*wanted));
    }
    check_layout(def, *tensor);
  });
}

void Binding::check_overlap(size_t output, const tilemoeTensor& written, size_t other,
                            const tilemoeTensor& tensor) const {
  const TensorDef& def = op_->tensors[output];
  const bool offered = std::cmp_equal(def.in_place, other);
  if (!may_overlap(written, tensor) || (offered && rows_coincide(written, tensor))) return;
  refuse(op_->name, ": ", def.name, " is written, and overlaps ", op_->tensors[other].name,
         offered ? "; in place, it must start at the same address and have the same strides"
                 : "; give it memory of its own");
}

void Binding::check_overlaps(const tilemoeTensor* const* tensors) const {
  std::array<Extent, kMaxTensors> extents;
  for (size_t i = 0; i < op_->tensors.size(); ++i) {
    extents[i] = tensors[i] == nullptr ? Extent{} : extent_of(*tensors[i]);
    for (size_t j = 0; j < i; ++j) {
      if (!extents[i].meets(extents[j])) continue;
      if (op_->tensors[i].written) {
        check_overlap(i, *tensors[i], j, *tensors[j]);
      } else if (op_->tensors[j].written) {
        check_overlap(j, *tensors[j], i, *tensors[i]);
      }
    }
  }
}

Plan Binding::plan(const Platform& platform, int32_t key, const Arena& workspace,
                   const Value& unlisted) const {
  return in_op(*op_, [&] {
    const auto allowed = [&](int32_t wanted) {
      return std::ranges::find_if(op_->keys, [&](const KeyDef& def) {
        return (wanted == kAnyKey || def.key == wanted) && holds(def.when);
      });
    };
    const auto start = allowed(key);
    if (start == op_->keys.end()) {
      std::string fitting;
      for (const KeyDef& def : op_->keys) fitting += holds(def.when) ? concat(' ', def.key) : "";
      refuse("tiling key ", key,
             " does not fit these arguments; those that do:", fitting.empty() ? " none" : fitting);
    }

    Plan plan(platform, group_, start->key, key != kAnyKey);
    const Callees callees(*this, unlisted);
    plan.workspace = workspace;
    plan.definitions = &callees;
    op_->tile(slots_.data(), plan);
    plan.definitions = nullptr;
    if (allowed(plan.key()) == op_->keys.end()) {
      fail(Status::kInvalidDefinition, "tiling chose key ", plan.key(),
           ", which the definition does not allow here");
    }
    check_shared_memory(plan);
    if (!plan.warning.empty()) plan.warning.insert(0, op_->name + ": ");
    return plan;
  });
}

}  // namespace tilemoe
