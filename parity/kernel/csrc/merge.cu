// Adds the slices' partial sums in rising k, and finishes each output element. Off the wgmma path,
// a product with an activation comes here even if it has one slice.

#include "grid.cuh"

namespace parity {
namespace {

constexpr int threads = 128;

// A thread takes `Each` elements, and loads `InFlight` slices of them before it needs the first.
template <class Sum, Extras E, int Each, int InFlight>
__global__ void __launch_bounds__(threads, 4) merge_kernel(const __grid_constant__ Gemm gemm) {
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
      branch(gemm.merge == Merge::wide, [&](auto wide) {
        constexpr bool is_wide = decltype(wide)::value;
#pragma unroll
        for (int j = 0; j < InFlight; ++j) {
#pragma unroll
          for (int e = 0; e < Each; ++e) {
            const Sum merged = merge<is_wide>(gemm, split + j, totals[e], partials[j][e]);
            if (j < count) totals[e] = merged;
          }
        }
      });
    }
    // Only c and the scales need an element's coordinates, which cost two long divisions.
    const bool placed = gemm.c.data || (E != Extras::none && scales_sum(gemm));
#pragma unroll
    for (int e = 0; e < Each; ++e) {
      const int64_t i = first + e * threads;
      const int64_t line = placed ? i / gemm.n : 0, batch = placed ? line / gemm.m : 0;
      if (e < own) finish<E>(gemm, batch, line - batch * gemm.m, i - line * gemm.n, totals[e]);
    }
  }
}

template <class Sum, Extras E, int Each, int InFlight>
cudaError_t start_merge(const Gemm& gemm, const Launch& launch) {
  const int64_t blocks = ceil_div<int64_t>(gemm.batch * gemm.m * gemm.n, threads * Each);
  const auto kernel = merge_kernel<Sum, E, Each, InFlight>;
  return start(kernel, {min(blocks, max_blocks), threads}, launch, gemm);
}

// The time goes in waiting for memory, so each thread should wait as few times as it can.
template <Extras E>
cudaError_t merge_floats(const Gemm& gemm, const Launch& launch) {
  const int64_t elements = gemm.batch * gemm.m * gemm.n;
  if (elements > launch.sm_count * 2048) return start_merge<float, E, 4, 4>(gemm, launch);
  if (gemm.splits > 8) return start_merge<float, E, 1, 32>(gemm, launch);
  return start_merge<float, E, 1, 8>(gemm, launch);
}

}  // namespace

cudaError_t launch_merge(const Gemm& gemm, const Launch& launch) {
  constexpr Extras none = Extras::none, all = Extras::scales_and_activation;
  if (gemm.format == Format::int8) return start_merge<uint32_t, none, 1, 8>(gemm, launch);
  if (gemm.format == Format::fp64) return start_merge<double, all, 1, 8>(gemm, launch);
  const bool extras = scales_sum(gemm) || gemm.activation != Activation::none;
  return extras ? merge_floats<all>(gemm, launch) : merge_floats<none>(gemm, launch);
}

}  // namespace parity
