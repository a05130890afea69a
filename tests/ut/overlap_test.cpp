#include "op_host/overlap.h"

#include <random>
#include <set>

#include "tests/ut/support/call.h"

namespace tilemoe::test {
namespace {

// Never read: only its addresses matter.
std::array<int16_t, 4096> memory;

tilemoeTensor view(int64_t offset, const Shape& shape, const Shape& strides) {
  tilemoeTensor tensor = Tensor::view(&memory[offset], TILEMOE_BFLOAT16, shape).desc();
  std::ranges::copy(strides, tensor.strides);
  return tensor;
}

bool refused(const tilemoeTensor& a, const tilemoeTensor& b) {
  return extent_of(a).meets(extent_of(b)) && may_overlap(a, b);
}

TEST(Overlap, PartsOfOneBufferThatOnlyInterleaveAreAllowed) {
  EXPECT_FALSE(refused(view(0, {5, 4}, {10, 1}), view(4, {5, 6}, {10, 1})));  // Columns
  EXPECT_FALSE(refused(view(0, {5, 4}, {8, 1}), view(4, {3, 4}, {16, 1})));   // Rows in turn
  EXPECT_FALSE(refused(view(0, {5, 3}, {6, 2}), view(1, {5, 3}, {6, 2})));    // Elements in turn
  EXPECT_FALSE(refused(view(0, {2, 3, 4}, {60, 5, 1}), view(15, {2, 9, 5}, {60, 5, 1})));
  EXPECT_FALSE(refused(view(3, {0, 4}, {4, 1}), view(0, {5, 4}, {4, 1})));
  EXPECT_TRUE(refused(view(0, {5, 5}, {10, 1}), view(4, {5, 6}, {10, 1})));
}

TEST(Overlap, NoSharedElementIsMissed) {
  std::mt19937 random(1);
  const auto draw = [&](int below) { return static_cast<int64_t>(random() % below); };
  const auto elements = [](const tilemoeTensor& t) {
    std::set<const int16_t*> all;
    for (int64_t i = 0; i < t.shape[0] * t.shape[1]; ++i) {
      all.insert(static_cast<const int16_t*>(t.data) + i / t.shape[1] * t.strides[0] +
                 i % t.shape[1] * t.strides[1]);
    }
    return all;
  };
  int shared = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    const auto any = [&] {
      return view(draw(20), {1 + draw(4), 1 + draw(4)}, {draw(13), draw(4)});
    };
    const tilemoeTensor a = any();
    const tilemoeTensor b = any();
    const auto of_b = elements(b);
    if (std::ranges::none_of(elements(a), [&](auto at) { return of_b.contains(at); })) continue;
    ++shared;
    ASSERT_TRUE(refused(a, b)) << "trial " << trial;
  }
  EXPECT_GT(shared, 500);
}

TEST(Overlap, ALaunchIsRefusedButTensorsMayBeSwappedOneAtATime) {
  const Tensor x = numbers(TILEMOE_FLOAT32, {2, 1, 1}, {1, 2});
  const Call call("moe_sum", {{"input", x}}, {});
  const Tensor y = call["output"];
  const auto set = [&](const char* name, const Tensor& memory_of) {
    tilemoeTensor tensor = call[name].desc();
    tensor.data = memory_of.desc().data;
    check(tilemoeExecutorSetTensor(call.executor(), name, &tensor));
  };
  y.write(encode(TILEMOE_FLOAT32, {3, 4}));
  set("output", x);
  EXPECT_THAT([&] { call.run(); }, IsRefused("output is written, and overlaps input"));
  set("input", y);
  call.run();
  EXPECT_THAT(x.numbers(), testing::ElementsAre(3, 4));
}

}  // namespace
}  // namespace tilemoe::test
