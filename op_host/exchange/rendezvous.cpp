// In each round a rank leaves its answer in its seat. Once it sees all the others' answers, or runs
// out of patience, it writes down who is missing and tries to make that the round's verdict, by one
// compare-and-swap. All obey the one that succeeds. Nobody holds a lock, so a rank may be stopped
// or killed at any instruction.
//
// A seat has room for two rounds. It is overwritten two rounds later, by when there is a newer
// verdict; so what a rank has read is good if the verdict still stands afterwards. If it does not,
// a round has ended without that rank, which is out.
#include "op_host/exchange/rendezvous.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <thread>
#include <utility>

#include "op_host/exchange/host_call.h"
#include "tiling/error.h"

namespace tilemoe {
namespace {

constexpr auto kPause = std::chrono::microseconds(200);

// A verdict is its round, and the rank whose proposal won.
constexpr uint64_t verdict_of(uint64_t round, int32_t rank) { return round * kMaxRanks + rank; }
constexpr uint64_t round_of(uint64_t verdict) { return verdict / kMaxRanks; }
constexpr int32_t winner_of(uint64_t verdict) { return static_cast<int32_t>(verdict % kMaxRanks); }

// Unlike a signal, this also finds a process that its parent has yet to reap.
bool has_ended(pid_t process) {
  char first = 0;
  return readlink(concat("/proc/", process, "/exe").c_str(), &first, 1) < 0 && errno == ENOENT;
}

}  // namespace

struct alignas(64) Rendezvous::Board {
  uint64_t verdict;
};

struct alignas(64) Rendezvous::Seat {
  uint64_t answered;  // The latest round.
  pid_t process;      // 0 for a rank that cannot reach the board.
  std::array<RankSet, 2> proposals;
  std::array<std::array<std::byte, kMaxAnswerBytes>, 2> answers;
};

size_t Rendezvous::board_bytes(int32_t rank_size) {
  return sizeof(Board) + rank_size * sizeof(Seat);
}

Rendezvous::Rendezvous(Memory board, int32_t rank, int32_t rank_size)
    : board_(std::move(board)), rank_(rank), rank_size_(rank_size) {
  seat(rank).process = getpid();
}

Rendezvous::Board& Rendezvous::board() const { return *reinterpret_cast<Board*>(board_.get()); }

Rendezvous::Seat& Rendezvous::seat(int32_t rank) const {
  return reinterpret_cast<Seat*>(&board() + 1)[rank];
}

void Rendezvous::gather(std::span<const std::byte> mine, std::byte* all, double wait_s) {
  if (!absent_.contains(rank_)) {
    ++round_;
    std::ranges::copy(mine, seat(rank_).answers[round_ % 2].begin());
    std::atomic_ref(seat(rank_).answered).store(round_);

    const uint64_t verdict = await_verdict(wait_s);
    absent_ = seat(winner_of(verdict)).proposals[round_ % 2];
    for (int32_t peer = 0; peer < rank_size_; ++peer) {
      if (absent_.contains(peer)) continue;
      std::copy_n(seat(peer).answers[round_ % 2].begin(), mine.size(), all + peer * mine.size());
    }
    // Unlike a load, this cannot be overtaken by the reads above.
    if (round_of(std::atomic_ref(board().verdict).fetch_add(0)) != round_) absent_.add(rank_);
  }
  if (absent_.contains(rank_))
    fail(Status::kTimeout, "group: rank ", rank_, " came too late; the others went on without it");
}

uint64_t Rendezvous::await_verdict(double wait_s) const {
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::duration<double>(wait_s);
  const std::atomic_ref standing(board().verdict);
  for (;; std::this_thread::sleep_for(kPause)) {
    uint64_t verdict = standing.load();
    if (round_of(verdict) >= round_) return verdict;

    HostCall::poll_interrupt();
    HostCall::throw_if_aborted();

    // The clock comes first, so that a rank that was stopped looks again before it judges.
    const bool late = Clock::now() > deadline;
    RankSet missing = absent_;
    bool may_come = false;
    for (int32_t peer = 0; peer < rank_size_; ++peer) {
      if (absent_.contains(peer) || std::atomic_ref(seat(peer).answered).load() >= round_) continue;
      missing.add(peer);
      may_come = may_come || !has_ended(seat(peer).process);
    }
    if (may_come && !late) continue;
    seat(rank_).proposals[round_ % 2] = missing;
    const uint64_t ours = verdict_of(round_, rank_);
    return standing.compare_exchange_strong(verdict, ours) ? ours : verdict;
  }
}

}  // namespace tilemoe
