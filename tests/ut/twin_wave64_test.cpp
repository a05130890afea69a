// How the GEMM meets AMD's memories: the banks of LDS, and the L2 of each XCD.
#include <gmock/gmock.h>

#include <algorithm>
#include <map>
#include <set>
#include <vector>

#include "op_kernel/gemm/scheduler.h"
#include "op_kernel/gemm/stage.h"

namespace tilemoe::gemm {
namespace {

static_assert(wave::kSize == 64);

// LDS serves an access of 16 bytes a lane in phases, and each bank once in a phase. A phase is
// given by the first lanes of its runs of four, in the lower half of the wave.
struct Access {
  int banks;
  std::vector<std::vector<int>> phases;
};

const Access kReadOnGfx942{32, {{0, 20}, {4, 16}, {8, 28}, {12, 24}}};
const Access kReadOnGfx950{64, {{0, 12, 20, 24}, {4, 8, 16, 28}}};
const Access kWrite{32, {{0, 4}, {8, 12}, {16, 20}, {24, 28}}};

// The most lanes that meet at a bank, if lane l takes word `word_of(l)` of LDS.
template <class WordOf>
int ways(const Access& access, WordOf word_of) {
  int most = 0;
  for (const int half : {0, 32}) {
    for (const std::vector<int>& phase : access.phases) {
      std::map<int, int> lanes;
      for (const int first : phase) {
        for (int lane = half + first; lane < half + first + 4; ++lane)
          most = std::max(most, ++lanes[word_of(lane) * 4 % access.banks]);
      }
    }
  }
  return most;
}

TEST(Banks, StagesAreWrittenAndReadWithoutConflict) {
  EXPECT_EQ(ways(kWrite, [](int lane) { return swizzled(lane / 8, lane % 8); }), 1);
  for (const Access& read : {kReadOnGfx942, kReadOnGfx950}) {
    for (const int first_word : {0, matrix::kWords}) {
      const auto fragment = [&](auto layout) {
        return ways(read, [&](int lane) {
          const matrix::Quad quad = matrix::quad_at(matrix::Side::kA, lane, 0);
          return layout(quad.row, first_word + quad.word);
        });
      };
      EXPECT_EQ(fragment(swizzled), 1);
      EXPECT_EQ(fragment([](int row, int word) { return row * kKBlockWords + word; }), 4);
    }
  }
}

TEST(Banks, AccumulatorsAreWrittenWithoutConflict) {
  const auto ways_at = [](int pitch) {
    return ways(kWrite, [&](int lane) {
      const matrix::Cell cell = matrix::accumulator_at(lane, 0);
      return (cell.row * pitch + cell.column) / 4;
    });
  };
  for (const Config& config : kConfigs) {
    EXPECT_EQ(ways_at(config.acc_pitch(64)), 1) << config.key;
    EXPECT_EQ(ways_at(config.acc_pitch(32)), 2) << config.key;
  }
}

TEST(Xcds, EveryWorkTileIsTakenOnce) {
  for (const unsigned xcds : {1, 2, 6, 8}) {
    for (unsigned count = 1; count < 600; ++count) {
      std::set<unsigned> taken;
      for (unsigned i = 0; i < count; ++i) taken.insert(gathered_by_xcd(i, count, xcds));
      ASSERT_EQ(taken.size(), count);
      ASSERT_EQ(*taken.rbegin(), count - 1);
    }
  }
}

TEST(Xcds, TheBlocksOfOneTakeNeighbours) {
  for (unsigned i = 0; i < 32; ++i) EXPECT_EQ(gathered_by_xcd(256 + 8 * i + 3, 1000, 8), 352 + i);
  for (unsigned i = 0; i < 5; ++i) EXPECT_EQ(gathered_by_xcd(8 * i + 3, 43, 8), 15 + i);
}

}  // namespace
}  // namespace tilemoe::gemm
