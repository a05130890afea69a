// What a tiling function fills in: the key, the tiling structs, the launches and the workspace.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <memory>
#include <new>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "tiling/arena.h"
#include "tiling/error.h"
#include "tiling/platform.h"
#include "tiling/value.h"

namespace tilemoe {

class Definitions;
struct GroupShape;

namespace internode {
struct Crossing;
}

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
  int32_t part = 0;            // Tells launches of one kernel apart, as Context::part.
  int32_t cluster_blocks = 1;  // Blocks of one thread block cluster, on a chip that has those.
};

// A buffer of the window that a launch writes. Only `tensor` may lie in it, and only as a
// contiguous view from its start.
struct WindowUse {
  static constexpr int32_t kNoTensor = -1;

  int32_t tensor;
  int64_t offset;
  int64_t bytes;

  bool operator==(const WindowUse&) const = default;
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
  static constexpr size_t kMaxLaunches = 12;  // Its own. An appended op has as many again.
  static constexpr size_t kMaxTilingBytes = 2560;
  static constexpr size_t kMaxBytesOfAllTilings = 16384;
  static constexpr int64_t kWorkspaceAlignment = 256;

  // Another op's call, which runs after the first `position` of this plan's own launches.
  struct Appended {
    const char* op;
    size_t position;
    std::vector<Value> tensors;  // In the order of that op's definition.
    std::shared_ptr<const Plan> plan;
  };

  // Items [begin, end) may run beside items [end, join). An item is a launch or an appended call.
  struct Branch {
    size_t begin = 0;
    size_t end = 0;
    size_t join = 0;
  };

  // `key` is the one the caller forced, or else the first that the definition allows.
  Plan(const Platform& platform, const GroupShape* group, int32_t key, bool forced)
      : platform(platform), group(group), key_(key), forced_(forced) {}

  Platform platform;
  const GroupShape* group;                   // Null unless the call has a group.
  const Definitions* definitions = nullptr;  // For a Composer, while the op is being tiled.

  Arena workspace{kWorkspaceAlignment};
  SmallList<Launch, kMaxLaunches> launches;
  int32_t rounds = 1;  // How often the launches are made, all of them in turn.
  Branch branch;
  std::shared_ptr<const internode::Crossing> crossing;  // Set if these launches cross nodes.
  SmallList<WindowUse, 16> window_uses;
  uint32_t steps = 0;   // The steps of an exchange that the launches carry out.
  std::string warning;  // Of an argument that the call ignores, but that a release accepted.

  int32_t key() const { return key_; }

  // Picks a key, unless the caller has.
  void prefer(int32_t key) {
    if (!forced_) key_ = key;
  }

  // Starts a tiling struct, zeroed, which stays at its address. A launch receives, by value, the
  // latest struct that was started before it was added; or if there was none yet, the first.
  template <class Tiling>
  Tiling& make_tiling() {
    static_assert(std::is_trivially_copyable_v<Tiling> && sizeof(Tiling) <= kMaxTilingBytes &&
                  alignof(Tiling) <= kTilingAlignment);
    const auto write = [](std::ostream& out, const void* bytes) {
      fields::write(out, *std::launder(static_cast<const Tiling*>(bytes)));
    };
    return *new (add_tiling(sizeof(Tiling), write)) Tiling{};
  }

  // For tiling/compose.h. The call keeps its own kernels, tiling structs and rounds. This plan
  // takes on its workspace, its uses of the window, its steps and its warning.
  void append(Appended call);

  size_t item_count() const { return launches.size() + appended_.size(); }
  std::span<const Appended> appended() const { return appended_; }

  // Calls `own(i)` for launches[i] and `other(j)` for appended()[j], in the order in which they
  // run.
  template <class Own, class Other>
  void in_order(Own own, Other other) const {
    size_t launch = 0;
    for (size_t j = 0; j < appended_.size(); ++j) {
      for (; launch < appended_[j].position; ++launch) own(launch);
      other(j);
    }
    for (; launch < launches.size(); ++launch) own(launch);
  }

  // The tiling struct that launches[launch] receives.
  template <class Tiling>
  const Tiling& tiling(size_t launch = 0) const {
    return *std::launder(static_cast<const Tiling*>(tiling_bytes(launch)));
  }

  const void* tiling_bytes(size_t launch = 0) const;

  // The same as JSON, by the names of its fields.
  void write_tiling(std::ostream& out, size_t launch = 0) const;

 private:
  static constexpr int64_t kTilingAlignment = 16;

  using Writer = void (*)(std::ostream& out, const void* bytes);

  struct StoredTiling {
    int32_t first_launch;
    int32_t offset;  // In tiling_bytes_.
    Writer write;
  };

  void* add_tiling(size_t bytes, Writer write);
  const StoredTiling& tiling_of(size_t launch) const;

  int32_t key_;
  bool forced_;
  std::vector<Appended> appended_;
  SmallList<StoredTiling, kMaxLaunches> tilings_;
  Arena tiling_space_{kTilingAlignment};
  // Not zeroed, so that planning pays only for the bytes that it uses.
  alignas(kTilingAlignment) std::array<std::byte, kMaxBytesOfAllTilings> tiling_bytes_;
};

}  // namespace tilemoe
