// The pipeline of Hopper's kernels. Each block stays on its SM and takes tile after tile: one
// thread feeds a ring of stages by TMA, and one warpgroup for each 64 rows multiplies and stores.
#pragma once

#include <type_traits>

#include "hopper.cuh"
#include "wgmma.cuh"

namespace parity {

enum class Operands { halves, fp8, int8 };

template <int M, int N, int Stages, Operands Kind = Operands::halves>
struct Shape {
  static constexpr bool fp8 = Kind == Operands::fp8, int8 = Kind == Operands::int8;
  using Sum = std::conditional_t<int8, uint32_t, float>;
  using Sums = Sum[N / 2];  // one thread's
  static constexpr int m = M, n = N, stages = Stages;
  static constexpr int depth = fp8 || int8 ? box_bytes : box_elements;  // values of k in a stage
  // Beside two warpgroups a thread has 168 registers. A producer that is a third can give its own
  // to them. In FP8 its other warps load scales.
  static constexpr bool shares_registers = M == 128 && (fp8 || (N == 256 && !int8));
  static constexpr int consumer_warps = M / warp_rows;
  static constexpr int producer_warps = fp8 || shares_registers ? 4 : 1;
  static constexpr int threads = 32 * (consumer_warps + producer_warps);
  static constexpr int a_bytes = M * box_bytes, b_bytes = N * box_bytes;
  static constexpr int stage_bytes = a_bytes + b_bytes;
  static constexpr int scale_bytes = fp8 ? (M + N) * sizeof(float) : 0;  // of a stage

  // Shared memory holds the stages, each warp's outboxes, two barriers a stage, and the scales.
  static constexpr int alignment = 1024;  // the swizzle's period
  static constexpr int fixed_bytes = alignment + Stages * (stage_bytes + 16 + scale_bytes);
  static constexpr int outbox_bytes = warp_rows * box_bytes;
  static constexpr int room = (227 * 1024 - fixed_bytes) / (consumer_warps * outbox_bytes);
  static constexpr int outboxes = room < 4 ? room : 4;
  static constexpr int outboxes_at = Stages * stage_bytes;
  static constexpr int barriers_at = outboxes_at + consumer_warps * outboxes * outbox_bytes;
  static constexpr int scales_at = barriers_at + Stages * 16;
  static constexpr int shared_bytes = fixed_bytes + consumer_warps * outboxes * outbox_bytes;

  static_assert(M % wgmma_m == 0 && N % box_elements == 0);
  static_assert(Stages >= 2, "a stage is released only once the next one is being multiplied");
  static_assert(outboxes >= 1);
};

// A place in the ring. `full` completes when the producer has arrived and the stage's bytes have
// landed; `empty` when every consumer warp has arrived, those of the paired block included.
template <class S>
struct Ring {
  uint32_t base, index = 0, parity = 0;

