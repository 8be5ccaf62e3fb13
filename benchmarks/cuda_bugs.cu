// A plain fp32 GEMM for cuda_bugs.py, with one fault of memory and one of state on request.
#include <stdint.h>

struct Matrix {
  float* values;
  int64_t row_stride, column_stride;
  __device__ float& operator()(int64_t row, int64_t column) const {
    return values[row * row_stride + column * column_stride];
  }
};

__global__ void gemm(Matrix a, Matrix b, Matrix out, int64_t m, int64_t n, int64_t k, bool spills) {
  const int64_t i = blockIdx.x * int64_t(blockDim.x) + threadIdx.x;
  if (spills && i == m * n) (&out(m - 1, n - 1))[1] = 0;
  if (i >= m * n) return;
  double sum = 0;
  for (int64_t j = 0; j < k; ++j) sum += double(a(i / n, j)) * b(j, i % n);
  out(i / n, i % n) = float(sum);
}

extern "C" void launch(Matrix a, Matrix b, Matrix out, int64_t m, int64_t n, int64_t k, bool spills,
                       cudaStream_t stream) {
  gemm<<<m * n / 128 + 1, 128, 0, stream>>>(a, b, out, m, n, k, spills);
}
