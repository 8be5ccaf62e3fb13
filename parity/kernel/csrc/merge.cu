// Adds the slices' partial sums in rising k, and finishes each output element.

#include "grid.cuh"

namespace parity {
namespace {

constexpr int threads = 256;
constexpr int in_flight = 8;  // loads that a thread issues before it needs the first

template <class Sum>
__global__ void __launch_bounds__(threads) merge_kernel(const __grid_constant__ Gemm gemm) {
  const int64_t elements = gemm.batch * gemm.m * gemm.n, stride = int64_t(gridDim.x) * threads;
  follow_previous_kernel();
  for (int64_t i = int64_t(blockIdx.x) * threads + threadIdx.x; i < elements; i += stride) {
    const Sum* next = static_cast<const Sum*>(gemm.partials) + i;
    Sum total = 0;
    for (int64_t split = 0; split < gemm.splits; split += in_flight) {
      const int count = min(gemm.splits - split, int64_t(in_flight));
      Sum partials[in_flight];
#pragma unroll
      for (int j = 0; j < in_flight; ++j, next += elements) partials[j] = j < count ? *next : 0;
#pragma unroll
      for (int j = 0; j < in_flight; ++j) {
        if (j < count) total = merge(gemm, split + j, total, partials[j]);
      }
    }
    // Only c needs the element's coordinates, which cost two long divisions.
    const int64_t line = gemm.c.data ? i / gemm.n : 0, batch = gemm.c.data ? line / gemm.m : 0;
    finish(gemm, batch, line - batch * gemm.m, i - line * gemm.n, total);
  }
}

}  // namespace

cudaError_t launch_merge(const Gemm& gemm, const Launch& launch) {
  const int64_t blocks = ceil_div<int64_t>(gemm.batch * gemm.m * gemm.n, threads);
  const auto kernel = gemm.format == Format::fp64 ? merge_kernel<double> : merge_kernel<float>;
  return start(kernel, {min(blocks, max_blocks), threads}, launch, gemm);
}

}  // namespace parity
