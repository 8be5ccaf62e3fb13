// Takes one warp's sums from wgmma's registers to global memory, through outboxes in shared memory.
#pragma once

#include "runs.cuh"

namespace parity {

template <class S>
class Writer {
 public:
  using Sums = typename S::Sums;

  DEVICE Writer(const WgmmaJob& job, uint32_t base, uint32_t warp, uint32_t lane)
      : job_(job), base_(base), warp_(warp), lane_(lane) {}

  // While the tile is multiplied, so that no box of the epilogue waits for L2.
  DEVICE void prefetch_bias(const Work<uint32_t>& work) const {
    const uint32_t column = work.column + lane_ * run_length;
    if (job_.store == Store::runs && job_.gemm.c.data && column < job_.gemm.n) {
      prefetch_to_l1(job_.gemm.c.at<uint16_t>(work.batch, 0, column));
    }
  }

  // Each warp stores its own 16 rows, box by box, so warps never wait for each other. The last
  // boxes drain while the next tile is multiplied. The sums are first multiplied by `factor`, which
  // must be 1 unless alpha is.
  DEVICE void store(const Sums& sums, Work<uint32_t> work, float factor = 1) {
    work.row += warp_ * warp_rows;
    if (work.row >= job_.gemm.m) return;
    if (job_.store == Store::tma_wide) return store_wide(sums, work, factor);
    if (job_.store != Store::tma_narrow) return store_finished(sums, work, factor);
    if constexpr (!S::int8) {
      const bool is_fp16 = job_.gemm.out_format == Format::fp16;
      is_fp16 ? store_narrow<Format::fp16>(sums, work, factor)
              : store_narrow<Format::bf16>(sums, work, factor);
    }
  }

  // Shared memory must outlive the stores that read it.
  DEVICE void drain() const {
    if (lane_ == 0) wait_for_stores<0>();
  }

 private:
  static constexpr int wide_columns = box_bytes / sizeof(float);

  template <Format F>
  DEVICE void store_narrow(const Sums& sums, const Work<uint32_t>& work, float factor) {
    const float alpha = factor * float(job_.gemm.alpha);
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

  // 32-bit outputs, and partial sums.
  DEVICE void store_wide(const Sums& sums, const Work<uint32_t>& work, float factor) {
    // A GPU's fp32 multiplication turns every NaN into the canonical one, as `finish` does.
    const float scale = factor * (job_.gemm.partials ? 1.0f : float(job_.gemm.alpha));
#pragma unroll
    for (int column = 0; column < S::n; column += wide_columns) {
      if (work.column + column >= job_.gemm.n) break;
      const uint32_t outbox = take_outbox();
      fill_wide(outbox, sums + column / 2, scale);
      send(outbox, work, column);
    }
  }

  // The general epilogue. A box passes through the outbox, so that one copy of the code serves all.
  DEVICE void store_finished(const Sums& sums, Work<uint32_t> work, float factor) {
    static_assert(wide_columns == 32, "element by element, each lane takes one column");
    const bool in_runs = !S::int8 && job_.store == Store::runs;
#pragma unroll 1
    for (int column = 0; column < S::n && work.column < job_.gemm.n; column += wide_columns) {
      const uint32_t outbox = take_outbox();
#pragma unroll
      for (int each = 0; each < S::n; each += wide_columns) {  // registers have no run-time index
        if (each == column) fill_wide(outbox, sums + each / 2, factor);
      }
      __syncwarp();
      uint32_t left = 0xFFFF;  // a bit for each of this lane's elements
      if (in_runs) {
        left = job_.gemm.out_format == Format::fp16 ? store_runs<Format::fp16>(outbox, work)
                                                    : store_runs<Format::bf16>(outbox, work);
      }
      for (; left; left &= left - 1) {
        const int i = __ffs(left) - 1, row = in_runs ? row_of_run(i / run_length) : i;
        const int place = in_runs ? column_of_runs() + i % run_length : lane_;
        const auto sum = bit_cast<typename S::Sum>(load_float(outbox + swizzled(row, 4 * place)));
        deliver<Extras::activation>(job_.gemm, work.split, work.batch, work.row + row,
                                    work.column + place, sum);
      }
      work.column += wide_columns;
    }
    __syncwarp();
  }

  // Each lane takes two runs of a box. Returns the elements that are in doubt.
  template <Format F>
  DEVICE uint32_t store_runs(uint32_t outbox, const Work<uint32_t>& work) const {
    const Gemm& gemm = job_.gemm;
    const uint32_t column = work.column + column_of_runs();
    uint32_t doubts = 0;
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const uint32_t row = work.row + row_of_run(run);
      if (row >= gemm.m || column >= gemm.n) break;
      const uint16_t* addends = gemm.c.at<uint16_t>(work.batch, row, column);
      const uint4 c = gemm.c.data ? *reinterpret_cast<const uint4*>(addends) : uint4{};
      float sums[run_length];
      load_quad(outbox + swizzled(row_of_run(run), 4 * column_of_runs()), sums);
      load_quad(outbox + swizzled(row_of_run(run), 4 * column_of_runs() + 16), sums + 4);
      const int64_t index = (work.batch * gemm.m + row) * gemm.n + column;
      uint4& out = static_cast<uint4*>(gemm.out)[index / run_length];
      doubts |= finish_run<F>(gemm, sums, c, out) << run * run_length;
    }
    return doubts;
  }

  DEVICE int row_of_run(int run) const { return lane_ / 4 + 8 * run; }
  DEVICE int column_of_runs() const { return lane_ % 4 * run_length; }

  DEVICE void fill_wide(uint32_t outbox, const typename S::Sum* own, float scale) const {
    const auto scaled = [&](auto sum) { return S::int8 ? bit_cast<float>(sum) : scale * sum; };
#pragma unroll
    for (int i = 0; i < wide_columns / 4; ++i) {
      const uint32_t place = swizzled(lane_ / 4 + i % 2 * 8, i / 2 * 32 + lane_ % 4 * 8);
      store_pair(outbox + place, scaled(own[2 * i]), scaled(own[2 * i + 1]));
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
    return base_ + S::outboxes_at + (warp_ * S::outboxes + outbox_) * S::outbox_bytes;
  }

  DEVICE void send(uint32_t outbox, const Work<uint32_t>& work, int column) const {
    const uint32_t layer = work.split * uint32_t(job_.gemm.batch) + work.batch;
    fence_for_tma();
    __syncwarp();
    if (lane_ == 0) store_box(outbox, job_.out, work.column + column, work.row, layer);
    __syncwarp();
  }

  const WgmmaJob& job_;
  const uint32_t base_, warp_, lane_;
  uint32_t outbox_ = 0;
};

}  // namespace parity
