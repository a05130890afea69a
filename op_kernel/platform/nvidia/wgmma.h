// The wgmmas of hopper.h in PTX for sm_90a.
#pragma once

#include "op_kernel/platform/descriptors.h"
#include "op_kernel/platform/matrix.h"

namespace tilemoe::hopper {

// A wgmma in PTX lists every one of its accumulator registers.
// clang-format off
#define TILEMOE_NAMES_4 "%0, %1, %2, %3"
#define TILEMOE_NAMES_8 TILEMOE_NAMES_4 ", %4, %5, %6, %7"
#define TILEMOE_NAMES_12 TILEMOE_NAMES_8 ", %8, %9, %10, %11"
#define TILEMOE_NAMES_16 TILEMOE_NAMES_12 ", %12, %13, %14, %15"
#define TILEMOE_NAMES_20 TILEMOE_NAMES_16 ", %16, %17, %18, %19"
#define TILEMOE_NAMES_24 TILEMOE_NAMES_20 ", %20, %21, %22, %23"
#define TILEMOE_NAMES_28 TILEMOE_NAMES_24 ", %24, %25, %26, %27"
#define TILEMOE_NAMES_32 TILEMOE_NAMES_28 ", %28, %29, %30, %31"
#define TILEMOE_NAMES_36 TILEMOE_NAMES_32 ", %32, %33, %34, %35"
#define TILEMOE_NAMES_40 TILEMOE_NAMES_36 ", %36, %37, %38, %39"
#define TILEMOE_NAMES_44 TILEMOE_NAMES_40 ", %40, %41, %42, %43"
#define TILEMOE_NAMES_48 TILEMOE_NAMES_44 ", %44, %45, %46, %47"
#define TILEMOE_NAMES_52 TILEMOE_NAMES_48 ", %48, %49, %50, %51"
#define TILEMOE_NAMES_56 TILEMOE_NAMES_52 ", %52, %53, %54, %55"
#define TILEMOE_NAMES_60 TILEMOE_NAMES_56 ", %56, %57, %58, %59"
#define TILEMOE_NAMES_64 TILEMOE_NAMES_60 ", %60, %61, %62, %63"
#define TILEMOE_NAMES_68 TILEMOE_NAMES_64 ", %64, %65, %66, %67"
#define TILEMOE_NAMES_72 TILEMOE_NAMES_68 ", %68, %69, %70, %71"
#define TILEMOE_NAMES_76 TILEMOE_NAMES_72 ", %72, %73, %74, %75"
#define TILEMOE_NAMES_80 TILEMOE_NAMES_76 ", %76, %77, %78, %79"
#define TILEMOE_NAMES_88 TILEMOE_NAMES_80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define TILEMOE_NAMES_96 TILEMOE_NAMES_88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define TILEMOE_NAMES_104 TILEMOE_NAMES_96 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define TILEMOE_NAMES_112 TILEMOE_NAMES_104 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define TILEMOE_NAMES_120 TILEMOE_NAMES_112 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define TILEMOE_NAMES_128 TILEMOE_NAMES_120 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define TILEMOE_ACC_4(c, s, i) c((s)[i]), c((s)[(i) + 1]), c((s)[(i) + 2]), c((s)[(i) + 3])
#define TILEMOE_ACC_16(c, s, i) TILEMOE_ACC_4(c, s, i), TILEMOE_ACC_4(c, s, (i) + 4), \
  TILEMOE_ACC_4(c, s, (i) + 8), TILEMOE_ACC_4(c, s, (i) + 12)
#define TILEMOE_ACC_64(c, s) TILEMOE_ACC_16(c, s, 0), TILEMOE_ACC_16(c, s, 16), \
  TILEMOE_ACC_16(c, s, 32), TILEMOE_ACC_16(c, s, 48)
#define TILEMOE_ALL_8(c) TILEMOE_ACC_4(c, acc[0], 0), TILEMOE_ACC_4(c, acc[0], 4)
#define TILEMOE_ALL_64(c) TILEMOE_ACC_64(c, acc[0])
#define TILEMOE_ALL_128(c) TILEMOE_ACC_64(c, acc[0]), TILEMOE_ACC_64(c, acc[1])

// In an ending, the two ones are scale-a and scale-b. In 16 bits two flags follow, for a transposed
// A and B.
#define TILEMOE_WGMMA(form, ending, constraint, count, descriptors, flag)                 \
  asm volatile("{ .reg .pred more; setp.ne.b32 more, " flag ", 0;\n"                      \
               "wgmma.mma_async.sync.aligned." form " {" TILEMOE_NAMES_##count "}, "      \
               descriptors ", more" ending "; }"                                          \
               : TILEMOE_ALL_##count(constraint) : "l"(a), "l"(b), "r"(add) : "memory")
#define TILEMOE_WGMMA_16(form, ...)                                                       \
  if constexpr (kTransposedA && kTransposedB) {                                           \
    TILEMOE_WGMMA(form, ", 1, 1, 1, 1", "+f", __VA_ARGS__);                               \
  } else if constexpr (kTransposedA) {                                                    \
    TILEMOE_WGMMA(form, ", 1, 1, 1, 0", "+f", __VA_ARGS__);                               \
  } else if constexpr (kTransposedB) {                                                    \
    TILEMOE_WGMMA(form, ", 1, 1, 0, 1", "+f", __VA_ARGS__);                               \
  } else {                                                                                \
    TILEMOE_WGMMA(form, ", 1, 1, 0, 0", "+f", __VA_ARGS__);                               \
  }
#define TILEMOE_WGMMA_OF_T(shape, ...)                                                    \
  if constexpr (std::is_same_v<T, BFloat16>) {                                            \
    TILEMOE_WGMMA_16(shape "k16.f32.bf16.bf16", __VA_ARGS__)                              \
  } else if constexpr (std::is_same_v<T, Half>) {                                         \
    TILEMOE_WGMMA_16(shape "k16.f32.f16.f16", __VA_ARGS__)                                \
  } else if constexpr (std::is_same_v<T, Float8Fn>) {                                     \
    TILEMOE_WGMMA(shape "k32.f32.e4m3.e4m3", ", 1, 1", "+f", __VA_ARGS__);                \
  } else {                                                                                \
    static_assert(std::is_same_v<T, int8_t>);                                             \
    TILEMOE_WGMMA(shape "k32.s32.s8.s8", "", "+r", __VA_ARGS__);                          \
  }
// clang-format on

template <class T, bool kTransposedA = false, bool kTransposedB = false>
class Wgmma {
  static_assert(sizeof(T) == 2 || !(kTransposedA || kTransposedB));

 public:
  using Accumulator = matrix::AccumulatorOf<T>;

  template <int kParts, int kCount>
  __device__ void start(Accumulator (&acc)[kParts][kCount], Swizzled<kTransposedA> a,
                        Swizzled<kTransposedB> b, bool add) {
    pin(acc);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    TILEMOE_UNROLL
    for (int mma = 0; mma < kMmasPerRow; ++mma) {
      issue(acc, a.describe(mma), b.describe(mma), add || mma > 0 ? 1 : 0);
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  template <int kParts, int kCount>
  __device__ void start_one(Accumulator (&acc)[kParts][kCount], Swizzled<kTransposedA> a,
                            Swizzled<kTransposedB> b, bool add, int mma) {
    pin(acc);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    issue(acc, a.describe(mma), b.describe(mma), add ? 1 : 0);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  template <int kPending, int kParts, int kCount>
  __device__ void wait(Accumulator (&acc)[kParts][kCount]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
    pin(acc);
  }

 private:
  // The compiler may not move a use of the accumulators across this.
  template <int kParts, int kCount>
  __device__ static void pin(Accumulator (&acc)[kParts][kCount]) {
    TILEMOE_UNROLL
    for (int i = 0; i < kParts * kCount; ++i) {
      if constexpr (std::is_same_v<Accumulator, float>) {
        asm volatile("" : "+f"(acc[i / kCount][i % kCount])::"memory");
      } else {
        asm volatile("" : "+r"(acc[i / kCount][i % kCount])::"memory");
      }
    }
  }

  // clang-format off
  __device__ static void issue(Accumulator (&acc)[1][8], uint64_t a, uint64_t b, int add) {
    TILEMOE_WGMMA_OF_T("m64n16", 8, "%8, %9", "%10")
  }

  __device__ static void issue(Accumulator (&acc)[1][64], uint64_t a, uint64_t b, int add) {
    TILEMOE_WGMMA_OF_T("m64n128", 64, "%64, %65", "%66")
  }

  __device__ static void issue(Accumulator (&acc)[2][64], uint64_t a, uint64_t b, int add) {
    TILEMOE_WGMMA_OF_T("m64n256", 128, "%128, %129", "%130")
  }
  // clang-format on
};

template <class T>
class WgmmaOfAnyN {
 public:
  template <int kCount>
  __device__ void start(float (&acc)[kCount], const Word (&a)[kMmasPerRow], Swizzled<> b, int n) {
    // The choice of n is a jump table inside one asm statement. As a C++ switch it takes the
    // compiler minutes.
    // clang-format off
#define TILEMOE_A_FLAG ""  // Only an A in shared memory has one, for being transposed.
#define TILEMOE_MMA(type, n, count, operands)                                                     \
  "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                                 \
  " {" TILEMOE_NAMES_##count "}, " operands ", 1, 1, 1, 0" TILEMOE_A_FLAG ";\n"
#define TILEMOE_GROUP(type, n, count, first, second, third, fourth)                               \
  "wgmma.fence.sync.aligned;\n"                                                                   \
  TILEMOE_MMA(type, n, count, first) TILEMOE_MMA(type, n, count, second)                          \
  TILEMOE_MMA(type, n, count, third) TILEMOE_MMA(type, n, count, fourth)                          \
  "wgmma.commit_group.sync.aligned;\n"
#define TILEMOE_AFTER_16 "{%16, %17, %18, %19}, %20", "{%21, %22, %23, %24}, %25",                \
                         "{%26, %27, %28, %29}, %30", "{%31, %32, %33, %34}, %35"
#define TILEMOE_AFTER_40 "{%40, %41, %42, %43}, %44", "{%45, %46, %47, %48}, %49",                \
                         "{%50, %51, %52, %53}, %54", "{%55, %56, %57, %58}, %59"
#define TILEMOE_AFTER_80 "{%80, %81, %82, %83}, %84", "{%85, %86, %87, %88}, %89",                \
                         "{%90, %91, %92, %93}, %94", "{%95, %96, %97, %98}, %99"
#define TILEMOE_CASE(type, n, count, ...)                                                         \
  "n" #n ": " TILEMOE_GROUP(type, n, count, __VA_ARGS__) "bra.uni done;\n"
#define TILEMOE_CASES_TO_32(type, ...)                                                            \
  TILEMOE_CASE(type, 8, 4, __VA_ARGS__) TILEMOE_CASE(type, 16, 8, __VA_ARGS__)                    \
  TILEMOE_CASE(type, 24, 12, __VA_ARGS__) TILEMOE_CASE(type, 32, 16, __VA_ARGS__)
#define TILEMOE_CASES_TO_80(type, ...) TILEMOE_CASES_TO_32(type, __VA_ARGS__)                     \
  TILEMOE_CASE(type, 40, 20, __VA_ARGS__) TILEMOE_CASE(type, 48, 24, __VA_ARGS__)                 \
  TILEMOE_CASE(type, 56, 28, __VA_ARGS__) TILEMOE_CASE(type, 64, 32, __VA_ARGS__)                 \
  TILEMOE_CASE(type, 72, 36, __VA_ARGS__) TILEMOE_CASE(type, 80, 40, __VA_ARGS__)
#define TILEMOE_CASES_TO_160(type, ...) TILEMOE_CASES_TO_80(type, __VA_ARGS__)                    \
  TILEMOE_CASE(type, 88, 44, __VA_ARGS__) TILEMOE_CASE(type, 96, 48, __VA_ARGS__)                 \
  TILEMOE_CASE(type, 104, 52, __VA_ARGS__) TILEMOE_CASE(type, 112, 56, __VA_ARGS__)               \
  TILEMOE_CASE(type, 120, 60, __VA_ARGS__) TILEMOE_CASE(type, 128, 64, __VA_ARGS__)               \
  TILEMOE_CASE(type, 136, 68, __VA_ARGS__) TILEMOE_CASE(type, 144, 72, __VA_ARGS__)               \
  TILEMOE_CASE(type, 152, 76, __VA_ARGS__) TILEMOE_CASE(type, 160, 80, __VA_ARGS__)
#define TILEMOE_START_TO_160(type, index, ...)                                                    \
  asm volatile("{ cases: .branchtargets n8, n16, n24, n32, n40, n48, n56, n64, n72, n80, n88,"    \
               " n96, n104, n112, n120, n128, n136, n144, n152, n160;\n"                          \
               "brx.idx.uni " index ", cases;\n" TILEMOE_CASES_TO_160(type, __VA_ARGS__) "done: }"\
               : TILEMOE_ACC_64("+f", acc), TILEMOE_ACC_16("+f", acc, 64)                         \
               : TILEMOE_INPUTS, "r"(static_cast<unsigned>(n) / 8 - 1) : "memory");
#define TILEMOE_OPERANDS(i)                                                                       \
  "r"(a[i].parts[0]), "r"(a[i].parts[1]), "r"(a[i].parts[2]), "r"(a[i].parts[3]), "l"(b.describe(i))
#define TILEMOE_INPUTS                                                                            \
  TILEMOE_OPERANDS(0), TILEMOE_OPERANDS(1), TILEMOE_OPERANDS(2), TILEMOE_OPERANDS(3)
#define TILEMOE_START(type)                                                                       \
  if constexpr (kCount == 4) {                                                                    \
    asm volatile(TILEMOE_GROUP(type, 8, 4, "{%4, %5, %6, %7}, %8", "{%9, %10, %11, %12}, %13",    \
                               "{%14, %15, %16, %17}, %18", "{%19, %20, %21, %22}, %23")          \
                 : TILEMOE_ACC_4("+f", acc, 0) : TILEMOE_INPUTS : "memory");                      \
  } else if constexpr (kCount == 16) {                                                            \
    asm volatile("{ cases: .branchtargets n8, n16, n24, n32;\n"                                   \
                 "brx.idx.uni %36, cases;\n"                                                      \
                 TILEMOE_CASES_TO_32(type, TILEMOE_AFTER_16) "done: }"                            \
                 : TILEMOE_ACC_16("+f", acc, 0)                                                   \
                 : TILEMOE_INPUTS, "r"(static_cast<unsigned>(n) / 8 - 1) : "memory");             \
  } else if constexpr (kCount == 40) {                                                            \
    asm volatile("{ cases: .branchtargets n8, n16, n24, n32, n40, n48, n56, n64, n72, n80;\n"     \
                 "brx.idx.uni %60, cases;\n"                                                      \
                 TILEMOE_CASES_TO_80(type, TILEMOE_AFTER_40) "done: }"                            \
                 : TILEMOE_ACC_16("+f", acc, 0), TILEMOE_ACC_16("+f", acc, 16),                   \
                   TILEMOE_ACC_4("+f", acc, 32), TILEMOE_ACC_4("+f", acc, 36)                     \
                 : TILEMOE_INPUTS, "r"(static_cast<unsigned>(n) / 8 - 1) : "memory");             \
  } else {                                                                                        \
    static_assert(kCount == 80);                                                                  \
    TILEMOE_START_TO_160(type, "%100", TILEMOE_AFTER_80)                                          \
  }
    if constexpr (std::is_same_v<T, Half>) { TILEMOE_START("f16") } else { TILEMOE_START("bf16") }
    // clang-format on
  }

  __device__ void start(float (&acc)[80], Swizzled<> a, Swizzled<> b, int n) {
    // clang-format off
#undef TILEMOE_A_FLAG
#undef TILEMOE_OPERANDS
#undef TILEMOE_START
#define TILEMOE_A_FLAG ", 0"
#define TILEMOE_OPERANDS(i) "l"(a.describe(i)), "l"(b.describe(i))
#define TILEMOE_START(type)                                                                       \
  TILEMOE_START_TO_160(type, "%88", "%80, %81", "%82, %83", "%84, %85", "%86, %87")
    if constexpr (std::is_same_v<T, Half>) { TILEMOE_START("f16") } else { TILEMOE_START("bf16") }
    // clang-format on
  }

  template <int kPending>
  __device__ void wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  }

  template <int kParts, int kCount>
  __device__ void finish(float (&acc)[kParts][kCount]) {
    Wgmma<T>().template wait<0>(acc);
  }
};

#undef TILEMOE_START
#undef TILEMOE_INPUTS
#undef TILEMOE_OPERANDS
#undef TILEMOE_START_TO_160
#undef TILEMOE_CASES_TO_160
#undef TILEMOE_CASES_TO_80
#undef TILEMOE_CASES_TO_32
#undef TILEMOE_CASE
#undef TILEMOE_AFTER_80
#undef TILEMOE_AFTER_40
#undef TILEMOE_AFTER_16
#undef TILEMOE_GROUP
#undef TILEMOE_MMA
#undef TILEMOE_A_FLAG
#undef TILEMOE_WGMMA_OF_T
#undef TILEMOE_WGMMA_16
#undef TILEMOE_WGMMA
#undef TILEMOE_ALL_128
#undef TILEMOE_ALL_64
#undef TILEMOE_ALL_8
#undef TILEMOE_ACC_64
#undef TILEMOE_ACC_16
#undef TILEMOE_ACC_4

}  // namespace tilemoe::hopper
