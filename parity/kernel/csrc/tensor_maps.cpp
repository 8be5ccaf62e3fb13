// Decides whether TMA can reach a product's tensors, and describes them to it.

#include <algorithm>
#include <optional>

#include "launch.h"

namespace parity {
namespace {

constexpr int64_t max_side = 1 << 30;  // coordinates and tile numbers are 32-bit
constexpr int64_t max_stride_bytes = int64_t(1) << 40;

// Layers of rows of contiguous elements. Strides count elements.
struct View {
  const void* data;
  int element_bytes;
  int64_t columns, rows, layers, row_stride, layer_stride;
};

// The view in the form that TMA accepts, if there is one.
std::optional<View> reachable(View view) {
  const int64_t unit = 16 / view.element_bytes;
  // The stride of a side of 1 is never used, but must still be valid.
  if (view.layer_stride == 0) view.layers = 1;
  if (view.rows == 1) view.row_stride = ceil_div(view.columns, unit) * unit;
  if (view.layers == 1) view.layer_stride = view.row_stride;
  for (const int64_t stride : {view.row_stride, view.layer_stride}) {
    if (stride % unit || stride < view.columns) return std::nullopt;
    if (stride >= max_stride_bytes / view.element_bytes) return std::nullopt;
  }
  if (reinterpret_cast<uintptr_t>(view.data) % 16) return std::nullopt;
  return view;
}

std::optional<View> view_along_k(const Gemm& gemm, const Matrix& x, int64_t lines) {
  if (x.column_stride != 1) return std::nullopt;
  const int bytes = is_8_bit(gemm.format) ? 1 : 2;
  return reachable({x.data, bytes, gemm.k, lines, gemm.batch, x.row_stride, x.batch_stride});
}

std::optional<View> view_along_lines(const Gemm& gemm, const Matrix& x, int64_t lines) {
  if (x.row_stride != 1 || is_8_bit(gemm.format)) return std::nullopt;  // wgmma cannot turn those
  return reachable({x.data, 2, lines, gemm.k, gemm.batch, x.column_stride, x.batch_stride});
}

using Encode = decltype(&cuTensorMapEncodeTiled);

// Found through the runtime, so that the library links where no driver is installed.
Encode find_encode() {
  void* function = nullptr;
  const char* name = "cuTensorMapEncodeTiled";
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr);
#else
  cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
  return reinterpret_cast<Encode>(function);
}

const char* encode(CUtensorMap& map, const View& view, int box_rows) {
  static const Encode encode_tiled = find_encode();
  if (!encode_tiled) return "the driver has no cuTensorMapEncodeTiled";
  const cuuint64_t sides[] = {cuuint64_t(view.columns), cuuint64_t(view.rows),
                              cuuint64_t(view.layers)};
  const cuuint64_t strides[] = {cuuint64_t(view.row_stride * view.element_bytes),
                                cuuint64_t(view.layer_stride * view.element_bytes)};
  const cuuint32_t box[] = {cuuint32_t(box_bytes / view.element_bytes), cuuint32_t(box_rows), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  const CUtensorMapDataType type = view.element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : view.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                             : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const CUresult result =
      encode_tiled(&map, type, 3, const_cast<void*>(view.data), sides, strides, box, steps,
                   CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? nullptr : "cuTensorMapEncodeTiled refused a tensor";
}

// `sharers` blocks each load their share of a box's rows.
const char* encode_operand(TmaOperand& operand, const Gemm& gemm, const Matrix& matrix,
                           int64_t lines, int tile_lines, int sharers) {
  const auto along_k = view_along_k(gemm, matrix, lines);
  const View view = along_k ? *along_k : *view_along_lines(gemm, matrix, lines);
  operand.along_k = along_k.has_value();
  operand.batched = view.layers > 1;
  operand.box_rows = (along_k ? tile_lines : box_elements) / sharers;
  return encode(operand.map, view, operand.box_rows);
}

bool lies_in_pairs(const Matrix& c) {
  const bool aligned = reinterpret_cast<uintptr_t>(c.data) % 4 == 0;
  return !c.data || (aligned && c.column_stride == 1 && (c.row_stride | c.batch_stride) % 2 == 0);
}

const char* encode_output(WgmmaJob& job) {
  const Gemm& gemm = job.gemm;
  const bool merged = gemm.partials;
  const bool wide = merged || gemm.out_format == Format::fp32 || gemm.format == Format::int8;
  const int bytes = wide ? 4 : 2;
  const auto view = reachable({merged ? gemm.partials : gemm.out, bytes, gemm.n, gemm.m,
                               gemm.splits * gemm.batch, gemm.n, gemm.m * gemm.n});
  const bool fused = !merged && (gemm.c.data || gemm.activation != Activation::none);
  const bool can_fuse = !wide && !is_fp8(gemm.format) && lies_in_pairs(gemm.c);
  if (!view || gemm.n * bytes % 16 || (fused && !can_fuse)) {
    job.store = Store::elements;
    return nullptr;
  }
  job.store = wide ? Store::tma_wide : fused ? Store::tma_fused : Store::tma_narrow;
  return encode(job.out, *view, warp_rows);
}

}  // namespace

bool suits_wgmma(const Gemm& gemm) {
  const auto readable = [&](const Matrix& matrix, int64_t lines) {
    return view_along_k(gemm, matrix, lines) || view_along_lines(gemm, matrix, lines);
  };
  const bool bytes = is_8_bit(gemm.format);
  const bool narrow = bytes || gemm.format == Format::fp16 || gemm.format == Format::bf16;
  // A leftover of whole steps moves no step's boundary.
  const auto leads = [&](int64_t split) {
    const Slice slice = slice_of(gemm, split);
    return slice.rest != slice.end && (slice.rest - slice.begin) % 16 != 0;
  };
  const int stage_depth = bytes ? box_bytes : box_elements;
  const bool plain_steps = !gemm.half_step && !leads(0) && !leads(gemm.splits - 1) &&
                           (gemm.splits == 1 || gemm.width % stage_depth == 0);
  const double layers = double(gemm.batch) * gemm.splits;
  const double most_tiles = layers * (gemm.m / 64 + 1) * (gemm.n / 64 + 1);
  return narrow && plain_steps && std::min({gemm.m, gemm.n, gemm.k}) > 0 &&
         std::max({gemm.m, gemm.n, gemm.k}) < max_side && most_tiles < max_side &&
         readable(gemm.a, gemm.m) && readable(gemm.b, gemm.n);
}

const char* make_wgmma_job(const Gemm& gemm, const Tile& tile, WgmmaJob& job) {
  job.gemm = gemm;
  job.paired = tile.paired;
  // Few rows of A, as in decoding, need not be padded to a whole tile on every load.
  const int a_lines = int(std::min<int64_t>(tile.m, ceil_div<int64_t>(gemm.m, 8) * 8));
  if (auto error = encode_operand(job.a, gemm, gemm.a, gemm.m, a_lines, 1)) return error;
  if (auto error = encode_operand(job.b, gemm, gemm.b, gemm.n, tile.n, tile.paired ? 2 : 1)) {
    return error;
  }
  return encode_output(job);
}

}  // namespace parity
