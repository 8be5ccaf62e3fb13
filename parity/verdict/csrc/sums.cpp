// The two passes over single terms: what full-width rounding can do, and replays of narrow merges.
#include <algorithm>
#include <cmath>

#include "formats.h"

namespace parity {
namespace {

// `Factors` in sample.py. A is batch x M x K and B is batch x K x N, both contiguous.
struct Factors {
  const double *a, *b;
  int64_t batch, m, n, k;
};

// The spacing of a format around x, if it has this unit roundoff and no step under `least`.
inline double step_at(double x, double unit, double least) {
  const double power = bit_cast<double>(bit_cast<uint64_t>(x) & uint64_t(0x7FF) << 52);
  const double step = 2 * unit * power;
  return step > least ? step : least;
}

// To the nearest multiple of `step`, ties to even: the addition pushes the low bits out.
inline double snap(double x, double step) {
  const double shifter = 0x1.8p52 * step;
  return (x + shifter) - shifter;
}

// What truncation takes from a value of this sign, if rounding to nearest would take `residue`.
inline double cut_off(double residue, double step, double sign) {
  return residue * sign < 0 ? residue + std::copysign(step, sign) : residue;
}

// One output's walk along K. Each field is an array over the outputs; see rounding.py.
struct Walk {
  const double *per_scale, *total, *least_size, *addend, *least_step;
  double *variance, *drift, *capacity, *sums_cut, *terms_cut;
};

// A column of a `Walk` for each lane of the vector unit.
struct Walkers {
  static constexpr int lanes = 16;
  double per_scale[lanes], total[lanes], least_size[lanes], addend[lanes], least_step[lanes];
  double sum[lanes], last_step[lanes], run[lanes];
  double variance[lanes], drift[lanes], capacity[lanes], sums_cut[lanes], terms_cut[lanes];

