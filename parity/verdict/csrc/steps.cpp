// Replays FP8 sums in a tensor core that keeps few bits. steps.py chooses what to try.
#include <algorithm>

#include "formats.h"

namespace parity {
namespace {

// These types are spelled again in steps.py.
struct Lines {
  const float* values;       // K for each line, before scaling
  const int32_t* exponents;  // by which the tensor core aligns them
  const double* scales;      // one for each block of each line
};

struct Terms {
  Lines a, b;
  int64_t k, depth;  // `depth` values of k share their scales
  int64_t step, precision;
};

constexpr int least_exponent = -64;  // below that of any FP8 product
constexpr int fine = 1024;           // what a term loses is measured in this many parts of a unit

int exponent_of(float x) { return int(bit_cast<uint32_t>(x) >> 23 & 0xFF) - 127; }

// One instruction. Every term, and the sum so far, is cut to a unit that the largest of them sets.
// Their total is cut to the precision again. `lost` gains the square of each cut.
float add_step(const Terms& terms, int64_t a_at, int64_t b_at, int count, float sum, double& lost) {
  const float *a = terms.a.values + a_at, *b = terms.b.values + b_at;
  const int32_t *a_exponents = terms.a.exponents + a_at, *b_exponents = terms.b.exponents + b_at;
  int top = least_exponent;
  for (int i = 0; i < count; ++i) top = std::max(top, a_exponents[i] + b_exponents[i]);
  if (top == least_exponent) return sum;  // every term is zero
  const int unit_exponent = std::max(top, exponent_of(sum)) + 1 - int(terms.precision);
  const float per_part = float(power_of_two(-unit_exponent)) * fine;

  const int32_t carried = int32_t(sum * per_part);
  int32_t units = carried / fine, squares = (carried % fine) * (carried % fine);
  for (int i = 0; i < count; ++i) {
    const int32_t parts = int32_t(a[i] * b[i] * per_part), cut = parts % fine;
    units += parts / fine;
    squares += cut * cut;
  }
  const int excess = std::max(exponent_of(float(units)) + 1 - int(terms.precision), 0);
  const int32_t cut = units % (1 << excess);
  const double unit = power_of_two(unit_exponent);
  // Half a unit always counts: a step that cuts nothing here may do so after another promotion.
  lost += (double(squares) / (fine * fine) + cut * cut + 0.25) * unit * unit;
  return float((units - cut) * unit);
}

}  // namespace

// For each pair of lines: its sum, and the sum of the squares of all that was cut from it. K is cut
// into slices of `width`, and in each of them a run of `promotion` terms starts from zero.
extern "C" void parity_replay_steps(const Terms* terms, int64_t width, int64_t promotion,
                                    const int64_t* rows, const int64_t* columns, int64_t count,
                                    double* sums, double* squares) {
  const int64_t k = terms->k, depth = terms->depth, blocks = (k + depth - 1) / depth;
  for (int64_t i = 0; i < count; ++i) {
    sums[i] = squares[i] = 0;
    for (int64_t start = 0, stop; start < k; start = stop) {
      const int64_t block = start / depth;
      stop = std::min({k, start + promotion, (start / width + 1) * width, (block + 1) * depth});
      float sum = 0;
      double lost = 0;
      for (int64_t at = start; at < stop; at += terms->step) {
        const int length = int(std::min(terms->step, stop - at));
        sum = add_step(*terms, rows[i] * k + at, columns[i] * k + at, length, sum, lost);
      }
      const double scale =
          terms->a.scales[rows[i] * blocks + block] * terms->b.scales[columns[i] * blocks + block];
      sums[i] += sum * scale;
      squares[i] += lost * scale * scale;
    }
  }
}

}  // namespace parity
