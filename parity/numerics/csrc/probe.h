// The probe's operands, and the one right answer to them. docs/verdicts.md has the method.
//
// A line is what one operand gives to one sum: a row of A, or a column of B. Each k is written as
// turn * stride + residue, with at most 128 turns. A sparse line is live at one residue only, and a
// line's signs at one residue are the bits of two random words. So the answer is a count of bits,
// and needs no GEMM that could itself be wrong.
#pragma once

#include "pass.h"

namespace parity {

// One step along an axis adds `memory` to the position, and each weight to an index.
struct Axis {
  int64_t size, memory, weights[3];
};

// Where an operand's scales lie in their tensor. `period` is the count of those that differ,
// and 0 if it has none.
struct ScaleGrid {
  int64_t lines, depth;  // of a block
  int64_t line_stride, depth_stride, matrix_stride, period;

  HOST_DEVICE int64_t index(int64_t matrix, int64_t line, int64_t k) const {
    return matrix * matrix_stride + line / lines * line_stride + k / depth * depth_stride;
  }
};

// What the answer needs where there are scales, groups or an activation: `_features` in
// ops/matmul/probe.py. The ends of the groups follow it.
struct Features {
  int64_t m, n, lift, b_is_sparse, is_scaled;
  ScaleGrid a, b;
  int64_t groups;

  HOST_DEVICE int64_t group_of(int64_t row) const {
    const int64_t* ends = reinterpret_cast<const int64_t*>(this + 1);
    int64_t low = 0;
    for (int64_t high = groups; low < high;) {
      const int64_t middle = (low + high) / 2;
      if (ends[middle] <= row) low = middle + 1; else high = middle;
    }
    return low;
  }
};

// `_record` in ops/matmul/probe.py: one tensor of a batch. Its axes follow it, innermost first.
struct Record {
  int64_t at, format, rank;  // `at` counts bytes
  int64_t stride, shift;     // sparse line i is live at residue (i + shift) % stride
  uint64_t key;
  int64_t role;  // a `ProbeRole`, for operands
  // For results: the terms of a sum, and after how many of them the dense operand repeats.
  // A period of 0 stands for a dense operand of ones.
  int64_t terms, period, alpha, beta;
  int64_t has_features;  // they follow the axes; of the operands, a B with zero points has them

  HOST_DEVICE const Axis* axes() const { return reinterpret_cast<const Axis*>(this + 1); }
  HOST_DEVICE const Features& features() const {
    return *reinterpret_cast<const Features*>(axes() + rank);
  }
};

// For an addend, `Record::terms` is added to each element. For scales and zero points,
// `Record::period` is `ScaleGrid::period`.
enum class ProbeRole : int64_t { sparse, dense, addend, scale_a, scale_b, scale_out, zero_b };

HOST_DEVICE uint64_t sign_word(const Record& record, ProbeRole role, int64_t line, int64_t residue,
                               int64_t word) {
  const uint64_t stream = record.key ^ uint64_t(role) << 60;
  return random_bits(stream, (line * record.stride + residue) * 2 + word);
}

HOST_DEVICE bool is_negative(const Record& record, ProbeRole role, int64_t line, int64_t residue,
                             int64_t turn) {
  return sign_word(record, role, line, residue, turn >> 6) >> (turn & 63) & 1;
}

// From 1 to 4 in size. Never 0, so that a dropped addend shows in every element.
HOST_DEVICE int64_t addend_value(const Record& record, int64_t index) {
  const uint64_t bits = sign_word(record, ProbeRole::addend, index, 0, 0);
  return (1 + int64_t(bits & 3)) * (bits & 4 ? -1 : 1);
}

// 1 or 2. A lone scale is 2, so that leaving it out shows.
HOST_DEVICE int64_t scale_value(const Record& record, ProbeRole role, int64_t index,
                                int64_t period) {
  return period <= 1 ? 1 + period : 1 + (sign_word(record, role, index % period, 0, 0) & 1);
}

// 1 or 2 in size, so that e2m1 holds its sum with a sign.
HOST_DEVICE int64_t zero_point(const Record& record, int64_t index, int64_t period) {
  const uint64_t bits = sign_word(record, ProbeRole::zero_b, index % period, 0, 0);
  return (1 + int64_t(bits & 1)) * (bits & 2 ? -1 : 1);
}

HOST_DEVICE int count_ones(uint64_t bits) {
#ifdef __CUDA_ARCH__
  return __popcll(bits);
#else
  return __builtin_popcountll(bits);
#endif
}

// One visit: consecutive elements along the innermost axis of one tensor.
struct Run {
  int number;  // of the record
  const Record* record;
  int64_t length, memory, indices[3];
};

struct ProbePass : Pass {
  // The first run of each record, then where each record starts in this table, then the records.
  const int64_t* table;
  int64_t records, run_length;
  char* base;

