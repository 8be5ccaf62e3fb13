// Rounds the elements that are still open: by a compensated sum, or else by a long accumulator.
#pragma once

#include "block.h"
#include "exact_sum.h"

namespace parity {

template <class F>
struct Settle : Pass {
  using Bits = typename F::Bits;
  static constexpr bool estimated = F::precision < 53;  // if not, a strip is one open element
  Block block;
  Bits* rounded;

  struct Element {
    const double *a, *b;
    double c;
    uint32_t index;
  };

  int64_t cost() const { return estimated ? block.strip_length : 1 + block.k / 4; }

  HOST_DEVICE void visit(int64_t number, NoSummary&, Histogram) const {
    uint64_t open = estimated ? block.open[number] : 1;
#ifdef __CUDA_ARCH__
    if (estimated && block.k >= 512) return visit_as_a_warp(number, open);
#endif
    if (!open) return;
    for (const Strip strip = block.strip(number); open; open &= open - 1) {
      const Element element = first_open(strip, open);
      rounded[element.index] = settle(dot_of(element, 0, 1), element, block.value[element.index]);
    }
  }

  HOST_DEVICE Element first_open(Strip strip, uint64_t open) const {
    const uint32_t row = bit_length(open & -open) - 1, i = block.index(strip, row);
    const double* b = block.b + strip.matrix * block.k * block.n + strip.column * block.b_n_stride;
    return {block.a + (strip.line + row) * block.k, b, block.c ? block.c[i] : 0, i};
  }

  HOST_DEVICE CompensatedSum dot_of(Element element, int first, int step) const {
    CompensatedSum dot;
#pragma unroll 8
    for (int64_t k = first; k < block.k; k += step) {
      dot.add(element.a[k], element.b[k * block.b_k_stride]);
    }
    return dot;
  }

#ifdef __CUDACC__
  // Few elements are open, and a long sum would hold up its warp. So the warp shares each sum.
  __device__ void visit_as_a_warp(uint32_t number, uint64_t open) const {
    const unsigned group = __activemask(), lane = threadIdx.x % 32;
    for (unsigned waiting; (waiting = __ballot_sync(group, open != 0)); open &= open - 1) {
      CompensatedSum own;
      for (; waiting; waiting &= waiting - 1) {
        const int owner = __ffs(waiting) - 1;
        const auto owners = [&](auto x) { return __shfl_sync(group, x, owner); };
        const Element element = first_open(block.strip(owners(number)), owners(open));
        const CompensatedSum dot = shared_dot(group, element);
        if (lane == owner) own = dot;
      }
      if (!open) continue;
      const Element element = first_open(block.strip(number), open);
      rounded[element.index] = settle(own, element, block.value[element.index]);
    }
  }

  __device__ CompensatedSum shared_dot(unsigned group, Element element) const {
    const unsigned lanes_below = (1u << threadIdx.x % 32) - 1;
    const CompensatedSum part = dot_of(element, __popc(group & lanes_below), __popc(group));
    CompensatedSum whole;
    for (unsigned rest = group; rest; rest &= rest - 1) {
      const auto from_next = [&](double x) { return __shfl_sync(group, x, __ffs(rest) - 1); };
      whole.absorb(from_next(part.high), from_next(part.low), from_next(part.error()));
    }
    return whole;
  }
#endif

  HOST_DEVICE Bits settle(const CompensatedSum& dot, Element element, double& value) const {
    // The usual open element is an exact tie.
    if (!block.has_epilogue() && dot.error() == 0) return F::round(value = dot.high);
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
