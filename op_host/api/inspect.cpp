// The C API: planning without a device.
#include "tilemoe/inspect.h"

#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "op_host/api/guard.h"
#include "op_host/api/named_call.h"
#include "op_host/binding.h"
#include "tiling/exchange/internode/frames.h"
#include "tiling/fields.h"

using namespace tilemoe;

namespace {

Platform platform_of(const tilemoeTarget& target) {
  const tilemoeDeviceInfo& device = target.device;
  if (target.platform < TILEMOE_CPU || target.platform > TILEMOE_ROCM)
    refuse("there is no platform ", target.platform);
  if (device.cores < 1 || device.cores > 65536)
    refuse("cores is ", device.cores, ", outside 1 to 65536");
  if (device.wave != 32 && device.wave != 64)
    refuse("wave is ", device.wave, ", but must be 32 or 64");
  if (device.max_threads < 128 || device.max_threads > 1024 || device.max_threads % 128 != 0)
    refuse("max_threads is ", device.max_threads, ", not a multiple of 128 up to 1024");
  if (device.shared_bytes < 32768)
    refuse("shared_bytes is ", device.shared_bytes, ", less than 32768");
  return {.vendor = static_cast<Vendor>(target.platform),
          .arch = device.arch,
          .cores = device.cores,
          .wave = device.wave,
          .max_threads = device.max_threads,
          .shared_bytes = device.shared_bytes,
          .arch_kernels = target.platform == TILEMOE_CUDA && device.arch == 90};
}

// One JSON object for each launch, in order. `origin` has the members that name an appended op.
void list_launches(const Plan& plan, const std::string& origin, int64_t rounds,
                   std::vector<std::string>& list) {
  const auto own = [&](size_t i) {
    const Launch& launch = plan.launches[i];
    std::ostringstream out;
    out << '{' << origin << R"("stage":)" << launch.stage << R"(,"blocks":)" << launch.blocks
        << R"(,"cluster_blocks":)" << launch.cluster_blocks << R"(,"threads":)" << launch.threads
        << R"(,"shared_bytes":)" << launch.shared_bytes << R"(,"part":)" << launch.part
        << R"(,"tiling":)";
    plan.write_tiling(out, i);
    list.push_back(out.str() + '}');
  };
  plan.in_order(own, [&](size_t j) {
    const Plan::Appended& call = plan.appended()[j];
    const int64_t times = rounds * call.plan->rounds;
    list_launches(
        *call.plan,
        concat(R"("op":")", call.op, R"(","key":)", call.plan->key(), R"(,"rounds":)", times, ','),
        times, list);
  });
}

std::string to_json(const Plan& plan) {
  std::vector<std::string> launches;
  list_launches(plan, "", 1, launches);
  std::ostringstream out;
  out << R"({"key":)" << plan.key() << R"(,"workspace_bytes":)" << plan.workspace.size();
  out << R"(,"launches":[)" << join(launches) << R"(],"rounds":)" << plan.rounds;
  if (plan.group != nullptr) {
    out << R"(,"window_bytes":)" << internode::FrameWindow::of(*plan.group).end;
    fields::write(out << R"(,"group":)", *plan.group);
  }
  plan.write_tiling(out << R"(,"tiling":)");
  out << '}';
  return out.str();
}

std::optional<GroupShape> group_of(const Op& op, const tilemoeTarget& target,
                                   const tilemoeGroupOption* options = nullptr) {
  if (op.group_attr < 0 || (op.attrs[op.group_attr].fallback && target.rank_size == 0))
    return std::nullopt;
  return imagine_group(target.group, options, target.rank, target.rank_size, platform_of(target));
}

}  // namespace

tilemoeStatus tilemoeDescribeTiling(const char* op, const tilemoeTensor* const* inputs,
                                    const tilemoeAttr* attrs, const tilemoeTarget* target,
                                    int32_t key, const char** json) {
  return tilemoeDescribeTilingV2(op, inputs, attrs, target, nullptr, key, json);
}

tilemoeStatus tilemoeDescribeTilingV2(const char* op, const tilemoeTensor* const* inputs,
                                      const tilemoeAttr* attrs, const tilemoeTarget* target,
                                      const tilemoeGroupOption* options, int32_t key,
                                      const char** json) {
  return guard([&] {
    const NamedCall call(op, inputs, NamedCall::Given::kInputs, attrs);
    const Platform platform = platform_of(*required(target, "target"));
    const std::optional<GroupShape> group = group_of(call.op, *target, options);
    const Binding binding(call.op, call.tensors(), call.attrs(), group ? &*group : nullptr);

    thread_local std::string text;
    text = to_json(binding.plan(platform, key));
    *required(json, "json") = text.c_str();
  });
}

tilemoeStatus tilemoeCheckCall(const char* op, const tilemoeTensor* const* tensors,
                               const tilemoeAttr* attrs, const tilemoeTarget* target, int32_t key) {
  return guard([&] {
    const NamedCall call(op, tensors, NamedCall::Given::kInputsAndOutputs, attrs);
    const Platform platform = platform_of(*required(target, "target"));
    const std::optional<GroupShape> group = group_of(call.op, *target);
    const Binding binding(call.op, call.tensors(), call.attrs(), group ? &*group : nullptr);
    if (group) binding.check_group_device(target->group.device);
    binding.plan(platform, key);
    for (size_t i = call.op.input_count; i < call.op.tensors.size(); ++i) {
      if (const tilemoeTensor* output = call.tensors()[i]) binding.check_output(i, output);
    }
    binding.check_overlaps(call.tensors());
  });
}
