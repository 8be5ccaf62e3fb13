// The epilogue for a run of eight 16-bit outputs. It gives the bits of `finish`, or says which
// elements `finish` must do again.
#pragma once

#include "hopper.cuh"

namespace parity {

constexpr int run_length = 8;

// Two numbers with x's sign, between which GELU's fp64 value lies. The inner may have crossed zero.
struct Bracket {
  float inner, outer;
};

// A test tries every fp32 value of x against these error bounds.
DEVICE Bracket bracket_gelu(bool is_tanh_form, float x) {
  float value, error = 0x1p-20f;
  if (is_tanh_form) {
    constexpr double slope = 2 * 0.7978845608028654 * 0x1.71547652b82fep0;  // in powers of two
    const float w = fabsf(x) * fmaf(x * x, float(0.044715 * slope), float(slope));
    const float halvings = fminf(w, 200), odds = exp2f(-halvings);
    value = x * reciprocal(1 + odds) * (x < 0 ? odds : 1);
    if (x < 0) error = fmaf(halvings, 0x1p-22f, error);  // the exponent's own rounding
  } else {
    value = x * normcdff(x);
  }
  const float underflow = copysignf(0x1p-142f, x);
  return {fmaf(value, 1 - error, -underflow), fmaf(value, 1 + error, underflow)};
}

// Bit i of the result is set if the estimate of GELU leaves the rounding of element i in doubt.
template <Format F>
DEVICE uint32_t finish_run(const Gemm& gemm, float (&sums)[run_length], uint4 c, uint4& out) {
  const uint32_t addends[] = {c.x, c.y, c.z, c.w};
  const float alpha = gemm.alpha, beta = gemm.beta;
#pragma unroll
  for (int i = 0; i < run_length; ++i) {
    sums[i] *= alpha;
    if (gemm.c.data) sums[i] = fused(beta, widen(addends[i / 2] >> i % 2 * 16, F), sums[i]);
  }
  uint32_t pairs[run_length / 2], doubts = 0;
  if (gemm.activation <= Activation::relu) {
    const bool relu = gemm.activation == Activation::relu;
    const auto kept = [&](float x) { return relu ? activate(Activation::relu, x) : x; };
#pragma unroll
    for (int i = 0; i < run_length; i += 2) {
      pairs[i / 2] = narrow_pair<F>(kept(sums[i]), kept(sums[i + 1]));
    }
  } else {
    branch(gemm.activation == Activation::gelu_tanh, [&](auto is_tanh_form) {
      uint32_t differences[run_length / 2], any = 0;
#pragma unroll
      for (int i = 0; i < run_length / 2; ++i) {
        const Bracket first = bracket_gelu(is_tanh_form.value, sums[2 * i]);
        const Bracket second = bracket_gelu(is_tanh_form.value, sums[2 * i + 1]);
        pairs[i] = narrow_pair<F>(first.outer, second.outer);
        any |= differences[i] = pairs[i] ^ narrow_pair<F>(first.inner, second.inner);
      }
      if (!(any & 0x7FFF7FFF)) return;
#pragma unroll
      for (int i = 0; i < run_length; ++i) {
        doubts |= uint32_t((differences[i / 2] >> i % 2 * 16 & 0x7FFF) != 0) << i;
      }
    });
  }
  out = {pairs[0], pairs[1], pairs[2], pairs[3]};
  return doubts;
}

}  // namespace parity
