// fp32 and fp64 by fused multiply-add. Each output element is one thread's sum, in rising k.

#include "reader.cuh"

namespace parity {
namespace {

constexpr int side = 16;  // the threads form a square
constexpr int threads = side * side;

// Moves an operand through registers into shared memory, where k is always the outer index.
template <class T, int Lines, int Depth>
class Operand {
 public:
  static constexpr int length = Run<T>::length;
  static constexpr int pitch = Lines + length;  // padded, so transposing stores spread over banks
  static constexpr int block = Depth * pitch;
  static constexpr int owned = Lines / side;  // lines of which one thread holds sums

  DEVICE Operand(const Matrix& matrix, int64_t batch, int64_t line, int64_t lines, int64_t k)
      : reader_(matrix, batch, line, lines, k), plain_(reader_.plain()) {
    const int inner = reader_.inner(), outer = reader_.outer(0);
    const int place = reader_.along_k() ? inner * pitch + outer : outer * pitch + inner;
    // Shuffled to itself, or the compiler would work it out again for every block.
    place_ = __shfl_sync(~0u, place, threadIdx.x % 32);
  }

  DEVICE bool plain() const { return plain_; }

  DEVICE void fetch_plain() {
#pragma unroll
    for (int i = 0; i < runs; ++i) held_[i] = reader_.load(i);
    reader_.advance(Depth);
  }

  DEVICE void fetch(int depth, T padding) {
    if (plain_ && depth == Depth) return fetch_plain();
#pragma unroll
    for (int i = 0; i < runs; ++i) held_[i] = reader_.gather(i, depth, padding);
    reader_.advance(Depth);
  }

  DEVICE void stash(T* shared) const {
    T* place = shared + place_;
    if (reader_.along_k()) {
#pragma unroll
      for (int i = 0; i < runs * length; ++i) {
        const int run = i / length, k = i % length;
        place[k * pitch + run * (threads * length / Depth)] = held_[run].values[k];
      }
    } else {
#pragma unroll
      for (int i = 0; i < runs; ++i) {
        *reinterpret_cast<Run<T>*>(place + i * (threads * length / Lines) * pitch) = held_[i];
      }
    }
  }

  // A thread's lines come in runs, which interleave with those of its neighbours.
  static DEVICE int line(int position, int i) {
    return (i / length * side + position) * length + i % length;
  }

  static DEVICE void read(const T* shared, int k, int position, Run<T> (&into)[owned / length]) {
#pragma unroll
    for (int i = 0; i < owned; i += length) {
      into[i / length] = *reinterpret_cast<const Run<T>*>(shared + k * pitch + line(position, i));
    }
  }

 private:
  static constexpr int runs = Reader<T, Lines, Depth, threads>::runs;

