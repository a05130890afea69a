// How the ranks of a group learn who is still there, with no help from any one of them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "tiling/exchange/window.h"
#include "tiling/runtime/backend.h"

namespace tilemoe {

class Rendezvous {
 public:
  static constexpr size_t kMaxAnswerBytes = 1024;

  static size_t board_bytes(int32_t rank_size);

  // `board` is zeroed host memory that all the ranks share.
  Rendezvous(Memory board, int32_t rank, int32_t rank_size);

  // An all-gather that waits `wait_s` for those who answered the last one and are still running,
  // and then goes on without the rest, for good. Every rank that returns has the same answers and
  // the same absent(); one that came too late throws.
  void gather(std::span<const std::byte> mine, std::byte* all, double wait_s);

  const RankSet& absent() const { return absent_; }

 private:
  struct Board;
  struct Seat;

  Board& board() const;
  Seat& seat(int32_t rank) const;
  uint64_t await_verdict(double wait_s) const;

  Memory board_;
  int32_t rank_;
  int32_t rank_size_;
  uint64_t round_ = 0;
  RankSet absent_;
};

}  // namespace tilemoe
