// ReLU and GELU. A CPU's and a GPU's own erf and tanh round differently, so these are built from
// operations that IEEE 754 fixes. GELU is evaluated in fp64.
#pragma once

#include "gemm.h"

// Unrolled, a series' divisions are done by the compiler.
#ifdef __CUDA_ARCH__
#define PARITY_UNROLL _Pragma("unroll")
#else
#define PARITY_UNROLL
#endif

namespace parity {

// e^-x, for x of 0 or more.
HOST_DEVICE double decay(double x) {
  constexpr double log2_e = 0x1.71547652b82fep0;
  constexpr double ln2_high = 0x1.62e42fefa39efp-1, ln2_low = 0x1.abc9e3b39803fp-56;
  if (x > 700) return 0;  // nearly the least normal double
  const double halvings = rint(x * log2_e);
  const double rest = fma(halvings, ln2_low, fma(halvings, ln2_high, -x));
  double series = 1;  // Taylor's; `rest` is within ln 2 / 2 of 0
  PARITY_UNROLL
  for (int n = 14; n > 0; --n) series = fma(series, rest * (1.0 / n), 1.0);
  return series * power_of_two(-int(halvings));
}

// The chance that a standard normal value exceeds t, which is 0 or more.
HOST_DEVICE double normal_tail(double t) {
  // The series converges fastest near 0, and the continued fraction far from it. Where they
  // meet, both reach fp64's precision in this many terms.
  constexpr double meeting = 3;
  constexpr int terms = 48;
  constexpr double peak = 0.3989422804014327;  // 1 / sqrt(2 pi)
  const double density = peak * decay(t * t / 2);
  if (t < meeting) {
    double series = 1;
    PARITY_UNROLL
    for (int n = terms; n > 0; --n) series = fma(series, t * t * (1.0 / (2 * n + 1)), 1.0);
    return fma(-density, t * series, 0.5);
  }
  if (density == 0) return 0;  // a t this large would overflow below
  double above = t, below = 1;  // t + 1 / (t + 2 / (t + ...)), as one quotient
  for (int n = terms; n > 0; --n) {
    const double next = fma(t, above, n * below);
    below = above, above = next;
  }
  return density * (below / above);
}

// What the tanh form takes for `normal_tail`: (1 - tanh u) / 2, written so that nothing cancels.
HOST_DEVICE double tanh_tail(double t) {
  constexpr double slope = 0.7978845608028654;  // sqrt(2 / pi)
  const double odds = decay(2 * slope * fma(0.044715 * t * t, t, t));
  return odds / (1 + odds);
}

template <class T>
HOST_DEVICE T activate(Activation activation, T x) {
  if (activation == Activation::none || x != x) return x;
  if (activation == Activation::relu) return x > 0 ? x : T(0);
  const double t = fabs(double(x));
  const double tail = activation == Activation::gelu ? normal_tail(t) : tanh_tail(t);
  return T(x * (x < 0 ? tail : 1 - tail));
}

}  // namespace parity