  Reader<T, Lines, Depth, threads> reader_;
  const bool plain_;
  int place_;
  Run<T> held_[runs];
};

template <class T, int M, int N, int Depth, int Resident>
__global__ void __launch_bounds__(threads, Resident)
    fma_kernel(const __grid_constant__ Gemm gemm, const Grid<int64_t> grid, int64_t first) {
  using A = Operand<T, M, Depth>;
  using B = Operand<T, N, Depth>;
  constexpr int length = Run<T>::length, stage = A::block + B::block;
  static_assert(Depth % 2 == 0, "each block must begin with the first set of factors");
  __shared__ alignas(16) T shared[2 * stage];

  // A warp covers 4 x 8 positions, in an order that lets adjacent lanes share each 16-byte read.
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int y = warp / 2 * 4 + lane / 16 * 2 + lane % 2, x = warp % 2 * 8 + lane / 2 % 8;
  const Work<int64_t> work = grid[first + blockIdx.x];
  const Slice slice = slice_of(gemm, work.split);
  A a(gemm.a, work.batch, work.row, gemm.m, slice.begin);
  B b(gemm.b, work.batch, work.column, gemm.n, slice.begin);
  follow_previous_kernel();

  T sums[A::owned][B::owned] = {};
  Run<T> a_factors[2][A::owned / length], b_factors[2][B::owned / length];
  int current = stage;
  int64_t unread = slice.end - slice.begin;

  const auto fetch_plain = [&] {
    a.fetch_plain();
    b.fetch_plain();
    unread -= Depth;
  };
  const auto fetch_any = [&] {
    // The padding's products are -0, the only addend that leaves both zeros as they are.
    const int depth = max(min(unread, int64_t(Depth)), int64_t(0));
    a.fetch(depth, -T(0));
    b.fetch(depth, T(0));
    unread -= Depth;
  };
  // Loads go before the barrier, which keeps the compiler from sinking them toward their use.
  const auto turn_over = [&](auto fetch) {
    current = stage - current;
    a.stash(shared + current);
    b.stash(shared + current + A::block);
    fetch();
    __syncthreads();
  };
  const auto read = [&](int k) {
    A::read(shared + current, k, y, a_factors[k % 2]);
    B::read(shared + current + A::block, k, x, b_factors[k % 2]);
  };
  // Factors are read one k ahead, so even the barrier has a round of arithmetic behind it.
  const auto multiply = [&](auto fetch) {
#pragma unroll
    for (int k = 0; k < Depth; ++k) {
      if (k == Depth - 1) turn_over(fetch);
      read((k + 1) % Depth);
#pragma unroll
      for (int i = 0; i < A::owned; ++i) {
#pragma unroll
        for (int n = 0; n < B::owned; ++n) {
          const int j = i % 2 ? B::owned - 1 - n : n;  // back and forth, to reuse an operand
          sums[i][j] = fused(a_factors[k % 2][i / length].values[i % length],
                             b_factors[k % 2][j / length].values[j % length], sums[i][j]);
        }
      }
    }
  };

  // Fetching runs two blocks ahead of multiplying.
  fetch_any();
  turn_over(fetch_any);
  read(0);
  if (a.plain() && b.plain()) {
    while (unread >= Depth) multiply(fetch_plain);
  }
  while (unread > -2 * Depth) multiply(fetch_any);

  // One row of each thread at a time goes through shared memory, so that stores coalesce.
  static_assert(side * N <= 2 * stage);
  // Vector stores would tie the sums to aligned registers, whose banks clash with the factors'.
  volatile T* own = shared + y * N;
#pragma unroll
  for (int i = 0; i < A::owned; ++i) {
    __syncthreads();
#pragma unroll
    for (int j = 0; j < B::owned; ++j) own[B::line(x, j)] = sums[i][j];
    __syncthreads();
#pragma unroll 1
    for (int index = threadIdx.x; index < side * N; index += threads) {
      deliver(gemm, work.split, work.batch, work.row + A::line(index / N, i),
              work.column + index % N, shared[index]);
    }
  }
}

}  // namespace

cudaError_t launch_fma(const Gemm& gemm, const Tile& tile, const Launch& launch) {
  TileKernel kernel = nullptr;
  if (gemm.format == Format::fp32) {
    if (tile.m == 128 && tile.n == 256) kernel = fma_kernel<float, 128, 256, 8, 1>;
    if (tile.m == 128 && tile.n == 128) kernel = fma_kernel<float, 128, 128, 8, 2>;
    if (tile.m == 64 && tile.n == 64) kernel = fma_kernel<float, 64, 64, 16, 2>;
  } else if (gemm.format == Format::fp64) {
    if (tile.m == 128 && tile.n == 128) kernel = fma_kernel<double, 128, 128, 4, 1>;
    if (tile.m == 64 && tile.n == 64) kernel = fma_kernel<double, 64, 64, 8, 2>;
  }
  if (!kernel) return cudaErrorInvalidConfiguration;
  return start_tiles(kernel, gemm, tile, threads, 0, launch);
}

}  // namespace parity
