// The activation of a call of fused_experts, or of one of its other forms.
#pragma once

#include "tiling/gemm/desc.h"
#include "tiling/plan.h"
#include "tiling/routing/router.h"

namespace tilemoe::experts {

template <class Choice>
gemm::Function function_of(Choice choice) {
  using gemm::Function;
  switch (choice) {
    case Choice::kSilu:
      return Function::kSilu;
    case Choice::kGelu:
      return Function::kGelu;
    case Choice::kGeluTanh:
      return Function::kGeluTanh;
    case Choice::kRelu2:
      return Function::kRelu2;
    case Choice::kClampedSwiglu:
      return Function::kClampedSwiglu;
    case Choice::kSwigluLimit:
      return Function::kSwigluLimit;
    case Choice::kSwigluLimitAfter:
      return Function::kSwigluLimitAfter;
    default:
      return Function::kSwigluSoftcap;
  }
}

// A constant that the function would ignore is refused; or, if version 1 took it, warned of.
template <class Call>
gemm::Activation activation_of(const Call& call, Plan& plan) {
  using gemm::Function;
  const Function function = function_of(call.activation);
  const bool limited =
      function == Function::kSwigluLimit || function == Function::kSwigluLimitAfter;
  const bool softcap = function == Function::kSwigluSoftcap;
  const auto is_set = [](double value, float fallback) {
    return static_cast<float>(value) != fallback;
  };
  const auto ignored = [&](const char* name, double value, const char* users) {
    plan.warning = concat(name, " is ", value, ", but only ", users);
    if (limited || softcap) refuse(plan.warning);
  };
  if (function != Function::kClampedSwiglu) {
    if (is_set(call.alpha, 1.702F)) ignored("alpha", call.alpha, "clamped_swiglu has an alpha");
    if (is_set(call.limit, 7) && !limited)
      ignored("limit", call.limit, "clamped_swiglu, swiglu_limit and swiglu_limit_after have one");
  }
  if (limited && !(call.limit > 0)) refuse("limit is ", call.limit, ", but must be positive");
  if (softcap != (call.gate_cap != 0 || call.up_cap != 0)) {
    refuse("gate_cap is ", call.gate_cap, " and up_cap is ", call.up_cap,
           softcap ? ", but swiglu_softcap needs one" : ", but only swiglu_softcap has caps");
  }
  return {function, static_cast<float>(call.alpha), static_cast<float>(call.limit),
          router::checked_cap("gate_cap", call.gate_cap),
          router::checked_cap("up_cap", call.up_cap)};
}

}  // namespace tilemoe::experts
