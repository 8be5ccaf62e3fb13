// PTX for wgmma: a warpgroup multiplies 64 x 16 by 16 x N, both straight from shared memory.
// With 8-bit operands it is 32 deep, which is the same number of bytes.
#pragma once

#include "grid.cuh"

namespace parity {

constexpr int wgmma_m = 64, wgmma_k = 16;
// An operand tile is a series of squares, each of 64 lines by 64 values of k.
constexpr int square_bytes = box_elements * box_bytes;

// Describes a tile as TMA lays it down, in rows of 128 swizzled bytes from a multiple of 1024.
// A row holds one line's k if `AlongK`, and otherwise 64 lines at one k.
template <bool AlongK>
DEVICE uint64_t describe_tile(uint32_t place, int k) {
  constexpr uint64_t leading = AlongK ? 16 : square_bytes;  // to the next 64 lines; unused along k
  constexpr uint64_t stride = 8 * box_bytes;                // to the next 8 rows
  constexpr uint64_t swizzle_128_bytes = 1;
  const uint32_t start = (place & 0x3FFFF) / 16 + k * (AlongK ? 2 : box_bytes) / 16;
  return start | leading / 16 << 16 | stride / 16 << 32 | swizzle_128_bytes << 62;
}

DEVICE void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
DEVICE void wait_for_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving a use of the sums across this point.
template <int Count>
DEVICE void pin(float (&sums)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}
template <int Count>
DEVICE void pin(uint32_t (&sums)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+r"(sums[i])::"memory");
}

// Inline PTX must name each accumulator register.
#define PARITY_NAMES_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define PARITY_NAMES_64 PARITY_NAMES_32 ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define PARITY_NAMES_96 PARITY_NAMES_64 ", " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define PARITY_NAMES_128 PARITY_NAMES_96 ", " \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, " \
  "%107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, " \
  "%118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define PARITY_SUMS_4(as, i) as(d[i]), as(d[i + 1]), as(d[i + 2]), as(d[i + 3])
#define PARITY_SUMS_16(as, i)                                              \
  PARITY_SUMS_4(as, i), PARITY_SUMS_4(as, i + 4), PARITY_SUMS_4(as, i + 8), \
      PARITY_SUMS_4(as, i + 12)
#define PARITY_SUMS_32(as) PARITY_SUMS_16(as, 0), PARITY_SUMS_16(as, 16)
#define PARITY_SUMS_64(as) PARITY_SUMS_32(as), PARITY_SUMS_16(as, 32), PARITY_SUMS_16(as, 48)
#define PARITY_SUMS_96(as) PARITY_SUMS_64(as), PARITY_SUMS_16(as, 64), PARITY_SUMS_16(as, 80)
#define PARITY_SUMS_128(as) PARITY_SUMS_96(as), PARITY_SUMS_16(as, 96), PARITY_SUMS_16(as, 112)

// The three 1s keep d, and negate neither a nor b.
#define PARITY_WGMMA(n, count, type, descriptors, transposes)                          \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type         \
               " {" PARITY_NAMES_##count "}, " descriptors ", 1, 1, 1, " transposes ";" \
               : PARITY_SUMS_##count("+f")                                             \
               : "l"(a), "l"(b), "n"(int(!AAlongK)), "n"(int(!BAlongK)))
#define PARITY_WGMMA_ANY_WIDTH(type)                                                   \
  if constexpr (Count == 32) PARITY_WGMMA(64, 32, type, "%32, %33", "%34, %35");       \
  if constexpr (Count == 64) PARITY_WGMMA(128, 64, type, "%64, %65", "%66, %67");      \
  if constexpr (Count == 96) PARITY_WGMMA(192, 96, type, "%96, %97", "%98, %99");      \
  if constexpr (Count == 128) PARITY_WGMMA(256, 128, type, "%128, %129", "%130, %131")

// Each warp gets 16 rows. d[4 * j + 2 * h + i] is the warp's row lane / 4 + 8 * h, at column
// 8 * j + lane % 4 * 2 + i.
template <Format F, bool AAlongK, bool BAlongK, int Count>
DEVICE void wgmma(float (&d)[Count], uint64_t a, uint64_t b) {
  static_assert(Count % 32 == 0 && Count <= 128);
  if constexpr (F == Format::fp16) {
    PARITY_WGMMA_ANY_WIDTH("f16");
  } else {
    PARITY_WGMMA_ANY_WIDTH("bf16");
  }
}

#define PARITY_WGMMA_INT8(n, count, descriptors)                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.s32.s8.s8" \
               " {" PARITY_NAMES_##count "}, " descriptors ", 1;"     \
               : PARITY_SUMS_##count("+r")                            \
               : "l"(a), "l"(b))

// The same for int8. The sums wrap.
template <Format F, bool AAlongK, bool BAlongK, int Count>
DEVICE void wgmma(uint32_t (&d)[Count], uint64_t a, uint64_t b) {
  static_assert(F == Format::int8 && AAlongK && BAlongK);
  static_assert(Count == 32 || Count == 64 || Count == 128);
  if constexpr (Count == 32) PARITY_WGMMA_INT8(64, 32, "%32, %33");
  if constexpr (Count == 64) PARITY_WGMMA_INT8(128, 64, "%64, %65");
  if constexpr (Count == 128) PARITY_WGMMA_INT8(256, 128, "%128, %129");
}

// `keep` says whether the products are added to d, or start a new sum.
#define PARITY_WGMMA_FP8(n, count, types, descriptors, keep_name)                    \
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, " keep_name ", 0;"              \
               "  wgmma.mma_async.sync.aligned.m64n" #n "k32.f32." types             \
               "  {" PARITY_NAMES_##count "}, " descriptors ", keep, 1, 1; }"        \
               : PARITY_SUMS_##count("+f")                                           \
               : "l"(a), "l"(b), "r"(int(keep)))
#define PARITY_WGMMA_FP8_ANY_WIDTH(types)                                            \
  if constexpr (Count == 32) PARITY_WGMMA_FP8(64, 32, types, "%32, %33", "%34");     \
  if constexpr (Count == 64) PARITY_WGMMA_FP8(128, 64, types, "%64, %65", "%66");    \
  if constexpr (Count == 128) PARITY_WGMMA_FP8(256, 128, types, "%128, %129", "%130")

// Both operands lie along k. The sums are laid out as `wgmma`'s.
template <bool AIsE4m3, bool BIsE4m3, int Count>
DEVICE void wgmma_fp8(float (&d)[Count], uint64_t a, uint64_t b, bool keep) {
  static_assert(Count == 32 || Count == 64 || Count == 128);
  if constexpr (AIsE4m3 && BIsE4m3) {
    PARITY_WGMMA_FP8_ANY_WIDTH("e4m3.e4m3");
  } else if constexpr (AIsE4m3) {
    PARITY_WGMMA_FP8_ANY_WIDTH("e4m3.e5m2");
  } else if constexpr (BIsE4m3) {
    PARITY_WGMMA_FP8_ANY_WIDTH("e5m2.e4m3");
  } else {
    PARITY_WGMMA_FP8_ANY_WIDTH("e5m2.e5m2");
  }
}

}  // namespace parity
