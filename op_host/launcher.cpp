#include "op_host/launcher.h"

#include <algorithm>

#include "tiling/error.h"

namespace tilemoe {
namespace {

bool is_strided(const TensorDef& tensor) { return tensor.strides != Strides::kContiguous; }

// Where a tensor's pointer lies in the op's TensorWords.
int64_t first_word(const Op& op, int32_t index) {
  return index + 2 * std::count_if(op.tensors.begin(), op.tensors.begin() + index, is_strided);
}

}  // namespace

Launcher::Launcher(const Device& device, const Op& op, const Plan& plan) : device_(&device) {
  for (size_t i = 0; i < plan.launches.size(); ++i) {
    kernels_[i] = device.find_kernel(op.kernels_of(plan.key()), plan.key(), plan.launches[i].stage);
    if (kernels_[i] == nullptr) {
      fail(Status::kInvalidDefinition, op.name, ": ", device.info.name,
           " has no kernel for tiling key ", plan.key(), ", stage ", plan.launches[i].stage);
    }
  }
  for (const Plan::Appended& call : plan.appended()) {
    const Op& inner = find_op(call.op);
    appended_.emplace_back(device, inner, *call.plan).sources_ =
        word_sources(op, inner, call.tensors);
  }
}

std::vector<Launcher::WordSource> Launcher::word_sources(const Op& outer, const Op& inner,
                                                         const std::vector<TensorSource>& given) {
  std::vector<WordSource> words;
  for (int32_t index = 0; index < std::ssize(inner.tensors); ++index) {
    const TensorDef& tensor = inner.tensors[index];
    const auto reject = [&](const auto&... cause) {
      fail(Status::kInvalidDefinition, outer.name, ": tiling appends ", inner.name, ", whose ",
           tensor.name, cause...);
    };
    const auto source = std::ranges::find(given, index, &TensorSource::tensor);
    if (source == given.end()) {
      if (tensor.presence < 0 && !tensor.when) reject(" has no source");
      words.resize(words.size() + (is_strided(tensor) ? 3 : 1));
      continue;
    }
    if (source->from == TensorSource::kWorkspace) {
      words.push_back({WordSource::kWorkspace, source->offset});
    } else {
      const TensorDef& from = outer.tensors.at(source->from);
      if (tensor.written && !from.written) reject(" is written, but ", from.name, " is read-only");
      if (from.strides > tensor.strides) reject(" cannot follow the strides of ", from.name);
      const int64_t word = first_word(outer, source->from);
      for (int i = 0; i < (is_strided(from) ? 3 : 1); ++i)
        words.push_back({WordSource::kOuterWord, word + i});
      if (is_strided(from)) continue;
    }
    if (!is_strided(tensor)) continue;
    if (source->row_stride == TensorSource::kNoStride) reject(" needs a row stride");
    words.push_back({WordSource::kConstant, source->row_stride});
    words.push_back({WordSource::kConstant, source->column_stride});
  }
  return words;
}

void Launcher::launch(const Plan& plan, const TensorWords& tensors, Context context,
                      void* stream) const {
  const auto launch_own = [&](size_t i) {
    context.part = plan.launches[i].part;
    std::array<void*, 3> arguments{const_cast<int64_t*>(tensors.data()),
                                   const_cast<void*>(plan.tiling_bytes(i)), &context};
    device_->backend->launch(device_->id.index, *kernels_[i], plan.launches[i], arguments.data(),
                             stream);
  };
  const auto launch_appended = [&](size_t j) {
    TensorWords words{};
    std::ranges::transform(appended_[j].sources_, words.begin(), [&](const WordSource& word) {
      if (word.kind == WordSource::kConstant) return word.value;
      if (word.kind == WordSource::kOuterWord) return tensors[word.value];
      return reinterpret_cast<int64_t>(context.workspace + word.value);
    });
    appended_[j].launch(*plan.appended()[j].plan, words, context, stream);
  };
  for (context.round = 0; context.round < plan.rounds; ++context.round)
    plan.in_order(launch_own, launch_appended);
}

}  // namespace tilemoe
