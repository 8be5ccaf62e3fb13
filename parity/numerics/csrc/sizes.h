// The sizes of an operand's elements, from which the verdicts bound a sum's errors.
#pragma once

#include "pass.h"

namespace parity {

// An element is live if it is finite and not zero. Its size is then at least `least`, and else 0.
struct Sizes : Pass {
  const double* values;
  double least;
  double *sizes, *live;

  HOST_DEVICE void visit(int64_t i, NoSummary&, Histogram) const {
    const bool is_live = finite(values[i]) && values[i] != 0;
    sizes[i] = is_live ? larger(fabs(values[i]), least) : 0;
    live[i] = is_live;
  }
};

}  // namespace parity
