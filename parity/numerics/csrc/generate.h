// Operands as a function of a key and an index. Only integer arithmetic and correctly rounded
// +, *, / and sqrt are used, so every CPU and GPU makes the same bytes. Stored runs depend on it.
#pragma once

#include "pass.h"

namespace parity {

enum class Family : int64_t {
  normal, uniform, positive, integers, cancelling, wide, outliers, subnormal, huge, nonfinite,
  single, zeros
};
enum class Role : int64_t { left, right, addend, scale };

// In (0, 1), with all 52 fraction bits random.
HOST_DEVICE double unit_interval(uint64_t bits) { return (double(bits >> 12) + 0.5) * 0x1p-52; }

HOST_DEVICE double logarithm(double x) {
  const int exponent = int(bit_cast<uint64_t>(x * 1.4142135623730951) >> 52) - 1023;
  const double near_one = x * power_of_two(-exponent);
  const double ratio = (near_one - 1) / (near_one + 1), z = ratio * ratio;
  const double series = 1 + z * (1. / 3 + z * (1. / 5 + z * (1. / 7 + z * (1. / 9))));
  return 2 * ratio * series + exponent * 0.6931471805599453;
}

// For angles within a quarter turn of zero.
HOST_DEVICE double sine(double x) {
  const double z = x * x;
  const double tail = 1. / 5040 - z * (1. / 362880 - z * (1. / 39916800));
  return x * (1 - z * (1. / 6 - z * (1. / 120 - z * tail)));
}

// Box and Muller's transform.
HOST_DEVICE double standard_normal(uint64_t bits) {
  const double radius = sqrt(-2 * logarithm((double(bits >> 32) + 0.5) * 0x1p-32));
  return radius * sine((double(int32_t(bits)) + 0.5) * 0x1p-32 * 3.141592653589793);
}

// Fills a batch of lines that run along K: the rows of `a`, or the columns of `b`.
template <class F>
struct Generate : Pass {
  typename F::Bits* out;
  const int64_t* line_ids;  // which lines of the whole operand these are; null for all of them
  int64_t lines;            // in one matrix of `out`
  int64_t length;
  uint64_t key;
  Family family;
  Role role;
  int range;  // the largest exponent of the operands' format, which the addend's may exceed

  HOST_DEVICE void visit(int64_t i, NoSummary&, Histogram) const {
    const bool columns = role == Role::right;
    const int64_t k = columns ? i / lines % length : i % length;
    const int64_t line = columns ? i / (lines * length) * lines + i % lines : i / length;
    const int64_t id = line_ids ? line_ids[line] : line;
    if constexpr (F::precision == Fp32::precision) {
      if (role == Role::scale) return void(out[i] = F::round(scale(id * length + k)));
    }
    out[i] = F::round(fitted(value(id, k)));
  }

  // The one-byte formats have so little range that a finite value must be kept inside it.
  HOST_DEVICE double fitted(double x) const {
    if constexpr (is_integer<F>) {
      const bool within_one = family == Family::uniform || family == Family::positive ||
                              family == Family::cancelling;
      if (family == Family::integers) return x;
      const double int8 = family == Family::single ? x : x * (within_one ? 128 : 32);
      if (!has_four_bits()) return int8;
      return smaller(larger(family == Family::single ? floor(x / 16) : int8 / 12, -8.0), 7.0);
    } else if constexpr (sizeof(typename F::Bits) == 1) {
      if (has_four_bits()) return nearest_e2m1(family == Family::integers ? x : 2 * x);
      const double largest = 1.75 * power_of_two(F::max_exponent);
      return finite(x) ? smaller(larger(x, -largest), largest) : x;
    } else {
      return x;
    }
  }

  // int4 and e2m1, which are held as int8 and e4m3.
  HOST_DEVICE bool has_four_bits() const { return range == 2; }

  static HOST_DEVICE double nearest_e2m1(double x) {
    const double size = fmin(fabs(x), 6.0), step = size < 2 ? 0.5 : size < 4 ? 1 : 2;
    return x == x ? copysign(rint(size / step) * step, x) : 0;
  }