  int64_t cost() const { return run_length; }

  HOST_DEVICE Run locate(int64_t i) const {
    int low = 0;
    for (int high = int(records); high - low > 1;) {
      const int middle = (low + high) / 2;
      if (table[middle] <= i) low = middle; else high = middle;
    }
    Run run{low, reinterpret_cast<const Record*>(table + table[records + low]), 0, 0, {}};
    int64_t rest = i - table[low];
    for (int depth = 0; depth < run.record->rank; ++depth) {
      const Axis& axis = run.record->axes()[depth];
      const int64_t unit = depth ? 1 : run_length, count = (axis.size + unit - 1) / unit;
      const int64_t place = rest % count * unit;
      rest /= count;
      if (!depth) run.length = smaller(unit, axis.size - place);
      run.memory += place * axis.memory;
      for (int each = 0; each < 3; ++each) run.indices[each] += place * axis.weights[each];
    }
    return run;
  }
};

// Its indices are the line and k.
struct FillProbe : ProbePass {
  HOST_DEVICE void visit(int64_t i, NoSummary&, Histogram) const {
    const Run run = locate(i);
    switch (Format(run.record->format)) {
      case Format::fp64: return fill<Fp64>(run);
      case Format::fp32: return fill<Fp32>(run);
      case Format::fp16: return fill<Fp16>(run);
      case Format::bf16: return fill<Bf16>(run);
      case Format::e4m3: return fill<E4m3>(run);
      case Format::e5m2: return fill<E5m2>(run);
      default: return fill<Int8>(run);
    }
  }

  template <class F>
  HOST_DEVICE void fill(const Run& run) const {
    using Bits = typename F::Bits;
    const Record record = *run.record;
    const Axis axis = run.record->axes()[0];
    const auto role = ProbeRole(record.role);
    const Bits one = F::round(1), flip = one ^ F::round(-1);
    Bits* out = reinterpret_cast<Bits*>(base + record.at) + run.memory;
    // The residues and the turn are carried along the run, because dividing is slow.
    const int64_t stride = record.stride, line_step = axis.weights[0], k_step = axis.weights[1];
    const int64_t live_step = line_step % stride, residue_step = k_step % stride;
    const int64_t turn_step = k_step / stride;
    int64_t line = run.indices[0], live = (line + record.shift) % stride;
    int64_t turn = run.indices[1] / stride, residue = run.indices[1] % stride;
    for (int64_t left = run.length; left > 0; --left, out += axis.memory, line += line_step) {
      if (role == ProbeRole::addend) {
        *out = F::round(double(addend_value(record, line) + record.terms));
      } else if (role == ProbeRole::zero_b) {
        *out = F::round(double(zero_point(record, line, record.period)));
      } else if (role > ProbeRole::addend) {
        *out = F::round(double(scale_value(record, role, line, record.period)));
      } else if (role == ProbeRole::sparse && residue != live) {
        *out = 0;
      } else {
        *out = one ^ flip * Bits(is_negative(record, role, line, residue, turn));
      }
      if (record.has_features) {  // B then decodes to its signs
        const Features& f = run.record->features();
        const int64_t index = f.b.index(line / f.n, line % f.n, turn * stride + residue);
        *out = F::round(F::widen(*out) + zero_point(record, index, f.b.period));
      }
      live += live_step - (live + live_step >= stride ? stride : 0);
      const bool wraps = residue + residue_step >= stride;
      residue += residue_step - (wraps ? stride : 0);
      turn += turn_step + wraps;
    }
  }
};

// Counts each record's wrong elements. Its indices are the sparse line, the dense line and the
// element of the addend.
struct CheckProbe : ProbePass {
  struct Summary {
    int64_t wrong = 0;
    HOST_DEVICE void merge(const Summary& other) { wrong += other.wrong; }
  };
  static constexpr int bins = 1024;  // `MOST_ROUNDS` in ops/probe.py

