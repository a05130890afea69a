// A call's identity is what tells it from others of the same shapes: the caller's token bound, its
// layer, and the dispatch that its handle came from. Ranks that differ in these would exchange
// well-formed rows and compute wrong sums. The layer and the dispatch are read from device memory,
// so that a replayed graph, or weights that were loaded in place, carry what is true now.
#pragma once

#include "op_kernel/platform/loops.h"
#include "tiling/exchange/exchange.h"

namespace tilemoe {

// Each wave of the block that posts the headers constructs an Identity. The constructor only issues
// loads, so it runs early, and their latency is hidden until the headers are written.
class Identity {
 public:
  Identity() = default;

  // Any of the pointers may be null. `id_out` receives this call's dispatch id.
  __device__ Identity(const LinkTiling& tiling, const void* layer_id, const int32_t* dispatch_id,
                      int32_t* id_out)
      : id_out_(id_out), has_layer_(tiling.layer.step != 0) {
    if (dispatch_id != nullptr) dispatch_ = *dispatch_id;
    if (!has_layer_) return;
    TILEMOE_UNROLL
    for (int i = 0; i < kSamples; ++i) {
      const int word = least(sample_number(i) * tiling.layer.step, tiling.layer.last);
      samples_[i] = static_cast<const uint16_t*>(layer_id)[word];
    }
  }

  // Each lane of a wave passes its field of the signature, and gets it back with the layer and the
  // dispatch id filled in.
  __device__ int32_t complete(int32_t field) const {
    const int32_t layer = has_layer_ ? digest() : 0;
    if (wave::lane() == kFieldLayer) return layer;
    return wave::lane() == kFieldDispatch ? dispatch_ : field;
  }

  // Writes the dispatch id: the epoch, which is equal on all ranks, plus 1 since 0 matches any id.
  __device__ void name_call(Epoch epoch) const {
    if (id_out_ != nullptr) *id_out_ = static_cast<int32_t>(epoch + 1);
  }

 private:
  static constexpr int kSamples = LayerSamples::kCount / wave::kSize;

  __device__ static int sample_number(int i) { return i * wave::kSize + wave::lane(); }

  // The layer's digest: a sum of multiplicative hashes of each sample and its number. Never 0.
  __device__ int32_t digest() const {
    uint32_t sum = 0;
    TILEMOE_UNROLL
    for (int i = 0; i < kSamples; ++i) {
      const uint32_t hash = (samples_[i] | sample_number(i) << 16) * 0x9e3779b1U;
      sum += (hash ^ hash >> 15) * 0x85ebca77U;
    }
    return static_cast<int32_t>(wave::sum(sum) | 1);
  }

  int32_t* id_out_ = nullptr;
  bool has_layer_ = false;
  int32_t dispatch_ = 0;
  uint32_t samples_[kSamples]{};
};

// Compares one identity field across all ranks, against the first that states it (is not 0). A rank
// cannot just compare with its own value: it may state none, yet all must reach one verdict.
struct Agreement {
  int32_t value = 0;  // The first stated value, or 0 if there is none so far.
  int32_t rank = 0;   // The rank that stated `value`.

  // Lane i holds the value of rank `first + i`. Returns whether this lane's differs.
  __device__ bool dissents(int first, int32_t theirs) {
    if (const wave::Mask stated = wave::ballot(theirs != 0); value == 0 && stated != 0) {
      rank = first + wave::first(stated);
      value = wave::broadcast(theirs, wave::first(stated));
    }
    return theirs != 0 && theirs != value;
  }
};

}  // namespace tilemoe
