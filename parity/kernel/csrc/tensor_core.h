// The tensor core's arithmetic on a CPU, for one vector of output columns at a time.
#pragma once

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
  int32_t products, fraction_bits, exponent_floor;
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

template <class F>
Numbers decode(Words bits) {
  constexpr int fraction_bits = F::precision - 1;
  constexpr uint32_t hidden = 1u << fraction_bits;
  const Ints magnitude = Ints(bits & (F::sign - 1u));
  const Ints field = magnitude >> fraction_bits;
  const Ints fraction = magnitude & int(hidden - 1);
  const Floats finite = to_floats(field == 0 ? fraction : fraction | int(hidden)) * (1.0f / hidden);
  const Ints special = fraction | int(Fp32::infinity);
  const Words unsigned_bits = Words(magnitude < int(F::infinity) ? Ints(finite) : special);
  const Words sign = (bits & uint32_t(F::sign)) << (32 - 8 * sizeof(typename F::Bits));
  const Ints exponent = larger(field, splat(1)) - F::max_exponent;
  return {Floats(unsigned_bits | sign), magnitude == 0 ? splat(zero_exponent) : exponent};
}

inline Floats encode(Numbers x) {
  const Floats finite = x.significand * powers_of_two(x.exponent);
  return x.exponent > Fp32::max_exponent ? x.significand : finite;
}

// (products + addend) * 2^unit, truncated toward zero to fp32.
inline Numbers truncate_sum(Words products, Words addend, Ints unit) {
  // Sixteen products just fit in 32 bits. With the addend they may wrap, and then the true sign is
  // the one that both parts share.
  const Words sum = products + addend;
  const Ints negative = Ints((products & addend) | (sum & (products | addend))) >> 31;
  const Words magnitude = (sum ^ Words(negative)) - Words(negative);

  // Drop the bits past the 24th, and those below the least subnormal.
  const Ints excess = exponent_of(to_floats(Ints(magnitude >> 24))) + 1;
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

  Words products{};
  Floats unscaled = c.significand;  // finite unless a term is not, and then it is the result
  for (int i = 0; i < count; ++i) {
    const Floats product = b[i].significand * a_significand[i];  // exact: at most 22 bits
    products += truncate(product * powers_of_two(b[i].exponent + a_exponent[i] - unit));
    unscaled += product;
  }
  const Words addend = truncate(c.significand * powers_of_two(c.exponent - unit));
  const Numbers sum = truncate_sum(products, addend, unit);
  const Ints special = exponent_of(unscaled) > Fp32::max_exponent;
  return {special ? unscaled : sum.significand, special ? Ints{} : sum.exponent};
}

}  // namespace parity