  void add(double a, const double* __restrict b, int count, double unit) {
    for (int j = 0; j < count; ++j) {
      const double term = a * b[j] * per_scale[j], after = sum[j] + term;
      // No partial sum of a slice, taken forwards or backwards, is much larger than this.
      const double ends = std::max(std::abs(after), std::abs(total[j] - sum[j]));
      const double step = step_at(std::max(ends, least_size[j]) + addend[j], unit, least_step[j]);
      const double residue = term - snap(term, step);
      variance[j] += residue * residue;
      capacity[j] += residue != 0 ? step : 0;
      // Like terms leave like residues for as long as the step stays the same.
      const double ended = step != last_step[j] ? run[j] : 0;
      drift[j] += ended * ended;
      run[j] += residue - ended;
      last_step[j] = step;

      const double own_step = step_at(after, unit, least_step[j]);
      const double own_residue = term - snap(term, own_step);
      sums_cut[j] -= cut_off(own_residue, own_step, after);
      terms_cut[j] -= cut_off(own_residue, own_step, term);
      sum[j] = after;
    }
  }
};

// The fields of `Plan` that cut K.
struct Split {
  int64_t width, slices, dealt, balanced;
};

// `Merge` in merges.py.
struct Merge {
  double unit, least_step;  // of the narrow format
  double accumulator_unit;
  double alpha;  // applied to each slice
  int64_t rounds_slices, rounds_total;
  int64_t addend;  // joins no slice (0), the first (1) or the last (2)
};

struct Sizes {
  double spread, scale;  // of one element's sum, without alpha
  double terms;          // that are not zero
};

struct Range {
  double least, greatest;
};

struct Totals {
  double least, likeliest, greatest;
};

double slice_sum(const double* running, int64_t k, const Split& split, int64_t slice) {
  const int64_t blocks = (k + split.width - 1) / split.width;
  const auto between = [&](int64_t first, int64_t stop) {
    return running[std::min(stop * split.width, k)] - running[std::min(first * split.width, k)];
  };
  if (!split.dealt) return between(slice, slice + 1);
  if (split.balanced) {
    const int64_t each = blocks / split.slices, spare = blocks % split.slices;
    const int64_t first = slice * each + std::min(slice, spare);
    return between(first, first + each + (slice < spare));
  }
  double sum = 0;
  for (int64_t block = slice; block < blocks; block += split.slices) sum += between(block, block + 1);
  return sum;
}

// A slice's own sum is rounded at full width, in an unknown order, and that can tip a narrow
// rounding either way. So the replay keeps three totals.
Totals replay(const double* running, int64_t k, const Split& split, const Merge& merge,
             double addend, const Sizes& sizes) {
  // A tensor core that truncates errs by up to half a unit for each value of k.
  const double error = merge.accumulator_unit * (4 + 0.5 * std::min(sizes.terms, double(k) / split.slices));
  const double usual_size =
      2 * std::abs(merge.alpha) * (sizes.spread / std::sqrt(split.slices) + sizes.scale / split.slices);
  const int64_t joined = merge.addend == 1 ? 0 : merge.addend == 2 ? split.slices - 1 : -1;
  const auto narrow = [&](double x) { return snap(x, step_at(x, merge.unit, merge.least_step)); };
  double totals[3] = {};
  for (int64_t slice = 0; slice < split.slices; ++slice) {
    double sum = merge.alpha * slice_sum(running, k, split, slice);
    if (slice == joined) sum += addend;
    // A sum with so few bits comes from terms such as small integers, which add up exactly.
    const bool is_exact = sum != 0 && bit_cast<uint64_t>(sum) << 28 == 0;
    const double doubt = is_exact ? 0 : error * std::max(std::abs(sum), usual_size);
    for (int side : {-1, 0, 1}) {
      double part = sum + side * doubt, &total = totals[side + 1];
      total += merge.rounds_slices ? narrow(part) : part;
      if (total != float(total)) total += side * merge.accumulator_unit * std::abs(total);
      if (merge.rounds_total) total = narrow(total);
    }
  }
  for (double& total : totals) total = (total - (joined < 0 ? 0 : addend)) / merge.alpha;
  return {std::min(totals[0], totals[2]), totals[1], std::max(totals[0], totals[2])};
}

}  // namespace

extern "C" void parity_walk(const Factors* factors, const Walk* walk, double unit) {
  const auto [a, b, batch, m, n, k] = *factors;
  for (int64_t row = 0; row < batch * m; ++row) {
    for (int64_t column = 0; column < n; column += Walkers::lanes) {
      const int count = int(std::min<int64_t>(Walkers::lanes, n - column));
      const int64_t at = row * n + column;
      Walkers walkers = {};
      std::copy_n(walk->per_scale + at, count, walkers.per_scale);
      std::copy_n(walk->total + at, count, walkers.total);
      std::copy_n(walk->least_size + at, count, walkers.least_size);
      std::copy_n(walk->addend + at, count, walkers.addend);
      std::copy_n(walk->least_step + at, count, walkers.least_step);
      const double* columns = b + row / m * k * n + column;
      for (int64_t i = 0; i < k; ++i) walkers.add(a[row * k + i], columns + i * n, count, unit);
      for (int j = 0; j < count; ++j) {
        walk->variance[at + j] = walkers.variance[j];
        walk->drift[at + j] = walkers.drift[j] + walkers.run[j] * walkers.run[j];
        walk->capacity[at + j] = walkers.capacity[j];
        walk->sums_cut[at + j] = walkers.sums_cut[j];
        walk->terms_cut[at + j] = walkers.terms_cut[j];
      }
    }
  }
}

// `running` has each element's exact sums of its first 0 to K terms. A split is dropped at the
// first element whose replay misses its `wanted` range. The others get their rows of `totals`, and
// keep their mark in `alive`.
extern "C" void parity_replay_merges(const double* running, int64_t elements, int64_t k,
                                     const double* addends, const Sizes* sizes,
                                     const Range* wanted, const Merge* merge, const Split* splits,
                                     int64_t count, bool* alive, Totals* totals) {
  for (int64_t place = 0; place < count; ++place) {
    alive[place] = true;
    for (int64_t i = 0; i < elements && alive[place]; ++i) {
      const Totals each =
          replay(running + i * (k + 1), k, splits[place], *merge, addends[i], sizes[i]);
      alive[place] = each.least <= wanted[i].greatest && each.greatest >= wanted[i].least;
      totals[place * elements + i] = each;
    }
  }
}

}  // namespace parity
