// How the GEMM meets a GPU's memories: the banks of shared memory, and the L2 of each XCD. It is
// built for both wave sizes: 32 counts for NVIDIA, and 64 for AMD.
#include <gmock/gmock.h>

#include <algorithm>
#include <map>
#include <set>
#include <vector>

#include "op_kernel/gemm/accumulator_swizzle.h"
#include "op_kernel/gemm/epilogue.h"
#include "op_kernel/gemm/scheduler.h"
#include "op_kernel/gemm/stage.h"

namespace tilemoe::gemm {
namespace {

// Shared memory serves an access in phases, and each bank of four bytes once in a phase. A phase is
// given by the first lanes of its runs of four, among every 32 lanes.
struct Access {
  int bytes;  // A lane's.
  int banks;
  std::vector<std::vector<int>> phases;
};

const Access kWordsInOrder{16, 32, {{0, 4}, {8, 12}, {16, 20}, {24, 28}}};
const Access kPairsInOrder{8, 32, {{0, 4, 8, 12}, {16, 20, 24, 28}}};
const Access kFloatsInOrder{4, 32, {{0, 4, 8, 12, 16, 20, 24, 28}}};
const Access kReadOnGfx942{16, 32, {{0, 20}, {4, 16}, {8, 28}, {12, 24}}};
const Access kReadOnGfx950{16, 64, {{0, 12, 20, 24}, {4, 8, 16, 28}}};

const Access kRunsInOrder = matrix::kRun == 2 ? kPairsInOrder : kWordsInOrder;
const auto kReads =
    wave::kSize == 32 ? std::vector{kWordsInOrder} : std::vector{kReadOnGfx942, kReadOnGfx950};

// The most addresses that meet at a bank, if lane l's starts at float `float_of(l)`.
template <class FloatOf>
int ways(const Access& access, FloatOf float_of) {
  size_t most = 0;
  for (int half = 0; half < wave::kSize; half += 32) {
    for (const std::vector<int>& phase : access.phases) {
      std::map<int, std::set<int>> by_bank;
      for (const int first : phase) {
        for (int i = 0; i < access.bytes; ++i) {
          const int address = float_of(half + first + i % 4) + i / 4;
          by_bank[address % access.banks].insert(address);
          most = std::max(most, by_bank[address % access.banks].size());
        }
      }
    }
  }
  return static_cast<int>(most);
}

TEST(Banks, StagesAreWrittenAndReadWithoutConflict) {
  EXPECT_EQ(ways(kWordsInOrder, [](int lane) { return 4 * swizzled(lane / 8, lane % 8); }), 1);
  for (const Access& read : kReads) {
    for (int first_word = 0; first_word < kKBlockWords; first_word += matrix::kWords) {
      const auto fragment = [&](auto layout) {
        return ways(read, [&](int lane) {
          const matrix::Quad quad =
              wave::kSize == 32
                  ? matrix::quad_at(matrix::Side::kA, lane % 8 * 4, lane / 8)  // ldmatrix
                  : matrix::quad_at(matrix::Side::kA, lane, 0);
          return 4 * layout(quad.row, first_word + quad.word);
        });
      };
      EXPECT_EQ(fragment(swizzled), 1);
      EXPECT_GE(fragment([](int row, int word) { return row * kKBlockWords + word; }), 4);
    }
  }
}

template <class Columns>
class EpilogueBanks : public testing::Test {};

template <Key kKey>
using ColumnsOf = std::integral_constant<int, config_of(kKey).tile.b_rows>;
using Tiles = testing::Types<ColumnsOf<kNarrow>, ColumnsOf<kMedium>, ColumnsOf<kWide>>;
TYPED_TEST_SUITE(EpilogueBanks, Tiles);

TYPED_TEST(EpilogueBanks, AreWrittenWithoutConflict) {
  constexpr int kColumns = TypeParam::value;
  const auto place_of = AccumulatorSwizzle<kColumns>::place_of;
  for (int first = 0; first < kColumns; first += matrix::kRows) {
    for (int i = 0; i < matrix::kAccumulators; i += matrix::kRun) {
      const auto accumulator = [&](int lane) {
        const matrix::Cell cell = matrix::accumulator_at(lane, i);
        return cell.row * kColumns + place_of(cell.row, first + cell.column);
      };
      EXPECT_EQ(ways(kRunsInOrder, accumulator), 1);
    }
  }
  for (int first = 0; first < kColumns; first += wave::kSize)
    EXPECT_EQ(ways(kFloatsInOrder, [&](int lane) { return place_of(0, first + lane); }), 1);
}

TYPED_TEST(EpilogueBanks, AreReadWithoutConflict) {
  constexpr int kColumns = TypeParam::value;
  // `pitch` is 0 for the B rows' parameters, which are one row for all.
  const auto most_ways = [](auto place, int pitch) {
    int most = 0;
    for (const Access& read : kReads) {
      for (const int sides : {1, 2}) {  // Without a gate and with one.
        const int vectors = kColumns / kVector / sides;
        for (int i = 0; i < 2 * sides * matrix::kRows * vectors / wave::kSize; ++i) {
          const auto word = [&](int lane) {
            const int item = i / (2 * sides) * wave::kSize + lane;
            const int row = pitch > 0 ? item / vectors : 0;
            return row * pitch + place(row, i / 2 % sides * vectors + item % vectors, i % 2);
          };
          most = std::max(most, ways(read, word));
        }
      }
    }
    return most;
  };
  for (const int pitch : {kColumns, 0})
    EXPECT_EQ(most_ways(AccumulatorSwizzle<kColumns>(), pitch), 1);
  EXPECT_GE(most_ways(InOrder(), kColumns + (wave::kSize == 32 ? 8 : 4)), 2);
}

TEST(Banks, ASplitsTileIsWrittenWithoutConflict) {
  for (int i = 0; i < matrix::kAccumulators; i += matrix::kRun) {
    const auto accumulator = [&](int lane) {
      const matrix::Cell cell = matrix::accumulator_at(lane, i);
      return cell.row * matrix::kRows + place_in_tile(cell.row, cell.column);
    };
    EXPECT_EQ(ways(kRunsInOrder, accumulator), 1);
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
