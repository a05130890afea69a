// The `gradient` of a definition.
#pragma once

#include "op_host/definition/definition.h"
#include "op_host/definition/yaml_reader.h"

namespace tilemoe {

// `def` has its tensors already.
GradientDef read_gradient(const YamlReader& yaml, const YAML::Node& body, const Definition& def);

}  // namespace tilemoe
