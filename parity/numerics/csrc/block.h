// A block of the reference: the true alpha * a @ b + beta * c, rounded once. Each element goes only
// as far as it must: estimate.h decides most, and settle.h the rest.
#pragma once

#include "pass.h"

namespace parity {

// What one visit takes: up to 64 elements down a column, so that it divides to find only the first.
struct Strip {
  uint32_t matrix, line, column, length;  // `line` counts the rows of all matrices
};

// `Block` in reference.py. The strides count elements; all else is contiguous.
struct Block {
  const double *a, *b, *c;
  const double *a_norms, *b_norms;
  double* value;   // in: an estimate of a @ b; out: the whole expression, nearly exact
  uint64_t* open;  // for each strip, a bit for each undecided element; null with no estimate
  int64_t strips, strips_per_column, strip_length;
  int64_t m, n, k;
  int64_t b_k_stride, b_n_stride;
  double alpha, beta;
  int64_t exact_terms;  // fp64 holds each product of two elements; it does not once they are scaled

  HOST_DEVICE bool has_epilogue() const { return alpha != 1 || c; }

  // Blocks are small enough for 32-bit indices, which are much faster on a GPU.
  HOST_DEVICE Strip strip(uint32_t number) const {
    const uint32_t band = number / uint32_t(n), matrix = band / uint32_t(strips_per_column);
    const uint32_t row = (band - matrix * strips_per_column) * strip_length;
    const uint32_t line = matrix * m + row, column = number - band * n;
    return {matrix, line, column, smaller<uint32_t>(strip_length, m - row)};
  }

  HOST_DEVICE uint32_t index(Strip strip, uint32_t row) const {
    return (strip.line + row) * uint32_t(n) + strip.column;
  }
};

}  // namespace parity
