// The kernel's bits on a CPU. Each task computes one tile of the output, slice by slice.

#include "epilogue.h"
#include "parallel.h"
#include "tensor_core.h"

namespace parity {
namespace {

constexpr int tile_rows = 64, tile_columns = 64;
constexpr int chunk = 64;  // of K, unpacked at a time
static_assert(chunk % 32 == 0, "a chunk holds whole tensor-core steps");
constexpr int64_t work_per_thread = 1 << 20;  // multiply-adds that pay for starting a thread

struct Tile {
  int64_t batch, row, column;
  int rows, columns;
};

// `count` values a stride apart, then zeros.
template <class Bits>
Words gather(const Bits* first, int64_t stride, int count) {
  uint32_t words[lanes] = {};
  if (stride == 1 && count >= lanes) {
    for (int i = 0; i < lanes; ++i) words[i] = first[i];
  } else {
    for (int i = 0; i < std::min(count, lanes); ++i) words[i] = first[i * stride];
  }
  Words gathered;
  memcpy(&gathered, words, sizeof gathered);
  return gathered;
}

// A tile's sums as the tensor core keeps them. TF32 operands are fp32 whose last 13 bits are 0.
template <class Bits>
class TensorCoreSums {
 public:
  using Sum = float;

  TensorCoreSums(const Gemm& gemm, const TensorCore& core, const Tile& tile)
      : gemm_(gemm), core_(core), tile_(tile), vectors_(ceil_div(tile.columns, lanes)) {
    // A 16-bit instruction takes 16 products, in one step or in several.
    products_ = (gemm.half_step ? std::min(core.products, 8) : core.products) / (gemm.tf32 ? 2 : 1);
  }

  void reset(int row, const float* values) {
    for (int v = 0; v < vectors_; ++v) {
      Words bits;
      memcpy(&bits, values + v * lanes, sizeof bits);
      sums_[v][row] = decode<Fp32>(bits);
    }
  }

  void add(int64_t begin, int64_t end) {
    for (int64_t k = begin; k < end; k += chunk) add_chunk(k, std::min<int64_t>(chunk, end - k));
  }

  void read(int row, float* values) const {
    for (int v = 0; v < vectors_; ++v) {
      const Floats sums = encode(sums_[v][row]);
      memcpy(values + v * lanes, &sums, sizeof sums);
    }
  }

 private:
  void unpack_a(int64_t k, int depth) {
    for (int row = 0; row < tile_.rows; ++row) {
      for (int i = 0; i < depth; i += lanes) {
        const Bits* first = gemm_.a.at<Bits>(tile_.batch, tile_.row + row, k + i);
        const Numbers a =
            decode<Bits>(gemm_.format, gather(first, gemm_.a.column_stride, depth - i));
        memcpy(a_significand_[row] + i, &a.significand, sizeof a.significand);
        memcpy(a_exponent_[row] + i, &a.exponent, sizeof a.exponent);
      }
    }
  }

  void add_chunk(int64_t k, int depth) {
    unpack_a(k, depth);
    for (int v = 0; v < vectors_; ++v) {
      Numbers b[chunk];
      for (int i = 0; i < depth; ++i) {
        const Bits* first = gemm_.b.at<Bits>(tile_.batch, tile_.column + v * lanes, k + i);
        b[i] = decode<Bits>(gemm_.b_format,
                            gather(first, gemm_.b.row_stride, tile_.columns - v * lanes));
      }
      // Rows are innermost because their steps do not wait for each other.
      for (int i = 0; i < depth; i += products_) {
        const int count = std::min(products_, depth - i);
        for (int row = 0; row < tile_.rows; ++row) {
          Numbers& sum = sums_[v][row];
          sum = step(core_, a_significand_[row] + i, a_exponent_[row] + i, b + i, count, sum);
        }
      }
    }
  }

  const Gemm& gemm_;
  const TensorCore core_;
  const Tile tile_;
  const int vectors_;
  int products_;
  float a_significand_[tile_rows][chunk];
  int32_t a_exponent_[tile_rows][chunk];
  Numbers sums_[tile_columns / lanes][tile_rows];
};

// A tile's sums by fused multiply-add, in rising k.
template <class T, class Stored = T>
class FusedSums {
 public:
  using Sum = T;

  FusedSums(const Gemm& gemm, const TensorCore&, const Tile& tile) : gemm_(gemm), tile_(tile) {}

  void reset(int row, const T* values) { std::copy_n(values, tile_columns, sums_[row]); }
  void read(int row, T* values) const { std::copy_n(sums_[row], tile_columns, values); }

  void add(int64_t begin, int64_t end) {
    for (int64_t k = begin; k < end; k += chunk) add_chunk(k, std::min<int64_t>(chunk, end - k));
  }

 private:
  static constexpr int span = 32;  // columns whose sums stay in registers

  void add_chunk(int64_t k, int depth) {
    for (int column = 0; column < tile_.columns; column += span) {
      const int columns = std::min(span, tile_.columns - column);
      for (int i = 0; i < depth; ++i) {
        const Stored* b = gemm_.b.at<Stored>(tile_.batch, tile_.column + column, k + i);
        std::fill_n(b_[i], span, T(0));
        for (int j = 0; j < columns; ++j) b_[i][j] = b[j * gemm_.b.row_stride];
      }
      for (int row = 0; row < tile_.rows; ++row) {
        const Stored* a = gemm_.a.at<Stored>(tile_.batch, tile_.row + row, k);
        T sums[span];
        std::copy_n(sums_[row] + column, span, sums);
        for (int i = 0; i < depth; ++i) {
          const T factor = a[i * gemm_.a.column_stride];
          for (int j = 0; j < span; ++j) sums[j] = fused(factor, b_[i][j], sums[j]);
        }
        std::copy_n(sums, span, sums_[row] + column);
      }
    }
  }

