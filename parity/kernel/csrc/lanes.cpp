// The sums of cuBLAS's vector kernels, on a CPU. Several threads, called lanes, share each sum.

#include "epilogue.h"
#include "parallel.h"

namespace parity {
namespace {

// In the order of `FOLDS` in core/plan.py.
enum class Fold : int64_t { chain, tree, dot, paired };

// The fields of `Plan` with these names.
struct Lanes {
  int64_t count, run, chunk;
  Fold fold;
};

constexpr int dot_threads = 128;
constexpr int64_t work_per_task = 1 << 20;  // multiply-adds that pay for starting a thread

template <class T>
T lane_sum(const T* a, const T* b, int64_t length, int64_t lane, const Lanes& lanes) {
  T total = 0, part = 0;
  int64_t taken = 0;
  for (int64_t first = lane * lanes.run; first < length; first += lanes.count * lanes.run) {
    for (int64_t k = first; k < std::min(first + lanes.run, length); ++k) {
      part = fused(a[k], b[k], part);
      if (++taken == lanes.chunk) total += part, part = 0, taken = 0;
    }
  }
  return total + part;
}

template <class T>
T chain(const T* sums, int64_t count, int64_t stride = 1) {
  T total = 0;
  for (int64_t i = 0; i < count; i += stride) total += sums[i];
  return total;
}

// Adds the upper half to the lower half, until at most `kept` sums are left. The count is taken
// up to a power of two, as if with zeros.
template <class T>
void halve(T* sums, int64_t count, int64_t kept) {
  while (count > kept) {
    const int64_t half = int64_t(1) << (bit_length(count - 1) - 1);
    for (int64_t i = half; i < count; ++i) sums[i - half] += sums[i];
    count = half;
  }
}

template <class T>
T fold_lanes(T* sums, const Lanes& lanes) {
  int64_t count = lanes.count;
  if (lanes.fold == Fold::chain || lanes.fold == Fold::paired) return chain(sums, count);
  if (lanes.fold == Fold::dot && count > dot_threads) {  // a thread first adds its own lanes
    const int64_t own = ceil_div<int64_t>(count, dot_threads);
    count = ceil_div(count, own);
    for (int64_t i = 0; i < count; ++i) {
      sums[i] = chain(sums + i * own, std::min(own, lanes.count - i * own));
    }
  }
  halve(sums, count, 1);
  return sums[0];
}

// After the dot kernel, one block adds the slices: its threads each take every 128th, they are
// halved down to a warp, four threads each take every fourth of those, and one adds the four.
template <class T>
T merge_dot(const T* partials, int64_t count) {
  T threads[dot_threads], last[4];
  for (int i = 0; i < dot_threads; ++i) {
    threads[i] = i < count ? chain(partials + i, count - i, dot_threads) : 0;
  }
  halve(threads, dot_threads, 32);
  for (int i = 0; i < 4; ++i) last[i] = chain(threads + i, 32 - i, 4);
  return chain(last, 4);
}

// cuBLAS has buffers for half of the slices, so each slice of the upper half is added to one of
// the lower half. The last slice keeps its own sum, and adds the buffers to it.
template <class T>
T merge_paired(T* partials, int64_t count) {
  const int64_t half = ceil_div<int64_t>(count, 2), last = count - 1;
  for (int64_t i = half; i < last; ++i) partials[i - half] += partials[i];
  T total = partials[last];
  for (int64_t i = 0; i < std::min(half, last); ++i) total += partials[i];
  return total;
}

template <class T>
void compute(const Gemm& gemm, const Lanes& lanes, int64_t threads) {
  const int64_t elements = gemm.batch * gemm.m * gemm.n;
  const int64_t per_task = ceil_div(work_per_task, gemm.k + 1);
  parallel_for(ceil_div(elements, per_task), threads, [&](int64_t task) {
    std::vector<T> sums(lanes.count), partials(gemm.splits);
    for (int64_t i = task * per_task; i < std::min((task + 1) * per_task, elements); ++i) {
      const int64_t batch = i / gemm.n / gemm.m, row = i / gemm.n % gemm.m, column = i % gemm.n;
      T total = 0;
      for (int64_t split = 0; split < gemm.splits; ++split) {
        const Slice slice = slice_of(gemm, split);
        const T* a = gemm.a.at<T>(batch, row, slice.begin);
        const T* b = gemm.b.at<T>(batch, column, slice.begin);
        for (int64_t lane = 0; lane < lanes.count; ++lane) {
          sums[lane] = lane_sum(a, b, slice.end - slice.begin, lane, lanes);
        }
        partials[split] = fold_lanes(sums.data(), lanes);
        total = merge(gemm, split, total, partials[split]);
      }
      if (lanes.fold == Fold::dot) total = merge_dot(partials.data(), gemm.splits);
      if (lanes.fold == Fold::paired) total = merge_paired(partials.data(), gemm.splits);
      finish<Extras::scales_and_activation>(gemm, batch, row, column, total);
    }
  });
}

}  // namespace

// The operands are in the accumulator's format, and contiguous along K.
extern "C" void twin_lanes(const Gemm* gemm, const Lanes* lanes, int threads) {
  if (gemm->format == Format::fp64) return compute<double>(*gemm, *lanes, threads);
  compute<float>(*gemm, *lanes, threads);
}

}  // namespace parity
