// The general tensor-core path: any strides, alignment and plan, for fp16, bf16 and TF32. It also
// takes int8 operands that lie along K, and fp64 on sm90.

#include <algorithm>
#include <type_traits>

#include "ampere.cuh"
#include "reader.cuh"

namespace parity {
namespace {

constexpr int step_bytes = 32;  // of k in one instruction

template <Format F>
struct Element {
  using Bits = uint16_t;
  using Sum = float;
};
template <>
struct Element<Format::fp32> {
  using Bits = uint32_t;
  using Sum = float;
};
template <>
struct Element<Format::fp64> {
  using Bits = uint64_t;
  using Sum = double;
};
template <>
struct Element<Format::int8> {
  using Bits = uint8_t;
  using Sum = uint32_t;
};

template <class T>
struct alignas(2 * sizeof(T)) Pair {
  T first, second;
};

// An operand keeps its own orientation in shared memory, so that it can be copied unchanged.
template <class T, int Lines, int Threads, int Steps>
class Operand {
 public:
  static constexpr int depth = Steps * step_bytes / sizeof(T);
  // Padded, so that a warp's read meets every bank once.
  static constexpr int line_bytes = Steps * step_bytes + (sizeof(T) == 8 ? 32 : 16);
  static constexpr int bytes = Lines * line_bytes;

  DEVICE Operand(const Matrix& matrix, int64_t batch, int64_t line, int64_t lines, int64_t k)
      : reader_(matrix, batch, line, lines, k) {}

  // The next `count` values of k, then zeros: a step of zeros leaves a sum as it is.
  DEVICE void copy(char* stage, int count, T zero) {
    T* shared = reinterpret_cast<T*>(stage) + reader_.inner();
    const int pitch = reader_.along_k() ? line_pitch : k_pitch;
    const bool plain = count == depth && reader_.plain();
    // A deep stage's many runs get a loop with no tests. A shallow one has no registers for two.
    branch(Steps > 2 && plain, [&](auto untested) {
#pragma unroll
      for (int run = 0; run < reader_.runs; ++run) {
        T* place = shared + reader_.outer(run) * pitch;
        if (untested.value || plain || reader_.plain(run, count)) {
          copy_16_bytes_async(place, reader_.source(run));
        } else {
          *reinterpret_cast<Run<T>*>(place) = reader_.gather(run, count, zero);
        }
      }
    });
    reader_.advance(count);
  }

  // Squares of 16 lines by one instruction's k. Registers 0 and 1 hold the first half of k, and
  // registers 0 and 2 the first 8 lines.
  template <int Squares>
  DEVICE void read(const char* stage, int line, int k, uint32_t (&into)[Squares][4]) const {
    const T* shared = reinterpret_cast<const T*>(stage);
    const int lane = threadIdx.x % 32;
    if constexpr (sizeof(T) == 8) {
      const int across = reader_.along_k() ? line_pitch : 1;
      const int deeper = reader_.along_k() ? 1 : k_pitch;
      const T* own = shared + (line + lane / 4) * across + (k + lane % 4) * deeper;
#pragma unroll
      for (int i = 0; i < 2 * Squares; ++i) {
        const T value = own[8 * i * across];
        into[i / 2][i % 2] = value, into[i / 2][i % 2 + 2] = value >> 32;
      }
    } else if (sizeof(T) == 1 || reader_.along_k()) {
      const T* row = shared + (line + lane % 16) * line_pitch + k + lane / 16 * Run<T>::length;
#pragma unroll
      for (int i = 0; i < Squares; ++i) load_matrices(into[i], row + 16 * i * line_pitch);
    } else if constexpr (sizeof(T) == 2) {
      const T* row = shared + (k + lane / 16 * 8 + lane % 8) * k_pitch + line + lane / 8 % 2 * 8;
#pragma unroll
      for (int i = 0; i < Squares; ++i) load_matrices_transposed(into[i], row + 16 * i);
    } else if constexpr (sizeof(T) == 4) {
      // ldmatrix cannot transpose 32-bit values.
      const T* own = shared + (k + lane % 4) * k_pitch + line + lane / 4;
#pragma unroll
      for (int i = 0; i < Squares; ++i) {
#pragma unroll
        for (int r = 0; r < 4; ++r) into[i][r] = own[r / 2 * 4 * k_pitch + 16 * i + r % 2 * 8];
      }
    }
  }

