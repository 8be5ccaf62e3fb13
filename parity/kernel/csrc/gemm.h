// One product and its plan, as both the twin and the CUDA kernels receive it.
#pragma once

#include "formats.h"

namespace parity {

// In the order of `MERGES` in core/plan.py.
enum class Merge : int32_t { wide, narrow, serial };

// A stack of matrices. Strides count elements, and may be 0.
struct Matrix {
  const void* data;
  int64_t batch_stride, row_stride, column_stride;

  template <class T>
  HOST_DEVICE const T* at(int64_t batch, int64_t row, int64_t column) const {
    return static_cast<const T*>(data) + batch * batch_stride + row * row_stride +
           column * column_stride;
  }
};

// out = alpha * a @ b^T + beta * c. `describe` in descriptor.py packs it.
struct Gemm {
  Matrix a;        // batch x M x K
  Matrix b;        // batch x N x K: with K last in both, one loader serves either operand
  Matrix c;        // batch x M x N in `out_format`; no data if it is absent or beta is 0
  void* out;       // batch x M x N, contiguous
  void* partials;  // splits x batch x M x N accumulators; only a GPU needs them
  int64_t batch, m, n, k;
  int64_t width, splits, lead;  // an unsplit product's width is K
  double alpha, beta;
  Format format, out_format;
  Merge merge;
  int16_t half_step, tf32;
};
static_assert(sizeof(Gemm) == 200, "descriptor.py packs the fields with no padding");

// Tensor-core steps start at `begin`, and start afresh at `rest`.
struct Slice {
  int64_t begin, rest, end;
};

HOST_DEVICE Slice slice_of(const Gemm& gemm, int64_t split) {
  const int64_t begin = split * gemm.width;
  const int64_t length = gemm.k - begin < gemm.width ? gemm.k - begin : gemm.width;
  return {begin, begin + (gemm.lead ? length % gemm.lead : 0), begin + length};
}

template <class T>
HOST_DEVICE constexpr T ceil_div(T x, T y) {
  return (x + y - 1) / y;
}

}  // namespace parity
