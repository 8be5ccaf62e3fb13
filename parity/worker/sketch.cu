// The sums of torch_sketch.py in two launches. NVRTC compiles it in the traced program, with no
// headers, once for each ELEMENT. torch_sketch_cuda.py defines the other names in capitals.

using Index = long long;
using Word = unsigned long long;

struct Bfloat16 { unsigned short bits; };
struct Float16 { unsigned short bits; };
using Element = ELEMENT;

// A partial sum has a line's KEPT sums, and then these.
constexpr int kHash = KEPT, kTally = KEPT + 1, kLargest = KEPT + 2, kNonzero = KEPT + 3;
constexpr int kSquares = KEPT - 1;
constexpr int kTile = 32;  // elements of each line that are staged at once
constexpr int kSlots = 16, kLanes = THREADS / kSlots;
static_assert(kNonzero + 1 == PARTIAL && PARTIAL <= kSlots && SEGMENT % kTile == 0, "");

// All the rows, or all the columns, of a stack of matrices.
struct Side {
  Index lines, lines_per_matrix, length, line_stride, element_stride;
  Index segments, blocks, width, bins;
  double* partials;  // [line][segment][PARTIAL]
  double* packed;
};

struct Job {
  const Element* elements;
  Index matrix_stride;
  const double *probes, *signs;
  const Word *element_powers, *line_powers;
  double* totals;  // the largest magnitude, and the count of nonzero elements
  Side rows, columns;
};

__device__ double widen(double x) { return x; }
__device__ double widen(float x) { return x; }
__device__ double widen(Bfloat16 x) { return __uint_as_float(unsigned{x.bits} << 16); }
__device__ double widen(Float16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

__device__ Word hashed_bits(double x) {
  if (x != x) x = HASHED_NAN;
  if (sizeof(Element) < 8) return Index{__float_as_int(static_cast<float>(x))};
  const Index bits = __double_as_longlong(x);
  return Word(bits >> 32) + Word(bits);
}

// Each thread sums one segment of one line. Tiles pass through shared memory, so that loads are
// coalesced whichever way the lines run.
extern "C" __global__ void __launch_bounds__(THREADS) sum_segments(const Job job) {
  __shared__ double tile[THREADS][kTile + 1];  // padded against bank conflicts
  __shared__ Index starts[THREADS];
  const int thread = threadIdx.x;
  const bool of_rows = blockIdx.x < job.rows.blocks;
  const Side side = of_rows ? job.rows : job.columns;
  const Index block = blockIdx.x - (of_rows ? 0 : job.rows.blocks);
  const Index segment = block % side.segments, line = block / side.segments * THREADS + thread;
  if (blockIdx.x == 0 && thread < 2) job.totals[thread] = 0;

  // Past the last line or element, the last is read again and never used.
  const Index read = min(line, side.lines - 1);
  starts[thread] = read / side.lines_per_matrix * job.matrix_stride +
                   read % side.lines_per_matrix * side.line_stride;
  const bool is_along_lines = side.element_stride <= side.line_stride;
  const Index stop = min((segment + 1) * SEGMENT, side.length);
  double sums[PARTIAL] = {};
  Word hash = 0;
  for (Index first = segment * SEGMENT; first < stop; first += kTile) {
    __syncthreads();
    Element loaded[kTile];
#pragma unroll
    for (int i = 0; i < kTile; ++i) {
      const int row = is_along_lines ? i * (THREADS / kTile) + thread / kTile : thread;
      const Index place = min(first + (is_along_lines ? thread % kTile : i), stop - 1);
      loaded[i] = job.elements[starts[row] + place * side.element_stride];
    }
#pragma unroll
    for (int i = 0; i < kTile; ++i) {
      const int row = is_along_lines ? i * (THREADS / kTile) + thread / kTile : thread;
      tile[row][is_along_lines ? thread % kTile : i] = widen(loaded[i]);
    }
    __syncthreads();

    const int count = min(stop - first, Index{kTile});
#pragma unroll 4
    for (int i = 0; i < count; ++i) {
      double x = tile[thread][i];
      hash += hashed_bits(x) * job.element_powers[first + i];
      if (!(fabs(x) <= LARGEST)) {
        const bool is_finite = x - x == 0;
        sums[kTally] += is_finite ? 0 : x != x ? NAN_TALLY : x > 0 ? PLUS_TALLY : MINUS_TALLY;
        x = is_finite ? copysign(LARGEST, x) : 0;
      }
      const double* probes = job.probes + (first + i) * kSquares;
#pragma unroll
      for (int probe = 0; probe < kSquares; ++probe) sums[probe] += x * probes[probe];
      sums[kSquares] += x * x;
      sums[kLargest] = fmax(sums[kLargest], fabs(x));
      sums[kNonzero] += x != 0;
    }
  }
  if (line >= side.lines) return;
  sums[kHash] = __longlong_as_double(hash * job.line_powers[line]);
  double* partial = side.partials + (line * side.segments + segment) * PARTIAL;
#pragma unroll
  for (int slot = 0; slot < PARTIAL; ++slot) partial[slot] = sums[slot];
}

__device__ double merge(int slot, double x, double y) {
  if (slot == kHash) {
    return __longlong_as_double(Word(__double_as_longlong(x)) + Word(__double_as_longlong(y)));
  }
  return slot == kLargest ? fmax(x, y) : x + y;
}

// A block for each side's first line, its last line, and each bin. The order of each sum is fixed,
// so equal tensors get equal sketches.
extern "C" __global__ void __launch_bounds__(THREADS) merge_bins(const Job job) {
  __shared__ double lanes[kLanes][kSlots];
  const int slot = threadIdx.x % kSlots, lane = threadIdx.x / kSlots;
  const bool of_rows = blockIdx.x < 2 + job.rows.bins;
  const Side side = of_rows ? job.rows : job.columns;
  const Index place = blockIdx.x - (of_rows ? 0 : 2 + job.rows.bins), bin = place - 2;
  const Index width = bin < 0 ? 1 : side.width;
  const Index first = bin < 0 ? place * (side.lines - 1) : bin * width;

  double total = 0;
  const Index stop = slot < PARTIAL ? min(first + width, side.lines) * side.segments : 0;
  for (Index i = first * side.segments + lane; i < stop; i += kLanes) {
    double x = side.partials[i * PARTIAL + slot];
    if (width > 1 && slot < KEPT) x *= job.signs[i / side.segments * KEPT + slot];
    total = merge(slot, total, x);
  }
  lanes[lane][slot] = total;
  __syncthreads();
  if (lane) return;
  for (int other = 1; other < kLanes; ++other) total = merge(slot, total, lanes[other][slot]);

  if (slot < KEPT) side.packed[place * KEPT + slot] = total;
  if (bin < 0) return;
  double* hashes = side.packed + (2 + side.bins) * KEPT;
  if (slot == kHash) hashes[bin] = total;
  if (slot == kTally) hashes[side.bins + bin] = __longlong_as_double(static_cast<Index>(total));
  // Both are exact in any order: magnitudes sort as their bits do, and counts are whole.
  if (of_rows && slot == kLargest) {
    atomicMax(reinterpret_cast<Word*>(job.totals), Word(__double_as_longlong(total)));
  }
  if (of_rows && slot == kNonzero) atomicAdd(job.totals + 1, total);
}
