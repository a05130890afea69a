// A model of bulk_store.h on the CPU twin. A store reads its box only when it is waited for, so a
// box that is reused too soon shows.
#pragma once

#include "op_kernel/platform/cpu/hopper.h"

namespace tilemoe::hopper {

template <bool kTransposed>
void store_rows(std::byte* box, const BoxRows& rows) {
  for (int i = 0; i < kBoxSide / 2; ++i) {
    const matrix::Cell cell = matrix::accumulator_at(wave::lane(), i % 8);
    const int row = wave::index() % 4 * matrix::kRows + cell.row;
    const int column = i / 8 * matrix::kRows + cell.column;
    const int at = kTransposed ? column * kBoxSide + row : row * kBoxSide + column;
    const auto bits = static_cast<uint16_t>(rows.fragments[i / 8].parts[i / 2 % 4] >> i % 2 * 16);
    std::memcpy(shared_byte(shared_address(box) + at * sizeof(bits), Swizzle::k128), &bits,
                sizeof(bits));
  }
}

inline void tma_store(const std::byte* map, const int (&corner)[3], const std::byte* box) {
  for_each_word(map, corner, box, [](const std::byte* global, const std::byte* shared) {
    if (global != nullptr) twin::copy_late(const_cast<std::byte*>(global), shared, sizeof(Word));
  });
  twin::commit_copies();
}

inline void bulk_prefetch(const std::byte* /*from*/, int /*bytes*/) {}

inline void await_tma_stores() { twin::await_copies(0); }

}  // namespace tilemoe::hopper
