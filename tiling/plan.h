// What a tiling function fills in: the key, the tiling struct, the launches and the workspace.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <new>
#include <span>
#include <type_traits>

#include "tiling/arena.h"
#include "tiling/error.h"
#include "tiling/platform.h"

namespace tilemoe {

struct GroupShape;

namespace fields {
// From tiling/fields.h, which the build includes in every tiling source. Kernels include this file
// too, and nvcc cannot compile that one.
template <class T>
void write(std::ostream& out, const T& value);
}  // namespace fields

inline constexpr int32_t kAnyKey = -1;

struct Launch {
  int32_t stage = 0;  // Which of the key's kernels.
  int32_t blocks = 1;
  int32_t threads = 1;
  int64_t shared_bytes = 0;
  int32_t part = 0;  // Tells launches of one kernel apart, as Context::part.
};

// A buffer of the window that a launch writes. Only `tensor` may lie in it, and only as a
// contiguous view from its start.
struct WindowUse {
  static constexpr int32_t kNoTensor = -1;

  int32_t tensor;
  int64_t offset;
  int64_t bytes;
};

// A list that planning can fill without allocating.
template <class T, size_t kCapacity>
class SmallList {
 public:
  void push_back(const T& item) { items_.at(size_++) = item; }
  const T* begin() const { return items_.data(); }
  const T* end() const { return items_.data() + size_; }
  const T& operator[](size_t i) const { return items_[i]; }
  size_t size() const { return size_; }

 private:
  std::array<T, kCapacity> items_{};
  size_t size_ = 0;
};

class Plan {
 public:
  static constexpr size_t kMaxLaunches = 12;
  static constexpr size_t kMaxTilingBytes = 2560;
  static constexpr int64_t kWorkspaceAlignment = 256;

  // `key` is the one the caller forced, or else the first that the definition allows.
  Plan(const Platform& platform, const GroupShape* group, int32_t key, bool forced)
      : platform(platform), group(group), key_(key), forced_(forced) {}

  Platform platform;
  const GroupShape* group;  // Null unless the op has a group.

  Arena workspace{kWorkspaceAlignment};
  SmallList<Launch, kMaxLaunches> launches;
  int32_t rounds = 1;  // How often the launches are made, all of them in turn.
  SmallList<WindowUse, 8> window_uses;
  uint32_t steps = 0;  // The steps of an exchange that the launches carry out.

  int32_t key() const { return key_; }

  // Picks a key, unless the caller has.
  void prefer(int32_t key) {
    if (!forced_) key_ = key;
  }

  // Starts the tiling struct, zeroed. Every launch receives it by value.
  template <class Tiling>
  Tiling& make_tiling() {
    static_assert(std::is_trivially_copyable_v<Tiling> && sizeof(Tiling) <= kMaxTilingBytes);
    write_tiling_ = [](std::ostream& out, const Plan& plan) {
      fields::write(out, plan.tiling<Tiling>());
    };
    return *new (tiling_.data()) Tiling{};
  }

  template <class Tiling>
  const Tiling& tiling() const {
    return *std::launder(reinterpret_cast<const Tiling*>(tiling_.data()));
  }

  const void* tiling_bytes() const { return tiling_.data(); }

  // As JSON, by the names of its fields.
  void write_tiling(std::ostream& out) const { write_tiling_(out, *this); }

 private:
  void (*write_tiling_)(std::ostream&, const Plan&) = [](std::ostream& out, const Plan&) {
    out << "{}";
  };
  int32_t key_;
  bool forced_;
  alignas(16) std::array<std::byte, kMaxTilingBytes> tiling_{};
};

}  // namespace tilemoe
