// What the CPU twin checks that a GPU would hide.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <vector>

#include "op_kernel/platform/matrix.h"
#include "tests/ut/support/floats.h"

namespace tilemoe {
namespace {

using testing::HasSubstr;
using testing::NanSensitiveFloatEq;
using testing::ThrowsMessage;

template <class Kernel>
void run(int blocks, int threads, Kernel kernel, bool early = false) {
  void* argument = &kernel;
  twin::run([](void** arguments) { (*static_cast<Kernel*>(arguments[0]))(); }, &argument,
            {.blocks = blocks, .threads = threads, .shared_bytes = 64}, early);
}

TEST(Twin, EveryByteOfBothFp8Flavours) {
  for (int byte = 0; byte < 256; ++byte) {
    const int exponent = byte >> 3 & 15;
    const float steps = (byte >> 7 != 0 ? -1.0F : 1.0F) * ((byte & 7) + (exponent > 0 ? 8 : 0));
    const float value = std::ldexp(steps, std::max(exponent, 1) - 10);
    const auto bits = static_cast<uint8_t>(byte);
    EXPECT_THAT(to_float(Float8Fn{bits}), NanSensitiveFloatEq(byte % 128 == 127 ? NAN : value));
    EXPECT_THAT(to_float(Float8Fnuz{bits}), NanSensitiveFloatEq(byte == 128 ? NAN : value / 2));
  }
  EXPECT_EQ(to_float(Float8Fn{0x38}), 1);
  EXPECT_TRUE(std::signbit(to_float(Float8Fn{0x80})));
  EXPECT_EQ(pack_quad<Float8Fn>(1, 1e9, -INFINITY, NAN), 0x7ffe7e38);
  EXPECT_EQ(pack_quad<Float8Fnuz>(0.5, 1e9, -INFINITY, NAN), 0x80ff7f38);
  EXPECT_EQ(pack_quad<int8_t>(2.5, 1e9, -INFINITY, NAN), 0x00807f02);
}

template <class T>
void expect_widening() {
  for (uint32_t byte = 0; byte < 256; ++byte) {
    // Its neighbours are NaN in one flavour or the other, and must not leak in.
    const matrix::HalfPairs pairs = matrix::widen<T>(0x7f008000 | byte << 16 | 0x38);
    EXPECT_THAT(to_float(Half{static_cast<uint16_t>(pairs.low >> 16)}),
                NanSensitiveFloatEq(to_float(T{static_cast<uint8_t>(byte)})));
  }
}

TEST(Twin, ShiftsWidenEveryByteOfBothFp8Flavours) {
  expect_widening<Float8Fn>();
  expect_widening<Float8Fnuz>();
}

TEST(Twin, WorkThatAWaveDoesTogetherIsDoneOnce) {
  run(2, 64, [] {
    int value = block::thread();
    twin::together(&value, [](void* const* lanes) {
      std::swap(*static_cast<int*>(lanes[0]), *static_cast<int*>(lanes[31]));
    });
    EXPECT_EQ(value, wave::lane() % 31 == 0 ? block::thread() ^ 31 : block::thread());
  });
}

TEST(Twin, WaveCollectives) {
  run(9, 64, [] {
    const int lane = wave::lane();
    EXPECT_EQ(wave::ballot(lane % 2 == 1), 0xaaaaaaaa);
    EXPECT_EQ(wave::match(lane / 8), 0xffU << (lane / 8 * 8));
    EXPECT_EQ(wave::shuffle(int64_t{lane} << 40, 5), int64_t{5} << 40);
    EXPECT_EQ(wave::broadcast(int64_t{lane} << 40 | lane, 7), int64_t{7} << 40 | 7);
    EXPECT_EQ(wave::inclusive_sum(2), 2 * lane + 2);
    EXPECT_EQ(wave::sum(lane), 496);
    EXPECT_EQ(wave::max(uint64_t{lane % 5U} << 32 | (99 - lane)), uint64_t{4} << 32 | 95);
    EXPECT_FALSE(block::all(block::thread() != 40));
    EXPECT_TRUE(block::all(true));
  });
}

TEST(Twin, ReportsWhatSomeThreadsNeverReach) {
  EXPECT_THAT(
      [] {
        run(3, 64, [] {
          if (block::index() != 2 || block::thread() < 60) block::sync();
        });
      },
      ThrowsMessage<Error>(HasSubstr("in block 2, only 60 of 64 threads reached a barrier")));
  EXPECT_THAT(
      [] {
        run(1, 64, [] {
          if (block::thread() != 33) wave::sync();
        });
      },
      ThrowsMessage<Error>(HasSubstr("only 31 of 32 lanes of wave 1")));
  EXPECT_THAT(
      [] {
        run(1, 32, [] {
          if (wave::lane() < 3) {
            wave::sync();
          } else {
            wave::ballot(true);
          }
        });
      },
      ThrowsMessage<Error>(HasSubstr("different collectives")));
  EXPECT_THAT([] { run(1, 32, [] { wave::broadcast(1, wave::lane() / 31); }); },
              ThrowsMessage<Error>(HasSubstr("broadcast from different lanes")));
  int ran = 0;
  run(2, 32, [&] { ++ran; });
  EXPECT_EQ(ran, 64);
}

TEST(Twin, ReportsAnEarlyKernelThatDoesNotWait) {
  const auto all_but = [](int thread) {
    run(
        2, 64,
        [=] {
          if (grid::thread() != thread) grid::await_previous();
        },
        true);
  };
  EXPECT_NO_THROW(all_but(-1));
  EXPECT_THAT([&] { all_but(70); },
              ThrowsMessage<Error>(HasSubstr("in block 1, thread 6 of an early kernel never")));
}

TEST(Twin, PoisonsSharedMemoryForEveryBlock) {
  run(6, 32, [] {
    float* shared = block::shared(Region<float>{0});
    EXPECT_TRUE(std::isnan(shared[3]));
    block::sync();
    shared[3] = 1;
  });
}

TEST(Twin, ASeedShufflesTheScheduleRepeatably) {
  const auto order = [](const char* seed) {
    setenv("TILEMOE_TWIN_SEED", seed, 1);
    std::vector<int> threads;
    run(2, 32, [&] { threads.push_back(grid::thread()); });
    return threads;
  };
  const std::vector<int> first = order("1");
  EXPECT_NE(order("2"), first);
  EXPECT_EQ(order("1"), first);
  EXPECT_TRUE(std::ranges::is_sorted(order("")));
}

template <class T>
void expect_conversions(test::FloatFormat format) {
  for (uint32_t bits = 0; bits < 0x10000; ++bits) {
    const double exact = format.decode(bits);
    const float value = to_float(T{static_cast<uint16_t>(bits)});
    ASSERT_TRUE(std::isnan(exact) ? std::isnan(value) && std::isnan(to_float(from_float<T>(value)))
                                  : value == exact)
        << bits;
    if (!std::isfinite(exact)) continue;
    // The value itself, and either side of the tie with its neighbour.
    const double next = format.decode(bits + 1);
    const auto tie = static_cast<float>(
        std::isfinite(next) ? (exact + next) / 2 : exact + (exact - format.decode(bits - 1)) / 2);
    for (const float probe :
         {value, tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 4 * tie)}) {
      ASSERT_EQ(from_float<T>(probe).bits, format.encode(probe)) << probe;
    }
  }
}

TEST(Twin, ConvertsEvery16BitFloatAndRoundsToEven) {
  expect_conversions<Half>({5, 10});
  expect_conversions<BFloat16>({8, 7});
}

}  // namespace
}  // namespace tilemoe
