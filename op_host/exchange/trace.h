// TILEMOE_TRACE=FILE: what each block of each rank did, in the Trace Event format that Perfetto
// opens.
#pragma once

#include <memory>
#include <string>

#include "op_host/device.h"
#include "tiling/exchange/trace.h"
#include "tiling/exchange/window.h"

namespace tilemoe {

// One rank's marks. Those that `save` has not added to the file are added when this is destroyed,
// or else when the process exits. Ranks in different processes can share a file.
class Trace {
 public:
  // Null unless the environment asks for a trace.
  static std::unique_ptr<Trace> start(const Device& device, const GroupShape& shape);

  Trace(std::string path, const Device& device, const GroupShape& shape);
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  ~Trace();

  const TraceRing& ring() const { return ring_; }

  // Adds the calls that have begun since the last time. Throws if the file cannot take them.
  void save();

 private:
  size_t marks() const;
  void save_quietly() noexcept;
  static void save_all();

  std::string path_;
  const Device& device_;
  int32_t rank_;
  TraceRing ring_;
  Memory memory_;
  uint64_t saved_ns_ = 0;  // The latest start of a call that is in the file.
};

}  // namespace tilemoe
