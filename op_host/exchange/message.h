// What ranks tell each other on the host, while they make a group or mend one. All is plain bytes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>

#include "op_host/exchange/group.h"
#include "tiling/error.h"

namespace tilemoe {

template <size_t kSize>
struct Text {
  std::array<char, kSize> chars{};

  void assign(std::string_view text) { chars[text.copy(chars.data(), kSize - 1)] = '\0'; }
  std::string_view view() const { return chars.data(); }
};

// How a step went on one rank.
struct Outcome {
  Status status = Status::kSuccess;
  Text<640> error;

  static Outcome of(const std::function<void()>& step);

  // Throws the failure, if it is one.
  void check(int32_t rank) const;
};

// Unlike a pid, this tells apart processes in different containers.
uint64_t process_token();

// Where a peer finds some of a rank's memory. Peers in the same process share it, and map nothing.
struct Address {
  uint64_t process = 0;
  uint64_t pointer = 0;
  int32_t device = 0;
  WindowHandle handle{};
  WindowHandle lease{};  // Where peers find a window's Lease.

  static Address offer(const Memory& memory, const WindowHandle& handle, int32_t device = 0);
  static Address offer(const Group& group);

  bool in_this_process() const;
  Lease::Mapping open_for(const Group& reader) const;  // A window.
  Memory open_file(size_t bytes) const;                // A SharedFile.
};

}  // namespace tilemoe
