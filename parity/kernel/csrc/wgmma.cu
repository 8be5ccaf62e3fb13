// Hopper's path. Each block stays on its SM and takes tile after tile: one thread feeds a ring of
// stages by TMA, and one warpgroup for each 64 rows multiplies and stores.

#include "hopper.cuh"
#include "wgmma.cuh"

namespace parity {
namespace {

template <int M, int N, int Stages>
struct Shape {
  static constexpr int m = M, n = N, stages = Stages;
  static constexpr int consumer_warps = M / warp_rows, threads = 32 * (consumer_warps + 1);
  static constexpr int a_bytes = M * box_bytes, b_bytes = N * box_bytes;
  static constexpr int stage_bytes = a_bytes + b_bytes;

  // Shared memory holds the stages, each warp's outboxes, and two barriers a stage.
  static constexpr int alignment = 1024;  // the swizzle's period
  static constexpr int fixed_bytes = alignment + Stages * (stage_bytes + 16);
  static constexpr int outbox_bytes = warp_rows * box_bytes;
  static constexpr int room = (227 * 1024 - fixed_bytes) / (consumer_warps * outbox_bytes);
  static constexpr int outboxes = room < 4 ? room : 4;
  static constexpr int outboxes_at = Stages * stage_bytes;
  static constexpr int barriers_at = outboxes_at + consumer_warps * outboxes * outbox_bytes;
  static constexpr int shared_bytes = fixed_bytes + consumer_warps * outboxes * outbox_bytes;

  static_assert(M % wgmma_m == 0 && N % box_elements == 0);
  static_assert(Stages >= 2, "a stage is released only once the next one is being multiplied");
  static_assert(outboxes >= 2, "a warp fills one outbox while TMA reads another");
};

// A place in the ring. `full` completes when the producer has arrived and the stage's bytes have
// landed; `empty` when every consumer warp has arrived, those of the paired block included.
template <class S>
struct Ring {
  uint32_t base, index = 0, parity = 0;

  DEVICE uint32_t stage() const { return base + index * S::stage_bytes; }
  DEVICE uint32_t full() const { return base + S::barriers_at + 16 * index; }
  DEVICE uint32_t empty() const { return full() + 8; }
  DEVICE void advance() {
    if (++index == S::stages) index = 0, parity ^= 1;
  }
};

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
  for (uint32_t k = begin; k < end; k += box_elements, ring.advance()) {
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
    branch(job.a.along_k, [&](auto a) {
      branch(job.b.along_k, [&](auto b) {
        branch(job.paired, [&](auto paired) {
          feed<S, decltype(a)::value, decltype(b)::value, decltype(paired)::value>(job, ring, work,
                                                                                   begin, end);
        });
      });
    });
  });
  // The block must outlive its partner's last arrivals. This also puts every stall under the trap.
#pragma unroll 1
  for (int i = 0; i < S::stages; ++i, ring.advance()) wait_or_trap(ring.empty(), ring.parity ^ 1);
}

template <class S>
class Consumer {
 public:
  DEVICE Consumer(const WgmmaJob& job, Ring<S> ring, int warp)
      : job_(job), ring_(ring), warp_(warp), lane_(threadIdx.x % 32) {}

  DEVICE void run(const Grid<uint32_t>& grid) {
    for_each_tile<S>(job_, grid, [&](const Work<uint32_t>& work, uint32_t begin, uint32_t end) {
      Sums sums = {};
      const int blocks = ceil_div<uint32_t>(end - begin, box_elements);
      if (job_.gemm.format == Format::fp16) {
        multiply<Format::fp16>(sums, blocks);
      } else {
        multiply<Format::bf16>(sums, blocks);
      }
      store(sums, work);
    });
    if (lane_ == 0) wait_for_stores<0>();
  }

