#include "op_host/definition/definition.h"

#include "tests/ut/support/call.h"

namespace tilemoe::test {
namespace {

const Scope kScope{.symbols = {{"T", Kind::kInt},
                               {"Row", Kind::kDType},
                               {"has_bias", Kind::kBool},
                               {"mode", Kind::kChoice}},
                   .choices = {"fast", "exact"}};

int64_t evaluate(const std::string& text) {
  const std::array<int64_t, 4> values{7, static_cast<int64_t>(DType::kBFloat16), 0, 1};
  return Expression(text, kScope).evaluate(values);
}

TEST(Expression, MeansWhatItMeansInPython) {
  const std::vector<std::pair<const char*, int64_t>> cases{
      {"1 + 2 * T - 3", 12},  {"(1 + 2) * T", 21},
      {"-T // 2", -4},        {"-T % 3", 2},
      {"T % -3", -2},         {"10 - 3 - 2", 5},
      {"ceil_div(T, 2)", 4},  {"round_up(T, 4)", 8},
      {"min(T, 3)", 3},       {"max(T, 3)", 7},
      {"1 <= T <= 6", 0},     {"1 <= T < 8", 1},
      {"0 or T", 7},          {"T and 5", 5},
      {"not T == 8", 1},      {"has(bias) and T // 0", 0},
      {"itemsize(Row)", 2},   {"Row == bfloat16", 1},
      {"mode != 'exact'", 0}, {"1 if T < 0 else 2 if T > 9 else 3", 3},
  };
  for (const auto& [text, value] : cases) EXPECT_EQ(evaluate(text), value) << text;
}

TEST(Expression, FaultsAreNamed) {
  const std::vector<std::pair<std::string, const char*>> cases{
      {"", "an operand is missing"},
      {"T +", "an operand is missing"},
      {"T / 2", "unexpected '/'"},
      {"(T", "expected ')'"},
      {"U", "unknown name 'U'"},
      {"Row + 1", "used as a number"},
      {"Row == 2", "unlike kinds"},
      {"mode == 'slow'", "no attribute has the choice 'slow'"},
      {"has(T)", "not an optional input"},
      {"99999999999999999999", "not a decimal 64-bit integer"},
      {std::string(100, '(') + "1", "nesting is deeper"},
  };
  for (const auto& item : cases)
    EXPECT_THAT([&] { evaluate(item.first); }, Fails(Status::kInvalidDefinition, item.second));
  EXPECT_THAT([] { evaluate("T // 0"); }, IsRefused("divides 7 by zero"));
  EXPECT_THAT([] { evaluate("T * 9000000000000000000"); }, IsRefused("overflows"));
}

constexpr std::string_view kSound = R"(op: scale
summary: Scales rows.
types:
  Row: [float32, bfloat16]
inputs:
  x: {type: "Row[T, H]", strided: rows}
attrs:
  factor: {type: float, default: 1.5}
let:
  Half: H // 2
require:
  - {that: H > 0, else: "H is {H}"}
outputs:
  y: {type: "Row[T, Half]"}
tiling_keys:
  1: {name: plain, when: Row == float32}
gradient:
  constant: [x]
  backward: [{op: unscale, with: {by: factor}}]
)";

TEST(Definition, IsParsed) {
  const Definition def = parse_definition("defs/scale.yaml", kSound);
  EXPECT_EQ(def.input_count, 1);
  EXPECT_EQ(def.tensors.at(0).strides, Strides::kRows);
  EXPECT_EQ(def.tensors.at(1).dims.at(1).size.text(), "Half");
  EXPECT_EQ(def.attrs.at(0).fallback, std::bit_cast<int64_t>(1.5));
  EXPECT_EQ(def.keys.at(0).key, 1);
  const GradientDef gradient = def.gradient.value_or(GradientDef{});
  EXPECT_EQ(gradient.backward.at(0).with, (TextPairs{{"by", "factor"}}));
}

TEST(Definition, AFaultIsReportedWithItsFileAndLine) {
  const std::vector<std::array<const char*, 3>> cases{
      {"op: scale", "op: other", "1: op 'other' must be"},
      {"summary:", "sumary:", "2: unknown field 'sumary'"},
      {"bfloat16]", "bf16]", "4: unknown dtype 'bf16'"},
      {"Row[T, H]", "Row(T, H)", "6: 'Row(T, H)' is not of the form"},
      {"strided: rows", "strided: yes", "6: strided is 'rows' or 'any'"},
      {"strided: rows", "strided: rows, transposable: true", "6: a transposable input has"},
      {"type: float", "type: real", "8: unknown attribute type 'real'"},
      {"1.5", "much", "8: expected a number"},
      {"factor:", "x:", "6: the name 'x' is already taken"},
      {"factor:", "class:", "8: 'class' cannot be a name"},
      {"H // 2", "W // 2", "10: unknown name 'W'"},
      {"{H}", "{H", "12: a '{' is not closed"},
      {"Row[T, Half]", "Row[T, N]", "14: unknown name 'N'"},
      {"Row[T, Half]", "T[T, Half]", "14: 'T' is not a dtype"},
      {"float32}\n", "float32}\n  1: {name: again}\n", "17: '1' appears twice"},
      {"  1: {", "  one: {", "16: expected an integer key"},
      {"  Half:", "\tHalf:", "10: "},
      {"[x]", "[y]", "18: 'y' is not an input"},
      {"with:", "using:", "19: unknown field 'using'"},
      {"[{op: unscale, with: {by: factor}}]", "[]", "18: a gradient needs a call"},
  };
  for (const auto& [sound, faulty, message] : cases) {
    std::string yaml(kSound);
    yaml.replace(yaml.find(sound), std::strlen(sound), faulty);
    EXPECT_THAT([&] { parse_definition("defs/scale.yaml", yaml); },
                Fails(Status::kInvalidDefinition, concat("defs/scale.yaml:", message)));
  }
}

constexpr std::string_view kShared = R"(let:
  Quarter: H // 4
require:
  - {that: H < 64, else: "H is {H}"}
tiling_keys:
  7: {name: shared, kernels: family, when: Half > Quarter}
)";