  HOST_DEVICE void visit(int64_t i, Summary& summary, Histogram histogram) const {
    const Run run = locate(i);
    const Record record = *run.record;
    const Axis axis = run.record->axes()[0];
    for (int64_t j = 0; j < run.length; ++j) {
      const int64_t sparse = run.indices[0] + j * axis.weights[0];
      const int64_t dense = run.indices[1] + j * axis.weights[1];
      int64_t right = record.has_features
                          ? with_features(*run.record, run.memory + j, sparse, dense)
                          : record.alpha * sum(record, sparse, dense);
      if (record.beta) {
        right += record.beta * addend_value(record, run.indices[2] + j * axis.weights[2]);
      }
      if (!(fabs(value(record, run.memory + j) - double(right)) < tolerance(record, right))) {
        ++summary.wrong;
        histogram.count(run.number);
      }
    }
  }

  HOST_DEVICE double value(const Record& record, int64_t index) const {
    const char* start = base + record.at;
    switch (Format(record.format)) {
      case Format::fp64: return reinterpret_cast<const double*>(start)[index];
      case Format::fp32: return reinterpret_cast<const float*>(start)[index];
      case Format::fp16: return Fp16::widen(reinterpret_cast<const uint16_t*>(start)[index]);
      case Format::int32: return reinterpret_cast<const int32_t*>(start)[index];
      case Format::e4m3: return 2 * E4m3::widen(start[index]);  // `scale_out` is a lone scale
      case Format::e5m2: return 2 * E5m2::widen(start[index]);
      default: return Bf16::widen(reinterpret_cast<const uint16_t*>(start)[index]);
    }
  }

  // FP8 holds only the smaller answers. For any other, either neighbour will do.
  static HOST_DEVICE double tolerance(const Record& record, int64_t right) {
    const auto format = Format(record.format);
    if (format != Format::e4m3 && format != Format::e5m2) return 0.5;
    const int precision = format == Format::e4m3 ? E4m3::precision : E5m2::precision;
    return power_of_two(larger(bit_length(right < 0 ? -right : right) - precision, -1));
  }

  // The answer at this place in the result, but for the addend's random part.
  static HOST_DEVICE int64_t with_features(const Record& record, int64_t place, int64_t sparse,
                                           int64_t dense) {
    const Features& f = record.features();
    const int64_t column = place % f.n, row = place / f.n % f.m, matrix = place / f.n / f.m;
    const int64_t group = f.group_of(row);
    (f.b_is_sparse ? sparse : dense) += group * f.n;
    if (!f.is_scaled) return record.alpha * sum(record, sparse, dense) + f.lift;

    const int64_t a_at = f.a.index(matrix, row, 0), b_at = f.b.index(matrix + group, column, 0);
    const auto scales_at = [&](int64_t k) {
      const int64_t a = a_at + k / f.a.depth * f.a.depth_stride;
      const int64_t b = b_at + k / f.b.depth * f.b.depth_stride;
      return scale_value(record, ProbeRole::scale_a, a, f.a.period) *
             scale_value(record, ProbeRole::scale_b, b, f.b.period);
    };
    if (smaller(f.a.depth, f.b.depth) >= record.terms) {
      return record.alpha * scales_at(0) * sum(record, sparse, dense) + f.lift;
    }
    // A scaled sum has at most 32 turns, so one word holds its signs.
    const int64_t residue = (sparse + record.shift) % record.stride;
    uint64_t signs = sign_word(record, ProbeRole::sparse, sparse, residue, 0) ^
                     sign_word(record, ProbeRole::dense, dense, residue, 0);
    int64_t total = 0;
    for (int64_t k = residue; k < record.terms; k += record.stride, signs >>= 1) {
      total += scales_at(k) * (signs & 1 ? -1 : 1);
    }
    return record.alpha * total + f.lift;
  }

  static HOST_DEVICE int64_t sum(const Record& record, int64_t sparse, int64_t dense) {
    const int64_t stride = record.stride, residue = (sparse + record.shift) % stride;
    const int64_t turns = (record.terms - residue + stride - 1) / stride;
    int64_t negative = 0;
    if (record.period && record.period < record.terms) {
      for (int64_t turn = 0; turn < turns; ++turn) {
        const int64_t k = (turn * stride + residue) % record.period;
        negative += is_negative(record, ProbeRole::sparse, sparse, residue, turn) !=
                    is_negative(record, ProbeRole::dense, dense, k % stride, k / stride);
      }
      return turns - 2 * negative;
    }
    for (int64_t word = 0; word * 64 < turns; ++word) {
      uint64_t signs = sign_word(record, ProbeRole::sparse, sparse, residue, word);
      if (record.period) signs ^= sign_word(record, ProbeRole::dense, dense, residue, word);
      const int64_t unused = larger<int64_t>(64 * (word + 1) - turns, 0);
      negative += count_ones(signs << unused);
    }
    return turns - 2 * negative;
  }
};

}  // namespace parity
