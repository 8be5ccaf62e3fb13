// Runs passes as CUDA kernels.
#include <cuda_runtime.h>

#include <cstring>

#include "entry_points.h"

namespace parity {

constexpr int block_size = 256, max_blocks = 1056, max_summary_bytes = 160, max_bins = 2048;

template <class P>
__global__ void __launch_bounds__(block_size)
    run_pass(const P pass, int64_t count, typename P::Summary* summaries,
             unsigned long long* bins) {
  using Summary = typename P::Summary;
  __shared__ uint32_t counts[P::bins + 1];
  __shared__ __align__(8) char storage[block_size * sizeof(Summary)];
  for (int bin = threadIdx.x; bin < P::bins; bin += block_size) counts[bin] = 0;
  __syncthreads();

  Summary own;
  const int64_t stride = int64_t(gridDim.x) * block_size;
  for (int64_t i = blockIdx.x * block_size + threadIdx.x; i < count; i += stride) {
    pass.visit(i, own, {counts});
  }
  if (!summaries) return;

  // A fixed tree, so that sums come out the same in every run.
  Summary* shared = reinterpret_cast<Summary*>(storage);
  shared[threadIdx.x] = own;
  for (int half = block_size / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) shared[threadIdx.x].merge(shared[threadIdx.x + half]);
  }
  if (threadIdx.x == 0) summaries[blockIdx.x] = shared[0];
  for (int bin = threadIdx.x; bin < P::bins; bin += block_size) {
    if (counts[bin]) atomicAdd(bins + bin, counts[bin]);
  }
}

// Blocks write their summaries straight into host memory, which saves a copy for each pass.
struct Scratch {
  void* summaries = nullptr;
  unsigned long long* bins = nullptr;
  void* host_bins = nullptr;  // a copy into pageable memory would wait for the GPU a second time
};
thread_local Scratch scratch;

template <class P>
typename P::Summary run(Context& context, int64_t count, const P& pass, int64_t* bins) {
  using Summary = typename P::Summary;
  static_assert(sizeof(Summary) <= max_summary_bytes && P::bins <= max_bins);
  constexpr bool reports = sizeof(Summary) > sizeof(NoSummary);
  constexpr size_t bin_bytes = P::bins * sizeof(int64_t);
  const auto ok = [&](cudaError_t status) {
    if (status != cudaSuccess) context.error = cudaGetErrorString(status);
    return status == cudaSuccess;
  };
  Summary total;
  if (count == 0) return total;
  if (!scratch.bins && !(ok(cudaMallocHost(&scratch.summaries, max_blocks * max_summary_bytes)) &&
                         ok(cudaMallocHost(&scratch.host_bins, max_bins * sizeof(int64_t))) &&
                         ok(cudaMalloc(&scratch.bins, max_bins * sizeof(int64_t))))) {
    return total;
  }

  const auto stream = static_cast<cudaStream_t>(context.stream);
  // Each block's summary costs the host time. Without one, more blocks leave less of a last wave.
  const int64_t most = reports ? max_blocks : 16 * max_blocks;
  const int blocks = int(smaller((count + block_size - 1) / block_size, most));
  Summary* summaries = reports ? static_cast<Summary*>(scratch.summaries) : nullptr;
  if (bins) ok(cudaMemsetAsync(scratch.bins, 0, bin_bytes, stream));
  run_pass<<<blocks, block_size, 0, stream>>>(pass, count, summaries, scratch.bins);
  if (!ok(cudaGetLastError()) || !reports) return total;
  if (bins) {
    ok(cudaMemcpyAsync(scratch.host_bins, scratch.bins, bin_bytes, cudaMemcpyDeviceToHost, stream));
  }
  if (!ok(cudaStreamSynchronize(stream))) return total;
  if (bins) std::memcpy(bins, scratch.host_bins, bin_bytes);
  for (int block = 0; block < blocks; ++block) total.merge(summaries[block]);
  return total;
}

}  // namespace parity