 private:
  static constexpr int line_pitch = line_bytes / sizeof(T);
  static constexpr int k_pitch = Lines + (sizeof(T) == 8 ? 4 : 8);
  static_assert(depth * k_pitch * sizeof(T) <= bytes);

  Reader<T, Lines, depth, Threads> reader_;
};

// A square tile. Its warps form two rows, and each takes 32 columns.
template <Format F, int Side>
struct Shape {
  static constexpr int warps_across = Side / 32, threads = 2 * warps_across * 32;
  static constexpr int resident = F == Format::fp64 && Side == 128 ? 1 : 2;
  // No other block hides a lone one's barriers, so its stages are deep and the barriers few.
  static constexpr int steps = resident == 1 ? 8 : 2, stages = resident == 1 ? 3 : 4;
  using Input = Operand<typename Element<F>::Bits, Side, threads, steps>;
  static constexpr int stage_bytes = 2 * Input::bytes, result_pitch = Side + 8;
  static constexpr int result_bytes = Side * result_pitch * sizeof(typename Element<F>::Sum);
  static constexpr int shared_bytes = std::max(stages * stage_bytes, result_bytes);
};

template <Format F, class Sum, int Down, int Across>
DEVICE void multiply(Sum (&sums)[Down][2 * Across][4], const uint32_t (&a)[Down][4],
                     const uint32_t (&b)[Across][4], bool first_half, bool second_half) {
  const auto first = [&](uint32_t x) { return first_half ? x : 0; };
  const auto second = [&](uint32_t x) { return second_half ? x : 0; };
#pragma unroll
  for (int i = 0; i < Down; ++i) {
#pragma unroll
    for (int j = 0; j < 2 * Across; ++j) {
      mma<F>(sums[i][j], first(a[i][0]), first(a[i][1]), second(a[i][2]), second(a[i][3]),
             first(b[j / 2][j % 2]), second(b[j / 2][j % 2 + 2]));
    }
  }
}

template <Format F, int Side>
DEVICE void compute_tile(const Gemm& gemm, const Work<int64_t>& work) {
  using S = Shape<F, Side>;
  constexpr int squares_down = Side / 32, squares_across = 2;  // of one warp
  using Sum = typename Element<F>::Sum;
  using Bits = typename Element<F>::Bits;
  using Input = typename S::Input;
  constexpr int stages = S::stages;
  // In fp64 the padding's products are -0, the only addend that leaves both zeros as they are.
  constexpr Bits a_zero = Bits(F == Format::fp64 ? Fp64::sign : 0);
  extern __shared__ __align__(16) char shared[];

  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int warp_row = warp / S::warps_across * (Side / 2);
  const int warp_column = warp % S::warps_across * 32;
  const Slice slice = slice_of(gemm, work.split);
  Input a(gemm.a, work.batch, work.row, gemm.m, slice.begin);
  Input b(gemm.b, work.batch, work.column, gemm.n, slice.begin);
  follow_previous_kernel();

  // Round i copies block i and multiplies an earlier one. No block crosses `slice.rest`.
  const int64_t blocks = ceil_div<int64_t>(slice.rest - slice.begin, Input::depth) +
                         ceil_div<int64_t>(slice.end - slice.rest, Input::depth);
  Sum sums[squares_down][2 * squares_across][4] = {};
  int64_t k = slice.begin;
  const auto copy_block = [&](int64_t round) INLINED {
    if (round < blocks) {
      const int count = min((k < slice.rest ? slice.rest : slice.end) - k, int64_t(Input::depth));
      char* stage = shared + unsigned(round) % stages * S::stage_bytes;
      a.copy(stage, count, a_zero);
      b.copy(stage + Input::bytes, count, 0);
      k += count;
    }
    commit_copies();
  };
  // In a lone block, one row of warps multiplies while the other copies. Else the tensor cores idle.
  const bool copies_last = S::resident == 1 && warp_row > 0;
#pragma unroll 1
  for (int64_t round = 0; round < blocks + stages - 1; ++round) {
    wait_for_copies<stages - 2>();
    __syncthreads();  // the oldest block has arrived, and the stage before it is free
    const bool is_filling = round < stages - 1;
    if (is_filling || !copies_last) copy_block(round);
    if (is_filling) continue;

    const char* stage = shared + unsigned(round + 1) % stages * S::stage_bytes;
#pragma unroll
    for (int step = 0; step < Input::depth; step += Input::depth / S::steps) {
      uint32_t a_squares[squares_down][4], b_squares[squares_across][4];
      a.read(stage, warp_row, step, a_squares);
      b.read(stage + Input::bytes, warp_column, step, b_squares);
      if (std::is_same_v<Sum, float> && gemm.half_step) {
        multiply<F>(sums, a_squares, b_squares, true, false);
        multiply<F>(sums, a_squares, b_squares, false, true);
      } else {
        multiply<F>(sums, a_squares, b_squares, true, true);
      }
    }
    if (copies_last) copy_block(round);
  }

  // The tile goes through shared memory, so that stores coalesce.
  Sum* result = reinterpret_cast<Sum*>(shared);
  Sum* own = result + (warp_row + lane / 4) * S::result_pitch + warp_column + lane % 4 * 2;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 2 * squares_down; ++i) {
#pragma unroll
    for (int j = 0; j < 2 * squares_across; ++j) {
      const Sum* pair = sums[i / 2][j] + i % 2 * 2;
      *reinterpret_cast<Pair<Sum>*>(own + 8 * i * S::result_pitch + 8 * j) = {pair[0], pair[1]};
    }
  }
  __syncthreads();
  const int rows = min(gemm.m - work.row, int64_t(Side)), column = threadIdx.x % Side;
#pragma unroll 2
  for (int row = threadIdx.x / Side; row < rows; row += S::threads / Side) {
    deliver(gemm, work.split, work.batch, work.row + row, work.column + column,
            result[row * S::result_pitch + column]);
  }
}

template <Format F, int Side>
__global__ void __launch_bounds__(Shape<F, Side>::threads, Shape<F, Side>::resident)
    mma_kernel(const __grid_constant__ Gemm gemm, const Grid<int64_t> grid, int64_t first) {
#if __CUDA_ARCH__ >= 800
  if constexpr (F != Format::fp64 || __CUDA_ARCH__ == 900) {
    compute_tile<F, Side>(gemm, grid[first + blockIdx.x]);
  }
#endif
}

template <Format F, int Side>
cudaError_t launch_side(const Gemm& gemm, const Tile& tile, const Launch& launch) {
  using S = Shape<F, Side>;
  return start_tiles(mma_kernel<F, Side>, gemm, tile, S::threads, S::shared_bytes, launch);
}

template <Format F>
cudaError_t launch_format(const Gemm& gemm, const Tile& tile, const Launch& launch) {
  if (tile.m == 128 && tile.n == 128) return launch_side<F, 128>(gemm, tile, launch);
  if (tile.m == 64 && tile.n == 64) return launch_side<F, 64>(gemm, tile, launch);
  return cudaErrorInvalidConfiguration;
}

}  // namespace

cudaError_t launch_mma(const Gemm& gemm, const Tile& tile, const Launch& launch) {
  switch (gemm.format) {
    case Format::fp16: return launch_format<Format::fp16>(gemm, tile, launch);
    case Format::bf16: return launch_format<Format::bf16>(gemm, tile, launch);
    case Format::int8: return launch_format<Format::int8>(gemm, tile, launch);
    case Format::fp64: return launch_format<Format::fp64>(gemm, tile, launch);
    default: return launch_format<Format::fp32>(gemm, tile, launch);
  }
}

}  // namespace parity
