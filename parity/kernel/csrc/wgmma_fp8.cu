// Hopper's path for FP8. A stage holds 128 values of k, which is one run: the tensor cores sum it
// from zero, and it is promoted into fp32 totals while the other warpgroup's run is summed.
// Scales travel with the stages, one for each row and each column of the tile.

#include "pipeline.cuh"
#include "writer.cuh"

namespace parity {
namespace {

// Of the producer's warpgroup, warp 0 drives TMA, warp 1 loads A's scales, and the others B's.
[[maybe_unused]] constexpr int a_loaders = 32, b_loaders = 64;

// The merge kernel scales the sums that it finishes.
DEVICE bool scales_at_end(const Gemm& gemm) { return scales_sum(gemm) && !gemm.partials; }

// One scale for each whole operand needs no loaders: their product takes the place of alpha.
DEVICE bool has_one_factor(const Gemm& gemm) {
  return scales_at_end(gemm) && gemm.scaling == Scaling::joint && float(gemm.alpha) == 1 &&
         min(gemm.scale_a.line_shift, gemm.scale_b.line_shift) == Scale::whole;
}
[[maybe_unused]] DEVICE bool loads_scales(const Gemm& gemm) {
  return scales_runs(gemm) || (scales_at_end(gemm) && !has_one_factor(gemm));
}

// Registers hold a run of at most this many columns beside the totals.
constexpr int widest_run_shift = 7, widest_run = 1 << widest_run_shift;

// Where a run's columns share B's scale, one factor serves each row. Otherwise each element has
// its own.
HOST_DEVICE bool scales_each_element(const Gemm& gemm) {
  return scales_runs(gemm) &&
         (gemm.scaling != Scaling::joint || gemm.scale_b.line_shift < widest_run_shift);
}

// Scales of whole sums come with a tile's last stage only. The copies are asynchronous, so that
// several stages' are in flight, and they take any strides, which TMA would not.
template <class S, bool OfA>
DEVICE void load_scales(const WgmmaJob& job, const Grid<uint32_t>& grid, Ring<S> ring,
                        uint32_t loader) {
  constexpr int loaders = OfA ? a_loaders : b_loaders, each = (OfA ? S::m : S::n) / loaders;
  const Scale& scale = OfA ? job.gemm.scale_a : job.gemm.scale_b;
  const uint32_t last_line = (OfA ? job.gemm.m : job.gemm.n) - 1;
  const bool needed = OfA || loader == 0 || scales_each_element(job.gemm) || !scales_runs(job.gemm);
  const uint32_t place = ((OfA ? 0 : S::m) + loader) * sizeof(float);
  for_each_tile<S>(job, grid, [&](const Work<uint32_t>& work, uint32_t begin, uint32_t end) {
    const float* lines[each];
#pragma unroll
    for (int i = 0; i < each; ++i) {
      const uint32_t line = (OfA ? work.row : work.column) + i * loaders + loader;
      lines[i] = scale.at(work.batch, min(line, last_line), 0);
    }
#pragma unroll 1
    for (uint32_t k = begin; k < end; k += S::depth, ring.advance()) {
      wait(ring.empty(), ring.parity ^ 1);
      if (needed && (scales_runs(job.gemm) || k + S::depth >= end)) {
        const int64_t offset = (int64_t(k) >> scale.depth_shift) * scale.values.column_stride;
#pragma unroll
        for (int i = 0; i < each; ++i) {
          copy_float_async(ring.scales() + place + i * loaders * sizeof(float), lines[i] + offset);
        }
      }
      arrive_after_copies(ring.full());
    }
  });
  wait_for_all_copies();
}

template <class S>
class Consumer {
 public:
  DEVICE Consumer(const WgmmaJob& job, Ring<S> ring, int warp)
      : job_(job), gemm_(job.gemm), ring_(ring), warp_(warp), lane_(threadIdx.x % 32) {}

  DEVICE void run(const Grid<uint32_t>& grid) {
    Writer<S> writer(job_, ring_.base, warp_, lane_);
    if (takes_turns && warp_ >= 4) pass_turn(1);
    // Left to itself the compiler makes this a call, across which wgmmas cannot stay in flight.
    const auto compute = [&](const Work<uint32_t>& work, uint32_t begin, uint32_t end) INLINED {
      Sums sums = {};
      const bool one_factor = has_one_factor(gemm_);
      const float a = one_factor ? *gemm_.scale_a.at(work.batch, 0, 0) : 1;
      const float b = one_factor ? *gemm_.scale_b.at(work.batch, 0, 0) : 1;
      multiply(sums, ceil_div<uint32_t>(end - begin, S::depth));
      const Ring<S> last = ring_.previous();
      if (scales_at_end(gemm_) && !one_factor) {
        scale<false>(sums, sums, scales_of_rows(last),
                     [&](int first) { return scales_of_pair(last, first); });
      }
      give_back(last);
      writer.store(sums, work, a * b);
    };
    for_each_tile<S>(job_, grid, compute);
    writer.drain();
  }

