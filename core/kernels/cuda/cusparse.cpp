#include "core/kernels/cuda/cusparse.h"

#include <algorithm>
#include <array>

#include "core/base/shared_library.h"
#include "core/base/throw_error.h"

namespace gradshard::detail::gpu {
namespace {

struct CusparseApi {
  SharedLibrary library{fmt::format("libcusparse.so.{}", CUSPARSE_VER_MAJOR)};
  GRADSHARD_IMPORT(cusparseCreate);
  GRADSHARD_IMPORT(cusparseCreateConstCoo);
  GRADSHARD_IMPORT(cusparseCreateDnMat);
  GRADSHARD_IMPORT(cusparseDestroy);
  GRADSHARD_IMPORT(cusparseDestroyDnMat);
  GRADSHARD_IMPORT(cusparseDestroySpMat);
  GRADSHARD_IMPORT(cusparseGetErrorString);
  GRADSHARD_IMPORT(cusparseSetStream);
  GRADSHARD_IMPORT(cusparseSpMM);
  GRADSHARD_IMPORT(cusparseSpMM_bufferSize);
};

const CusparseApi& get_api() {
  static const CusparseApi loaded;
  return loaded;
}

void check_status(cusparseStatus_t status) {
  if (status == CUSPARSE_STATUS_SUCCESS) return;
  throw_error<DeviceError>("cuSPARSE failed in a matrix product: {}",
                           get_api().cusparseGetErrorString(status));
}

cudaDataType get_data_type(const ProductKernelArgs& args) {
  return args.dtype == DType::float64 ? CUDA_R_64F : CUDA_R_32F;
}

auto make_sparse_descriptor(const ProductKernelArgs& args) {
  const cusparseIndexType_t index =
      args.columns.is_64_bit ? CUSPARSE_INDEX_64I : CUSPARSE_INDEX_32I;
  cusparseConstSpMatDescr_t matrix = nullptr;
  check_status(get_api().cusparseCreateConstCoo(
      &matrix, args.row_count, args.inner_size, args.entry_count, args.row_ids.data,
      args.columns.data, args.values, index, CUSPARSE_INDEX_BASE_ZERO, get_data_type(args)));
  return std::unique_ptr<const cusparseSpMatDescr, decltype(&cusparseDestroySpMat)>(
      matrix, get_api().cusparseDestroySpMat);
}

/// The columns of a row-major matrix from `first` on.
auto make_dense_descriptor(const ProductKernelArgs& args, const void* data, std::int64_t row_count,
                           std::int64_t stride, std::int64_t first, std::int64_t column_count) {
  void* first_element = static_cast<char*>(const_cast<void*>(data)) + first * size_of(args.dtype);
  cusparseDnMatDescr_t matrix = nullptr;
  check_status(get_api().cusparseCreateDnMat(&matrix, row_count, column_count, stride,
                                             first_element, get_data_type(args),
                                             CUSPARSE_ORDER_ROW));
  return std::unique_ptr<cusparseDnMatDescr, decltype(&cusparseDestroyDnMat)>(
      matrix, get_api().cusparseDestroyDnMat);
}

}  // namespace

Cusparse::Cusparse() : handle_(nullptr, get_api().cusparseDestroy) {
  cusparseHandle_t handle = nullptr;
  check_status(get_api().cusparseCreate(&handle));
  handle_.reset(handle);
}

void Cusparse::multiply_matrices(const ProductKernelArgs& args, MemoryPool& pool,
                                 Stream stream) const {
  // CSR_ALG3 is also documented as deterministic, but is reported not to be in CUDA 13.0.
  constexpr cusparseSpMMAlg_t kDeterministicAlgorithm = CUSPARSE_SPMM_COO_ALG2;
  constexpr cusparseOperation_t kNoTranspose = CUSPARSE_OPERATION_NON_TRANSPOSE;
  // Twice as many columns are reported to exceed a grid limit without an error.
  constexpr std::int64_t kMaxColumnCount = 1 << 19;
  static constexpr std::array<float, 2> kFloats{0, 1};
  static constexpr std::array<double, 2> kDoubles{0, 1};
  const auto get_scalar = [&](int value) -> const void* {
    if (args.dtype == DType::float64) return &kDoubles[value];
    return &kFloats[value];
  };

  check_status(get_api().cusparseSetStream(handle_.get(), stream));
  const auto sparse = make_sparse_descriptor(args);
  for (std::int64_t first = 0; first < args.column_count; first += kMaxColumnCount) {
    const std::int64_t column_count = std::min(kMaxColumnCount, args.column_count - first);
    const auto dense = make_dense_descriptor(args, args.dense, args.inner_size, args.dense_stride,
                                             first, column_count);
    const auto out = make_dense_descriptor(args, args.out, args.row_count, args.column_count, first,
                                           column_count);
    const auto call_spmm = [&](auto function, auto scratch) {
      check_status(function(handle_.get(), kNoTranspose, kNoTranspose, get_scalar(1), sparse.get(),
                            dense.get(), get_scalar(0), out.get(), get_data_type(args),
                            kDeterministicAlgorithm, scratch));
    };
    std::size_t bytes = 0;
    call_spmm(get_api().cusparseSpMM_bufferSize, &bytes);
    const Tensor scratch = pool.allocate_tensor({static_cast<std::int64_t>(bytes)}, DType::byte);
    call_spmm(get_api().cusparseSpMM, scratch.mutable_raw());
  }
}

}  // namespace gradshard::detail::gpu
