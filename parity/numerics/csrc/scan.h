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
  const double *row_terms, *column_terms;  // how many values of each line are not zero
  double alpha;
  double unit;       // the accumulator's unit roundoff
  double step_unit;  // the most that an FP8 step cuts from a term, beside the largest; else 0
  double weight_unit;  // the unit roundoff of decoded weights, if there are any
  double underflow;  // the most that one rounding among subnormals can add
  double least_scale;
  double accumulator_limit;
  double quiet_by_spread, quiet_by_scale;  // the most noise that can hide no named loss
  int64_t rows, columns;
  int64_t has_epilogue;
  int64_t last_roundings;  // those that scales, alpha and the addend may add
  int64_t few_outputs;  // too few for statistics, so that only the bound can show a fault
  int64_t many_outputs;
};

// Of one block, whose counts fit 32 bits. gpu.cu limits the size of this structure.
struct Findings {
  int32_t judged = 0;  // finite on both sides
  int32_t inexact = 0;
  int32_t beyond_bound = 0;
  int32_t bad_nonfinite = 0;
  int32_t order_overflows = 0;
  int32_t narrow_overflows = 0;  // only partial sums in the output format could have overflowed
  int32_t loud = 0;              // past the bound for a sum that never strays from its own size
  int32_t polled = 0;            // some term is not zero, and they were tested for the next
  int32_t sensitive = 0;         // a lost term would show in them, and so would zero or NaN
  int32_t worst_index = 0;
  // Sums of squared errors, each divided by what its name says. The last covers `sensitive` only.
  double excess_by_quiet = 0, excess_by_scale = 0, excess_by_term = 0;
  double worst_rank = -1, worst_value = 0, worst_exact = 0;

  HOST_DEVICE void rank(double rank, int64_t index, double value, double exact) {
    if (rank > worst_rank || (rank == worst_rank && index < worst_index)) {
      worst_rank = rank;
      worst_index = int32_t(index);
      worst_value = value;
      worst_exact = exact;
    }
  }

  HOST_DEVICE void merge(const Findings& other) {
    judged += other.judged;
    inexact += other.inexact;
    beyond_bound += other.beyond_bound;
    bad_nonfinite += other.bad_nonfinite;
    order_overflows += other.order_overflows;
    narrow_overflows += other.narrow_overflows;
    loud += other.loud;
    polled += other.polled;
    sensitive += other.sensitive;
    excess_by_quiet += other.excess_by_quiet;
    excess_by_term += other.excess_by_term;
    excess_by_scale += other.excess_by_scale;
    rank(other.worst_rank, other.worst_index, other.worst_value, other.worst_exact);
  }
};

template <class F>
struct Scan : Pass {
  using Summary = Findings;
  using Bits = typename F::Bits;
  // Ranks order the elements: a bad NaN or infinity, then errors past the bound, then the rest.
  static constexpr double cap = 1e30;
  static constexpr uint32_t poll_stride = 29;  // a prime, so as to fall in step with few widths
  Yardstick stick;
  const Bits *results, *rounded;

  HOST_DEVICE void visit(int64_t i, Findings& findings, Histogram) const {
    const Bits bits = F::canonical(results[i]), right = rounded[i];
    const bool exact = bits == right || F::magnitude(bits | right) == 0;
    // A share of the elements is enough to tell whether a lost term would show.
    const bool polled = (!stick.many_outputs || uint32_t(i) % poll_stride == 0) &&
                        F::is_finite(right) && stick.magnitude[i] > 0;
    findings.judged += exact && F::is_finite(bits);
    if (exact && !polled) return;

    const double terms = count_terms(i), roundings = 1.25 * terms + stick.last_roundings;
    // The worst error of truncated sums, relative to the largest partial sum. A tensor core
    // truncates each product, and the sum once for every four or more.
    const double growth = 2 * stick.unit * roundings * (1 + 2 * stick.unit * roundings);
    const bool sensitive = polled && shows_a_lost_term(i, terms, growth) && shows_filler(i, growth);
    findings.polled += polled;
    findings.sensitive += sensitive;
    if (exact) return;

    ++findings.inexact;
    const double value = stick.value[i], addend = stick.addend ? stick.addend[i] : 0;
    const double magnitude = stick.magnitude[i] + (finite(addend) ? fabs(addend) : 0);
    // No partial sum, in any order, exceeds the total of the terms of one sign.
    // Nor, in a finite result, does one exceed fp64's range before alpha scales it.
    const double reach = magnitude / 2 + fabs(value) / 2;
    const double ceiling = growth * 0x1.fffffffffffffp1023 * larger(1.0, fabs(stick.alpha));
    // A promoted run has at most 128 terms. A subnormal one can raise the unit 64 times.
    const double cuts = stick.step_unit > 0 ? stick.step_unit * (128 + 64) * magnitude : 0;
    // A weight may be rounded without its zero point, and again with its scale.
    const double decoding = stick.weight_unit > 0 ? 2.01 * stick.weight_unit * magnitude : 0;
    const double bound = smaller(growth * reach, ceiling) + stick.underflow * roundings +
                         second_rounding(i, addend) + cuts + decoding;
    if (!F::is_finite(bits) || !finite(value)) {
      return nonfinite(i, magnitude, growth, bound, findings);
    }

    const double error = fabs(F::widen(bits) - value), gap = gap_to(bits, value);
    const double spread = larger(larger(stick.spread[i], fabs(addend)), stick.least_scale);
    const double scale = larger(spread, fabs(value));
    // The squared error beyond that of the correctly rounded result estimates, without bias, the
    // squared error before the last rounding.
    const double least = F::is_finite(right) ? fabs(F::widen(right) - value) : error - gap;
    const double per_scale = 1 / scale, share = spread * per_scale;
    const double excess = smaller((error - least) * per_scale * ((error + least) * per_scale), cap);
    // Rounding errors add up as a random walk, and a tensor core's truncation adds a drift.
    const double usual = stick.unit * (4 * sqrt(terms) + 4 + terms / 8);
    const double quiet =
        smaller(smaller(usual, stick.quiet_by_spread) * share, stick.quiet_by_scale);
    ++findings.judged;
    findings.excess_by_quiet += excess / (quiet * quiet);
    findings.excess_by_scale += excess;
    if (sensitive) {
      const double per_term = scale / stick.magnitude[i] * terms;
      findings.excess_by_term += excess * per_term * per_term;
    }
    findings.beyond_bound += gap > bound;
    findings.loud += gap > growth * scale;
    rank(i, smaller(gap * per_scale, cap) * (gap > bound ? cap : 1), findings);
  }