  const Gemm& gemm_;
  const Tile tile_;
  alignas(vector_bytes) T b_[chunk][span];
  alignas(vector_bytes) T sums_[tile_rows][tile_columns];
};

// A tile's sums of FP8 products. The tensor core sums each run of k from zero, and the run is then
// promoted: added to an fp32 total. With no promotion, the tensor core's sums are the totals.
class PromotedSums {
 public:
  using Sum = float;

  PromotedSums(const Gemm& gemm, const TensorCore& core, const Tile& tile)
      : gemm_(gemm), tile_(tile), run_(gemm, core, tile) {}

  void reset(int row, const float* values) {
    run_.reset(row, values);
    std::fill_n(totals_[row], tile_columns, 0.0f);
  }
  void read(int row, float* values) const { std::copy_n(totals_[row], tile_columns, values); }

  // A run also ends where a scale changes.
  void add(int64_t begin, int64_t end) {
    const int64_t period = gemm_.promote ? gemm_.promote : end - begin, depth = scale_depth(gemm_);
    for (int64_t k = begin, stop; k < end; k = stop) {
      stop = std::min({end, k + period - (k - begin) % period, k + depth - k % depth});
      run_.add(k, stop);
      promote(k);
    }
  }

 private:
  void promote(int64_t k) {
    const auto scale = [&](const Scale& of, int64_t line) {
      return scales_runs(gemm_) ? *of.at(tile_.batch, line, k) : 1.0f;
    };
    const float zeros[tile_columns] = {};
    float b[tile_columns], run[tile_columns];
    for (int j = 0; j < tile_.columns; ++j) b[j] = scale(gemm_.scale_b, tile_.column + j);
    for (int row = 0; row < tile_.rows; ++row) {
      const float a = scale(gemm_.scale_a, tile_.row + row);
      run_.read(row, run);
      run_.reset(row, zeros);
      for (int j = 0; j < tile_.columns; ++j) {
        totals_[row][j] = add_scaled(gemm_.scaling, run[j], a, b[j], totals_[row][j]);
      }
    }
  }

  const Gemm& gemm_;
  const Tile tile_;
  TensorCoreSums<uint8_t> run_;
  float totals_[tile_rows][tile_columns];
};

template <class Sums>
void compute_tile(const Gemm& gemm, const TensorCore& core, const Tile& tile, const void* start) {
  using Sum = typename Sums::Sum;
  Sums sums(gemm, core, tile);
  Sum totals[tile_rows][tile_columns];

  for (int64_t split = 0; split < gemm.splits; ++split) {
    for (int row = 0; row < tile.rows; ++row) {
      Sum values[tile_columns] = {};
      if (start && split == 0) {
        const int64_t index = (tile.batch * gemm.m + tile.row + row) * gemm.n + tile.column;
        std::copy_n(static_cast<const Sum*>(start) + index, tile.columns, values);
      }
      sums.reset(row, values);
    }
    const Slice slice = slice_of(gemm, split);
    sums.add(slice.begin, slice.rest);
    sums.add(slice.rest, slice.end);
    for (int row = 0; row < tile.rows; ++row) {
      Sum partials[tile_columns];
      sums.read(row, partials);
      for (int j = 0; j < tile.columns; ++j) {
        totals[row][j] = merge(gemm, split, split ? totals[row][j] : Sum(0), partials[j]);
      }
    }
  }
  for (int row = 0; row < tile.rows; ++row) {
    for (int j = 0; j < tile.columns; ++j) {
      finish<Extras::scales_and_activation>(gemm, tile.batch, tile.row + row, tile.column + j,
                                            totals[row][j]);
    }
  }
}

template <class Sums>
void compute(const Gemm& gemm, const TensorCore& core, const void* start, int64_t threads) {
  const double work = double(gemm.batch) * gemm.m * gemm.n * (gemm.k + 1);
  threads = int64_t(std::clamp<double>(work / work_per_thread, 1, threads));
  const int64_t across = ceil_div<int64_t>(gemm.n, tile_columns);
  int64_t rows = tile_rows;
  while (rows > 8 && gemm.batch * across * ceil_div(gemm.m, rows) < threads) rows /= 2;
  const int64_t down = ceil_div(gemm.m, rows);

  parallel_for(gemm.batch * down * across, threads, [&](int64_t task) {
    const int64_t row = task / across % down * rows, column = task % across * tile_columns;
    const Tile tile{task / across / down, row, column, int(std::min(rows, gemm.m - row)),
                    int(std::min<int64_t>(tile_columns, gemm.n - column))};
    compute_tile<Sums>(gemm, core, tile, start);
  });
}

}  // namespace

// `start`, if given, holds the accumulators with which the first slice begins.
extern "C" void twin_gemm(const Gemm* gemm, const TensorCore* core, const void* start,
                          int threads) {
  switch (gemm->format) {
    case Format::e4m3:
    case Format::e5m2: return compute<PromotedSums>(*gemm, *core, start, threads);
    case Format::fp16:
    case Format::bf16: return compute<TensorCoreSums<uint16_t>>(*gemm, *core, start, threads);
    case Format::int8: return compute<FusedSums<uint32_t, int8_t>>(*gemm, *core, start, threads);
    case Format::fp64: return compute<FusedSums<double>>(*gemm, *core, start, threads);
    default:
      if (gemm->tf32) return compute<TensorCoreSums<uint32_t>>(*gemm, *core, start, threads);
      return compute<FusedSums<float>>(*gemm, *core, start, threads);
  }
}

}  // namespace parity
