#include "op_host/exchange/faults.h"

#include <algorithm>
#include <array>
#include <string>

#include "op_host/registry.h"
#include "tiling/dtype.h"
#include "tiling/exchange/internode/frames.h"
#include "tiling/layer/settings.h"

namespace tilemoe {
namespace {

// In the order of FaultKind and of SignatureField.
constexpr std::array kKindNames{"",         "timeout",  "signature", "handle",   "count",
                                "few_rows", "bad_row",  "left",      "aborted",  "overlap",
                                "bad_id",   "bad_slot", "capacity",  "overflow", "inexact"};
constexpr std::array kFieldNames{
    "op",     "variant",    "dtype",  "width", "experts", "topk",     "id_type",      "weights",
    "scales", "scale_type", "blocks", "bound", "layer",   "dispatch", "frame_tokens", "invariant"};
static_assert(kKindNames.size() == static_cast<size_t>(FaultKind::kInexact) + 1);
static_assert(kFieldNames.size() == internode::kTermCount);

template <class Names>
int32_t number_of(const char* what, const char* name, const Names& names) {
  const auto found = std::ranges::find(names, std::string_view(name == nullptr ? "" : name));
  if (found == names.end()) refuse("the fault's ", what, " must be one of ", join(names));
  return static_cast<int32_t>(found - names.begin());
}

std::string field_name(int64_t field, Collective op) {
  constexpr std::array<const char*, internode::kTermCount> kNames{
      "the op",
      "the variant",
      "dtype",
      "hidden",
      "num_experts",
      "top-k",
      "the dtype of topk_ids",
      "topk_weights",
      "scales a row",
      "the dtype of scales",
      "blocks",
      "max_tokens",
      "the layer",
      "the handle",
      "the token bound, which sizes the frames",
      "invariant"};
  if (field == kFieldExperts && op == Collective::kLlCombine) return "the experts a rank";
  return field == kFieldWidth && op == Collective::kNotifyDispatch ? "send_count"
                                                                   : kNames.at(field);
}

std::string variant_name(Collective op, int64_t variant) {
  if (op == Collective::kDispatch) return variant % 2 != 0 ? "a handle" : "no handle";
  if (op == Collective::kCombine || op == Collective::kCombineByExpert)
    return variant != 0 ? "push" : "pull";
  if (op == Collective::kLlCombine)
    return concat(variant % 2 != 0 ? "push" : "pull", variant >= 2 ? " by expert" : " by rank");
  if (op != Collective::kNotifyDispatch) return std::to_string(variant);
  constexpr std::array kSends{"send_data alone", "token_per_expert", "tokens_per_rank",
                              "token_per_expert and tokens_per_rank"};
  return kSends.at(variant);
}

std::string field_value(int64_t field, Collective op, int64_t value) {
  switch (field) {
    case kFieldOp:
      return collective_name(value);
    case kFieldVariant:
      return variant_name(op, value);
    case kFieldDType:
    case kFieldIdType:
    case kFieldScaleType:
      return std::string(value < 0 ? "none" : dtype_name(value));
    case kFieldLayer:
      return concat("weights with the digest ", std::hex, static_cast<uint32_t>(value));
    case kFieldDispatch:
      return concat("that of call ", static_cast<uint32_t>(value - 1));
    case internode::kTermInvariant:
      return value != 0 ? "it" : "not";
    case kFieldWeights:
      return value != 0 ? "them" : "none";
    default:
      return std::to_string(value);
  }
}

const char* advice_on(int64_t field) {
  if (field == internode::kTermFrameTokens) return "; give it on all ranks or on none";
  return field == kFieldLayer ? "; one may have skipped a call" : "";
}

// The first setting in which two layers differ, and its value in each.
std::array<std::string, 3> layer_difference(int64_t first, int64_t second) {
  using ops::moe_layer::Settings;
  const Settings a = Settings::of(first);
  const Settings b = Settings::of(second);
  const auto flag = [&](const char* name, bool Settings::* setting) -> std::array<std::string, 3> {
    return {name, a.*setting ? "it" : "not", b.*setting ? "it" : "not"};
  };
  if (a.invariant != b.invariant) return flag("invariant", &Settings::invariant);
  if (a.overlap != b.overlap) return flag("overlap", &Settings::overlap);
  if (a.weight_on_input != b.weight_on_input)
    return flag("weight_on_input", &Settings::weight_on_input);
  const auto& choices = find_op("moe_layer").scope.choices;
  if (a.activation != b.activation)
    return {"activation", choices.at(a.activation), choices.at(b.activation)};
  return {"the activation's alpha, limit or caps", concat("those with the digest ", a.constants),
          concat("those with the digest ", b.constants)};
}

// What ranks disagree on, the reporter's value and the peer's.
std::array<std::string, 3> disagreement(const Fault& f) {
  if (f.index == kFieldVariant && (f.limit ^ f.value) % (1 << kOwnVariantBits) == 0)
    return layer_difference(f.limit, f.value);
  return {field_name(f.index, f.op), field_value(f.index, f.op, f.limit),
          field_value(f.index, f.op, f.value)};
}

std::string cause(const Fault& f) {
  const std::string reporter = concat("rank ", f.reporter);
  const std::string peer = concat("rank ", f.peer);
  switch (f.kind) {
    case FaultKind::kTimeout: {
      const std::string node = f.index == 0 ? "" : concat(" on node ", f.value);
      if (f.index == static_cast<int64_t>(Cut::kLost))
        return concat(reporter, " lost its link to ", peer, node);
      return concat(reporter, " timed out after ", static_cast<double>(f.limit) / 1e3,
                    " s waiting for ", peer, node);
    }
    case FaultKind::kSignature: {
      const auto [what, own, theirs] = disagreement(f);
      return concat("ranks disagree on ", what, ": ", reporter, " has ", own, ", ", peer, " has ",
                    theirs, advice_on(f.index));
    }
    case FaultKind::kOverlap:
      return concat(reporter, " ran two calls at once; order each after the last, on one stream");
    case FaultKind::kHandle:
      return concat("ranks disagree on the handle: ", peer, " sends ", f.value, " rows to rank ",
                    f.index, ", but the handle of ", reporter, " says ", f.limit);
    case FaultKind::kCount:
      return concat("the handle of ", peer, " has ", f.value, " rows for rank ", f.index,
                    ", outside 0 to max_tokens = ", f.limit);
    case FaultKind::kFewRows:
      return concat(f.op == Collective::kCombine ? "x" : "slot_map", " has ", f.limit, " rows on ",
                    reporter, ", but dispatch delivered ", f.value);
    case FaultKind::kBadRow:
      return concat("the handle of ", reporter, " has a count or row of ", f.value, " for ", peer,
                    ", outside 0 to ", f.limit - 1);
    case FaultKind::kBadId:
      return concat("token ", f.index, " of ", reporter, " has expert id ", f.value,
                    ", outside -1 to ", f.limit - 1, "; that route was dropped");
    case FaultKind::kBadSlot:
      return concat("token ", f.index, " of ", reporter, " has slot ", f.value, " on ", peer,
                    ", which ", f.op == Collective::kLlCombine ? "that rank" : "rank_counts",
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

std::string words(const Fault& fault) {
  if (fault.kind == FaultKind::kLeft || fault.kind == FaultKind::kAborted) {
    const char* act = fault.kind == FaultKind::kLeft ? "has begun a recovery" : "was interrupted";
    return concat("group: rank ", fault.reporter, ' ', act, "; the group is poisoned");
  }
  return concat(collective_name(static_cast<int64_t>(fault.op)), ": ", cause(fault), " (call ",
                fault.epoch, fault.kind >= FaultKind::kBadId ? ")" : "; the group is poisoned)");
}

Status status_of(FaultKind kind) {
  if (kind >= FaultKind::kBadId) return Status::kInvalidData;
  const bool absent =
      kind == FaultKind::kTimeout || kind == FaultKind::kLeft || kind == FaultKind::kAborted;
  return absent ? Status::kTimeout : Status::kMismatch;
}

}  // namespace

const char* collective_name(int64_t op) {
  return op >= 0 && op < std::ssize(kCollectiveNames) ? kCollectiveNames[op] : "an unknown op";
}

FaultError::FaultError(const Fault& fault, const std::string& advice)
    : Error(status_of(fault.kind), words(fault) + advice), fault_(fault) {}

tilemoeFault to_c(const Fault& f) {
  return {.kind = kKindNames.at(static_cast<size_t>(f.kind)),
          .op = collective_name(static_cast<int64_t>(f.op)),
          .field = f.kind == FaultKind::kSignature ? kFieldNames.at(f.index) : "",
          .reporter = f.reporter,
          .peer = f.peer,
          .index = f.index,
          .value = f.value,
          .limit = f.limit,
          .epoch = f.epoch};
}

Fault from_c(const tilemoeFault& f) {
  const auto kind = static_cast<FaultKind>(number_of("kind", f.kind, kKindNames));
  if (kind == FaultKind::kNone) refuse("the fault has no kind");
  return {
      .kind = kind,
      .op = static_cast<Collective>(number_of("op", f.op, kCollectiveNames)),
      .reporter = f.reporter,
      .peer = f.peer,
      .index = kind == FaultKind::kSignature ? number_of("field", f.field, kFieldNames) : f.index,
      .value = f.value,
      .limit = f.limit,
      .epoch = f.epoch};
}

}  // namespace tilemoe
