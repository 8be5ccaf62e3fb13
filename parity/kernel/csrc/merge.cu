// Adds the slices' partial sums in rising k, and finishes each output element. A product with an
// activation comes here even if it has one slice.

#include "grid.cuh"

namespace parity {
namespace {

constexpr int threads = 256;

// A thread takes `Each` elements, and loads `InFlight` slices of them before it needs the first.
template <class Sum, bool Extras, int Each, int InFlight>
__global__ void __launch_bounds__(threads) merge_kernel(const __grid_constant__ Gemm gemm) {
  const int64_t elements = gemm.batch * gemm.m * gemm.n, span = threads * Each;
  follow_previous_kernel();
  const int64_t stride = gridDim.x * span;
  for (int64_t first = blockIdx.x * span + threadIdx.x; first < elements; first += stride) {
    const Sum* next = static_cast<const Sum*>(gemm.partials) + first;
    const int own = min(ceil_div<int64_t>(elements - first, threads), int64_t(Each));
    Sum totals[Each] = {};
    for (int64_t split = 0; split < gemm.splits; split += InFlight) {
      const int count = min(gemm.splits - split, int64_t(InFlight));
      Sum partials[InFlight][Each];
#pragma unroll
      for (int j = 0; j < InFlight; ++j, next += elements) {
#pragma unroll
        for (int e = 0; e < Each; ++e) {
          partials[j][e] = j < count && e < own ? next[e * threads] : 0;
        }
      }
#pragma unroll
      for (int j = 0; j < InFlight; ++j) {
#pragma unroll
        for (int e = 0; e < Each; ++e) {
          if (j < count) totals[e] = merge(gemm, split + j, totals[e], partials[j][e]);
        }
      }
    }
    // Only c and the scales need an element's coordinates, which cost two long divisions.
    const bool placed = gemm.c.data || (Extras && scales_sum(gemm));
#pragma unroll
    for (int e = 0; e < Each; ++e) {
      const int64_t i = first + e * threads;
      const int64_t line = placed ? i / gemm.n : 0, batch = placed ? line / gemm.m : 0;
      if (e < own) finish<Extras>(gemm, batch, line - batch * gemm.m, i - line * gemm.n, totals[e]);
    }
  }
}

template <class Sum, bool Extras, int Each = 1, int InFlight = 8>
cudaError_t start_merge(const Gemm& gemm, const Launch& launch) {
  const int64_t blocks = ceil_div<int64_t>(gemm.batch * gemm.m * gemm.n, threads * Each);
  const auto kernel = merge_kernel<Sum, Extras, Each, InFlight>;
  return start(kernel, {min(blocks, max_blocks), threads}, launch, gemm);
}

}  // namespace

cudaError_t launch_merge(const Gemm& gemm, const Launch& launch) {
  const bool extras = scales_sum(gemm) || gemm.activation != Activation::none;
  if (gemm.format == Format::int8) return start_merge<uint32_t, false>(gemm, launch);
  if (gemm.format == Format::fp64) {
    return (extras ? start_merge<double, true> : start_merge<double, false>)(gemm, launch);
  }
  if (extras) return start_merge<float, true>(gemm, launch);
  // With more elements than the SMs hold threads, one each would wait for memory wave after wave.
  const bool large = gemm.batch * gemm.m * gemm.n > launch.sm_count * 2048;
  return (large ? start_merge<float, false, 4, 4> : start_merge<float, false>)(gemm, launch);
}

}  // namespace parity
