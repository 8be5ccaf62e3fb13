// The tensor core's arithmetic on a CPU, for one vector of output columns at a time.
#pragma once

#include <algorithm>
#include <type_traits>

#include "formats.h"

namespace parity {

#if defined(__AVX512F__)
constexpr int vector_bytes = 64;
#elif defined(__AVX2__)
constexpr int vector_bytes = 32;
#else
constexpr int vector_bytes = 16;
#endif

using Floats = float __attribute__((vector_size(vector_bytes)));
using Ints = int32_t __attribute__((vector_size(vector_bytes)));
using Words = uint32_t __attribute__((vector_size(vector_bytes)));
constexpr int lanes = vector_bytes / 4;

// `TensorCore` in core/arch.py.
struct TensorCore {
  int32_t products, fraction_bits, exponent_floor, precision;
};

// significand * 2^exponent. Kept apart, the two neither overflow nor underflow in a product.
struct Numbers {
  Floats significand;  // below 2 in magnitude, or the infinity or NaN itself
  Ints exponent;       // a subnormal has its format's least; a zero has `zero_exponent`
};
constexpr int zero_exponent = -1000;  // so low that no product with a zero sets the alignment

inline Ints splat(int x) { return Ints{} + x; }
inline Ints larger(Ints x, Ints y) { return x > y ? x : y; }
inline Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
inline Words truncate(Floats x) { return Words(__builtin_convertvector(x, Ints)); }
inline Ints exponent_of(Floats x) { return (Ints(x) >> 23 & 0xFF) - 127; }

// 0 for an exponent below float's range.
inline Floats powers_of_two(Ints exponent) {
  return Floats(Words(larger(exponent + 127, Ints{})) << 23);
}

// Magnitudes from this one up are infinite or NaN.
template <class F>
constexpr int first_special() {
  if constexpr (std::is_same_v<F, E4m3>) {
    return F::nan;
  } else {
    return F::infinity;
  }
}

template <class F>
Numbers decode(Words bits) {
  constexpr int fraction_bits = F::precision - 1;
  constexpr uint32_t hidden = 1u << fraction_bits;
  const Ints magnitude = Ints(bits & (F::sign - 1u));
  const Ints field = magnitude >> fraction_bits;
  const Ints fraction = magnitude & int(hidden - 1);
  const Floats finite = to_floats(field == 0 ? fraction : fraction | int(hidden)) * (1.0f / hidden);
  const Ints special = fraction | int(Fp32::infinity);
  const Words unsigned_bits = Words(magnitude < first_special<F>() ? Ints(finite) : special);
  const Words sign = (bits & uint32_t(F::sign)) << (32 - 8 * sizeof(typename F::Bits));
  const Ints exponent = larger(field, splat(1)) + (F::min_exponent - 1);
  return {Floats(unsigned_bits | sign), magnitude == 0 ? splat(zero_exponent) : exponent};
}

// For one of the formats that are stored as `Bits`.
template <class Bits>
Numbers decode(Format format, Words bits) {
  if constexpr (sizeof(Bits) == 1) {
    return format == Format::e4m3 ? decode<E4m3>(bits) : decode<E5m2>(bits);
  } else if constexpr (sizeof(Bits) == 2) {
    return format == Format::fp16 ? decode<Fp16>(bits) : decode<Bf16>(bits);
  } else {
    return decode<Fp32>(bits);
  }
}

inline Floats encode(Numbers x) {
  const Floats finite = x.significand * powers_of_two(x.exponent);
  return x.exponent > Fp32::max_exponent ? x.significand : finite;
}

// (products + addend) * 2^unit, truncated toward zero to `precision` bits, in fp32's range.
inline Numbers truncate_sum(Words products, Words addend, Ints unit, int precision) {
  // Sixteen products just fit in 32 bits. With the addend they may wrap, and then the true sign is
  // the one that both parts share.
  const Words sum = products + addend;
  const Ints negative = Ints((products & addend) | (sum & (products | addend))) >> 31;
  const Words magnitude = (sum ^ Words(negative)) - Words(negative);

  // Drop the bits past the precision, and those below the least subnormal.
  const Ints excess = exponent_of(to_floats(Ints(magnitude >> precision))) + 1;
  const Ints dropped = larger(larger(excess, Fp32::least_exponent - unit), Ints{});
  const Floats kept = to_floats(Ints(magnitude >> Words(dropped)));

  const Ints scale = unit + dropped;
  const Ints exponent = larger(exponent_of(kept) + scale, splat(Fp32::min_exponent));
  const Ints finite = Ints(kept * powers_of_two(scale - exponent));
  const Ints bits = exponent > Fp32::max_exponent ? splat(Fp32::infinity) : finite;
  const Ints zero = kept == 0;
  return {Floats(zero ? Ints{} : bits | (negative & INT32_MIN)),
          zero ? splat(zero_exponent) : exponent};
}

// One step: c plus `count` products, of one row of A with a vector of B's columns.
inline Numbers step(const TensorCore& core, const float* a_significand, const int32_t* a_exponent,
                    const Numbers* b, int count, Numbers c) {
  Ints top = larger(c.exponent, splat(core.exponent_floor));
  for (int i = 0; i < count; ++i) top = larger(top, b[i].exponent + a_exponent[i]);
  const Ints unit = top - core.fraction_bits;

  Floats unscaled = c.significand;  // finite unless a term is not, and then it is the result
  const auto aligned_sum = [&](int begin, int end) {
    Words sum{};
    for (int i = begin; i < end; ++i) {
      const Floats product = b[i].significand * a_significand[i];  // exact: at most 22 bits
      sum += truncate(product * powers_of_two(b[i].exponent + a_exponent[i] - unit));
      unscaled += product;
    }
    return sum;
  };
  const Words products = aligned_sum(0, std::min(count, 16));
  // Only FP8 has more products, and its significands are small enough to leave room for c.
  const Words addend =
      aligned_sum(16, count) + truncate(c.significand * powers_of_two(c.exponent - unit));
  const Numbers sum = truncate_sum(products, addend, unit, core.precision);
  const Ints special = exponent_of(unscaled) > Fp32::max_exponent;
  return {special ? unscaled : sum.significand, special ? Ints{} : sum.exponent};
}

}  // namespace parity
