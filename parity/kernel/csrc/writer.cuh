// Takes one warp's sums from wgmma's registers to global memory, through outboxes in shared memory.
#pragma once

#include "bracket.cuh"

namespace parity {

template <class S>
class Writer {
 public:
  using Sums = typename S::Sums;

  DEVICE Writer(const WgmmaJob& job, uint32_t base, uint32_t warp, uint32_t lane)
      : job_(job), base_(base), warp_(warp), lane_(lane) {}

  // Before the tile is multiplied, so that the epilogue does not wait for memory.
  DEVICE void load_bias(const Work<uint32_t>& work) {
    if (job_.store != Store::tma_fused || !has_bias()) return;
#pragma unroll
    for (int box = 0; box < S::n / box_elements; ++box) {
      bias_[box] = load_addends(work.batch, 0, work.column + box * box_elements + 2 * lane_);
    }
  }

  // Each warp stores its own 16 rows, box by box, so warps never wait for each other. The last
  // boxes drain while the next tile is multiplied. The sums are first multiplied by `factor`, which
  // must be 1 unless alpha is.
  DEVICE void store(const Sums& sums, Work<uint32_t> work, float factor = 1) {
    work.row += warp_ * warp_rows;
    if (work.row >= job_.gemm.m) return;
    if (job_.store == Store::tma_wide) return store_wide(sums, work, factor);
    if (job_.store == Store::elements) return store_elements(sums, work, factor);
    if constexpr (!S::int8) {
      branch(job_.gemm.out_format == Format::fp16, [&](auto is_fp16) INLINED {
        constexpr Format format = decltype(is_fp16)::value ? Format::fp16 : Format::bf16;
        if constexpr (!S::fp8) {  // whose registers are all taken
          if (job_.store == Store::tma_fused) return store_fused<format>(sums, work);
        }
        store_narrow<format>(sums, work, factor);
      });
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

  // Registers have no run-time index. This lets one copy of a long epilogue serve every column.
  template <int First = 0, int Count = S::n / wide_columns, class Body>
  static DEVICE void with_columns(const Sums& sums, int column, Body body) {
    constexpr int half = Count / 2, middle = First + half * wide_columns;
    if constexpr (Count == 1) {
      __syncwarp();  // keeps the branches, where selections would touch every sum each time
      body(sums + First / 2);
    } else if (column < middle) {
      with_columns<First, half>(sums, column, body);
    } else {
      with_columns<middle, Count - half>(sums, column, body);
    }
  }

  // Half a box at a time, which is all that the registers hold beside the sums.
  template <Format F>
  DEVICE void store_fused(const Sums& sums, const Work<uint32_t>& work) {
    const Gemm& gemm = job_.gemm;
    const float alpha = gemm.alpha;
    uint32_t outbox = 0;
#pragma unroll 1
    for (int column = 0; column < S::n; column += wide_columns) {
      const int in_box = column % box_elements;
      if (in_box == 0 && work.column + column >= gemm.n) break;
      if (in_box == 0) outbox = take_outbox();
      float values[wide_columns / 2];
      with_columns(sums, column, [&](const float* own) INLINED {
#pragma unroll
        for (int i = 0; i < wide_columns / 2; ++i) values[i] = alpha * own[i];
      });
      if (gemm.c.data) add_addends<F>(values, work, column);
      uint32_t pairs[wide_columns / 4];
      uint32_t doubts = activate_pairs<F>(gemm.activation, values, pairs);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const uint32_t byte = 2 * in_box + 32 * j + lane_ / 16 * 16;
        store_matrices(outbox + swizzled(lane_ % 16, byte), pairs + 4 * j);
      }
      __syncwarp();
      for (; doubts; doubts &= doubts - 1) {
        const int i = __ffs(doubts) - 1;
        float x = 0;
#pragma unroll
        for (int each = 0; each < wide_columns / 2; ++each) x = each == i ? values[each] : x;
        const uint32_t place = swizzled(row_of(i), 2 * (in_box + column_of(i)));
        store_half(outbox + place, narrow(activate(gemm.activation, x), F));
      }
      if (in_box == 0) continue;
      send(outbox, work, column - in_box);
#pragma unroll
      for (int box = 1; box < S::n / box_elements; ++box) bias_[box - 1] = bias_[box];
    }
  }

  template <Format F>
  DEVICE void add_addends(float (&values)[wide_columns / 2], const Work<uint32_t>& work,
                          int column) const {
    const float beta = job_.gemm.beta;
    branch(has_bias(), [&](auto is_bias) INLINED {
#pragma unroll
      for (int i = 0; i < wide_columns / 2; i += 2) {
        const uint32_t place = column + column_of(i);
        const uint32_t pair =
            is_bias.value ? __shfl_sync(~0u, bias_[0], place % box_elements / 2)
                          : load_addends(work.batch, work.row + row_of(i), work.column + place);
        values[i] = fused(beta, widen(pair, F), values[i]);
        values[i + 1] = fused(beta, widen(pair >> 16, F), values[i + 1]);
      }
    });
  }

  DEVICE bool has_bias() const { return job_.gemm.c.data && job_.gemm.c.row_stride == 0; }

  // Two neighbours, or zeros outside the output.
  DEVICE uint32_t load_addends(uint32_t batch, uint32_t row, uint32_t column) const {
    if (row >= job_.gemm.m || column >= job_.gemm.n) return 0;
    return *reinterpret_cast<const uint32_t*>(job_.gemm.c.at<uint16_t>(batch, row, column));
  }

  // Of this lane's sum number i, in the warp's part of the tile: see `wgmma`.
  DEVICE int row_of(int i) const { return lane_ / 4 + i / 2 % 2 * 8; }
  DEVICE int column_of(int i) const { return i / 4 * 8 + lane_ % 4 * 2 + i % 2; }

  // The general epilogue.
  DEVICE void store_elements(const Sums& sums, const Work<uint32_t>& work, float factor) {
    static_assert(wide_columns == 32, "each lane takes one column");
#pragma unroll 1
    for (int column = 0; column < S::n; column += wide_columns) {
      if (work.column + column >= job_.gemm.n) break;
      const uint32_t outbox = take_outbox();
      with_columns(sums, column, [&](auto own) INLINED { fill_wide(outbox, own, factor); });
      __syncwarp();
#pragma unroll 1
      for (int row = 0; row < warp_rows; ++row) {
        const auto sum = bit_cast<typename S::Sum>(load_float(outbox + swizzled(row, 4 * lane_)));
        deliver<Extras::activation>(job_.gemm, work.split, work.batch, work.row + row,
                                    work.column + column + lane_, sum);
      }
    }
  }

  DEVICE void fill_wide(uint32_t outbox, const typename S::Sum* own, float scale) const {
    const auto scaled = [&](auto sum) { return S::int8 ? bit_cast<float>(sum) : scale * sum; };
#pragma unroll
    for (int i = 0; i < wide_columns / 2; i += 2) {
      const uint32_t place = swizzled(row_of(i), 4 * column_of(i));
      store_pair(outbox + place, scaled(own[i]), scaled(own[i + 1]));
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
  uint32_t bias_[S::n / box_elements] = {};  // this lane's pair of each box that is left
};

}  // namespace parity