 private:
  using Sums = float[S::n / 2];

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
    uint32_t previous = 0;
    pin(sums);
#pragma unroll 1
    for (int block = 0; block < blocks; ++block, ring_.advance()) {
      const uint32_t a = ring_.stage() + warp_ / 4 * square_bytes, b = ring_.stage() + S::a_bytes;
      wait(ring_.full(), ring_.parity);
      begin_wgmmas();
#pragma unroll
      for (int k = 0; k < box_elements; k += wgmma_k) {
        wgmma<F, AAlongK, BAlongK>(sums, describe_tile<AAlongK>(a, k),
                                   describe_tile<BAlongK>(b, k));
      }
      commit_wgmmas();
      // One block stays in flight, so that the tensor cores never wait for this loop.
      wait_for_wgmmas<1>();
      if (block > 0) release(previous);
      previous = ring_.empty();
    }
    wait_for_wgmmas<0>();
    pin(sums);
    release(previous);
  }

  DEVICE void release(uint32_t empty) const {
    if (job_.paired) {
      if (lane_ < 2) arrive_at(empty, lane_);
    } else {
      if (lane_ == 0) arrive(empty);
    }
    __syncwarp();
  }

  // Each warp stores its own 16 rows, box by box, so warps never wait for each other. The last
  // boxes drain while the next tile is multiplied.
  DEVICE void store(const Sums& sums, Work<uint32_t> work) {
    work.row += warp_ * warp_rows;
    if (work.row >= job_.gemm.m) return;
    if (job_.store != Store::tma_narrow) return store_wide(sums, work);
    if (job_.gemm.format == Format::fp16) return store_narrow<Format::fp16>(sums, work);
    store_narrow<Format::bf16>(sums, work);
  }

  template <Format F>
  DEVICE void store_narrow(const Sums& sums, const Work<uint32_t>& work) {
    const float alpha = job_.gemm.alpha;
#pragma unroll
    for (int column = 0; column < S::n; column += box_elements) {
      if (work.column + column >= job_.gemm.n) break;
      const uint32_t outbox = take_outbox();
#pragma unroll
      for (int j = 0; j < box_elements; j += 16) {
        const float* own = sums + (column + j) / 2;
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          pairs[i] = narrow_pair<F>(alpha * own[2 * i], alpha * own[2 * i + 1]);
        }
        store_matrices(outbox + swizzled(lane_ % 16, 2 * j + lane_ / 16 * 16), pairs);
      }
      send(outbox, work, column);
    }
  }

  // fp32 outputs, partial sums, and whatever needs the general epilogue.
  DEVICE void store_wide(const Sums& sums, const Work<uint32_t>& work) {
    constexpr int box_columns = box_bytes / sizeof(float);
    static_assert(box_columns == 32, "the general epilogue gives each lane one column");
    const bool by_tma = job_.store == Store::tma_wide;
    // A GPU's fp32 multiplication turns every NaN into the canonical one, as `finish` does.
    const float scale = by_tma && job_.gemm.splits == 1 ? float(job_.gemm.alpha) : 1.0f;
#pragma unroll
    for (int column = 0; column < S::n; column += box_columns) {
      if (work.column + column >= job_.gemm.n) break;
      const uint32_t outbox = take_outbox();
#pragma unroll
      for (int i = 0; i < box_columns / 4; ++i) {
        const float* own = sums + column / 2 + 2 * i;
        const uint32_t place = swizzled(lane_ / 4 + i % 2 * 8, i / 2 * 32 + lane_ % 4 * 8);
        store_pair(outbox + place, scale * own[0], scale * own[1]);
      }
      if (by_tma) {
        send(outbox, work, column);
        continue;
      }
      __syncwarp();
#pragma unroll 1
      for (int row = 0; row < warp_rows; ++row) {
        deliver(job_.gemm, work.split, work.batch, work.row + row, work.column + column + lane_,
                load_float(outbox + swizzled(row, 4 * lane_)));
      }
    }
  }

  static DEVICE uint32_t swizzled(uint32_t row, uint32_t byte) {
    return row * box_bytes + (byte ^ row % 8 * 16);
  }

  // Outboxes are used in turn, so the oldest store is the one that must be over.
  DEVICE uint32_t take_outbox() {
    if (lane_ == 0) wait_for_stores<S::outboxes - 1>();
    __syncwarp();
    outbox_ = (outbox_ + 1) % S::outboxes;
    return ring_.base + S::outboxes_at + (warp_ * S::outboxes + outbox_) * S::outbox_bytes;
  }

  DEVICE void send(uint32_t outbox, const Work<uint32_t>& work, int column) const {
    const uint32_t layer = work.split * uint32_t(job_.gemm.batch) + work.batch;
    fence_for_tma();
    __syncwarp();
    if (lane_ == 0) store_box(outbox, job_.out, work.column + column, work.row, layer);
    __syncwarp();
  }

  const WgmmaJob& job_;
  Ring<S> ring_;
  const uint32_t warp_, lane_;
  uint32_t outbox_ = 0;
};

template <class S>
__global__ void __launch_bounds__(S::threads, 1)
    wgmma_kernel(const __grid_constant__ WgmmaJob job, const Grid<uint32_t> grid) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ char shared[];
  // The shuffles tell the compiler that a warp agrees on these, and that they are worth keeping.
  const uint32_t base = ceil_div<uint32_t>(shared_address(shared), S::alignment) * S::alignment;
  const Ring<S> ring{__shfl_sync(~0u, base, 0)};
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);

  if (threadIdx.x == 0) {
    prefetch_map(job.a.map);
    prefetch_map(job.b.map);
    if (job.store != Store::elements) prefetch_map(job.out);
    for (Ring<S> each = ring; each.parity == 0; each.advance()) {
      init_barrier(each.full(), 1);
      init_barrier(each.empty(), S::consumer_warps * (job.paired ? 2 : 1));
    }
    publish_barriers();
  }
  __syncthreads();
  if (job.paired) sync_cluster();
  follow_previous_kernel();

  if (warp < S::consumer_warps) {
    Consumer<S>(job, ring, warp).run(grid);
  } else if (elect_one()) {
    produce(job, grid, ring);
  }
#else
  __trap();
#endif
}

template <class S, class... Others>
cudaError_t launch_one_of(const WgmmaJob& job, const Tile& tile, const Launch& launch) {
  if (tile.m == S::m && tile.n == S::n && tile.stages == S::stages) {
    const int cluster = job.paired ? 2 : 1;
    const Grid<uint32_t> grid(job.gemm, S::m * cluster, S::n);
    const int64_t clusters = min(grid.count(), uint32_t(launch.sm_count / cluster));
    const Blocks blocks{clusters * cluster, S::threads, S::shared_bytes, cluster};
    return start(wgmma_kernel<S>, blocks, launch, job, grid);
  }
  if constexpr (sizeof...(Others) > 0) return launch_one_of<Others...>(job, tile, launch);
  return cudaErrorInvalidConfiguration;
}

}  // namespace

cudaError_t launch_wgmma(const WgmmaJob& job, const Tile& tile, const Launch& launch) {
  return launch_one_of<Shape<128, 256, 4>, Shape<128, 256, 3>, Shape<128, 192, 4>,
                       Shape<128, 128, 6>, Shape<128, 64, 8>, Shape<64, 256, 5>, Shape<64, 128, 8>,
                       Shape<64, 64, 12>>(job, tile, launch);
}

}  // namespace parity
