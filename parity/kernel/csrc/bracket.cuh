// Activations for 16-bit outputs. GELU is estimated in fp32, which nearly always settles the
// rounding of the fp64 value in activation.h.
#pragma once

#include "hopper.cuh"

namespace parity {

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

// Leaves the rounded pairs. Bit i of the result is set if the rounding of value i is in doubt.
template <Format F, int Count>
DEVICE uint32_t activate_pairs(Activation activation, const float (&values)[Count],
                               uint32_t (&pairs)[Count / 2]) {
  uint32_t doubts = 0;
  if (activation <= Activation::relu) {
    const float floor = activation == Activation::relu ? 0 : -INFINITY;
#pragma unroll
    for (int i = 0; i < Count; i += 2) {
      pairs[i / 2] = narrow_pair<F>(max_or_nan(values[i], floor), max_or_nan(values[i + 1], floor));
    }
    return doubts;
  }
  branch(activation == Activation::gelu_tanh, [&](auto is_tanh_form) {
    uint32_t differences[Count / 2], any = 0;
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) {
      const Bracket first = bracket_gelu(is_tanh_form.value, values[2 * i]);
      const Bracket second = bracket_gelu(is_tanh_form.value, values[2 * i + 1]);
      pairs[i] = narrow_pair<F>(first.outer, second.outer);
      any |= differences[i] = pairs[i] ^ narrow_pair<F>(first.inner, second.inner);
    }
    if (!(any & 0x7FFF7FFF)) return;  // signs apart, since the inner end may have crossed zero
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      doubts |= uint32_t((differences[i / 2] >> i % 2 * 16 & 0x7FFF) != 0) << i;
    }
  });
  return doubts;
}

}  // namespace parity
