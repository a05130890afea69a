// A model of hopper.h's wgmmas on the CPU twin, after the PTX manual. A wgmma reads its operands
// only when it is waited for, so a stage or a register that is reused too soon shows.
#pragma once

#include "op_kernel/platform/cpu/hopper.h"

namespace tilemoe::hopper {

template <class T, bool kTransposedA = false, bool kTransposedB = false>
class Wgmma {
  static_assert(sizeof(T) == 2 || !(kTransposedA || kTransposedB));

 public:
  using Accumulator = matrix::AccumulatorOf<T>;

  template <int kParts, int kCount>
  void start(Accumulator (&acc)[kParts][kCount], Swizzled<kTransposedA> a, Swizzled<kTransposedB> b,
             bool add) {
    commit({&acc[0][0], kParts * kCount, a, nullptr, b, add});
  }

  template <int kParts, int kCount>
  void start_one(Accumulator (&acc)[kParts][kCount], Swizzled<kTransposedA> a,
                 Swizzled<kTransposedB> b, bool add, int mma) {
    commit({&acc[0][0], kParts * kCount, a, nullptr, b, add, mma});
  }

  template <int kPending, class Accumulators>
  void wait(Accumulators& /*acc*/) {
    complete(kPending);
  }

 protected:
  struct Group {
    Accumulator* acc;
    int count;
    Swizzled<kTransposedA> a;
    const Word* fragments;  // Of A, if it is in registers.
    Swizzled<kTransposedB> b;
    bool add;
    int only_mma = -1;
  };

  void commit(const Group& group) {
    assert(started_ < 2);
    groups_[started_++] = group;
  }

  void complete(int pending) {
    for (; started_ > pending; --started_) {
      twin::together(&groups_[0], &multiply);
      groups_[0] = groups_[1];
    }
  }

 private:
  static constexpr int kPerMma = kMmaKBytes / sizeof(T);
  static constexpr int kK = kRowBytes / sizeof(T);
  using Rows = float[kK][matrix::kRows];

  static const Group& of(void* lane) { return *static_cast<Group*>(lane); }

  // `count` rows from `first` on, as their descriptors lead to them.
  template <bool kTransposed>
  static void read(Swizzled<kTransposed> rows, int first, int count, Rows& values) {
    for (int k = 0; k < kK; ++k) {
      const uint64_t descriptor = rows.describe(k / kPerMma);
      const uint32_t start = (descriptor & 0x3fff) << 4;
      const uint32_t between_eights = (descriptor >> 32 & 0x3fff) << 4;
      const uint32_t leading = (descriptor >> 16 & 0x3fff) << 4;
      const Swizzle swizzle = descriptor >> 62 == 1 ? Swizzle::k128 : Swizzle::kNone;
      const int line_bytes = swizzle == Swizzle::k128 ? kRowBytes : sizeof(Word);
      for (int row = first; row < first + count; ++row) {
        const int line = kTransposed ? k % kPerMma : row;
        const int along = (kTransposed ? row : k % kPerMma) * static_cast<int>(sizeof(T));
        const uint32_t at = start + line / 8 * between_eights + line % 8 * line_bytes +
                            (along >> lowest_bit(uint32_t(line_bytes))) * leading +
                            (along & (line_bytes - 1));
        values[k][row - first] = to_float(*reinterpret_cast<const T*>(shared_byte(at, swizzle)));
      }
    }
  }

  // A warp's rows of A from its registers, where they lie as for mma.sync.
  static void collect(void* const* lanes, Rows& values) {
    constexpr int kPerPart = 4 / sizeof(T);
    for (int lane = 0; lane < wave::kSize; ++lane) {
      const T* own = reinterpret_cast<const T*>(of(lanes[lane]).fragments);
      for (int i = 0; i < kMmasPerRow * 4 * kPerPart; ++i) {
        const matrix::Quad quad = matrix::quad_at(matrix::Side::kA, lane, i / kPerPart % 4);
        const int k = i / (4 * kPerPart) * kPerMma + (4 * quad.word + quad.part) * kPerPart;
        values[k + i % kPerPart][quad.row] = to_float(own[i]);
      }
    }
  }

  static void multiply(void* const* lanes) {
    const Group& group = of(lanes[0]);
    Rows a;
    group.fragments != nullptr ? collect(lanes, a)
                               : read(group.a, wave::index() % 4 * matrix::kRows, matrix::kRows, a);
    for (int first = 0; first < group.count; first += matrix::kAccumulators) {
      const int each = least(group.count - first, matrix::kAccumulators);
      Rows b{};
      read(group.b, 2 * first, 2 * each, b);
      for (int k = 0; k < kK && group.only_mma >= 0; ++k) {
        if (k / kPerMma == group.only_mma) continue;
        for (int row = 0; row < matrix::kRows; ++row) a[k][row] = b[k][row] = 0;
      }
      float tile[matrix::kRows][matrix::kRows];
      matrix::multiply_tile(tile, a, b);
      for (int lane = 0; lane < wave::kSize; ++lane) {
        for (int i = 0; i < each; ++i) {
          const matrix::Cell cell = matrix::accumulator_at(lane, i);
          Accumulator& sum = of(lanes[lane]).acc[first + i];
          sum = (group.add ? sum : 0) + static_cast<Accumulator>(tile[cell.row][cell.column]);
        }
      }
    }
  }

  Group groups_[2]{};
  int started_ = 0;
};

template <class T>
class WgmmaOfAnyN : Wgmma<T> {
 public:
  template <int kCount>
  void start(float (&acc)[kCount], const Word (&a)[kMmasPerRow], Swizzled<> b, int n) {
    assert(n > 0 && n <= 2 * kCount && n % 8 == 0);
    this->commit({acc, n / 2, {}, a, b, true});
  }

  void start(float (&acc)[80], Swizzled<> a, Swizzled<> b, int n) {
    assert(n > 0 && n <= 160 && n % 8 == 0);
    this->commit({acc, n / 2, a, nullptr, b, true});
  }

  template <int kPending>
  void wait() {
    this->complete(kPending);
  }

  template <class Accumulators>
  void finish(Accumulators& /*acc*/) {
    wait<0>();
  }
};

}  // namespace tilemoe::hopper
