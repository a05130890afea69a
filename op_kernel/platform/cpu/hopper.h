// A model of hopper.h on the CPU twin, after the PTX manual. TMA loads land at once, and a wgmma
// reads its operands only when it is waited for, so a stage that is released too soon shows.
#pragma once

#include <cassert>
#include <cstring>

#include "op_kernel/platform/descriptors.h"
#include "op_kernel/platform/matrix.h"

namespace tilemoe {

// As on the chip, dynamic shared memory need not start at a multiple of 1,024.
inline uint32_t shared_address(const void* pointer) {
  constexpr uint32_t kStart = 48;
  return kStart + (static_cast<const char*>(pointer) - static_cast<char*>(block::shared_base()));
}

namespace hopper {

template <int kCount, int kAtLaunch>
void keep_registers() {}

inline void fence_async_proxy() {}
inline void publish_barriers() {}

// The 128-byte swizzle of an address: bits 4 to 6 are flipped by bits 7 to 9.
inline std::byte* swizzled_byte(uint32_t address) {
  auto* base = static_cast<std::byte*>(block::shared_base());
  return base + ((address ^ (address >> 3 & 0x70)) - shared_address(base));
}

class Barrier {
 public:
  explicit Barrier(uint64_t* word) : state_(reinterpret_cast<State*>(word)) {}

  void init(int arrivals) const { *state_ = {arrivals, arrivals, 0, 0}; }
  void arrive() const { count(1, 0); }
  void arrive_expecting(int bytes) const { count(1, bytes); }
  void receive(int bytes) const { count(0, -bytes); }

  void arrive_after_copies() const {
    commit_copies();
    await_copies(0);
    arrive();
  }

  void wait(uint32_t parity) const {
    while (state_->parity == parity) relax();
  }

 private:
  struct State {
    int arrivals : 12;
    int pending : 12;
    uint32_t parity : 1;  // Of the phase under way.
    int bytes;
  };

  void count(int arrivals, int bytes) const {
    state_->pending -= arrivals;
    state_->bytes += bytes;
    assert(state_->pending >= 0);
    if (state_->pending != 0 || state_->bytes != 0) return;
    state_->pending = state_->arrivals;
    state_->parity ^= 1;
    twin::progress();
  }

  State* state_;
};

inline void write_tensor_map(std::byte* to, std::byte* scratch, uint32_t /*blank*/,
                             const Rows& rows) {
  assert((reinterpret_cast<uintptr_t>(rows.data) | rows.pitch) % 16 == 0 && rows.box_rows <= 256);
  assert((reinterpret_cast<uintptr_t>(to) | shared_address(scratch)) % 128 == 0);
  std::memset(scratch, 0xff, 128);
  std::memcpy(to, &rows, sizeof(rows));
  wave::sync();
}

inline bool elected() { return wave::lane() == 0; }

inline void tma_load(std::byte* to, const std::byte* map, int byte, int row, Barrier barrier,
                     bool /*evict_first*/) {
  Rows rows;
  std::memcpy(&rows, map, sizeof(rows));
  for (uint32_t at = 0; at < rows.box_rows * kRowBytes; at += sizeof(Word)) {
    const uint32_t from_row = row + at / kRowBytes;
    const uint32_t from_byte = byte + at % kRowBytes;
    Word word{};
    if (from_row < rows.count && from_byte < rows.bytes)
      std::memcpy(&word, rows.data + from_row * rows.pitch + from_byte, sizeof(word));
    std::memcpy(swizzled_byte(shared_address(to) + at), &word, sizeof(word));
  }
  barrier.receive(static_cast<int>(rows.box_rows) * kRowBytes);
}

template <class T>
class Wgmma {
 public:
  template <int kParts, int kCount>
  void start(float (&acc)[kParts][kCount], Swizzled a, Swizzled b, bool add) {
    assert(started_ < 2);
    groups_[started_++] = {&acc[0][0], kParts * kCount, a, b, add};
  }

  template <int kPending, class Accumulators>
  void wait(Accumulators& /*acc*/) {
    for (; started_ > kPending; --started_) {
      twin::together(&groups_[0], &multiply);
      groups_[0] = groups_[1];
    }
  }

 private:
  static constexpr int kPerMma = kMmaKBytes / sizeof(T);
  static constexpr int kK = kRowBytes / sizeof(T);

  struct Group {
    float* acc;
    int count;
    Swizzled a;
    Swizzled b;
    bool add;
  };

  // Rows `first` on, as their descriptors lead to them.
  template <int kRows>
  static void read(Swizzled rows, int first, float (&values)[kK][kRows]) {
    for (int k = 0; k < kK; ++k) {
      const uint64_t descriptor = rows.describe(k / kPerMma);
      const uint32_t start = (descriptor & 0x3fff) << 4;
      const uint32_t between_eights = (descriptor >> 32 & 0x3fff) << 4;
      for (int row = first; row < first + kRows; ++row) {
        const uint32_t at =
            start + row / 8 * between_eights + row % 8 * kRowBytes + k % kPerMma * sizeof(T);
        values[k][row - first] = to_float(*reinterpret_cast<const T*>(swizzled_byte(at)));
      }
    }
  }

  static void multiply(void* const* lanes) {
    const auto of = [&](int lane) -> const Group& { return *static_cast<Group*>(lanes[lane]); };
    float a[kK][matrix::kRows];
    read(of(0).a, wave::index() % 4 * matrix::kRows, a);
    for (int first = 0; first < of(0).count; first += matrix::kAccumulators) {
      float b[kK][matrix::kRows];
      read(of(0).b, 2 * first, b);
      float tile[matrix::kRows][matrix::kRows];
      matrix::multiply_tile(tile, a, b);
      for (int i = 0; i < wave::kSize * matrix::kAccumulators; ++i) {
        const matrix::Cell cell =
            matrix::accumulator_at(i / matrix::kAccumulators, i % matrix::kAccumulators);
        float& sum = of(i / matrix::kAccumulators).acc[first + i % matrix::kAccumulators];
        sum = (of(0).add ? sum : 0) + tile[cell.row][cell.column];
      }
    }
  }

  Group groups_[2]{};
  int started_ = 0;
};

}  // namespace hopper
}  // namespace tilemoe
