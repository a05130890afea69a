// Plans with several tiling structs, and plans that append other ops' launches.
#include "tiling/plan.h"

#include <array>
#include <vector>

#include "generated/linear.h"
#include "generated/moe_sum.h"
#include "op_host/executor.h"
#include "tests/ut/support/call.h"
#include "tiling/fields.h"

namespace tilemoe::test {
namespace {

using ops::moe_sum::kInput;
using ops::moe_sum::kOutput;
using testing::ElementsAre;

struct Label {
  int32_t value;
};

TEST(Plan, ALaunchTakesTheLatestTilingOrElseTheFirst) {
  Plan plan({}, nullptr, 0, false);
  plan.launches.push_back({});
  Label& first = plan.make_tiling<Label>();
  plan.launches.push_back({});
  plan.make_tiling<Label>() = {2};
  plan.make_tiling<Label>() = {3};
  plan.launches.push_back({});
  plan.launches.push_back({});
  first.value = 1;

  const Plan copy = plan;
  first.value = 9;
  std::vector<int32_t> labels(copy.launches.size());
  for (size_t i = 0; i < labels.size(); ++i) labels[i] = copy.tiling<Label>(i).value;
  EXPECT_THAT(labels, ElementsAre(1, 1, 3, 3));
}

TEST(Plan, TooManyBytesOfTilingsAreRefused) {
  using Large = std::array<char, Plan::kMaxTilingBytes>;
  Plan plan({}, nullptr, 0, false);
  for (int i = 0; i < 3; ++i) plan.make_tiling<Large>();
  EXPECT_THAT([&] { plan.make_tiling<Large>(); },
              Fails(Status::kInvalidDefinition, "4 structs of 10240 bytes"));
}

// An op with no kernel of its own: y[t] is the sum of the two halves of x[t] · wᵀ.
constexpr const char* kFoldedLinear = R"(
op: folded_linear
summary: Adds the halves of a product.
inputs:
  x: {type: "bfloat16[3, 8]", strided: rows}
  w: {type: "bfloat16[8, 8]"}
outputs:
  y: {type: "float32[3, 4]", strided: rows}
tiling_keys:
  1: {name: only}
)";

enum FoldedTensor : int32_t { kX, kW, kY };

// The sources of moe_sum's tensors, given the product's place.
using SumSources = std::vector<TensorSource> (*)(Region<float> product);

std::vector<TensorSource> right_sources(Region<float> product) {
  return {TensorSource::scratch(kInput, product, 8, 4), TensorSource::argument(kOutput, kY)};
}

std::vector<TensorSource> no_output(Region<float> product) {
  return {TensorSource::scratch(kInput, product, 8, 4)};
}

std::vector<TensorSource> no_stride(Region<float> product) {
  return {TensorSource::scratch(kInput, product), TensorSource::argument(kOutput, kY)};
}

std::vector<TensorSource> into_x(Region<float> product) {
  return {TensorSource::scratch(kInput, product, 8, 4), TensorSource::argument(kOutput, kX)};
}

template <SumSources kSources>
Op folded_linear() {
  const auto tile = [](const int64_t* /*slots*/, Plan& plan) {
    using namespace ops;
    plan.workspace.add<float>(1);  // So that the product has an offset.
    const Region<float> product = plan.workspace.add<float>(3 * 8);
    plan.append(linear::kOp, linear::kNarrow,
                linear::Call{.Row = DType::kBFloat16,
                             .invariant = true,
                             .T = 3,
                             .D = 8,
                             .N = 8,
                             .Out = DType::kFloat32},
                {TensorSource::argument(linear::kX, kX), TensorSource::argument(linear::kW, kW, 8),
                 TensorSource::scratch(linear::kY, product, 8)});
    plan.append(moe_sum::kOp, moe_sum::kFloat32,
                moe_sum::Call{.Row = DType::kFloat32, .T = 3, .K = 2, .D = 4}, kSources(product));
  };
  return {parse_definition("folded_linear.yaml", kFoldedLinear), tile};
}

// x[t] is t + 1 in column t, and w[n] is 10 n + c in column c.
std::vector<double> run(const Op& op) {
  std::vector<double> rows(3 * 8);
  std::vector<double> weights(8 * 8);
  for (int t = 0; t < 3; ++t) rows[t * 8 + t] = t + 1;
  for (int i = 0; i < 8 * 8; ++i) weights[i] = 10 * (i >> 3) + i % 8;
  const Tensor x = numbers(TILEMOE_BFLOAT16, {3, 8}, rows, {.padding = 3});
  const Tensor w = numbers(TILEMOE_BFLOAT16, {8, 8}, weights);
  const Tensor y(TILEMOE_FLOAT32, {3, 4}, Placement{.padding = 1});
  const std::array tensors{&x.desc(), &w.desc(), &y.desc()};
  Executor executor(Binding(op, tensors.data(), nullptr, nullptr), tensors.data(), nullptr);
  const Tensor workspace(TILEMOE_UINT8, {static_cast<int64_t>(executor.workspace_bytes())});
  executor.launch(workspace.desc().data, executor.workspace_bytes(), nullptr);
  return y.numbers();
}

TEST(Plan, AppendedOpsRunOnTheCallersTensorsAndWorkspace) {
  EXPECT_THAT(run(folded_linear<right_sources>()),
              ElementsAre(40, 60, 80, 100, 84, 124, 164, 204, 132, 192, 252, 312));
}

TEST(Plan, SourcesThatDoNotFitAnAppendedOpAreNamed) {
  const auto expect = [](const Op& op, const char* cause) {
    EXPECT_THAT([&] { run(op); }, Fails(Status::kInvalidDefinition, cause));
  };
  expect(folded_linear<no_output>(), "appends moe_sum, whose output has no source");
  expect(folded_linear<no_stride>(), "whose input needs a row stride");
  expect(folded_linear<into_x>(), "whose output is written, but x is read-only");
}

}  // namespace
}  // namespace tilemoe::test
