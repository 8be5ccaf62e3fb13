// Rounds the true alpha * a @ b + beta * c once. Each element goes only as far as it must: an
// fp64 estimate with an error bound, then a compensated sum, then a long accumulator.
#pragma once

#include "exact_sum.h"

namespace parity {

// `Block` in reference.py. The strides count elements; all else is contiguous.
struct Block {
  const double *a, *b, *c;
  const double *a_norms, *b_norms;
  double* value;  // in: an estimate of a @ b; out: the whole expression, nearly exact
  int64_t m, n, k;
  int64_t b_k_stride, b_n_stride;
  double alpha, beta;
};

template <class F>
struct RoundExactly : Pass {
  using Bits = typename F::Bits;
  Block block;
  Bits* rounded;

  struct Element {
    const double *a, *b;
    double c;
  };

  int64_t cost() const { return F::precision == 53 ? 1 + block.k / 4 : 1; }

  HOST_DEVICE const void* upcoming(int64_t i) const { return block.value + i; }

  HOST_DEVICE void visit(int64_t i, NoSummary&, Histogram) const {
    // Blocks are small enough for 32-bit division, which is much faster on a GPU.
    const uint32_t line = uint32_t(i) / uint32_t(block.n), column = i - line * block.n;
    const uint32_t matrix = line < block.m ? 0 : line / uint32_t(block.m);
    const double* b = block.b + matrix * block.k * block.n + column * block.b_n_stride;
    const Element element{block.a + line * block.k, b, block.c ? block.c[i] : 0};
    bool open = true;
    if constexpr (F::precision < 53) {
      const double norms = block.a_norms[line] * block.b_norms[matrix * block.n + column];
      open = !estimate_decides(i, norms, element.c);
    }
    const CompensatedSum dot = dot_where(open, element);
    if (open) rounded[i] = settle(dot, element, block.value[i]);
  }

  // Products of narrower operands are exact in fp64 and cannot overflow or underflow. In any order
  // the sum is off by less than K roundings of |a| . |b|, which the norms bound.
  HOST_DEVICE bool estimate_decides(int64_t i, double norms, double c) const {
    const double estimate = block.value[i], addend = block.beta * c;
    const double value = block.alpha * estimate + addend + 0.0;
    double error = (fabs(block.alpha) * norms * (block.k + 4) + 2 * fabs(addend)) * 0x1p-52;
    if (block.alpha != 1 || block.c) error += 0x1p-1022;
    const Bits below = F::round(value - error);
    if (!finite(value + error) || below != F::round(value + error)) return false;
    rounded[i] = below;
    if (value != estimate) block.value[i] = value;
    return true;
  }

  HOST_DEVICE CompensatedSum dot_of(Element element, int first, int step) const {
    CompensatedSum dot;
#pragma unroll 4
    for (int64_t k = first; k < block.k; k += step) {
      dot.add(element.a[k], element.b[k * block.b_k_stride]);
    }
    return dot;
  }

  // Few elements are open, and on a GPU each would hold up its warp. So the warp shares each sum.
  HOST_DEVICE CompensatedSum dot_where(bool open, Element element) const {
#ifdef __CUDA_ARCH__
    if (F::precision < 53 && block.k >= 512) {
      const unsigned group = __activemask(), lane = threadIdx.x % 32;
      CompensatedSum own;
      for (unsigned waiting = __ballot_sync(group, open); waiting; waiting &= waiting - 1) {
        const int owner = __ffs(waiting) - 1;
        const auto from_owner = [&](const double* pointer) {
          return reinterpret_cast<const double*>(__shfl_sync(group, uint64_t(pointer), owner));
        };
        const CompensatedSum part = dot_of({from_owner(element.a), from_owner(element.b), 0},
                                           __popc(group & ((1u << lane) - 1)), __popc(group));
        CompensatedSum whole;
        for (unsigned rest = group; rest; rest &= rest - 1) {
          const auto from_next = [&](double x) { return __shfl_sync(group, x, __ffs(rest) - 1); };
          whole.absorb(from_next(part.high), from_next(part.low), from_next(part.error()));
        }
        if (lane == owner) own = whole;
      }
      return own;
    }
#endif
    return open ? dot_of(element, 0, 1) : CompensatedSum{};
  }

  HOST_DEVICE Bits settle(const CompensatedSum& dot, Element element, double& value) const {
    CompensatedSum total;
    total.add(block.alpha, dot.high);
    total.add(block.alpha, dot.low);
    total.add(block.beta, element.c);
    value = total.high + total.low;
    double error = total.error();
    if (dot.error() != 0) error += larger(2 * fabs(block.alpha) * dot.error(), 0x1p-1022);
    if (!finite(value + error)) return settle_beyond_fp64(element, value);

    // A narrower format is reached through a double, whose own rounding must not decide a tie.
    if (F::precision < 53 && error != 0) error += fabs(value) * 0x1p-51;
    const Bits below = F::round(total.high + (total.low - error));
    const Bits above = F::round(total.high + (total.low + error));
    return below == above ? below : settle_exactly(element, value);
  }

  // An operand is not finite, or the compensated sum overflowed.
  HOST_DEVICE Bits settle_beyond_fp64(Element element, double& value) const {
    double specials = 0;
    for (int64_t k = 0; k < block.k; ++k) {
      const double a = element.a[k], b = element.b[k * block.b_k_stride];
      if (!finite(a) || !finite(b)) specials += a * b;
    }
    value = block.alpha * specials + (finite(element.c) ? 0 : block.beta * element.c);
    return finite(value) ? settle_exactly(element, value) : F::round(value);
  }

  HOST_DEVICE Bits settle_exactly(Element element, double& value) const {
    const auto alpha = LongAccumulator::split(block.alpha);
    LongAccumulator sum;
    for (int64_t k = 0; k < block.k; ++k) {
      const double a = alpha.negative ? -element.a[k] : element.a[k];
      sum.add(a, element.b[k * block.b_k_stride], alpha.exponent);
    }
    sum.multiply(alpha.significand);
    sum.add(block.beta, element.c, 0);
    const bool negative = sum.take_sign();
    // A finite sum past fp64's range stays finite here, to tell it from an infinite operand.
    value = Fp64::widen(smaller(sum.round<Fp64>(), Fp64::infinity - 1)) * (negative ? -1 : 1);
    return sum.round<F>() | (negative ? F::sign : 0);
  }
};

}  // namespace parity
