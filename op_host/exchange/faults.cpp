#include "op_host/exchange/faults.h"

#include <array>
#include <string>

#include "tiling/dtype.h"

namespace tilemoe {
namespace {

std::string field_name(int64_t field, int32_t op) {
  constexpr std::array<const char*, kFieldCount> kNames{
      "the op", "the variant",           "dtype",        "hidden",       "num_experts",
      "top-k",  "the dtype of topk_ids", "topk_weights", "scales a row", "the dtype of scales",
      "blocks"};
  if (field == kFieldExperts && op == kLlCombine) return "the experts a rank";
  return field == kFieldWidth && op == kNotifyDispatch ? "send_count" : kNames.at(field);
}

std::string variant_name(int32_t op, int64_t variant) {
  if (op == kDispatch) return variant != 0 ? "a handle" : "no handle";
  if (op == kCombine || op == kCombineByExpert) return variant != 0 ? "push" : "pull";
  if (op == kLlCombine)
    return concat(variant % 2 != 0 ? "push" : "pull", variant >= 2 ? " by expert" : " by rank");
  if (op != kNotifyDispatch) return std::to_string(variant);
  constexpr std::array kSends{"send_data alone", "token_per_expert", "tokens_per_rank",
                              "token_per_expert and tokens_per_rank"};
  return kSends.at(variant);
}

std::string field_value(int64_t field, int32_t op, int64_t value) {
  switch (field) {
    case kFieldOp:
      return collective_name(value);
    case kFieldVariant:
      return variant_name(op, value);
    case kFieldDType:
    case kFieldIdType:
    case kFieldScaleType:
      return std::string(value < 0 ? "none" : dtype_name(value));
    case kFieldWeights:
      return value != 0 ? "them" : "none";
    default:
      return std::to_string(value);
  }
}

std::string cause(const Fault& f) {
  const std::string reporter = concat("rank ", f.reporter);
  const std::string peer = concat("rank ", f.peer);
  switch (f.kind) {
    case FaultKind::kTimeout:
      return concat(reporter, " timed out after ", static_cast<double>(f.limit) / 1e3,
                    " s waiting for ", peer);
    case FaultKind::kSignature:
      return concat("ranks disagree on ", field_name(f.index, f.op), ": ", reporter, " has ",
                    field_value(f.index, f.op, f.limit), ", ", peer, " has ",
                    field_value(f.index, f.op, f.value));
    case FaultKind::kHandle:
      return concat("ranks disagree on the handle: ", peer, " sends ", f.value, " rows to rank ",
                    f.index, ", but the handle of ", reporter, " says ", f.limit);
    case FaultKind::kCount:
      return concat("the handle of ", peer, " has ", f.value, " rows for rank ", f.index,
                    ", outside 0 to max_tokens = ", f.limit);
    case FaultKind::kFewRows:
      return concat(f.op == kCombine ? "x" : "slot_map", " has ", f.limit, " rows on ", reporter,
                    ", but dispatch delivered ", f.value);
    case FaultKind::kBadRow:
      return concat("the handle of ", reporter, " has a count or row of ", f.value, " for ", peer,
                    ", outside 0 to ", f.limit - 1);
    case FaultKind::kBadId:
      return concat("token ", f.index, " of ", reporter, " has expert id ", f.value,
                    ", outside -1 to ", f.limit - 1, "; that route was dropped");
    case FaultKind::kBadSlot:
      return concat("token ", f.index, " of ", reporter, " has slot ", f.value, " on ", peer,
                    ", which ", f.op == kLlCombine ? "that rank" : "rank_counts",
                    " does not hold; that route was dropped");
    case FaultKind::kCapacity:
      return concat(reporter, " received ", f.value, " rows, but capacity is ", f.limit,
                    "; the outputs hold the first ", f.limit);
    case FaultKind::kOverflow:
      return concat("local expert ", f.index, " of ", reporter, " received ", f.value,
                    " routes, but has room for ", f.limit, "; the rest were dropped");
    default:
      return concat(peer, " has a count or offset for expert ", f.index, " that ",
                    dtype_name(f.limit), " cannot hold exactly; it was sent as -1");
  }
}

}  // namespace

const char* collective_name(int64_t op) {
  constexpr std::array kNames{"",           "notify_dispatch",    "dispatch",
                              "combine",    "ll_dispatch",        "ll_dispatch_by_expert",
                              "ll_combine", "dispatch_by_expert", "combine_by_expert"};
  return op >= 0 && op < std::ssize(kNames) ? kNames[op] : "an unknown op";
}

Error to_error(const Fault& fault) {
  if (fault.kind == FaultKind::kLeft) {
    return {Status::kTimeout,
            concat("group: rank ", fault.reporter, " has begun a recovery; the group is poisoned")};
  }
  const std::string text =
      concat(collective_name(fault.op), ": ", cause(fault), " (call ", fault.epoch);
  if (fault.kind >= FaultKind::kBadId) return {Status::kInvalidData, text + ")"};
  return {fault.kind == FaultKind::kTimeout ? Status::kTimeout : Status::kMismatch,
          text + "; the group is poisoned)"};
}

}  // namespace tilemoe