  // From 1/8 to 2. Neighbours are far apart, so that a scale in the wrong place shows.
  // `single` has tiny and huge ones.
  HOST_DEVICE double scale(uint64_t index) const {
    const uint64_t bits = draw(0, index);
    const double significand = family == Family::integers ? 1 : 1 + unit_interval(bits);
    const int exponent = family == Family::single ? int(bits % 41) - 24 : -int(bits % 4);
    return significand * power_of_two(exponent);
  }

  HOST_DEVICE uint64_t draw(int stream, uint64_t counter) const {
    return random_bits(key ^ uint64_t(stream) << 56, counter);
  }

  HOST_DEVICE double value(int64_t line, int64_t k) const {
    const uint64_t index = line * length + k, bits = draw(0, index);
    switch (family) {
      case Family::uniform: return 2 * unit_interval(bits) - 1;
      case Family::positive: return unit_interval(bits);
      case Family::integers: return double(int(bits % 9) - 4);
      case Family::cancelling: return cancelling(index, k);
      case Family::nonfinite: return with_specials(standard_normal(bits), line, k);
      case Family::single: return single(bits, line, k);
      case Family::zeros: return draw(2, line) % 4 == 0 ? 0 : standard_normal(bits);
      default: return standard_normal(bits) * power_of_two(exponent(line, k));
    }
  }

  // Each row of `a` has one live term, so no order of summation hides what became of a value.
  HOST_DEVICE double single(uint64_t bits, int64_t line, int64_t k) const {
    if (role == Role::left && int64_t(draw(2, line) % length) != k) return 0;
    if constexpr (is_integer<F>) {
      return bits % 4 ? double(int(bits >> 56) - 128) : bits >> 63 ? 127.0 : -128.0;
    } else {
      // A product stays inside the format's range. The one-byte formats have wider outputs.
      const int most = sizeof(typename F::Bits) == 1 ? range : range / 2 - 2;
      const int exponent = int(draw(1, line * length + k) % (2 * most + 1)) - most;
      return standard_normal(bits) * power_of_two(exponent);
    }
  }

  // The second half of K takes back nearly all that the first half added.
  HOST_DEVICE double cancelling(uint64_t index, int64_t k) const {
    const int64_t half = (length + 1) / 2;
    const double first = unit_interval(draw(0, k < half ? index : index - half));
    if (k < half || role == Role::right) return first;
    return -first * (1 + (unit_interval(draw(1, index)) - 0.5) / 32);
  }

  // One line in eight holds an infinity or a NaN. Zeros make infinity times zero happen.
  HOST_DEVICE double with_specials(double normal, int64_t line, int64_t k) const {
    const uint64_t own = draw(1, line * length + k);
    const uint64_t choice = role == Role::addend ? own : draw(2, line);
    if (choice % 8 == 1 && (role == Role::addend || int64_t((choice >> 8) % length) == k)) {
      const double infinity = bit_cast<double>(Fp64::infinity);
      return choice >> 62 == 0 ? bit_cast<double>(Fp64::nan) : copysign(infinity, normal);
    }
    return own % 16 == 0 ? 0 : normal;
  }

  HOST_DEVICE int exponent(int64_t line, int64_t k) const {
    switch (family) {
      case Family::wide:
        return int(draw(1, line * length + k) % (range / 4 * 2 + 1)) - range / 4;
      case Family::outliers:
        return role == Role::right ? -4 : draw(1, k) % 128 == 0 || k == length / 3 ? 6 : 0;
      case Family::subnormal:  // half of the columns lift the products back into the normal range
        return role == Role::right ? int(line % 2) * (range / 2) : 1 - range;
      case Family::huge: {
        const int both = range - bit_length(length) / 2;
        return role == Role::addend ? range - 3 : role == Role::left ? both / 2 : both - both / 2;
      }
      default: return 0;
    }
  }
};

}  // namespace parity
