// The GPU library's entry points: one product is one tile kernel, and then perhaps a merge.

#include "launch.h"

namespace parity {
namespace {

const char* text_of(cudaError_t error) {
  if (error == cudaSuccess) return nullptr;
  cudaGetLastError();  // or PyTorch would report it again, against its own next launch
  return cudaGetErrorString(error);
}

bool takes(Path path, const Gemm& gemm, int capability) {
  if (gemm.format == Format::fp64) return path == Path::mma ? capability == 90 : path == Path::fma;
  if (gemm.format == Format::fp32 && !gemm.tf32) return path == Path::fma;
  return is_fp8(gemm.format) ? path == Path::wgmma : path != Path::fma;
}

const char* launch_tiles(const Gemm& gemm, const Tile& tile, int capability, const Launch& launch) {
  if (!takes(tile.path, gemm, capability)) return "this tile is for other formats";
  if (tile.path == Path::fma) return text_of(launch_fma(gemm, tile, launch));
  if (capability < 80) return "fp16, bf16, TF32 and int8 need a GPU of sm80 or later";
  if (tile.path == Path::mma) return text_of(launch_mma(gemm, tile, launch));
  if (capability != 90 || !suits_wgmma(gemm)) return "wgmma cannot run this product on this GPU";
  WgmmaJob job{};
  job.beside = launch.beside;
  if (auto error = make_wgmma_job(gemm, tile, job)) return error;
  return text_of(launch_wgmma(job, tile, launch));
}

}  // namespace

extern "C" int gpu_suits_wgmma(const Gemm* gemm) { return suits_wgmma(*gemm); }

// Returns null, or what went wrong. The output must not be empty.
extern "C" const char* gpu_gemm(const Gemm* gemm, const Tile* tile, int device, int capability,
                                int sm_count, int overlap, int beside, cudaStream_t stream) {
  // Encoding a tensor map needs a context, which a new thread does not have yet.
  if (auto error = text_of(cudaSetDevice(device))) return error;
  // Graphs can capture overlapping launches from CUDA 12.3.
  const bool overlaps = overlap && capability >= 90 && CUDART_VERSION >= 12030;
  const Launch launch{stream, sm_count, overlaps, overlaps && beside};
  if (is_fp8(gemm->format) && gemm->k == 0) {  // TMA cannot describe empty operands
    Gemm empty = *gemm;
    empty.splits = 0;
    return text_of(launch_merge(empty, launch));
  }
  if (auto error = launch_tiles(*gemm, *tile, capability, launch)) return error;
  return gemm->partials ? text_of(launch_merge(*gemm, launch)) : nullptr;
}

}  // namespace parity
