// How the kernels share out tiles, hand over their sums, and are launched.
#pragma once

#include "epilogue.h"
#include "launch.h"

#define DEVICE __device__ __forceinline__
#define INLINED __attribute__((always_inline))  // for a lambda

namespace parity {

template <bool Value>
struct Flag {
  static constexpr bool value = Value;
};

// Turns a run-time choice into a compile-time one, so that the loops inside need not test it.
template <class Body>
DEVICE void branch(bool value, Body body) {
  if (value) return body(Flag<true>{});
  body(Flag<false>{});
}

// One tile of one slice of one product.
template <class Index>
struct Work {
  Index split, batch, row, column;
};

template <class Index>
struct Divisor {
  Index value;

  explicit Divisor(int64_t divisor) : value(divisor) {}
  DEVICE Index divide(Index x) const { return x / value; }
};

// Below 2^31, a multiplication does it. Real divisions would delay each tile's first load.
template <>
struct Divisor<uint32_t> {
  uint32_t value, shift, factor;

  explicit Divisor(int64_t divisor)
      : value(divisor),
        shift(31 + bit_length(divisor - 1)),
        factor(ceil_div<uint64_t>(uint64_t(1) << shift, divisor)) {}
  DEVICE uint32_t divide(uint32_t x) const { return uint64_t(x) * factor >> shift; }
};

// Tiles are taken band by band, down each column of a band. Those in flight then cover a roughly
// square patch of the output, whose operands stay in L2.
template <class Index>
class Grid {
 public:
  Grid(const Gemm& gemm, int m, int n)
      : Grid(gemm, m, n, ceil_div<int64_t>(gemm.m, m), ceil_div<int64_t>(gemm.n, n), 2048 / m) {}

  HOST_DEVICE Index count() const { return count_; }

  DEVICE Work<Index> operator[](Index index) const {
    const Index layer = layer_.divide(index), in_layer = index - layer * layer_.value;
    const Index band = band_.divide(in_layer), in_band = in_layer - band * band_.value;
    const Divisor<Index> height = band == last_band_ ? last_height_ : height_;
    const Index across = height.divide(in_band), split = batch_.divide(layer);
    const Index down = band * height_.value + in_band - across * height.value;
    return {split, layer - split * batch_.value, down * m_, across * n_};
  }

 private:
  Grid(const Gemm& gemm, int m, int n, int64_t down, int64_t across, int64_t height)
      : m_(m),
        n_(n),
        count_(down * across * gemm.batch * gemm.splits),
        last_band_((down - 1) / height),
        batch_(gemm.batch),
        layer_(down * across),
        band_((down < height ? down : height) * across),
        height_(height),
        last_height_((down - 1) % height + 1) {}

  Index m_, n_, count_, last_band_;
  Divisor<Index> batch_, layer_, band_, height_, last_height_;
};

// Takes a sum to the output, or leaves it for the merge kernel.
template <Extras E = Extras::none, class Sum>
DEVICE void deliver(const Gemm& gemm, int64_t split, int64_t batch, int64_t row, int64_t column,
                    Sum sum) {
  if (row >= gemm.m || column >= gemm.n) return;
  if (!gemm.partials) return finish<E>(gemm, batch, row, column, sum);
  const int64_t layer = split * gemm.batch + batch;
  static_cast<Sum*>(gemm.partials)[(layer * gemm.m + row) * gemm.n + column] = sum;
}

DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Every kernel calls this before it touches global memory: see `Launch::overlap`.
DEVICE void follow_previous_kernel(bool beside = false) {
  if (!beside) wait_for_previous_kernel();
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

constexpr int64_t max_blocks = INT32_MAX;

struct Blocks {
  int64_t count;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
};

template <class... Parameters>
cudaError_t start(void (*kernel)(Parameters...), const Blocks& blocks, const Launch& launch,
                  const Parameters&... arguments) {
  const void* function = reinterpret_cast<const void*>(kernel);
  if (blocks.shared_bytes > 48 * 1024) {
    const auto limit = cudaFuncAttributeMaxDynamicSharedMemorySize;
    if (auto error = cudaFuncSetAttribute(function, limit, blocks.shared_bytes)) return error;
  }
  cudaLaunchAttribute attributes[2] = {};
  unsigned used = 0;
  if (launch.overlap) {
    attributes[used].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[used++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (blocks.cluster > 1) {
    attributes[used].id = cudaLaunchAttributeClusterDimension;
    attributes[used++].val.clusterDim = {unsigned(blocks.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{dim3(blocks.count),          dim3(blocks.threads),
                                  size_t(blocks.shared_bytes), launch.stream,
                                  attributes,                  used};
  void* pointers[] = {const_cast<Parameters*>(&arguments)...};
  return cudaLaunchKernelExC(&config, function, pointers);
}

// Block `i` computes the grid's tile `first + i`.
using TileKernel = void (*)(Gemm, Grid<int64_t>, int64_t first);

inline cudaError_t start_tiles(TileKernel kernel, const Gemm& gemm, const Tile& tile, int threads,
                               int shared_bytes, const Launch& launch) {
  const Grid<int64_t> grid(gemm, tile.m, tile.n);
  for (int64_t first = 0; first < grid.count(); first += max_blocks) {
    const Blocks blocks{min(grid.count() - first, max_blocks), threads, shared_bytes};
    if (auto error = start(kernel, blocks, launch, gemm, grid, first)) return error;
  }
  return cudaSuccess;
}

}  // namespace parity