  DEVICE uint32_t stage() const { return base + index * S::stage_bytes; }
  DEVICE uint32_t full() const { return base + S::barriers_at + 16 * index; }
  DEVICE uint32_t empty() const { return full() + 8; }
  DEVICE uint32_t scales() const { return base + S::scales_at + index * S::scale_bytes; }
  DEVICE Ring previous() const {
    return index ? Ring{base, index - 1, parity} : Ring{base, S::stages - 1, parity ^ 1};
  }
  DEVICE void advance() {
    if (++index == S::stages) index = 0, parity ^= 1;
  }
};

// Paired blocks walk the same list of double-height tiles, so they use the ring in step.
template <class S, class Body>
DEVICE void for_each_tile(const WgmmaJob& job, const Grid<uint32_t>& grid, Body body) {
  const uint32_t paired = job.paired;
  for (uint32_t i = blockIdx.x >> paired; i < grid.count(); i += gridDim.x >> paired) {
    Work<uint32_t> work = grid[i];
    work.row += (blockIdx.x & paired) * S::m;
    const uint32_t begin = work.split * uint32_t(job.gemm.width);
    body(work, begin, min(begin + uint32_t(job.gemm.width), uint32_t(job.gemm.k)));
  }
}

// If `Shared`, this block loads its half of each box's rows, for both blocks of the pair.
template <int Lines, bool AlongK, bool Shared>
DEVICE void load_operand(const CUtensorMap& map, uint32_t place, int layer, int line, int k,
                         uint32_t barrier) {
  constexpr int boxes = AlongK ? 1 : Lines / box_elements, rows = AlongK ? Lines : box_elements;
  const int skipped = Shared ? blockIdx.x % 2 * (rows / 2) : 0;
#pragma unroll
  for (int i = 0; i < boxes; ++i) {
    const uint32_t box = place + i * square_bytes + skipped * box_bytes;
    const int x = AlongK ? k : line + i * box_elements, y = (AlongK ? line : k) + skipped;
    if constexpr (Shared) {
      load_box_for_pair(box, map, x, y, layer, barrier);
    } else {
      load_box(box, map, x, y, layer, barrier);
    }
  }
}

template <class S, bool AAlongK, bool BAlongK, bool Paired>
DEVICE void feed(const WgmmaJob& job, Ring<S>& ring, const Work<uint32_t>& work, uint32_t begin,
                 uint32_t end) {
  // A short A fills only its own rows. The others give sums that are never stored.
  const uint32_t bytes = (AAlongK ? job.a.box_rows * box_bytes : S::a_bytes) + S::b_bytes;
  const int a_layer = job.a.batched ? work.batch : 0, b_layer = job.b.batched ? work.batch : 0;
#pragma unroll 1
  for (uint32_t k = begin; k < end; k += S::depth, ring.advance()) {
    const uint32_t a = ring.stage(), b = a + S::a_bytes;
    wait_or_trap(ring.empty(), ring.parity ^ 1);
    arrive_expecting(ring.full(), bytes);
    load_operand<S::n, BAlongK, Paired>(job.b.map, b, b_layer, work.column, k, ring.full());
    load_operand<S::m, AAlongK, false>(job.a.map, a, a_layer, work.row, k, ring.full());
  }
}

template <class S>
DEVICE void produce(const WgmmaJob& job, const Grid<uint32_t>& grid, Ring<S> ring) {
  for_each_tile<S>(job, grid, [&](const Work<uint32_t>& work, uint32_t begin, uint32_t end) {
    branch(job.paired, [&](auto paired) {
      constexpr bool is_paired = decltype(paired)::value;
      if constexpr (S::fp8 || S::int8) {
        feed<S, true, true, is_paired>(job, ring, work, begin, end);
      } else {
        branch(job.a.along_k, [&](auto a) {
          branch(job.b.along_k, [&](auto b) {
            feed<S, decltype(a)::value, decltype(b)::value, is_paired>(job, ring, work, begin, end);
          });
        });
      }
    });
  });
  // The block must outlive its partner's last arrivals. This also puts every stall under the trap.
#pragma unroll 1
  for (int i = 0; i < S::stages; ++i, ring.advance()) wait_or_trap(ring.empty(), ring.parity ^ 1);
  // What follows waits only for the last group's kernel, so that one must outlive the others.
  if (job.beside && blockIdx.x == 0) wait_for_previous_kernel();
}

// Tells the producer that this warp has read a stage.
DEVICE void release(const WgmmaJob& job, uint32_t empty, uint32_t lane) {
  if (lane <= job.paired) arrive_at(empty, lane);  // an unpaired block is a cluster of one
  __syncwarp();
}

// Leaves the sums in the tensor cores for so many stages. `issue(a, b)` starts one stage's wgmmas.
// The caller releases the last stage.
template <class S, class Issue>
DEVICE void accumulate(const WgmmaJob& job, Ring<S>& ring, uint32_t warp, uint32_t lane,
                       typename S::Sums& sums, int blocks, Issue issue) {
  uint32_t previous = 0;
  pin(sums);
#pragma unroll 1
  for (int block = 0; block < blocks; ++block, ring.advance()) {
    const uint32_t a = ring.stage() + warp / 4 * square_bytes, b = ring.stage() + S::a_bytes;
    wait(ring.full(), ring.parity);
    begin_wgmmas();
    issue(a, b);
    commit_wgmmas();
    // One block stays in flight, so that the tensor cores never wait for this loop.
    wait_for_wgmmas<1>();
    if (block > 0) release(job, previous, lane);
    previous = ring.empty();
  }
  wait_for_wgmmas<0>();
  pin(sums);
}

// Every thread of the block calls this first. `fillers` threads arrive at each `full` barrier.
template <class S>
DEVICE Ring<S> open_ring(const WgmmaJob& job, int fillers) {
  extern __shared__ char shared[];
  // The shuffle tells the compiler that a warp agrees on this, and that it is worth keeping.
  const uint32_t base = ceil_div<uint32_t>(shared_address(shared), S::alignment) * S::alignment;
  const Ring<S> ring{__shfl_sync(~0u, base, 0)};
  if (threadIdx.x == 0) {
    prefetch_map(job.a.map);
    prefetch_map(job.b.map);
    if (job.store != Store::elements) prefetch_map(job.out);
    for (Ring<S> each = ring; each.parity == 0; each.advance()) {
      init_barrier(each.full(), fillers);
      init_barrier(each.empty(), S::consumer_warps * (job.paired ? 2 : 1));
    }
    publish_barriers();
  }
  __syncthreads();
  if (job.paired) sync_cluster();
  follow_previous_kernel(job.beside);
  return ring;
}

// Starts `Kernel<S>::function` for the one of these shapes that the tile has.
template <template <class> class Kernel, class S, class... Others>
cudaError_t launch_one_of(const WgmmaJob& job, const Tile& tile, const Launch& launch) {
  if (tile.m == S::m && tile.n == S::n && tile.stages == S::stages) {
    const int cluster = job.paired ? 2 : 1;
    const Grid<uint32_t> grid(job.gemm, S::m * cluster, S::n);
    const int64_t clusters = min(grid.count(), uint32_t(launch.sm_count / cluster));
    const Blocks blocks{clusters * cluster, S::threads, S::shared_bytes, cluster};
    return start(Kernel<S>::function, blocks, launch, job, grid);
  }
  if constexpr (sizeof...(Others) > 0) {
    return launch_one_of<Kernel, Others...>(job, tile, launch);
  }
  return cudaErrorInvalidConfiguration;
}

}  // namespace parity