 private:
  using Sums = typename S::Sums;
  static constexpr int run_columns = S::n < widest_run ? S::n : widest_run;
  using Run = float[run_columns / 2];
  static constexpr bool takes_turns = S::m > wgmma_m;

  // The caller releases the last stage.
  DEVICE void multiply(Sums& sums, int blocks) {
    with_formats([&](auto a_format, auto b_format) INLINED {
      if constexpr (S::n <= widest_run) {
        if (scales_each_element(gemm_)) return promote_by_element(a_format, b_format, sums, blocks);
      }
      if (gemm_.promote || scales_runs(gemm_)) return promote(a_format, b_format, sums, blocks);
      accumulate(job_, ring_, warp_, lane_, sums, blocks,
                 [&](uint32_t a, uint32_t b) { issue(a_format, b_format, sums, a, b); });
    });
  }

  // With a scale for each element, adding a run takes longer than the other warpgroup's turn. So
  // a turn starts two runs, and the first is added while the second is summed. As with `promote`,
  // the caller releases the last stage.
  template <class A, class B>
  DEVICE void promote_by_element(A a_format, B b_format, Sums& totals, int blocks) {
    Run first = {}, second = {};
    const auto start = [&](Run& into) INLINED {
      const Ring<S> stage = ring_;
      ring_.advance();
      wait(stage.full(), stage.parity);
      start_run<false>(a_format, b_format, into, stage, 0);
      return stage;
    };
    const auto add = [&](Run& run, Ring<S> stage) INLINED {
      pin(run);
      scale<true>(totals, run, scales_of_rows(stage),
                  [&](int column) { return scales_of_pair(stage, column); });
      if (--blocks > 0) give_back(stage);
    };
#pragma unroll 1
    while (blocks > 1) {
      if (takes_turns) wait_for_turn(warp_ / 4);
      const Ring<S> earlier = start(first), later = start(second);
      if (takes_turns) pass_turn(warp_ / 4);
      wait_for_wgmmas<1>();
      add(first, earlier);
      wait_for_wgmmas<0>();
      add(second, later);
    }
    if (blocks == 0) return;
    const Ring<S> last = start(first);
    wait_for_wgmmas<0>();
    add(first, last);
  }

  // Of this thread's two rows, and of a whole run's columns.
  struct Scales {
    float2 a = {1, 1};
    float b = 1;
  };

  DEVICE Scales read_scales(Ring<S> stage, int column) const {
    if (!scales_runs(gemm_)) return {};
    return {scales_of_rows(stage), load_float(stage.scales() + (S::m + column) * sizeof(float))};
  }

  template <class A, class B>
  DEVICE void promote(A a_format, B b_format, Sums& totals, int blocks) {
    constexpr int last_column = S::n - run_columns;
    Run run = {};
    // Reads of shared memory queue behind the tensor cores', so scales are read well ahead.
    const auto start = [&](Run& into, Ring<S> stage, int column) INLINED {
      const Scales scales = read_scales(stage, column);
      start_run<takes_turns>(a_format, b_format, into, stage, column);
      return scales;
    };
    // A lone warpgroup has no other to keep the tensor cores busy, so it starts two runs at once.
    if constexpr (!takes_turns) {
      static_assert(last_column == 0);
      Run second = {};
#pragma unroll 1
      for (; blocks > 2; blocks -= 2, ring_.advance()) {
        const Ring<S> stage = ring_;
        ring_.advance();
        wait(stage.full(), stage.parity);
        wait(ring_.full(), ring_.parity);
        const auto scales = start(run, stage, 0), second_scales = start(second, ring_, 0);
        add_run<1>(totals, run, scales, 0);
        give_back(stage);
        add_run<0>(totals, second, second_scales, 0);
        give_back(ring_);
      }
    }
    // Only the additions stand between one run and the next. Barriers are seen to during a run.
    wait(ring_.full(), ring_.parity);
    auto scales = start(run, ring_, 0);
#pragma unroll 1
    while (true) {
      const Ring<S> stage = ring_;
      ring_.advance();
      if constexpr (last_column > 0) {
        add_run<0>(totals, run, scales, 0);
        scales = start(run, stage, last_column);
      }
      if (--blocks == 0) return add_run<0>(totals, run, scales, last_column);
      wait(ring_.full(), ring_.parity);
      add_run<0>(totals, run, scales, last_column);
      scales = start(run, ring_, 0);
      give_back(stage);
    }
  }

  // Left alone, two warpgroups share the tensor cores evenly, finish their runs together, and
  // leave them idle while both promote. So they take turns.
  template <bool InTurn, bool A, bool B>
  DEVICE void start_run(Flag<A>, Flag<B>, Run& run, Ring<S> stage, int column) const {
    const uint32_t a = stage.stage() + warp_ / 4 * square_bytes;
    const uint32_t b = stage.stage() + S::a_bytes + column * box_bytes;
    if (InTurn) wait_for_turn(warp_ / 4);
    pin(run);
    begin_wgmmas();
#pragma unroll
    for (int k = 0; k < box_elements; k += wgmma_k) {
      wgmma_fp8<A, B>(run, describe_tile<true>(a, k), describe_tile<true>(b, k), k > 0);
      // One instruction early, which hides the time that the other takes to wake.
      if (InTurn && k == box_elements - 2 * wgmma_k) pass_turn(warp_ / 4);
    }
    commit_wgmmas();
  }

