// What the host code and the `.cu` files know of each other.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "gemm.h"

namespace parity {

// `PATHS` and `Tile` in tiles.py.
enum class Path : int32_t { wgmma, mma, fma };
struct Tile {
  Path path;
  int32_t m, n, stages, paired;
};

struct Launch {
  cudaStream_t stream;
  int sm_count;
  bool overlap;  // a kernel may start before the one ahead of it ends, and then waits for it
  bool beside;   // it needs nothing of that one, which is another group of the same product
};

// TMA moves boxes whose rows are 128 bytes, the span of its widest swizzle.
constexpr int box_bytes = 128;
constexpr int box_elements = box_bytes / 2;  // of 16 bits, so also the depth of their stages
constexpr int warp_rows = 16;                // of a wgmma result, and so of a stored box

struct TmaOperand {
  CUtensorMap map;
  int32_t along_k;   // K is contiguous; otherwise M or N is
  int32_t batched;   // otherwise every product of the batch reads the same matrix
  int32_t box_rows;  // lines of the tile if `along_k`, else values of k
};

// `tma_fused` is `tma_narrow` with an addend or an activation.
enum class Store : int32_t { tma_narrow, tma_fused, tma_wide, elements };

struct WgmmaJob {
  TmaOperand a, b;
  CUtensorMap out;  // the partial sums, if there are any
  Gemm gemm;
  Store store;
  int32_t paired;  // 0 or 1
  int32_t beside;  // `Launch::beside`
};

// Whether TMA can read the operands, and the plan's steps are wgmma's own.
bool suits_wgmma(const Gemm& gemm);
// Returns null, or what went wrong.
const char* make_wgmma_job(const Gemm& gemm, const Tile& tile, WgmmaJob& job);

// A tile that the kernel is not built for gives cudaErrorInvalidConfiguration.
// A library has either wgmma.cu's `launch_wgmma` or wgmma_fp8.cu's, since each is slow to compile.
cudaError_t launch_wgmma(const WgmmaJob& job, const Tile& tile, const Launch& launch);
cudaError_t launch_mma(const Gemm& gemm, const Tile& tile, const Launch& launch);
cudaError_t launch_fma(const Gemm& gemm, const Tile& tile, const Launch& launch);
cudaError_t launch_merge(const Gemm& gemm, const Launch& launch);

}  // namespace parity
