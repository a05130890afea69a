// Each kernel breaks the rule of amd_rules.py that it is named after, and no other.
#define KERNEL extern "C" __attribute__((global)) void

using Floats = float __attribute__((ext_vector_type(4)));
using Halves = _Float16 __attribute__((ext_vector_type(4)));
using Word = int __attribute__((ext_vector_type(4)));

#define LANE __builtin_amdgcn_workitem_id_x()

__attribute__((device, always_inline)) Floats multiply(Word word, Floats acc) {
#if defined(__gfx950__)
  const auto halves = __builtin_bit_cast(_Float16 __attribute__((ext_vector_type(8))), word);
  return __builtin_amdgcn_mfma_f32_16x16x32_f16(halves, halves, acc, 0, 0, 0);
#else
  const auto low = __builtin_bit_cast(Halves, __builtin_shufflevector(word, word, 0, 1));
  const auto high = __builtin_bit_cast(Halves, __builtin_shufflevector(word, word, 2, 3));
  return __builtin_amdgcn_mfma_f32_16x16x16f16(low, high, acc, 0, 0, 0);
#endif
}

// Runs `use(word)` on each of `count` words, with the next one in flight.
template <class Use>
__attribute__((device, always_inline)) void prefetching(const Word* words, int count, Use use) {
  Word next = words[LANE];
#pragma nounroll
  for (int i = 1; i < count; ++i) {
    const Word word = next + 1;
    __builtin_amdgcn_sched_barrier(0);
    next = words[i * 64 + LANE];
    __builtin_amdgcn_sched_barrier(0);
    use(word);
    __builtin_amdgcn_sched_barrier(0);
  }
}

KERNEL sound(const Word* words, Floats* out, int count, int* flag) {
  while (__hip_atomic_load(flag, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM) == 0)
    __builtin_amdgcn_s_sleep(1);
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "");
  Floats acc{};
  prefetching(words, count, [&](Word word) { acc = multiply(word, acc); });
  out[LANE] = acc;
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
  asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
  __hip_atomic_store(flag, 2, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

// One of two paths lacks the wait.
KERNEL unawaited_write_back(int* flag, bool waits) {
  asm volatile("buffer_wbl2" ::: "memory");
  if (waits) asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
  __hip_atomic_store(flag, 1, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

KERNEL write_back_by_every_wave(int* rows) {
  rows[LANE] = 1;
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
  __builtin_amdgcn_s_barrier();
}

KERNEL acquiring_poll(const int* flag) {
  while (__hip_atomic_load(flag, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_SYSTEM) == 0)
    __builtin_amdgcn_s_sleep(1);
}

KERNEL exposed_load(const Word* words, Floats* out, int count) {
  Floats acc{};
#pragma nounroll
  for (int i = 0; i < count; ++i) acc = multiply(words[i * 64 + LANE], acc);
  out[LANE] = acc;
}

KERNEL masked_whole_tile(const Word* words, Floats* out, int count, unsigned rows) {
  Floats acc{};
  prefetching(words, count, [&](Word word) { acc = multiply(LANE < rows ? word : Word{}, acc); });
  out[LANE] = acc;
}

KERNEL flat_access(const unsigned long* windows) {
  *reinterpret_cast<Word*>(windows[LANE]) = Word{};
}

KERNEL dispatch_packet_read(unsigned* out) { *out = __builtin_amdgcn_grid_size_x(); }

KERNEL scratch_memory(int* out) {
  int values[1024];
#pragma nounroll
  for (int i = 0; i < 1024; ++i) values[i] = out[i];
  out[LANE] = values[out[LANE]];
}

KERNEL shallow_mfma(Floats* out, float value) {
  out[LANE] = __builtin_amdgcn_mfma_f32_16x16x4f32(value, value, Floats{}, 0, 0, 0);
}