  // Waits for a run, after which `Later` more were started, and adds it to the totals.
  template <int Later>
  DEVICE void add_run(Sums& totals, Run& run, Scales scales, int column) const {
    float* own = totals + column / 2;
    const float2 factors = {scales.a.x * scales.b, scales.a.y * scales.b};
    wait_for_wgmmas<Later>();
    pin(run);
#pragma unroll
    for (int i = 0; i < run_columns / 2; ++i) {
      own[i] = fused(run[i], i / 2 % 2 ? factors.y : factors.x, own[i]);
    }
  }

  // The formats are part of the instruction. Each flag is true for e4m3.
  template <class Body>
  DEVICE void with_formats(Body body) const {
    branch(gemm_.format == Format::e4m3, [&](auto a) {
      branch(gemm_.b_format == Format::e4m3, [&](auto b) { body(a, b); });
    });
  }

  // One stage. `describe_tile` counts k in 16-bit values, and the bytes are laid out alike.
  template <bool A, bool B>
  static DEVICE void issue(Flag<A>, Flag<B>, Sums& sums, uint32_t a, uint32_t b) {
#pragma unroll
    for (int k = 0; k < box_elements; k += wgmma_k) {
      wgmma_fp8<A, B>(sums, describe_tile<true>(a, k), describe_tile<true>(b, k), true);
    }
  }

  // Multiplies sums by the scales of their rows and, eight columns at a time, by `pair(first)`.
  // They are added to the totals if `Adds`, and otherwise replace them.
  template <bool Adds, int Count, class Pair>
  DEVICE void scale(float* totals, const float (&sums)[Count], float2 a, Pair pair) const {
    const auto in_order = [&](Scaling scaling) {
#pragma unroll
      for (int j = 0; j < Count; j += 4) {
        const float2 b = pair(2 * j);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          totals[j + i] = add_scaled(scaling, sums[j + i], i / 2 ? a.y : a.x, i % 2 ? b.y : b.x,
                                     Adds ? totals[j + i] : -0.0f);
        }
      }
    };
    // Each call has a constant, so that no element tests the order.
    if (gemm_.scaling == Scaling::a_first) return in_order(Scaling::a_first);
    if (gemm_.scaling == Scaling::b_first) return in_order(Scaling::b_first);
    in_order(Scaling::joint);
  }

  // Of this thread's two columns among the eight from `first`.
  DEVICE float2 scales_of_pair(Ring<S> stage, int first) const {
    return load_pair(stage.scales() + (S::m + first + lane_ % 4 * 2) * sizeof(float));
  }

  // Of this thread's two rows.
  DEVICE float2 scales_of_rows(Ring<S> stage) const {
    const uint32_t first = stage.scales() + (warp_ * warp_rows + lane_ / 4) * sizeof(float);
    return {load_float(first), load_float(first + 8 * sizeof(float))};
  }

  // One lane speaks for the warp, so all must first have read their scales.
  DEVICE void give_back(Ring<S> stage) const {
    __syncwarp();
    release(job_, stage.empty(), lane_);
  }

  const WgmmaJob& job_;
  const Gemm& gemm_;
  Ring<S> ring_;
  const uint32_t warp_, lane_;
};

template <class S>
__global__ void __launch_bounds__(S::threads, 1)
    wgmma_fp8_kernel(const __grid_constant__ WgmmaJob job, const Grid<uint32_t> grid) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const int warp = warp_index();
  const bool has_scales = loads_scales(job.gemm);
  const Ring<S> ring = open_ring<S>(job, 1 + (has_scales ? a_loaders + b_loaders : 0));
  if (warp < S::consumer_warps) {
    if constexpr (S::shares_registers) grow_registers<232>();
    Consumer<S>(job, ring, warp).run(grid);
  } else {
    if constexpr (S::shares_registers) shrink_registers<40>();
    const int role = warp - S::consumer_warps;
    if (role == 0) {
      if (elect_one()) produce(job, grid, ring);
    } else if (has_scales && role == 1) {
      load_scales<S, true>(job, grid, ring, threadIdx.x % a_loaders);
    } else if (has_scales) {
      load_scales<S, false>(job, grid, ring, threadIdx.x % b_loaders);
    }
  }
#else
  __trap();
#endif
}

template <class S>
struct Kernel {
  static constexpr auto function = wgmma_fp8_kernel<S>;
};

template <int M, int N, int Stages>
using Fp8Shape = Shape<M, N, Stages, Operands::fp8>;

}  // namespace

cudaError_t launch_wgmma(const WgmmaJob& job, const Tile& tile, const Launch& launch) {
  if (tile.n > widest_run && scales_each_element(job.gemm)) return cudaErrorInvalidConfiguration;
  return launch_one_of<Kernel, Fp8Shape<128, 256, 4>, Fp8Shape<128, 128, 5>, Fp8Shape<64, 128, 8>,
                       Fp8Shape<64, 64, 12>>(job, tile, launch);
}

}  // namespace parity
