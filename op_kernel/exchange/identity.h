// What tells a call from others of the same shapes: the caller's token bound, its layer, and the
// dispatch that its handle came from. Ranks that differ in these would exchange well-formed rows
// and compute wrong sums. The layer and the dispatch are read from device memory, so that a
// replayed graph, or weights that were loaded in place, carry what is true now.
#pragma once

#include "op_kernel/platform/loops.h"
#include "tiling/exchange/exchange.h"

namespace tilemoe {

// Every wave of the block that posts the headers makes one. Making it only issues loads, so it is
// made early and read when the headers are written.
class Identity {
 public:
  Identity() = default;

  // Any of the pointers may be null. `id_out` receives the name of this call.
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

  // A wave completes the signature, of which each lane holds one field.
  __device__ int32_t complete(int32_t field) const {
    const int32_t layer = has_layer_ ? digest() : 0;
    if (wave::lane() == kFieldLayer) return layer;
    return wave::lane() == kFieldDispatch ? dispatch_ : field;
  }

  // Epochs are equal on all ranks, and so name a dispatch. The name 0 would match any.
  __device__ void name_call(Epoch epoch) const {
    if (id_out_ != nullptr) *id_out_ = static_cast<int32_t>(epoch + 1);
  }

 private:
  static constexpr int kSamples = LayerSamples::kCount / wave::kSize;

  __device__ static int sample_number(int i) { return i * wave::kSize + wave::lane(); }

  // A sum of multiplicative hashes, each of a sample and its number. It is never 0.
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

// Seeks, among all ranks' values of one identity field, two that are stated and differ. Comparing
// with its own would not do for a rank that states none, yet every rank must reach one verdict.
struct Agreement {
  int32_t value = 0;  // The first that is stated,
  int32_t rank = 0;   // and whose it is.

  // Lane i holds the value of rank `first + i`. Returns whether this lane's differs.
  __device__ bool dissents(int first, int32_t theirs) {
    if (const wave::Mask stated = wave::ballot(theirs != 0); value == 0 && stated != 0) {
      rank = first + wave::first(stated);
      value = wave::shuffle(theirs, wave::first(stated));
    }
    return theirs != 0 && theirs != value;
  }
};

}  // namespace tilemoe
