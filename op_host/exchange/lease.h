// Keeps a window from being freed while another process maps it, which CUDA and HIP leave
// undefined.
//
// The owner has an empty file beside the window. A peer takes a shared flock on it before it maps
// the window, and lets go after it has unmapped, or by dying. The owner frees the window only under
// the exclusive lock. It waits a little for that, and then parks the window for a later try.
#pragma once

#include <functional>
#include <memory>

#include "tiling/runtime/backend.h"

namespace tilemoe {

class Lease {
 public:
  // Takes over the window. Peers find the lease by `handle`.
  Lease(Memory window, double wait_s, WindowHandle& handle);
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease();

  // For when a peer could not take the lease: the window then lasts as long as the process.
  void pin() { pinned_ = true; }

  // Frees the parked windows that nobody maps any more.
  static void free_parked();

  struct Mapping {
    Memory window;
    bool leased;  // False if the owner's file is out of reach, as from another container.
  };

  // Holds the lease for as long as what `map` returns.
  static Mapping take(const WindowHandle& handle, const std::function<Memory()>& map);

 private:
  struct Held;

  static void park_and_sweep(std::unique_ptr<Held> newcomer);

  std::unique_ptr<Held> held_;
  double wait_s_;
  bool pinned_ = false;
};

}  // namespace tilemoe
