// The experts on buffers of their exact size, for memory checkers. Small integers keep every sum
// exact. tests/st and the Python tests have the options and the accuracy.
#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "tests/ut/support/call.h"
#include "tiling/gemm/configs.h"

namespace tilemoe::test {
namespace {

using Numbers = std::vector<double>;

Numbers draw(int64_t count, int low, int high) {
  std::mt19937 random(count);
  Numbers values(count);
  for (double& value : values) value = low + static_cast<int>(random() % (high - low + 1));
  return values;
}

// Row `i` of a, by rows `first` to `first + rows` of b.
Numbers product(const Numbers& a, int i, const Numbers& b, int first, int rows, int depth) {
  Numbers sums(rows);
  for (int at = 0; at < rows * depth; ++at)
    sums[at / depth] += a[i * depth + at % depth] * b[first * depth + at];
  return sums;
}

TEST(Experts, EverySumOfLinearIsExact) {
  constexpr int kTokens = 19;
  constexpr int kColumns = 21;
  for (const int depth : {1, 67, 328, 576}) {
    const Numbers x = draw(kTokens * depth, -8, 8);
    const Numbers w = draw(kColumns * depth, -8, 8);
    Numbers expected;
    for (int t = 0; t < kTokens; ++t)
      std::ranges::copy(product(x, t, w, 0, kColumns, depth), std::back_inserter(expected));
    for (const int32_t key : {gemm::kNarrow, gemm::kMedium, gemm::kWide}) {
      const Call call("linear",
                      {{"x", numbers(TILEMOE_BFLOAT16, {kTokens, depth}, x)},
                       {"w", numbers(TILEMOE_BFLOAT16, {kColumns, depth}, w)}},
                      {{"out_dtype", "float32"}}, key);
      EXPECT_EQ(call.run()["y"].numbers(), expected) << "key " << key << ", depth " << depth;
    }
  }
}

// relu2 keeps integers, and float16 holds these.
TEST(Experts, GatedExpertsAreExactUnderEveryKeyOfTheDevice) {
  constexpr int kTokens = 3;
  constexpr int kHidden = 72;
  constexpr int kColumns = 8;
  const Numbers x = draw(kTokens * kHidden, 0, 1);
  Numbers w1 = draw(2 * 2 * kColumns * kHidden, -9, 9);
  for (double& weight : w1) weight = std::trunc(weight / 9);
  const Numbers w2 = draw(2 * kHidden * kColumns, -1, 1);
  Numbers expected;
  for (int t = 0; t < kTokens; ++t) {
    const int expert = t > 0 ? 1 : 0;
    Numbers h = product(x, t, w1, expert * 2 * kColumns, 2 * kColumns, kHidden);
    for (int i = 0; i < kColumns; ++i) h[i] = std::pow(std::max(h[i], 0.0), 2) * h[kColumns + i];
    std::ranges::copy(product(h, 0, w2, expert * kHidden, kHidden, kColumns),
                      std::back_inserter(expected));
  }
  ASSERT_THAT(expected, testing::Contains(testing::Gt(0)));
  for (int32_t key = gemm::kNarrow; key <= gemm::kHopperWide; ++key) {
    bool has_kernel = false;
    check(tilemoeHasKernel(device(), "fused_experts_by_expert", key, &has_kernel));
    if (!has_kernel) continue;
    const Call call("fused_experts_by_expert",
                    {{"x", numbers(TILEMOE_FLOAT16, {1, kTokens, kHidden}, x)},
                     {"w1", numbers(TILEMOE_FLOAT16, {2, 2 * kColumns, kHidden}, w1)},
                     {"w2", numbers(TILEMOE_FLOAT16, {2, kHidden, kColumns}, w2)},
                     {"count", numbers(TILEMOE_INT32, {2}, {1, 2})}},
                    {{"activation", "relu2"}}, key);
    EXPECT_EQ(call.run()["y"].numbers(), expected) << "key " << key;
  }
}

// The second of two experts has all tokens, with relu2 and no gate. Sparse weights keep sums small.
class ExactGradients {
 public:
  static constexpr int kTokens = 5;

