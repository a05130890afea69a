// What the GEMM's cost model assumes of each chip, for a core and a clock.
#pragma once

#include "tiling/gemm/configs.h"
#include "tiling/platform.h"

namespace tilemoe::gemm {

struct ChipRates {
  Vendor vendor;
  int32_t arch;  // The first chip that the row is for.
  double memory_bytes;
  double l2_bytes;
  CostRates portable;       // Of mma.sync or MFMA.
  int64_t l2_capacity = 0;  // The whole chip's, if it can discard lines and the row's cards agree.
};

// Round figures that put the keys in their measured order on an H100. The twin borrows them.
inline constexpr ChipRates kHopperRates{Vendor::kCuda, 90, 13, 40, {1024, 128}, 50 << 20};

// The other rows are unmeasured: the named card's published peaks, divided by its cores and its
// boost clock. NVIDIA's rows keep the rate of Hopper's L2, and sm_100 its mma.sync.
inline constexpr ChipRates kChipRates[] = {
    // A100: 2.0 TB/s, 312 TFLOP/s, 108 at 1.41 GHz
    {Vendor::kCuda, 80, 13, 40, {1024, 128}, 40 << 20},
    // L40S: 864 GB/s, 362 TFLOP/s, 142 at 2.52 GHz
    {Vendor::kCuda, 86, 2.4, 40, {512, 128}},
    kHopperRates,
    {Vendor::kCuda, 100, 28, 40, {1024, 128}, 126 << 20},  // B200: 8 TB/s, 148 at 1.9 GHz
    {Vendor::kCuda, 120, 3.7, 40, {512, 128}},             // RTX PRO 6000: 1.8 TB/s, 188 at 2.6 GHz
    {Vendor::kRocm, 0x90a, 8.7, 37, {512, 128}},   // MI250X: 3.3 TB/s, 383 TFLOP/s, 220 at 1.7 GHz
    {Vendor::kRocm, 0x940, 8.3, 54, {1024, 128}},  // MI300X: 5.3 TB/s, 1307 TFLOP/s, 304 at 2.1 GHz
    {Vendor::kRocm, 0x950, 13, 64, {2048, 256}},   // MI355X: 8 TB/s, 2517 TFLOP/s, 256 at 2.4 GHz
};

constexpr ChipRates rates_of(const Platform& platform) {
  ChipRates found = kHopperRates;
  for (const ChipRates& row : kChipRates) {
    if (row.vendor == platform.vendor && row.arch <= platform.arch) found = row;
  }
  // From a count of instructions. CDNA needs more, as it widens to bfloat16 through float32.
  found.portable.widened = platform.vendor == Vendor::kRocm ? 14 : 32;
  // So that batches which the twin has time for go the ways of large ones.
  if (platform.vendor == Vendor::kCpu) found.l2_capacity = 1 << 20;
  return found;
}

}  // namespace tilemoe::gemm
