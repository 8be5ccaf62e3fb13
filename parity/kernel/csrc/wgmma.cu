// Hopper's path for fp16, bf16 and int8. The sums stay in the tensor cores for a whole slice.

#include "pipeline.cuh"
#include "writer.cuh"

namespace parity {
namespace {

template <class S>
class Consumer {
 public:
  DEVICE Consumer(const WgmmaJob& job, Ring<S> ring, int warp)
      : job_(job), ring_(ring), warp_(warp), lane_(threadIdx.x % 32) {}

  DEVICE void run(const Grid<uint32_t>& grid) {
    Writer<S> writer(job_, ring_.base, warp_, lane_);
    for_each_tile<S>(job_, grid, [&](const Work<uint32_t>& work, uint32_t begin, uint32_t end) {
      Sums sums = {};
      const int blocks = ceil_div<uint32_t>(end - begin, S::depth);
      if constexpr (!S::int8) writer.load_bias(work);
      if constexpr (S::int8) {
        multiply<Format::int8, true, true>(sums, blocks);
      } else if (job_.gemm.format == Format::fp16) {
        multiply<Format::fp16>(sums, blocks);
      } else {
        multiply<Format::bf16>(sums, blocks);
      }
      release(job_, ring_.previous().empty(), lane_);
      writer.store(sums, work);
    });
    writer.drain();
  }

 private:
  using Sums = typename S::Sums;

  // Format and layout are part of the instruction. Branching here lets them share the rest.
  template <Format F>
  DEVICE void multiply(Sums& sums, int blocks) {
    if (job_.a.along_k) {
      if (job_.b.along_k) return multiply<F, true, true>(sums, blocks);
      return multiply<F, true, false>(sums, blocks);
    }
    if (job_.b.along_k) return multiply<F, false, true>(sums, blocks);
    multiply<F, false, false>(sums, blocks);
  }

  template <Format F, bool AAlongK, bool BAlongK>
  DEVICE void multiply(Sums& sums, int blocks) {
    accumulate(job_, ring_, warp_, lane_, sums, blocks, [&](uint32_t a, uint32_t b) {
#pragma unroll
      for (int k = 0; k < box_elements; k += wgmma_k) {  // in 16-bit values, for int8 too
        wgmma<F, AAlongK, BAlongK>(sums, describe_tile<AAlongK>(a, k),
                                   describe_tile<BAlongK>(b, k));
      }
    });
  }

  const WgmmaJob& job_;
  Ring<S> ring_;
  const uint32_t warp_, lane_;
};

template <class S>
__global__ void __launch_bounds__(S::threads, 1)
    wgmma_kernel(const __grid_constant__ WgmmaJob job, const Grid<uint32_t> grid) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const int warp = warp_index();
  const Ring<S> ring = open_ring<S>(job, 1);
  if (warp < S::consumer_warps) {
    if constexpr (S::shares_registers) grow_registers<232>();
    Consumer<S>(job, ring, warp).run(grid);
  } else {
    if constexpr (S::shares_registers) shrink_registers<40>();
    if (warp == S::consumer_warps && elect_one()) produce(job, grid, ring);
  }
#else
  __trap();
#endif
}

template <class S>
struct Kernel {
  static constexpr auto function = wgmma_kernel<S>;
};

template <int M, int N, int Stages>
using Int8Shape = Shape<M, N, Stages, Operands::int8>;

}  // namespace

cudaError_t launch_wgmma(const WgmmaJob& job, const Tile& tile, const Launch& launch) {
  if (job.gemm.format == Format::int8) {
    return launch_one_of<Kernel, Int8Shape<128, 256, 4>, Int8Shape<128, 128, 6>,
                         Int8Shape<64, 64, 12>>(job, tile, launch);
  }
  return launch_one_of<Kernel, Shape<128, 256, 4>, Shape<128, 256, 3>, Shape<128, 192, 4>,
                       Shape<128, 128, 6>, Shape<128, 64, 8>, Shape<64, 256, 5>, Shape<64, 128, 8>,
                       Shape<64, 64, 12>>(job, tile, launch);
}

}  // namespace parity
