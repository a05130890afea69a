// Plans with several tiling structs, and plans that call other ops.
#include "tiling/plan.h"

#include <array>
#include <utility>
#include <vector>

#include "op_host/executor.h"
#include "tests/ut/support/call.h"
#include "tiling/compose.h"
#include "tiling/fields.h"

namespace tilemoe::test {
namespace {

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
  for (int i = 0; i < 6; ++i) plan.make_tiling<Large>();
  EXPECT_THAT([&] { plan.make_tiling<Large>(); },
              Fails(Status::kInvalidDefinition, "7 structs of 17920 bytes"));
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

using Fold = void (*)(Composer& composer, const Value& halves);

// In two calls, so that both a view of an argument and one of the workspace have an offset.
void fold_into_y(Composer& c, const Value& halves) {
  for (const auto& [first, count] : {std::pair(0, 1), std::pair(1, 2)}) {
    c.call("moe_sum", {{"input", halves.narrow(0, first, count)},
                       {"output", c.argument(kY).narrow(0, first, count)}});
  }
}

void fold_into_x(Composer& c, const Value& halves) {
  c.call("moe_sum", {{"input", halves}, {"output", c.argument(kX)}});
}

void fold_by_a_wrong_name(Composer& c, const Value& halves) { c.call("moe_sum", {{"x", halves}}); }

void fold_a_wrong_shape(Composer& c, const Value& halves) {
  c.call("moe_sum", {{"input", halves.narrow(0, 0, 2)}, {"output", c.argument(kY)}});
}

template <Fold kFold>
Op folded_linear() {
  const auto tile = [](const int64_t* /*slots*/, Plan& plan) {
    Composer c(plan);
    c.scratch(DType::kFloat32, {1});  // So that the product has an offset.
    const Outputs product = c.call("linear", {{"x", c.argument(kX)}, {"w", c.argument(kW)}},
                                   {{"out_dtype", "float32"}});
    kFold(c, product["y"].view({3, 2, 4}));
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
  EXPECT_THAT(run(folded_linear<fold_into_y>()),
              ElementsAre(40, 60, 80, 100, 84, 124, 164, 204, 132, 192, 252, 312));
}

TEST(Plan, CallsThatDoNotFitTheirOpAreNamed) {
  const auto expect = [](const Op& op, Status status, const char* cause) {
    EXPECT_THAT([&] { run(op); }, Fails(status, cause));
  };
  expect(folded_linear<fold_by_a_wrong_name>(), Status::kInvalidDefinition,
         "calls moe_sum, which has no x");
  expect(folded_linear<fold_into_x>(), Status::kInvalidDefinition,
         "whose output is written, but x is read-only");
  expect(folded_linear<fold_a_wrong_shape>(), Status::kInvalidArgument,
         "folded_linear: moe_sum: output is float32[3, 4], but must be");
}

}  // namespace
}  // namespace tilemoe::test
