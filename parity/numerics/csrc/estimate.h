// Rounds an fp64 GEMM's result wherever its error bound leaves one answer.
#pragma once

#include "block.h"

namespace parity {

// A pass of its own: it runs at the speed of a GPU's memory only while it is this light.
template <class F>
struct RoundEstimate : Pass {
  using Bits = typename F::Bits;
  static constexpr uint32_t loads_in_flight = 8;
  Block block;
  Bits* rounded;

  int64_t cost() const { return block.strip_length; }

  HOST_DEVICE void visit(int64_t turn, NoSummary&, Histogram) const {
    const int64_t number = block.strips - 1 - turn;  // the GEMM's last rows are still in the cache
    const Strip strip = block.strip(number);
    block.open[number] = block.has_epilogue() ? round_all<true>(strip) : round_all<false>(strip);
  }

  // Returns a bit for each element that stays open.
  // Products of narrower operands, scaled or not, cannot overflow or underflow in fp64. In any
  // order the sum is off by at most K roundings of |a| . |b|, which the norms bound.
  template <bool HasEpilogue>
  HOST_DEVICE uint64_t round_all(Strip strip) const {
    // This spares Settle the many ties.
    const bool exact = !HasEpilogue && block.k == 1 && block.exact_terms;
    const double b_norm = block.b_norms[strip.matrix * block.n + strip.column];
    const double error_per_a_norm = exact ? 0 : b_norm * (block.k + 4) * 0x1p-52;
    uint64_t open = 0;
    for (uint32_t first = 0; first < strip.length; first += loads_in_flight) {
      double sums[loads_in_flight];
#pragma unroll
      for (uint32_t j = 0; j < loads_in_flight; ++j) {
        sums[j] = first + j < strip.length ? block.value[block.index(strip, first + j)] : 0;
      }
#pragma unroll
      for (uint32_t j = 0; j < loads_in_flight; ++j) {
        const uint32_t row = first + j;
        if (row >= strip.length) break;
        const double error = block.a_norms[strip.line + row] * error_per_a_norm;
        open |= uint64_t(!decides<HasEpilogue>(block.index(strip, row), sums[j], error)) << row;
      }
    }
    return open;
  }

  // What this writes for an open element, Settle replaces.
  template <bool HasEpilogue>
  HOST_DEVICE bool decides(uint32_t i, double value, double error) const {
    if constexpr (HasEpilogue) {
      const double addend = block.c ? block.beta * block.c[i] : 0;
      block.value[i] = value = block.alpha * value + addend;
      error = fabs(block.alpha) * error + fabs(addend) * 0x1p-51 + 0x1p-1022;
    }
    value += 0.0;  // an exact zero is positive
    const Bits below = F::round(value - error), above = F::round(value + error);
    rounded[i] = below;
    return finite(value + error) && below == above;
  }
};

}  // namespace parity
