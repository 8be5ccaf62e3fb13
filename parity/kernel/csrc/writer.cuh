// Takes one warp's sums from wgmma's registers to global memory, through outboxes in shared memory.
#pragma once

#include "hopper.cuh"

namespace parity {

template <class S>
class Writer {
 public:
  using Sums = typename S::Sums;

  DEVICE Writer(const WgmmaJob& job, uint32_t base, uint32_t warp, uint32_t lane)
      : job_(job), base_(base), warp_(warp), lane_(lane) {}

  // Each warp stores its own 16 rows, box by box, so warps never wait for each other. The last
  // boxes drain while the next tile is multiplied. The sums are first multiplied by `factor`, which
  // must be 1 unless alpha is.
  DEVICE void store(const Sums& sums, Work<uint32_t> work, float factor = 1) {
    work.row += warp_ * warp_rows;
    if (work.row >= job_.gemm.m) return;
    if (job_.store != Store::tma_narrow) return store_wide(sums, work, factor);
    if (job_.gemm.out_format == Format::fp16) return store_narrow<Format::fp16>(sums, work, factor);
    store_narrow<Format::bf16>(sums, work, factor);
  }

  // Shared memory must outlive the stores that read it.
  DEVICE void drain() const {
    if (lane_ == 0) wait_for_stores<0>();
  }

 private:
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

  // fp32 outputs, partial sums, and whatever needs the general epilogue.
  DEVICE void store_wide(const Sums& sums, const Work<uint32_t>& work, float factor) {
    constexpr int box_columns = box_bytes / sizeof(float);
    static_assert(box_columns == 32, "the general epilogue gives each lane one column");
    const bool by_tma = job_.store == Store::tma_wide;
    // A GPU's fp32 multiplication turns every NaN into the canonical one, as `finish` does.
    const float scale = factor * (by_tma && !job_.gemm.partials ? float(job_.gemm.alpha) : 1.0f);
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
