// Replays sums whose partial sums are rounded to a narrow format. merges.py chooses what to try.
#include <algorithm>
#include <cmath>

#include "formats.h"

namespace parity {
namespace {

// These types are spelled again in merges.py.
enum class Style : int64_t { even, long_first, in_proportion, long_last, dealt };
enum class Joins : int64_t { afterwards, first_slice, last_slice };

// K is made of blocks of `grain` values, and `style` says how they are shared among the slices.
// With `even`, a slice is one block.
struct Cut {
  Style style;
  int64_t grain, slices;
};

struct Merge {
  int64_t precision, min_exponent;  // of the narrow format
  int64_t rounds_slices, rounds_running_total, rounds_last_total;
  int64_t scales_slices;  // alpha is applied to each slice, not to their total
  Joins addend;
  int64_t rounds_after_scalars;  // alpha's product and beta's are each stored before they are added
};

struct Sums {
  const double* running;  // for each element, the exact sums of its first 0 to K terms
  const double *result, *half_step, *addend, *scale;
  int64_t elements, k;
  double alpha, unit;
};

// To nearest even, as if the range had no upper end: the addition pushes the low bits out.
double narrow(double x, const Merge& merge) {
  const int exponent = int(bit_cast<uint64_t>(x) >> 52 & 0x7FF) - 1023;
  const int clamped = std::clamp<int>(exponent, merge.min_exponent, 900);
  const double shifter = 1.5 * power_of_two(clamped + 53 - int(merge.precision));
  return (x + shifter) - shifter;
}

// A sum with so few bits comes from terms such as small integers, which add up exactly.
bool is_coarse(double sum) { return sum != 0 && bit_cast<uint64_t>(sum) << 28 == 0; }

double slice_sum(const double* running, int64_t k, const Cut& cut, int64_t blocks, int64_t slice) {
  const auto between = [&](int64_t first, int64_t stop) {
    return running[std::min(stop * cut.grain, k)] - running[std::min(first * cut.grain, k)];
  };
  if (cut.style == Style::even) return between(slice, slice + 1);
  if (cut.style == Style::dealt) {
    double sum = 0;
    for (int64_t block = slice; block < blocks; block += cut.slices) sum += between(block, block + 1);
    return sum;
  }
  const int64_t each = blocks / cut.slices, spare = blocks % cut.slices;
  const auto start = [&](int64_t i) {
    if (cut.style == Style::long_first) return i * each + std::min(i, spare);
    if (cut.style == Style::in_proportion) return i * blocks / cut.slices;
    return i == cut.slices ? blocks : i * each;
  };
  return between(start(slice), start(slice + 1));
}

// A slice's own sum is rounded at full width, in an unknown order, and that can tip a narrow
// rounding either way. So three totals are kept: the least, the likeliest and the greatest.
bool replay(const Sums& sums, int64_t i, const Cut& cut, const Merge& merge, double& likeliest) {
  const double* running = sums.running + i * (sums.k + 1);
  const int64_t blocks = (sums.k + cut.grain - 1) / cut.grain;
  const double inner = merge.scales_slices ? sums.alpha : 1, outer = sums.alpha / inner;
  // A tensor core that truncates errs by up to half a unit for each value of k.
  const double error = sums.unit * (4 + 0.5 * sums.k / cut.slices);
  const double usual_size = 2 * sums.scale[i] / std::abs(outer) / std::sqrt(cut.slices);
  const int64_t joined = merge.addend == Joins::first_slice  ? 0
                         : merge.addend == Joins::last_slice ? cut.slices - 1
                                                             : -1;
  double totals[3] = {};
  for (int64_t slice = 0; slice < cut.slices; ++slice) {
    double sum = inner * slice_sum(running, sums.k, cut, blocks, slice);
    if (slice == joined) sum += sums.addend[i];
    const double doubt = is_coarse(sum) ? 0 : error * std::max(std::abs(sum), usual_size);
    for (int side = -1; side <= 1; ++side) {
      double part = sum + side * doubt, &total = totals[side + 1];
      if (merge.rounds_slices) part = narrow(part, merge);
      total += part;
      if (total != float(total)) total += side * sums.unit * std::abs(total);
      if (merge.rounds_running_total) total = narrow(total, merge);
    }
  }
  const double addend = joined < 0 ? sums.addend[i] : 0;
  const auto stored = [&](double x) { return merge.rounds_after_scalars ? narrow(x, merge) : x; };
  for (double& total : totals) {
    if (merge.rounds_last_total) total = narrow(total, merge);
    total = stored(outer * total) + stored(addend);
  }
  likeliest = totals[1];
  const double slack = sums.half_step[i] + 4 * sums.unit * sums.scale[i];
  return std::min(totals[0], totals[2]) <= sums.result[i] + slack &&
         std::max(totals[0], totals[2]) >= sums.result[i] - slack;
}

}  // namespace

// Keeps the cuts that can give every element's result: their places go into `kept`, and their
// likeliest totals into the rows of `totals`. Returns how many there are.
extern "C" int64_t parity_replay_merges(const Sums* sums, const Merge* merge, const Cut* cuts,
                                        int64_t count, int64_t* kept, double* totals) {
  int64_t found = 0;
  for (int64_t place = 0; place < count; ++place) {
    double* row = totals + found * sums->elements;
    int64_t i = 0;
    while (i < sums->elements && replay(*sums, i, cuts[place], *merge, row[i])) ++i;
    if (i == sums->elements) kept[found++] = place;
  }
  return found;
}

}  // namespace parity
