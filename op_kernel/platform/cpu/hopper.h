// A model of hopper.h on the CPU twin, after the PTX manual. TMA loads land at once, so a stage
// that is released too soon shows. wgmma.h has the rest.
#pragma once

#include <cassert>
#include <cstring>
#include <span>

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
inline void acquire_for_wgmma() {}
inline void acquire_for_tma() {}
inline void publish_barriers() {}

// The 128-byte swizzle flips bits 4 to 6 of an address by bits 7 to 9.
inline std::byte* shared_byte(uint32_t address, Swizzle swizzle) {
  auto* base = static_cast<std::byte*>(block::shared_base());
  if (swizzle == Swizzle::k128) address ^= address >> 3 & 0x70;
  return base + (address - shared_address(base));
}

// The same place in the shared memory of that block of the cluster.
template <class T>
T* in_block(int rank, T* own) {
  const ptrdiff_t offset = reinterpret_cast<char*>(own) - static_cast<char*>(block::shared_base());
  return reinterpret_cast<T*>(static_cast<char*>(twin::cluster_shared(rank)) + offset);
}

inline void cluster_sync() { twin::sync_cluster(); }

class Barrier {
 public:
  explicit Barrier(uint64_t* word) : state_(reinterpret_cast<State*>(word)) {}

  void init(int arrivals) const { *state_ = {arrivals, arrivals, 0, 0}; }
  void arrive() const { count(1, 0); }
  void expect(int bytes) const { count(0, bytes); }
  void arrive_expecting(int bytes) const { count(1, bytes); }
  void receive(int bytes) const { count(0, -bytes); }

  Barrier of_block(int rank) const {
    return Barrier(reinterpret_cast<uint64_t*>(in_block(rank, state_)));
  }
  void arrive_in(int rank) const { of_block(rank).arrive(); }

  void send(int rank, int32_t* to, int32_t value) const {
    *in_block(rank, to) = value;
    of_block(rank).receive(sizeof(value));
  }

  void arrive_after_copies() const {
    commit_copies();
    await_copies(0);
    arrive();
  }

  void arrive_after_copies_and_stores() const { arrive_after_copies(); }

  void wait(uint32_t parity) const {
    while (state_->parity == parity) relax();
  }

  void sleep(uint32_t parity) const { wait(parity); }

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

struct MappedTensor {
  const std::byte* data;
  Dimension dimensions[4];
  int rank;
  Swizzle swizzle;
};

template <Swizzle kSwizzle, int kRank>
void write_tensor_map(std::byte* to, std::byte* scratch, uint32_t /*blank*/, const std::byte* data,
                      const Dimension (&dimensions)[kRank]) {
  assert(reinterpret_cast<uintptr_t>(data) % 16 == 0 && dimensions[0].box == kRowBytes);
  assert((reinterpret_cast<uintptr_t>(to) | shared_address(scratch)) % 128 == 0);
  MappedTensor tensor{.data = data, .rank = kRank, .swizzle = kSwizzle};
  for (int i = 0; i < kRank; ++i) {
    tensor.dimensions[i] = dimensions[i];
    assert(dimensions[i].size > 0 && dimensions[i].box <= 256);
    assert(i == 0 || (dimensions[i].stride % 16 == 0 && dimensions[i].stride >> 40 == 0));
  }
  std::memset(scratch, 0xff, 128);
  std::memcpy(to, &tensor, sizeof(tensor));
  wave::sync();
}

inline const Word* word_at(const Word* from, uint32_t index) { return from + index; }

inline void gather_word(uint32_t to, const Word* from, bool wanted) {
  auto* base = static_cast<std::byte*>(block::shared_base());
  twin::copy_late(base + (to - shared_address(base)), wanted ? from : nullptr, sizeof(Word));
}

inline unsigned fresh_thread() { return block::thread(); }
inline void keep_here(float& /*value*/) {}
inline void add_release(int32_t* at, int32_t value) {
  __atomic_fetch_add(at, value, __ATOMIC_RELEASE);
}
inline int32_t load_acquire(const int32_t* at) { return __atomic_load_n(at, __ATOMIC_ACQUIRE); }
inline int32_t draw(int32_t* counter) { return __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED); }
inline bool elected() { return wave::lane() == 0; }

// Calls `visit(in the tensor or null, in shared memory)` for each word of the box at `corner`.
template <class Visit>
void for_each_word(const std::byte* map, std::span<const int> corner, const std::byte* box,
                   Visit visit) {
  MappedTensor tensor;
  std::memcpy(&tensor, map, sizeof(tensor));
  assert(std::ssize(corner) == tensor.rank);
  uint32_t bytes = 1;
  for (int i = 0; i < tensor.rank; ++i) bytes *= tensor.dimensions[i].box;
  for (uint32_t at = 0; at < bytes; at += sizeof(Word)) {
    bool inside = true;
    uint64_t offset = 0;
    for (uint32_t i = 0, rest = at; i < corner.size(); ++i) {
      const Dimension& dimension = tensor.dimensions[i];
      const uint32_t coordinate = corner[i] + rest % dimension.box;
      inside &= coordinate < dimension.size;
      offset += coordinate * dimension.stride;
      rest /= dimension.box;
    }
    visit(inside ? tensor.data + offset : nullptr,
          shared_byte(shared_address(box) + at, tensor.swizzle));
  }
}

inline void load_box(int block, std::byte* to, const std::byte* map, std::span<const int> corner,
                     Barrier barrier) {
  int bytes = 0;
  for_each_word(map, corner, to, [&](const std::byte* global, std::byte* shared) {
    Word word{};
    if (global != nullptr) std::memcpy(&word, global, sizeof(word));
    std::memcpy(in_block(block, shared), &word, sizeof(word));
    bytes += sizeof(word);
  });
  barrier.of_block(block).receive(bytes);
}

template <int kRank>
void tma_load(std::byte* to, const std::byte* map, const int (&corner)[kRank], Barrier barrier,
              bool /*evict_first*/) {
  load_box(twin::cluster_rank(), to, map, corner, barrier);
}

template <int kRank>
void tma_multicast(std::byte* to, const std::byte* map, const int (&corner)[kRank],
                   Barrier barrier) {
  for (const int block : {0, 1}) load_box(block, to, map, corner, barrier);
}

inline void bulk_load(std::byte* to, const std::byte* from, int bytes, Barrier barrier,
                      bool /*evict_first*/) {
  assert((reinterpret_cast<uintptr_t>(from) | shared_address(to) | bytes) % sizeof(Word) == 0);
  std::memcpy(to, from, bytes);
  barrier.receive(bytes);
}

}  // namespace hopper
}  // namespace tilemoe
