// Dot products in the orders and rounding modes that a healthy library might use.
#include <algorithm>
#include <cfenv>
#include <cmath>
#include <cstdint>
#include <utility>
#include <vector>

namespace {

enum Order { rising_k, falling_k };

template <class T>
T dot(std::vector<std::pair<T, T>>& terms, int order, size_t lanes, bool fused) {
  if (order == falling_k) std::reverse(terms.begin(), terms.end());
  std::vector<T> sums(lanes);
  for (size_t k = 0, lane = 0; k < terms.size(); ++k, lane = lane + 1 < lanes ? lane + 1 : 0) {
    const auto [a, b] = terms[k];
    sums[lane] = fused ? std::fma(a, b, sums[lane]) : sums[lane] + a * b;
  }
  for (size_t gap = 1; gap < lanes; gap *= 2) {
    for (size_t lane = 0; lane + gap < lanes; lane += 2 * gap) sums[lane] += sums[lane + gap];
  }
  return sums[0];
}

template <class T>
void dots(const T* a, const T* b, T* out, int m, int n, int k, int order, int lanes, bool fused) {
  std::vector<std::pair<T, T>> terms(k);
  for (int i = 0; i < m * n; ++i) {
    for (int j = 0; j < k; ++j) terms[j] = {a[i / n * k + j], b[i % n * k + j]};
    std::feclearexcept(FE_OVERFLOW);
    out[i] = dot(terms, order, lanes, fused);
    if (std::fetestexcept(FE_OVERFLOW)) {
      // IEEE 754's truncation stops at the largest number. A tensor core's goes on to infinity.
      const int mode = std::fegetround();
      std::fesetround(FE_TONEAREST);
      for (int j = 0; j < k; ++j) terms[j] = {a[i / n * k + j], b[i % n * k + j]};
      out[i] = dot(terms, order, lanes, fused);
      std::fesetround(mode);
    }
  }
}

}  // namespace

// `a` is M x K and `b` is N x K. Lanes are merged pairwise, so K lanes make a pairwise sum.
extern "C" void sums(void* a, void* b, void* out, int bytes, int m, int n, int k, int order,
                     int lanes, int fused, int truncated) {
  std::fesetround(truncated ? FE_TOWARDZERO : FE_TONEAREST);
  if (bytes == 8) dots((double*)a, (double*)b, (double*)out, m, n, k, order, lanes, fused);
  if (bytes == 4) dots((float*)a, (float*)b, (float*)out, m, n, k, order, lanes, fused);
  std::fesetround(FE_TONEAREST);
}
