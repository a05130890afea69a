// Plans the calls that a composed op makes, by the callees' definitions. See tiling/compose.h.
#pragma once

#include "op_host/binding.h"
#include "tiling/compose.h"

namespace tilemoe {

class Callees final : public Definitions {
 public:
  Callees(const Binding& caller, const Value& unlisted) : caller_(caller), unlisted_(unlisted) {}

  Value argument(int32_t tensor) const override;
  Value unlisted() const override { return unlisted_; }
  Plan::Appended itself() const override;
  Planned plan(std::string_view name, const NamedValues& tensors, const NamedAttrs& attrs,
               int32_t key, const Plan& caller, Arena& workspace) const override;

 private:
  tilemoeAttr attribute(const Op& op, const AttrDef& def, const NamedAttrs& given) const;
  tilemoeTensor stand_in(const Value& value) const;

  const Binding& caller_;
  const Value& unlisted_;
};

}  // namespace tilemoe
