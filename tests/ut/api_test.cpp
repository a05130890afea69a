// The two-phase C API, with dispatch_layout standing for any op.
#include <set>
#include <vector>

#include "op_host/device.h"
#include "op_host/registry.h"
#include "tests/ut/support/call.h"
#include "tiling/exchange/internode/crossing.h"

namespace tilemoe::test {
namespace {

using testing::Each;
using testing::ElementsAre;

const Call::Attrs kAttrs{{"num_experts", 4}, {"rank_size", 2}};

Tensor some_ids() { return numbers(TILEMOE_INT32, {2, 2}, {0, 1, 1, 3}); }

TEST(Api, TypedEntryPointsPlanAndLaunch) {
  const Tensor ids = some_ids();
  const Tensor per_rank(TILEMOE_INT32, {2});
  const Tensor per_expert(TILEMOE_INT32, {4});
  const Tensor in_rank(TILEMOE_BOOL, {2, 2});
  const Tensor slots(TILEMOE_INT32, {2, 2, 2});
  uint64_t bytes = 0;
  tilemoeExecutor* executor = nullptr;
  check(tilemoeDispatchLayoutGetWorkspaceSize(&ids.desc(), 4, 2, &per_rank.desc(),
                                              &per_expert.desc(), &in_rank.desc(), &slots.desc(),
                                              &bytes, &executor));
  EXPECT_THAT([&] { check(tilemoeCombine(nullptr, 0, executor, nullptr)); },
              IsRefused("combine: the executor was planned for dispatch_layout"));
  check(tilemoeDispatchLayout(nullptr, bytes, executor, nullptr));
  check(tilemoeStreamSynchronize(device(), nullptr));
  EXPECT_THAT(per_expert.numbers(), ElementsAre(1, 2, 0, 1));

  check(tilemoeExecutorSetTilingKey(executor, 11, &bytes));
  EXPECT_THAT([&] { check(tilemoeDispatchLayout(nullptr, 0, executor, nullptr)); },
              IsRefused(concat("but must be ", bytes, " bytes")));
  tilemoeExecutorDestroy(executor);
}

TEST(Api, ArgumentsCanBeNamedAndLeftOut) {
  const Tensor x = numbers(TILEMOE_BFLOAT16, {1, 2}, {3, -3});
  const Tensor scale = numbers(TILEMOE_FLOAT32, {2}, {1, 4});
  const Tensor y(TILEMOE_BFLOAT16, {1, 2});
  const auto run = [&](const tilemoeArgument& last) {
    const std::vector<tilemoeArgument> arguments{
        {"y", &y.desc()}, {"x", &x.desc()}, {"scale", &scale.desc()}, last};
    uint64_t bytes = 0;
    tilemoeExecutor* executor = nullptr;
    check(tilemoeGetWorkspaceSizeNamed("rms_norm", arguments.data(), 4, &bytes, &executor));
    check(tilemoeRmsNorm(nullptr, bytes, executor, nullptr));
    check(tilemoeStreamSynchronize(device(), nullptr));
    tilemoeExecutorDestroy(executor);
  };
  run({.name = "epsilon", .number = 27});
  EXPECT_THAT(y.numbers(), ElementsAre(0.5, -2));
  EXPECT_THAT([&] { run({.name = "eps"}); }, IsRefused("rms_norm: it has no argument 'eps'"));
  EXPECT_THAT([&] { run({"x", &x.desc()}); }, IsRefused("x is given twice"));
  EXPECT_THAT([&] { run({"factor", &x.desc()}); }, IsRefused("factor must be given as a number"));
}

TEST(Api, AnExecutorTakesNewDataButNotNewMetadata) {
  const Call call("dispatch_layout", {{"topk_ids", some_ids()}}, kAttrs);
  const Tensor other = numbers(TILEMOE_INT32, {2, 2}, {2, 2, 2, 2});
  check(tilemoeExecutorSetTensor(call.executor(), "topk_ids", &other.desc()));
  const auto set = [&](const char* name, const Tensor& tensor) {
    check(tilemoeExecutorSetTensor(call.executor(), name, &tensor.desc()));
  };
  EXPECT_THAT([&] { set("topk_ids", Tensor(TILEMOE_INT32, {3, 2})); }, IsRefused("is int32[3, 2]"));
  EXPECT_THAT([&] { set("topk_ids", Tensor(TILEMOE_INT32, {2, 2}, Placement{.padding = 1})); },
              IsRefused("with strides [3, 1]"));
  EXPECT_THAT([&] { set("ids", other); }, IsRefused("without a tensor 'ids'"));
  EXPECT_THAT(call.run()["tokens_per_expert"].numbers(), ElementsAre(0, 0, 4, 0));
}

TEST(Api, BadArgumentsAreNamedBeforeAnythingIsWritten) {
  const Tensor untouched(TILEMOE_INT32, {2});
  const auto plan = [&](Call::Tensors tensors, Call::Attrs attrs = {},
                        int32_t key = TILEMOE_ANY_KEY) {
    tensors.merge(Call::Tensors{{"topk_ids", some_ids()}, {"tokens_per_rank", untouched}});
    attrs.merge(Call::Attrs(kAttrs));
    return [=] { Call("dispatch_layout", tensors, attrs, key).run(); };
  };
  const auto altered = [](auto change) {
    Tensor ids = some_ids();
    change(ids.desc());
    return Call::Tensors{{"topk_ids", ids}};
  };
  EXPECT_THAT(plan({}, {{"num_experts", 0}}),
              IsRefused("dispatch_layout: num_experts is 0, outside 1 to 8192"));
  EXPECT_THAT(plan({}, {{"rank_size", 0}}), IsRefused("rank_size is 0"));
  EXPECT_THAT(plan({}, {}, 99),
              IsRefused("tiling key 99 does not fit these arguments; those that do: 10 11"));
  EXPECT_THAT(plan({{"topk_ids", Tensor(TILEMOE_FLOAT32, {2, 2})}}),
              IsRefused("topk_ids is float32, but must be one of int32, int64"));
  EXPECT_THAT(plan({{"topk_ids", Tensor(TILEMOE_INT32, {4})}}),
              IsRefused("topk_ids has 1 dimensions, but must be Id[T, K]"));
  EXPECT_THAT(plan({{"topk_ids", Tensor(TILEMOE_INT32, {1, 33})}}), IsRefused("33 columns"));
  EXPECT_THAT(
      plan({{"tokens_per_expert", Tensor(TILEMOE_INT32, {3})}}),
      IsRefused("tokens_per_expert is int32[3], but must be int32[num_experts] = int32[4]"));
  EXPECT_THAT(plan({{"is_token_in_rank", Tensor(TILEMOE_BOOL, {2, 2}, Placement{.padding = 1})}}),
              IsRefused("must be contiguous"));
  EXPECT_THAT(plan(altered([](tilemoeTensor& t) { t.data = nullptr; })),
              IsRefused("its data is null"));
  EXPECT_THAT(plan(altered([](tilemoeTensor& t) { t.data = static_cast<char*>(t.data) + 1; })),
              IsRefused("not aligned for int32"));
  EXPECT_THAT(plan(altered([](tilemoeTensor& t) { t.shape[0] = -2; })),
              IsRefused("not a possible shape"));
  EXPECT_THAT(plan(altered([](tilemoeTensor& t) { t.strides[0] = -2; })),
              IsRefused("negative strides"));
  EXPECT_THAT(plan(altered([](tilemoeTensor& t) { t.ndim = 99; })), IsRefused("99 dimensions"));
  EXPECT_THAT(untouched.read(), Each(Tensor::kPoison));

  EXPECT_THAT([] { Call("dispatch_layout", {}, kAttrs); }, IsRefused("topk_ids is required"));
  EXPECT_THAT([] { check(tilemoeLaunch(nullptr, nullptr, 0, nullptr, nullptr)); },
              IsRefused("executor is null"));
  EXPECT_THAT([] { check(tilemoeInferOutputs("nonesuch", nullptr, nullptr, nullptr)); },
              IsRefused("there is no op 'nonesuch'"));
}

TEST(Api, ATransposedInputIsReadByItsStrides) {
  Tensor ids = numbers(TILEMOE_INT64, {2, 2}, {0, 2, 1, 3});
  std::swap(ids.desc().strides[0], ids.desc().strides[1]);
  EXPECT_THAT(
      Call("dispatch_layout", {{"topk_ids", ids}}, kAttrs).run()["is_token_in_rank"].numbers(),
      ElementsAre(1, 0, 0, 1));
}

// A GPU's library loads, and lists its kernels, without a GPU.
// Hopper's are in NVIDIA's, and in the twin at a wave of 32.
TEST(KernelTable, EveryPlatformHasExactlyTheDeclaredKeys) {
  for (const int32_t platform : {TILEMOE_CPU, TILEMOE_CUDA, TILEMOE_ROCM}) {
    std::set<std::pair<std::string_view, int32_t>> declared;
    std::set<std::pair<std::string_view, int32_t>> built;
    try {
      const bool hopper = platform == TILEMOE_CPU ? backend_of(platform).open(0).platform.wave == 32
                                                  : platform == TILEMOE_CUDA;
      for (const Op& op : all_ops()) {
        for (const KeyDef& key : op.keys) {
          if (hopper || !key.name.starts_with("hopper_")) declared.emplace(key.kernels, key.key);
        }
      }
      for (int32_t key = internode::kAnyDType; key <= internode::kFloat32; ++key)
        declared.emplace(internode::kKernels, key);
      for (const Kernel& kernel : backend_of(platform).kernels())
        built.emplace(kernel.op, kernel.key);
      EXPECT_EQ(built, declared) << "platform " << platform;
    } catch (const Error& error) {
      EXPECT_NE(platform, device().platform);
      EXPECT_THAT(error.what(), testing::HasSubstr("was not built"));
    }
  }
}

}  // namespace
}  // namespace tilemoe::test
