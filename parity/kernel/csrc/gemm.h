// One product and its plan, as both the twin and the CUDA kernels receive it.
#pragma once

#include "formats.h"

namespace parity {

// In the order of `MERGES` and `SCALINGS` in core/plan.py.
enum class Merge : int32_t { wide, narrow, serial };
enum class Scaling : int16_t { joint, a_first, b_first };
// After `none`, in the order of `ACTIVATIONS` in core/choices.py.
enum class Activation : int16_t { none, relu, gelu, gelu_tanh };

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

// An operand's scales: one float for each block of 2^line_shift lines by 2^depth_shift values of k.
// A line is a row of A or a column of B.
struct Scale {
  static constexpr int whole = 62;  // the shift of a side that is all one block

  Matrix values;  // no data if the product has no scales
  int32_t line_shift, depth_shift;

  HOST_DEVICE const float* at(int64_t batch, int64_t line, int64_t k) const {
    return values.at<float>(batch, line >> line_shift, k >> depth_shift);
  }
};

// out = activation(alpha * (a * scale_a) @ (b * scale_b)^T + beta * c). `describe` in
// descriptor.py packs it.
struct Gemm {
  Matrix a;        // batch x M x K
  Matrix b;        // batch x N x K: with K last in both, one loader serves either operand
  Matrix c;        // batch x M x N in `out_format`; no data if it is absent or beta is 0
  void* out;       // batch x M x N, contiguous
  void* partials;  // splits x batch x M x N accumulators, if a GPU's second kernel finishes
  int64_t batch, m, n, k;
  int64_t width, splits, lead;  // an unsplit product's width is K
  double alpha, beta;
  Format format, out_format;
  Merge merge;
  int16_t half_step, tf32;
  Scale scale_a, scale_b;
  int64_t promote;  // 0 unless the operands are FP8
  Format b_format;
  Scaling scaling;
  Activation activation;
};
static_assert(sizeof(Gemm) == 296, "descriptor.py packs the fields with no padding");

HOST_DEVICE bool is_fp8(Format format) { return format == Format::e4m3 || format == Format::e5m2; }
HOST_DEVICE bool is_8_bit(Format format) { return is_fp8(format) || format == Format::int8; }

// The values of k over which neither scale changes.
HOST_DEVICE int64_t scale_depth(const Gemm& gemm) {
  const int a = gemm.scale_a.depth_shift, b = gemm.scale_b.depth_shift;
  return int64_t(1) << (a < b ? a : b);
}

// Scales that change along K multiply each run as it is promoted. Others multiply the whole sum.
HOST_DEVICE bool scales_runs(const Gemm& gemm) {
  return gemm.scale_a.depth_shift + gemm.scale_b.depth_shift < 2 * Scale::whole;
}
HOST_DEVICE bool scales_sum(const Gemm& gemm) {
  return gemm.scale_a.values.data && !scales_runs(gemm);
}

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
