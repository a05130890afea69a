#pragma once

#include <cstddef>

#include "op_host/device.h"

namespace tilemoe {

// A stream for the library's own copies, so that they wait for no rank that is already running.
class PrivateStream {
 public:
  explicit PrivateStream(const Device& device)
      : device_(device), stream_(device.backend->create_stream(device.id.index)) {}
  PrivateStream(const PrivateStream&) = delete;
  PrivateStream& operator=(const PrivateStream&) = delete;
  ~PrivateStream() { device_.backend->destroy_stream(device_.id.index, stream_); }

  void* get() const { return stream_; }
  void wait() const { device_.backend->synchronize(device_.id.index, stream_); }

  void copy(void* to, const void* from, size_t bytes) const {
    device_.backend->copy(device_.id.index, to, from, bytes, stream_);
  }

 private:
  const Device& device_;
  void* stream_;
};

}  // namespace tilemoe
