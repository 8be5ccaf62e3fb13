// From the sums of the slices to an output element. The twin and the GPU both run this code.
#pragma once

#include "activation.h"

namespace parity {

HOST_DEVICE float fused(float a, float b, float c) { return fmaf(a, b, c); }
HOST_DEVICE double fused(double a, double b, double c) { return fma(a, b, c); }
// Sums of integers are kept unsigned, so that they wrap as the GPU's do.
HOST_DEVICE uint32_t fused(uint32_t a, uint32_t b, uint32_t c) { return a * b + c; }

// total + x * a * b, rounded twice. The default total leaves x * a * b as it is, even a zero.
HOST_DEVICE float add_scaled(Scaling scaling, float x, float a, float b, float total = -0.0f) {
  if (scaling == Scaling::joint) return fused(x, a * b, total);
  return scaling == Scaling::a_first ? fused(x * a, b, total) : fused(x * b, a, total);
}

// To nearest even. The GPU's own conversions give the same bits, the canonical NaN included.
HOST_DEVICE uint16_t narrow(float x, Format format) {
#if __CUDA_ARCH__ >= 800
  uint16_t bits;
  if (format == Format::fp16) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  } else {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  }
  return bits;
#else
  return format == Format::fp16 ? Fp16::round(x) : Bf16::round(x);
#endif
}

HOST_DEVICE float widen(uint16_t bits, Format format) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
  return format == Format::fp16 ? wide : __uint_as_float(uint32_t(bits) << 16);
#else
  return format == Format::fp16 ? float(Fp16::widen(bits)) : float(Bf16::widen(bits));
#endif
}

HOST_DEVICE uint32_t round_to(uint32_t x, Format) { return x; }
HOST_DEVICE double round_to(double x, Format) { return x; }
HOST_DEVICE float round_to(float x, Format format) {
  return format == Format::fp32 ? x : widen(narrow(x, format), format);
}

// The running total after the slice numbered `split`. A lone slice is not merged.
template <bool KnownWide = false, class Sum>
HOST_DEVICE Sum merge(const Gemm& gemm, int64_t split, Sum total, Sum partial) {
  if (KnownWide) return split == 0 ? partial : total + partial;
  if (gemm.splits == 1) return partial;
  if (gemm.merge == Merge::narrow) partial = round_to(partial, gemm.out_format);
  total = split == 0 ? partial : total + partial;
  return gemm.merge == Merge::serial ? round_to(total, gemm.out_format) : total;
}

// What `finish` does beside alpha and the addend. A kernel that leaves a step to the merge kernel
// keeps its registers for the main loop.
enum class Extras { none, activation, scales_and_activation };

// Takes a whole sum to its output element.
template <Extras E, class Sum>
HOST_DEVICE void finish(const Gemm& gemm, int64_t batch, int64_t row, int64_t column, Sum sum) {
  const int64_t index = (batch * gemm.m + row) * gemm.n + column;
  if (E == Extras::scales_and_activation && scales_sum(gemm)) {
    sum = add_scaled(gemm.scaling, sum, *gemm.scale_a.at(batch, row, 0),
                     *gemm.scale_b.at(batch, column, 0));
  }
  const Sum beta = Sum(gemm.beta);
  Sum value = Sum(gemm.alpha) * sum;
  if (sizeof(Sum) == 8 || gemm.out_format == Format::fp32) {
    if (gemm.c.data) value = fused(beta, *gemm.c.at<Sum>(batch, row, column), value);
    if constexpr (E != Extras::none) value = activate(gemm.activation, value);
    // Stored as an integer: a compiler may treat every floating-point NaN as the same value.
    if constexpr (sizeof(Sum) == 8) {
      static_cast<uint64_t*>(gemm.out)[index] = Fp64::canonical(bit_cast<uint64_t>(value));
    } else {
      static_cast<uint32_t*>(gemm.out)[index] = Fp32::canonical(bit_cast<uint32_t>(value));
    }
  } else {
    if (gemm.c.data) {
      const Sum c = widen(*gemm.c.at<uint16_t>(batch, row, column), gemm.out_format);
      value = fused(beta, c, value);
    }
    if constexpr (E != Extras::none) value = activate(gemm.activation, value);
    static_cast<uint16_t*>(gemm.out)[index] = narrow(float(value), gemm.out_format);
  }
}

// A product of integers has no epilogue.
template <Extras E>
HOST_DEVICE void finish(const Gemm& gemm, int64_t batch, int64_t row, int64_t column,
                        uint32_t sum) {
  static_cast<uint32_t*>(gemm.out)[(batch * gemm.m + row) * gemm.n + column] = sum;
}

}  // namespace parity
