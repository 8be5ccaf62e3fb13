// Sums of products of doubles: a fast one that knows its own error, and one that has none.
#pragma once

#include "pass.h"

namespace parity {

// Ogita, Rump and Oishi's Dot2: the sum is high + low, to within error().
struct CompensatedSum {
  double high = 0, low = 0;
  double low_magnitude = 0, terms = 0, underflows = 0, inherited_error = 0;

  HOST_DEVICE void add(double x, double y) {
    const double product = x * y, product_error = fma(x, y, -product);
    const double sum = high + product, part = sum - high;
    const double sum_error = (high - (sum - part)) + (product - part);
    high = sum;
    low += product_error + sum_error;
    low_magnitude += fabs(product_error) + fabs(sum_error);
    terms += 1;
    // Below this, the product's error is itself rounded.
    underflows += fabs(product) < 0x1p-900 && x != 0 && y != 0;
  }

  HOST_DEVICE void absorb(double other_high, double other_low, double other_error) {
    add(other_high, 1);
    add(other_low, 1);
    inherited_error += 2 * other_error;
  }

  HOST_DEVICE double error() const {
    return low_magnitude * (terms + 2) * 0x1p-51 + underflows * 0x1p-1022 + inherited_error;
  }
};

// A two's-complement fixed-point number that holds any sum of products of three doubles.
class LongAccumulator {
  using Wide = unsigned __int128;
  static constexpr int least_exponent = -3 * 1074;
  static constexpr int limb_count = (3 * 1024 - least_exponent + 64) / 64 + 3;
  uint64_t limbs[limb_count] = {};

  HOST_DEVICE bool bit(int place) const { return limbs[place / 64] >> place % 64 & 1; }

 public:
  // A finite double as an integer times a power of two.
  struct Parts {
    uint64_t significand;
    int exponent;
    bool negative;
  };

  static HOST_DEVICE Parts split(double x) {
    const uint64_t bits = bit_cast<uint64_t>(x);
    const int field = int(bits >> 52 & 0x7FF);
    const uint64_t hidden = uint64_t(field != 0) << 52;
    return {(bits & ((uint64_t(1) << 52) - 1)) | hidden, larger(field, 1) - 1075, bits >> 63 != 0};
  }

  // Adds x * y * 2^exponent.
  HOST_DEVICE void add(double x, double y, int exponent) {
    const Parts left = split(x), right = split(y);
    const Wide product = Wide(left.significand) * right.significand;
    const int place = left.exponent + right.exponent + exponent - least_exponent;
    const Wide rest = product >> (64 - place % 64);
    const uint64_t first = uint64_t(product) << place % 64;
    const uint64_t words[3] = {first, uint64_t(rest), uint64_t(rest >> 64)};
    const bool subtract = left.negative != right.negative;
    uint64_t carry = 0;
    for (int i = 0, limb = place / 64; limb < limb_count && (i < 3 || carry); ++i, ++limb) {
      const Wide change = Wide(i < 3 ? words[i] : 0) + carry;
      const Wide total = subtract ? limbs[limb] - change : limbs[limb] + change;
      limbs[limb] = uint64_t(total);
      carry = total >> 64 != 0;
    }
  }

  HOST_DEVICE void multiply(uint64_t factor) {
    Wide carry = 0;
    for (uint64_t& limb : limbs) {
      carry += Wide(limb) * factor;
      limb = uint64_t(carry);
      carry >>= 64;
    }
  }

  // Leaves the magnitude, and says whether the number was negative.
  HOST_DEVICE bool take_sign() {
    if (!bit(64 * limb_count - 1)) return false;
    bool carry = true;
    for (uint64_t& limb : limbs) {
      limb = ~limb + carry;
      carry = carry && limb == 0;
    }
    return true;
  }

  // The magnitude's bits, rounded to nearest with ties to even.
  template <class F>
  HOST_DEVICE typename F::Bits round() const {
    int top = limb_count - 1;
    while (top > 0 && limbs[top] == 0) --top;
    const int leading = 64 * top + bit_length(limbs[top]) - 1;
    if (leading + least_exponent > F::max_exponent) return F::infinity;
    const int lowest = F::least_exponent - least_exponent;
    const int last = larger(leading - F::precision + 1, lowest), half = last - 1;
    uint64_t significand = 0;
    for (int place = leading; place >= last; --place) significand = 2 * significand + bit(place);
    bool sticky = (limbs[half / 64] & ((uint64_t(1) << half % 64) - 1)) != 0;
    for (int limb = 0; limb < half / 64; ++limb) sticky |= limbs[limb] != 0;
    significand += bit(half) && (sticky || significand % 2);
    return typename F::Bits((uint64_t(last - lowest) << (F::precision - 1)) + significand);
  }
};

}  // namespace parity
