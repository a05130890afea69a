// A model of bulk_store.h on the CPU twin. A store reads its source only when it is waited for, so
// a source that is reused too soon shows.
#pragma once

#include "op_kernel/platform/cpu/hopper.h"

namespace tilemoe::hopper {

inline void bulk_store(std::byte* to, const std::byte* from, int bytes) {
  assert((reinterpret_cast<uintptr_t>(to) | shared_address(from) | bytes) % sizeof(Word) == 0);
  twin::copy_late(to, from, bytes);
}

inline void commit_bulk_stores() { twin::commit_copies(); }
inline void await_bulk_stores() { twin::await_copies(0); }

}  // namespace tilemoe::hopper