  HOST_DEVICE void rank(int64_t i, double rank, Findings& findings) const {
    if (rank >= findings.worst_rank) findings.rank(rank, i, F::widen(results[i]), F::widen(rounded[i]));
  }

  // At least as many as the terms of this sum that are not zero. Only those can be rounded.
  HOST_DEVICE double count_terms(int64_t i) const {
    // A block has fewer than 2^32 elements, and 32-bit division is much faster.
    const uint32_t row = uint32_t(i) / uint32_t(stick.columns), matrix = row / uint32_t(stick.rows);
    const int64_t column = i - (row - int64_t(matrix)) * stick.columns;
    return smaller(stick.row_terms[row], stick.column_terms[column]);
  }

  // Whether a term of the mean size exceeds the output's step and all that rounding is allowed.
  HOST_DEVICE bool shows_a_lost_term(int64_t i, double terms, double growth) const {
    const double step = step_at(int(F::magnitude(rounded[i]) >> (F::precision - 1)));
    const double value = fabs(stick.value[i]), spread = stick.spread[i];
    const double allowed = stick.few_outputs ? 2 * growth * larger(value, spread)
                                             : stick.unit * (terms * value + 8 * spread);
    // The cuts in FP8 steps add up as a walk, and as a drift in sums that leave their spread.
    const double cuts = stick.step_unit * 8 * (spread + 4 * larger(value - 3 * spread, 0.0));
    return stick.magnitude[i] > terms * (step + allowed + (stick.step_unit > 0 ? cuts : 0));
  }

  // Whether zero lies past the bound, and no order of summation could give NaN.
  HOST_DEVICE bool shows_filler(int64_t i, double growth) const {
    const double value = fabs(stick.value[i]), addend = stick.addend ? stick.addend[i] : 0;
    const double magnitude = stick.magnitude[i] + fabs(addend);
    return value > growth * (magnitude / 2 + value / 2) + second_rounding(i, addend) &&
           F::magnitude(rounded[i]) != 0 && magnitude / 2 - value / 2 < F::widen(F::infinity - 1);
  }

  // How far `value` is from the numbers that round to `bits`.
  static HOST_DEVICE double gap_to(Bits bits, double value) {
    const double result = F::widen(bits);
    const bool inwards = result != 0 && (value < result) == (result > 0);
    const int field = int((F::magnitude(bits) - inwards) >> (F::precision - 1));
    return larger(fabs(result - value) - step_at(field) / 2, 0.0);
  }

  // The distance between neighbouring numbers that have this exponent field.
  static HOST_DEVICE double step_at(int field) {
    return power_of_two(larger(field, 1) - F::max_exponent) * power_of_two(1 - F::precision);
  }

  // Frameworks may round the product to the output format before they scale it or add to it.
  HOST_DEVICE double second_rounding(int64_t i, double addend) const {
    if (!stick.has_epilogue || F::precision >= 24) return 0;
    const double scaled_terms = stick.alpha != 1 ? stick.magnitude[i] : 0;
    const double rounded_parts = 2 * fabs(stick.value[i] - addend) + fabs(addend) + scaled_terms;
    const double subnormal = power_of_two(F::least_exponent) * (1 + fabs(stick.alpha));
    return rounded_parts * power_of_two(-F::precision) + subnormal;
  }

  HOST_DEVICE void nonfinite(int64_t i, double magnitude, double growth, double bound,
                             Findings& findings) const {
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
    needed *= unscaled * (1 + growth);
    if (by_rounding || needed >= stick.accumulator_limit) {
      ++findings.order_overflows;
    } else if (needed >= limit) {
      ++findings.narrow_overflows;
      rank(i, 0, findings);
    } else {
      ++findings.bad_nonfinite;
      rank(i, cap * cap * cap, findings);
    }
  }
};

}  // namespace parity
