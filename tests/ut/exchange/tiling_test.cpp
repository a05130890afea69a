// Tiling is pure: these plan for chips and groups that are not there.
#include "op_host/binding.h"
#include "tests/ut/support/call.h"
#include "tiling/exchange/dispatch.h"
#include "tiling/exchange/notify_dispatch.h"

namespace tilemoe::test {
namespace {

constexpr Platform kMi300x{
    .vendor = Vendor::kRocm, .arch = 0x942, .cores = 304, .wave = 64, .shared_bytes = 64 << 10};

GroupShape group_of(int32_t rank, int32_t ranks, int32_t max_tokens, int32_t row_bytes) {
  return {.rank = rank,
          .rank_size = ranks,
          .node_size = ranks,
          .max_tokens = max_tokens,
          .max_row_bytes = row_bytes,
          .max_topk = 32,
          .max_scales = ceil_div(row_bytes, 256),
          .blocks = 32,
          .max_blocks = 304,
          .usable_blocks = 304};
}

TEST(Tiling, NotifyDispatchGivesEveryPeerToOneBlock) {
  const GroupShape group = group_of(21, 384, 1, 1);
  const Tensor send = Tensor::view(nullptr, TILEMOE_BFLOAT16, {int64_t{3} * 3 * 384});
  const Tensor counts = Tensor::view(nullptr, TILEMOE_INT32, {896});
  const std::array<const tilemoeTensor*, 3> inputs{&send.desc(), &counts.desc(), nullptr};
  const std::array<tilemoeAttr, 3> attrs{{{}, {.i = 5}, {.s = "all"}}};
  const Plan plan =
      Binding(find_op("notify_dispatch"), inputs.data(), attrs.data(), &group).plan(kMi300x);
  const auto& tiling = plan.tiling<ops::notify_dispatch::Tiling>();

  EXPECT_EQ(plan.key(), 21);
  EXPECT_EQ(tiling.link.rank, 21);
  EXPECT_EQ(tiling.link.rank_size, 384);
  EXPECT_EQ(tiling.link.local_rank, 21);
  EXPECT_EQ(tiling.link.local_rank_size, 384);
  EXPECT_EQ(tiling.send_count, 3456);
  ASSERT_LE(plan.launches[0].blocks, group.blocks);
  int32_t next = 0;
  for (int32_t block = 0; block < plan.launches[0].blocks; ++block) {
    EXPECT_EQ(tiling.peers.of(block).begin, next);
    next = tiling.peers.of(block).end;
  }
  EXPECT_EQ(next, 384);
}

TEST(Tiling, DispatchFitsAtTheDocumentedLimits) {
  const GroupShape group = group_of(0, 384, 4096, 65536);
  for (const auto& [tokens, key] : {std::pair{256, 30}, {257, 31}}) {
    const Tensor x = Tensor::view(nullptr, TILEMOE_BFLOAT16, {tokens, 32768});
    const Tensor ids = Tensor::view(nullptr, TILEMOE_INT64, {tokens, 32});
    const std::array<const tilemoeTensor*, kMaxTensors> inputs{&x.desc(), &ids.desc()};
    const std::array<tilemoeAttr, kMaxAttrs> attrs{
        {{}, {.i = 8192}, {.i = -1}, {.i = 20}, {.s = "all"}}};
    const Plan plan =
        Binding(find_op("dispatch"), inputs.data(), attrs.data(), &group).plan(kMi300x);
    EXPECT_EQ(plan.key(), key);
    EXPECT_EQ(plan.launches[0].blocks, 20);
  }
}

TEST(Tiling, PiecesCoverARowExactly) {
  for (const int wave : {32, 64}) {
    for (int bytes = 1; bytes < 70000; bytes += bytes / 7 + 1) {
      const Pieces pieces = Pieces::cut(bytes, {.wave = wave}, kCopyDepth);
      const int last = pieces.per_row - 1;
      EXPECT_EQ(pieces.offset(last) + pieces.bytes(last), bytes);
      EXPECT_GT(pieces.bytes(last), 0);
      EXPECT_LE(pieces.piece_bytes, wave * kCopyDepth * Pieces::kWordBytes);
    }
  }
}

TEST(Tiling, AWindowIsAtMost3Point3TimesTheWorstCaseRows) {
  for (const auto& [tokens, row_bytes] : {std::pair{128, 14336}, {4096, 14336}, {1024, 4096}}) {
    const GroupShape group = group_of(0, 8, tokens, row_bytes);
    EXPECT_LE(WindowLayout::of(group).bytes * 10, group.max_rows() * row_bytes * 33);
  }
}

}  // namespace
}  // namespace tilemoe::test
