// The tensor hash, and the distance between two tensors.
#pragma once

#include "pass.h"

namespace parity {

template <class F>
struct Hash : Pass {
  struct Summary {
    uint64_t sum = 0;
    HOST_DEVICE void merge(const Summary& other) { sum += other.sum; }
  };
  const typename F::Bits* values;

  HOST_DEVICE void visit(int64_t i, Summary& summary, Histogram) const {
    summary.sum += random_bits(F::canonical(values[i]), i);
  }
};

struct Distance {
  int64_t mismatched = 0, nonfinite = 0, finite = 0;
  uint64_t max_ulp = 0;
  double max_abs = 0, max_rel = 0;

  HOST_DEVICE void merge(const Distance& other) {
    mismatched += other.mismatched;
    nonfinite += other.nonfinite;
    finite += other.finite;
    max_ulp = larger(max_ulp, other.max_ulp);
    max_abs = larger(max_abs, other.max_abs);
    max_rel = larger(max_rel, other.max_rel);
  }
};

// Also counts the non-zero ULP distances: by bit length, and in a window of equal bins that
// metrics.py narrows until it holds the percentile exactly.
template <class F>
struct Compare : Pass {
  using Summary = Distance;
  using Bits = typename F::Bits;
  static constexpr int window = 1024, bins = window + 65;
  const Bits *values, *others;
  bool others_are_reference;
  uint64_t window_start;
  int window_shift;

  HOST_DEVICE void visit(int64_t i, Summary& summary, Histogram histogram) const {
    const Bits x = F::canonical(values[i]), y = F::canonical(others[i]);
    const bool finite = F::is_finite(x) && F::is_finite(y);
    summary.finite += finite;
    if (x == y) return;
    ++summary.mismatched;
    summary.nonfinite += !finite;
    const uint64_t low = smaller(steps_from_zero(x), steps_from_zero(y));
    const uint64_t high = larger(steps_from_zero(x), steps_from_zero(y));
    const uint64_t ulp = (x ^ y) & F::sign ? high + low : high - low;
    if (!finite || ulp == 0) return;

    const double from = F::widen(x), to = F::widen(y), distance = fabs(from - to);
    const double scale = others_are_reference ? fabs(to) : larger(fabs(from), fabs(to));
    summary.max_ulp = larger(summary.max_ulp, ulp);
    summary.max_abs = larger(summary.max_abs, distance);
    if (scale != 0) {
      // The difference of two finite doubles can overflow where their ratio does not.
      const double relative =
          parity::finite(distance) ? distance / scale : fabs(from / 2 - to / 2) / scale * 2;
      summary.max_rel = larger(summary.max_rel, relative);
    }
    histogram.count(window + bit_length(ulp));
    const uint64_t bin = (ulp - window_start) >> window_shift;
    if (ulp >= window_start && bin < window) histogram.count(int(bin));
  }

  static HOST_DEVICE Bits steps_from_zero(Bits x) {
    if constexpr (is_integer<F>) {
      return x & F::sign ? -x : x;
    } else {
      return F::magnitude(x);
    }
  }
};

}  // namespace parity
