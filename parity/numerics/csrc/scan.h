// Measures every element of a result against what rounding can do. docs/verdicts.md has the method.
#pragma once

#include "pass.h"

namespace parity {

// `Yardstick` in scan.py: contiguous arrays over one block, and the constants of the bound.
struct Yardstick {
  const double* value;      // the true result
  const double* magnitude;  // the sum of |alpha * a * b| over K
  const double* spread;     // the root of the sum of their squares
  const double* addend;     // beta * c, or null
  double alpha;
  double growth;     // the most that rounding can add, relative to the largest partial sum
  double underflow;  // the same for rounding among subnormals, in absolute terms
  double least_scale;
  double accumulator_limit;
  int64_t has_epilogue;
};

struct Findings {
  int64_t judged = 0;  // finite on both sides
  int64_t inexact = 0;
  int64_t beyond_bound = 0;
  int64_t bad_nonfinite = 0;
  int64_t order_overflows = 0;
  int64_t narrow_overflows = 0;  // only partial sums in the output format could have overflowed
  double excess_by_spread = 0, excess_by_scale = 0;  // sums of squares
  double worst_rank = -1;
  int64_t worst_index = 0;

  HOST_DEVICE void rank(double rank, int64_t index) {
    if (rank > worst_rank || (rank == worst_rank && index < worst_index)) {
      worst_rank = rank;
      worst_index = index;
    }
  }

  HOST_DEVICE void merge(const Findings& other) {
    judged += other.judged;
    inexact += other.inexact;
    beyond_bound += other.beyond_bound;
    bad_nonfinite += other.bad_nonfinite;
    order_overflows += other.order_overflows;
    narrow_overflows += other.narrow_overflows;
    excess_by_spread += other.excess_by_spread;
    excess_by_scale += other.excess_by_scale;
    rank(other.worst_rank, other.worst_index);
  }
};

template <class F>
struct Scan : Pass {
  using Summary = Findings;
  using Bits = typename F::Bits;
  // Ranks order the elements: a bad NaN or infinity, then errors past the bound, then the rest.
  static constexpr double cap = 1e30;
  Yardstick stick;
  const Bits *results, *rounded;

  HOST_DEVICE void visit(int64_t i, Findings& findings, Histogram) const {
    const Bits bits = F::canonical(results[i]), right = rounded[i];
    if (bits == right || F::magnitude(bits | right) == 0) {
      findings.judged += F::is_finite(bits);
      return;
    }
    ++findings.inexact;
    const double value = stick.value[i], addend = stick.addend ? stick.addend[i] : 0;
    const double magnitude = stick.magnitude[i] + (finite(addend) ? fabs(addend) : 0);
    // No partial sum, in any order, exceeds the total of the terms of one sign.
    // Nor, in a finite result, does one exceed fp64's range before alpha scales it.
    const double reach = magnitude / 2 + fabs(value) / 2;
    const double ceiling = stick.growth * 0x1.fffffffffffffp1023 * larger(1.0, fabs(stick.alpha));
    const double bound =
        smaller(stick.growth * reach, ceiling) + stick.underflow + second_rounding(i, addend);
    if (!F::is_finite(bits) || !finite(value)) return nonfinite(i, magnitude, bound, findings);

    const double error = fabs(F::widen(bits) - value), gap = gap_to(bits, value);
    const double spread = larger(larger(stick.spread[i], fabs(addend)), stick.least_scale);
    const double scale = larger(spread, fabs(value));
    // The squared error beyond that of the correctly rounded result estimates, without bias, the
    // squared error before the last rounding.
    const double least = F::is_finite(right) ? fabs(F::widen(right) - value) : error - gap;
    const double excess = smaller((error - least) / spread * ((error + least) / spread), cap);
    ++findings.judged;
    findings.excess_by_spread += excess;
    findings.excess_by_scale += excess * (spread / scale) * (spread / scale);
    findings.beyond_bound += gap > bound;
    findings.rank(smaller(gap / scale, cap) * (gap > bound ? cap : 1), i);
  }

  // How far `value` is from the numbers that round to `bits`.
  static HOST_DEVICE double gap_to(Bits bits, double value) {
    const double result = F::widen(bits);
    const bool inwards = result != 0 && (value < result) == (result > 0);
    const int field = int((F::magnitude(bits) - inwards) >> (F::precision - 1));
    const double half = ldexp(0.5, larger(field, 1) - 1 + F::least_exponent);
    return larger(fabs(result - value) - half, 0.0);
  }

  // Frameworks may round the product to the output format before they scale it or add to it.
  HOST_DEVICE double second_rounding(int64_t i, double addend) const {
    if (!stick.has_epilogue || F::precision >= 24) return 0;
    const double scaled_terms = stick.alpha != 1 ? stick.magnitude[i] : 0;
    const double rounded_parts = 2 * fabs(stick.value[i] - addend) + fabs(addend) + scaled_terms;
    const double subnormal = power_of_two(F::least_exponent) * (1 + fabs(stick.alpha));
    return rounded_parts * power_of_two(-F::precision) + subnormal;
  }

  HOST_DEVICE void nonfinite(int64_t i, double magnitude, double bound, Findings& findings) const {
    const double result = F::widen(results[i]), value = stick.value[i];
    const double limit = F::widen(F::infinity - 1);
    // The product is summed before alpha shrinks it.
    const double unscaled = stick.alpha == 0 ? 1 : larger(1.0, 1 / fabs(stick.alpha));
    double needed = 0;  // the least partial sum that had to overflow to give this result
    bool by_rounding = false;
    if (finite(value)) {
      const double rising = magnitude / 2 + value / 2, falling = magnitude / 2 - value / 2;
      needed = result > 0 ? rising : result < 0 ? falling : smaller(rising, falling);
      const double addend = stick.addend ? stick.addend[i] : 0;
      // Beside a much larger addend, the product's own sign cannot be read from the value.
      if (fabs(addend) > 0x1p30 * stick.magnitude[i] && stick.magnitude[i] > 0) {
        needed = larger(needed / unscaled, stick.magnitude[i]);
      }
      const double largest_part = larger(fabs(value - addend) * unscaled, fabs(addend));
      by_rounding = (result > 0 ? value : -value) + bound >= limit && result == result;
      by_rounding |= stick.has_epilogue && largest_part + bound >= limit;
    } else if (value == value && result != result) {
      needed = magnitude;  // finite terms may overflow against an infinite one
    }
    needed *= unscaled * (1 + stick.growth);
    if (by_rounding || needed >= stick.accumulator_limit) {
      ++findings.order_overflows;
    } else if (needed >= limit) {
      ++findings.narrow_overflows;
      findings.rank(0, i);
    } else {
      ++findings.bad_nonfinite;
      findings.rank(cap * cap * cap, i);
    }
  }
};

}  // namespace parity
