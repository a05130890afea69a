#include "op_host/overlap.h"

#include <numeric>

#include "op_host/tensor.h"

namespace tilemoe {
namespace {

// The bytes from one index of a dim to the next; 0 if it has only one.
uint64_t pitch(const tilemoeTensor& tensor, int dim) {
  const uint64_t element = itemsize(static_cast<DType>(tensor.dtype));
  return tensor.shape[dim] > 1 ? tensor.strides[dim] * element : 0;
}

// A tensor as runs of bytes. The dims with a pitch under `cut` make up a run, and the others put
// runs at multiples of `period` from the first.
struct Runs {
  uint64_t bytes;
  uint64_t period = 0;

  Runs(const tilemoeTensor& tensor, uint64_t cut)
      : bytes(itemsize(static_cast<DType>(tensor.dtype))) {
    for (int dim = 0; dim < tensor.ndim; ++dim) {
      if (const uint64_t step = pitch(tensor, dim); step < cut) {
        bytes += (tensor.shape[dim] - 1) * step;
      } else {
        period = std::gcd(period, step);
      }
    }
  }
};

// Whether, modulo their common period, b's runs fall in the gaps between a's.
bool interleave(const tilemoeTensor& a, const tilemoeTensor& b, uint64_t cut) {
  const Runs of_a(a, cut);
  const Runs of_b(b, cut);
  const uint64_t period = std::gcd(of_a.period, of_b.period);
  if (period == 0) return false;
  const auto phase = [&](const void* data) { return reinterpret_cast<uintptr_t>(data) % period; };
  const uint64_t start = (phase(b.data) + period - phase(a.data)) % period;
  return start >= of_a.bytes && start + of_b.bytes <= period;
}

}  // namespace

Extent extent_of(const tilemoeTensor& tensor) {
  if (is_empty(tensor)) return {};
  const auto begin = reinterpret_cast<uintptr_t>(tensor.data);
  return {begin, begin + Runs(tensor, UINT64_MAX).bytes};
}

bool overlaps_itself(const tilemoeTensor& tensor) {
  if (is_empty(tensor)) return false;
  // Each dim must step over all that the dims with smaller strides span.
  for (int dim = 0; dim < tensor.ndim; ++dim) {
    if (tensor.shape[dim] == 1) continue;
    __int128 spanned = 0;
    for (int other = 0; other < tensor.ndim; ++other) {
      if (other != dim && tensor.strides[other] <= tensor.strides[dim]) {
        spanned += __int128{tensor.shape[other] - 1} * tensor.strides[other];
      }
    }
    if (spanned >= tensor.strides[dim]) return true;
  }
  return false;
}

bool may_overlap(const tilemoeTensor& a, const tilemoeTensor& b) {
  for (const tilemoeTensor* tensor : {&a, &b}) {
    for (int dim = 0; dim < tensor->ndim; ++dim) {
      if (interleave(a, b, pitch(*tensor, dim))) return false;
    }
  }
  return true;
}

bool rows_coincide(const tilemoeTensor& a, const tilemoeTensor& b) {
  if (a.data != b.data || a.ndim != b.ndim) return false;
  for (int dim = 0; dim + 1 < a.ndim; ++dim) {
    if (a.shape[dim] > 1 && b.shape[dim] > 1 && pitch(a, dim) != pitch(b, dim)) return false;
  }
  return true;
}

}  // namespace tilemoe