  ExactGradients(int hidden, int columns)
      : hidden_(hidden),
        columns_(columns),
        w1_(sparse(2 * columns * hidden)),
        w2_(w1_.rbegin(), w1_.rend()),
        x_(draw(kTokens * hidden, -1, 1)),
        grad_y_(x_.rbegin(), x_.rend()),
        gradients_{{"grad_x", Numbers(x_.size())},
                   {"grad_w1", Numbers(w1_.size())},
                   {"grad_w2", Numbers(w2_.size())}} {
    for (int t = 0; t < kTokens; ++t) {
      const Numbers z = product(x_, t, w1_, columns, columns, hidden);
      for (int i = 0; i < columns; ++i) add_column(t, i, std::max(z[i], 0.0));
    }
  }

  Call::Tensors tensors(int32_t weight_dtype) const {
    const auto weights = [&](const Shape& shape, const Numbers& values) {
      if (weight_dtype == TILEMOE_FLOAT16) return numbers(weight_dtype, shape, values);
      return Tensor(weight_dtype, shape,
                    bytes_of(std::vector<int8_t>(values.begin(), values.end())));
    };
    return {{"x", numbers(TILEMOE_FLOAT16, {kTokens, hidden_}, x_)},
            {"w1", weights({2, columns_, hidden_}, w1_)},
            {"w2", weights({2, hidden_, columns_}, w2_)},
            {"topk_ids", numbers(TILEMOE_INT32, {kTokens, 1}, Numbers(kTokens, 1))},
            {"topk_weights", numbers(TILEMOE_FLOAT32, {kTokens, 1}, Numbers(kTokens, 1))}};
  }

  const Numbers& operator[](const std::string& name) const { return gradients_.at(name); }

  Tensor grad_y() const { return numbers(TILEMOE_FLOAT16, {kTokens, hidden_}, grad_y_); }

 private:
  static Numbers sparse(int count) {
    Numbers values = draw(count, -9, 9);
    for (double& value : values) value = std::trunc(value / 9);
    return values;
  }

  void add_column(int t, int i, double relu) {
    const auto in_w1 = [&](int d) { return (columns_ + i) * hidden_ + d; };
    const auto in_w2 = [&](int d) { return (hidden_ + d) * columns_ + i; };
    double grad_z = 0;
    for (int d = 0; d < hidden_; ++d) grad_z += 2 * relu * grad_y_[t * hidden_ + d] * w2_[in_w2(d)];
    for (int d = 0; d < hidden_; ++d) {
      gradients_["grad_x"][t * hidden_ + d] += grad_z * w1_[in_w1(d)];
      gradients_["grad_w1"][in_w1(d)] += grad_z * x_[t * hidden_ + d];
      gradients_["grad_w2"][in_w2(d)] += grad_y_[t * hidden_ + d] * relu * relu;
    }
  }

