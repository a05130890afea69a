// Calls that were written against version 1 of an op that has grown since.
#include "op_host/definition/definition.h"
#include "tests/ut/exchange/world.h"

namespace tilemoe::test {
namespace {

using testing::ElementsAre;

// The released prototype, which must go on compiling.
using ReleasedCombine = tilemoeStatus(const tilemoeTensor*, const tilemoeTensor*,
                                      const tilemoeTensor*, const tilemoeTensor*, tilemoeGroup*,
                                      int64_t, const char*, const tilemoeTensor*, uint64_t*,
                                      tilemoeExecutor**);
static_assert(std::is_same_v<decltype(tilemoeCombineGetWorkspaceSize), ReleasedCombine>);

class Versions : public testing::Test {
 protected:
  // Launches what `plan(&bytes, &executor)` makes, and expects the token back.
  template <class Plan>
  void expect_combined(const char* op, Plan plan) {
    y_.write(encode(TILEMOE_FLOAT32, {0, 0}));
    uint64_t bytes = 0;
    tilemoeExecutor* executor = nullptr;
    check(plan(&bytes, &executor));
    check(tilemoeLaunch(op, nullptr, bytes, executor, nullptr));
    check(tilemoeStreamSynchronize(device(), nullptr));
    tilemoeExecutorDestroy(executor);
    EXPECT_THAT(y_.numbers(), ElementsAre(3, 4));
  }

  const World world_{1, {.dtype = TILEMOE_FLOAT32, .hidden = 2, .max_tokens = 1}};
  const Tensor x_ = numbers(TILEMOE_FLOAT32, {1, 2}, {3, 4});
  const Tensor ids_ = numbers(TILEMOE_INT32, {1, 1}, {0});
  const Tensor slots_ = numbers(TILEMOE_INT32, {1, 1, 2}, {0, 0});
  const Tensor counts_ = numbers(TILEMOE_INT32, {1, 1}, {1});
  const Tensor id_ = numbers(TILEMOE_INT32, {1}, {7});
  const Tensor y_{TILEMOE_FLOAT32, {1, 2}};
};

TEST_F(Versions, EachHasItsOwnFunctionsAndItsOwnName) {
  const auto *x = &x_.desc(), *slots = &slots_.desc(), *counts = &counts_.desc(), *y = &y_.desc();
  expect_combined("combine", [&](auto... results) {
    return tilemoeCombineGetWorkspaceSize(x, slots, counts, nullptr, world_[0], 0, "all", y,
                                          results...);
  });
  expect_combined("combine", [&](auto... results) {
    return tilemoeCombineV2GetWorkspaceSize(x, slots, counts, nullptr, &id_.desc(), world_[0], 0,
                                            "all", 0, false, y, results...);
  });

  // Vectors of the exact sizes, for AddressSanitizer to guard.
  std::vector<tilemoeAttr> attrs{{.group = world_[0]}, {.i = 0}, {.s = "all"}};
  const auto by_name = [&](const char* name, const std::vector<const tilemoeTensor*>& tensors) {
    expect_combined(name, [&](auto... results) {
      return tilemoeGetWorkspaceSize(name, tensors.data(), attrs.data(), results...);
    });
  };
  by_name("combine", {x, slots, counts, nullptr, y});
  attrs = {attrs[0], attrs[1], attrs[2], {.i = 0}, {.i = 0}};
  by_name("combine.v2", {x, slots, counts, nullptr, &id_.desc(), y});
  EXPECT_THAT([&] { by_name("combine.v9", {}); }, IsRefused("the latest version is combine.v"));
}

TEST_F(Versions, InferringWritesOnlyTheReleasedOutputs) {
  const std::vector<const tilemoeTensor*> inputs{&x_.desc(), &ids_.desc(), {}, {}, {}, {}};
  const std::vector<tilemoeAttr> attrs{
      {.group = world_[0]}, {.i = 1}, {.i = -1}, {.i = 0}, {.s = "all"}};
  std::vector<tilemoeTensor> outputs(10, {.ndim = 77});
  check(tilemoeInferOutputs("dispatch", inputs.data(), attrs.data(), outputs.data()));
  EXPECT_EQ(outputs[8].ndim, 2);
  EXPECT_EQ(outputs[9].ndim, 77);
}

TEST(Definition, ALaterArgumentMustBeOptionalAndComeLast) {
  const auto parse = [](const char* input, const char* attr, const char* output) {
    return parse_definition(
        "a.yaml", concat("{op: a, summary: A., tiling_keys: {1: {name: one}}, ",
                         "inputs: {x: {type: 'int32[N]'}, ", input, "}, attrs: {", attr, "}, ",
                         "outputs: {y: {type: 'int32[N]'}, ", output, "}}"));
  };
  const Definition grown =
      parse("z: {type: 'int32[N]', optional: true, since: 3}",
            "n: {type: int, default: 1, since: 2}", "w: {type: 'int32[N]', since: 2}");
  EXPECT_EQ(grown.version, 3);
  EXPECT_EQ(grown.returned_count, 1);

  const std::vector<std::array<const char*, 4>> cases{
      {"z: {type: 'int32[N]', since: 2}", "", "", "must be optional"},
      {"", "n: {type: int, since: 2}", "", "needs a default"},
      {"", "n: {type: int, default: 1, since: 2}, m: {type: int}", "", "later arguments come last"},
      {"", "", "w: {type: 'int32[N]', since: 2}, v: {type: 'int32[N]'}", "come last"},
      {"", "", "w: {type: 'int32[N]', in_place: y}", "'y' is not an input"},
  };
  for (const auto& c : cases)
    EXPECT_THAT([&] { parse(c[0], c[1], c[2]); }, Fails(Status::kInvalidDefinition, c[3]));
}

TEST(Api, AnImpossibleSizeIsRefused) {
  void* data = nullptr;
  for (const size_t bytes : {SIZE_MAX, SIZE_MAX - 100})
    EXPECT_THAT([&] { check(tilemoeMalloc(device(), bytes, &data)); }, IsRefused("any memory"));
}

}  // namespace
}  // namespace tilemoe::test
