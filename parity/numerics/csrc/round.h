// Rounds doubles to a format.
#pragma once

#include "pass.h"

namespace parity {

template <class F>
struct Round : Pass {
  const double* values;
  typename F::Bits* rounded;

  HOST_DEVICE void visit(int64_t i, NoSummary&, Histogram) const {
    rounded[i] = F::round(values[i]);
  }
};

}  // namespace parity