  const int hidden_;
  const int columns_;
  const Numbers w1_;
  const Numbers w2_;
  const Numbers x_;
  const Numbers grad_y_;
  std::map<std::string, Numbers> gradients_;
};

TEST(Experts, GradientsAreExactWithASavedZAndFromEightBits) {
  for (const auto& [hidden, columns] : {std::pair{67, 9}, {72, 40}}) {
    const ExactGradients exact(hidden, columns);
    ASSERT_THAT(exact["grad_x"], testing::Contains(testing::Gt(0)));
    Call::Tensors trained = exact.tensors(TILEMOE_FLOAT16);
    const Call forward("fused_experts_forward", trained, {{"activation", "relu2"}});
    trained.insert({{"z", forward.run()["z"]}, {"grad_y", exact.grad_y()}});
    const Call backward("fused_experts_backward", trained,
                        {{"activation", "relu2"}, {"wants_w1", 1}, {"wants_w2", 1}});
    backward.run();
    for (const char* name : {"grad_x", "grad_w1", "grad_w2"})
      EXPECT_EQ(backward[name].numbers(), exact[name]) << name << ", hidden " << hidden;

    Call::Tensors frozen = exact.tensors(TILEMOE_INT8);
    const Tensor ones = numbers(TILEMOE_FLOAT32, {2, 1, 1}, {1, 1});
    frozen.insert({{"w1_scale", ones}, {"w2_scale", ones}, {"grad_y", exact.grad_y()}});
    const Call through("fused_experts_backward", frozen, {{"activation", "relu2"}});
    EXPECT_EQ(through.run()["grad_x"].numbers(), exact["grad_x"]) << hidden;
  }
}

// Both matrices end in a half-empty record.
TEST(Experts, PackedWeightsGiveWhatPlainOnesDo) {
  constexpr int kTokens = 35;
  constexpr int kHidden = 96;
  constexpr int kColumns = 32;
  const Call::Tensors rows{
      {"x", numbers(TILEMOE_FLOAT16, {1, kTokens, kHidden}, draw(kTokens * kHidden, -1, 1))},
      {"count", numbers(TILEMOE_INT32, {2}, {1, kTokens - 1})}};
  Call::Tensors plain = rows;
  Call::Tensors packed = rows;
  for (const auto& [name, shape] : {std::pair{"w1", Shape{2, 2 * kColumns, kHidden}},
                                    std::pair{"w2", Shape{2, kHidden, kColumns}}}) {
    const Numbers weights = draw(shape[0] * shape[1] * shape[2], -1, 1);
    Bytes codes(weights.size() / 2);
    for (size_t i = 0; i < codes.size(); ++i)
      codes[i] = static_cast<uint8_t>(weights[2 * i] + 8 + 16 * (weights[2 * i + 1] + 8));
    const Call pack("pack_weights",
                    {{"codes", Tensor(TILEMOE_UINT8, {2, shape[1], shape[2] / 2}, codes)}},
                    {{"weight_format", "int4"}});
    plain.emplace(name, numbers(TILEMOE_FLOAT16, shape, weights));
    packed.emplace(name, pack.run()["packed"]);
  }
  const Numbers y = Call("fused_experts_by_expert", plain, {{"activation", "relu2"}}, gemm::kNarrow)
                        .run()["y"]
                        .numbers();
  ASSERT_THAT(y, testing::Contains(testing::Gt(0)));
  for (const int32_t key : {gemm::kPackedNarrow, gemm::kPackedWide}) {
    const Call call("fused_experts_by_expert", packed,
                    {{"activation", "relu2"}, {"weight_format", "int4"}}, key);
    EXPECT_EQ(call.run()["y"].numbers(), y) << "key " << key;
  }
}

// Each byte meets a one in a row of its own, and zeros elsewhere.
TEST(Experts, EveryByteOfBothFp8FlavoursReachesTheMatrixUnits) {
  for (const bool fnuz : {false, true}) {
    const int32_t dtype = fnuz ? TILEMOE_FLOAT8_E4M3FNUZ : TILEMOE_FLOAT8_E4M3FN;
    constexpr int kDepth = 16;
    Bytes weights(256 * kDepth);
    for (int byte = 0; byte < 256; ++byte) weights[byte * kDepth + byte % 13] = byte;
    const Call call("moe_stage1_g1u1",
                    {{"input", Tensor(dtype, {1, kDepth}, Bytes(kDepth, fnuz ? 0x40 : 0x38))},
                     {"w1", Tensor(dtype, {1, 256, kDepth}, weights)},
                     {"sorted_token_ids", numbers(TILEMOE_INT32, {1}, {0})},
                     {"sorted_expert_ids", numbers(TILEMOE_INT32, {1}, {0})},
                     {"num_valid_ids", numbers(TILEMOE_INT32, {1}, {1})},
                     {"a1_scale", numbers(TILEMOE_FLOAT32, {1, 1}, {1})},
                     {"w1_scale", numbers(TILEMOE_FLOAT32, {1, 256, 1}, Numbers(256, 1))}},
                    {{"topk", 1}, {"ksplit", 1}});
    const Numbers got = call.run()["y"].numbers();
    for (int byte = 0; byte < 256; ++byte) {
      const int exponent = byte >> 3 & 15;
      const double steps = (byte >> 7 != 0 ? -1 : 1) * ((byte & 7) + (exponent > 0 ? 8 : 0));
      const double value = std::ldexp(steps, std::max(exponent, 1) - (fnuz ? 11 : 10));
      const bool is_nan = fnuz ? byte == 128 : byte % 128 == 127;
      EXPECT_THAT(got[byte], testing::NanSensitiveDoubleEq(is_nan ? NAN : value)) << byte;
    }
  }
}

// The k-blocks add 2²⁴, 0, 1 and 1. Float32 keeps the ones only if they meet in a split of their
// own.
TEST(Experts, SplitsOfKAreSummedApartAndAddedInOrder) {
  constexpr int kKBlocks = 4;
  constexpr int kDepth = kKBlocks * gemm::kKBlockBytes;
  constexpr int kRows = 256;
  constexpr double kLarge = 1 << 24;
  const Call::Tensors tensors{
      {"input", Tensor(TILEMOE_INT8, {1, kDepth}, Bytes(kDepth, 1))},
      {"w1", Tensor(TILEMOE_INT8, {1, kRows, kDepth}, Bytes(kRows * kDepth, 1))},
      {"sorted_token_ids", numbers(TILEMOE_INT32, {1}, {0})},
      {"sorted_expert_ids", numbers(TILEMOE_INT32, {1}, {0})},
      {"num_valid_ids", numbers(TILEMOE_INT32, {1}, {1})},
      {"a1_scale", numbers(TILEMOE_FLOAT32, {kKBlocks, 1}, {kLarge, 0, 1, 1})},
      {"w1_scale", numbers(TILEMOE_FLOAT32, {1, 2, kKBlocks}, Numbers(2 * kKBlocks, 1.0 / 128))}};
  for (const auto& [ksplit, sum] : {std::pair{1, kLarge + 2}, {2, kLarge}}) {
    for (const int32_t key : {gemm::kNarrow, gemm::kMedium}) {
      const Call call("moe_stage1_g1u1", tensors,
                      {{"topk", 1}, {"quant_type", "per_128x128"}, {"ksplit", ksplit}}, key);
      EXPECT_EQ(call.run()["y"].numbers(), Numbers(kRows, sum)) << ksplit << " under key " << key;
    }
  }
}

TEST(Experts, QuantisedRoutesHaveTheSameBitsUnderBothKeys) {
  for (const int hidden : {131, 144}) {
    const auto bytes = [](const Shape& shape) {
      const Numbers values = draw(shape[0] * shape[1] * shape[2], 0, 255);
      return Tensor(TILEMOE_INT8, shape, Bytes(values.begin(), values.end()));
    };
    const auto scales = [](const Shape& shape) {
      return numbers(TILEMOE_FLOAT32, shape, draw(shape[0] * shape[1] * shape[2], 1, 3));
    };
    const Call::Tensors tensors{
        {"x", numbers(TILEMOE_BFLOAT16, {5, hidden}, draw(5 * hidden, -8, 8))},
        {"w1", bytes({2, hidden, hidden})},
        {"w2", bytes({2, hidden, hidden})},
        {"topk_ids", numbers(TILEMOE_INT32, {5, 2}, {0, 1, 1, 1, -1, 0, 2, 1, 1, 0})},
        {"topk_weights", numbers(TILEMOE_FLOAT32, {5, 2}, draw(10, 1, 2))},
        {"w1_scale", scales({2, 2, 2})},
        {"w2_scale", scales({2, hidden, 1})}};
    const auto run = [&](int32_t key) {
      return Call("fused_experts", tensors, {}, key).run()["y"].numbers();
    };
    const Numbers y = run(gemm::kNarrow);
    EXPECT_THAT(y, testing::Each(testing::Ne(0)));
    EXPECT_EQ(run(gemm::kMedium), y);
  }
}

}  // namespace
}  // namespace tilemoe::test