Definition including(std::string_view shared, const char* path = "common/shared.yaml") {
  const auto read = [&](const std::string& wanted) {
    return wanted == "common/shared.yaml" ? std::optional<std::string>(shared) : std::nullopt;
  };
  return parse_definition("defs/scale.yaml", concat(kSound, "include: [", path, "]\n"), read);
}

TEST(Definition, WhatIsIncludedComesFirst) {
  const Definition def = including(kShared);
  EXPECT_EQ(join(def.lets, [](const Let& let) { return let.name; }), "Quarter, Half");
  EXPECT_EQ(def.requirements.at(0).condition.text(), "H < 64");
  EXPECT_EQ(def.requirements.at(1).condition.text(), "H > 0");
  EXPECT_EQ(join(def.keys, [](const KeyDef& key) { return key.kernels; }), "family, scale");
}

TEST(Definition, AFaultNamesTheIncludedFileOrTheOpsOwn) {
  const std::vector<std::array<const char*, 3>> cases{
      {"H // 4", "W // 4", "defs/common/shared.yaml:2: unknown name 'W'"},
      {"require:", "inputs:", "defs/common/shared.yaml:3: unknown field 'inputs'"},
      {"  Quarter:", "\tQuarter:", "defs/common/shared.yaml:2: "},
      {"  Quarter:", "  Half:", "defs/scale.yaml:10: the name 'Half' is already taken"},
      {"  7:", "  1:", "defs/scale.yaml:16: tiling key 1 repeats"},
  };
  for (const auto& [sound, faulty, message] : cases) {
    std::string shared(kShared);
    shared.replace(shared.find(sound), std::strlen(sound), faulty);
    EXPECT_THAT([&] { including(shared); }, Fails(Status::kInvalidDefinition, message));
  }
  EXPECT_THAT([] { including(kShared, "absent.yaml"); },
              Fails(Status::kInvalidDefinition, "scale.yaml:20: the included file 'absent.yaml'"));
}

}  // namespace
}  // namespace tilemoe::test
