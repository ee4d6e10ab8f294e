#pragma once

#include <cusparse.h>

#include <memory>

#include "core/kernels/kernel_args.h"
#include "core/tensor/memory_pool.h"

namespace gradshard::detail::gpu {

/// Matrix products on the current GPU.
class Cusparse {
 public:
  Cusparse();

  void multiply_matrices(const ProductKernelArgs& args, MemoryPool& pool, Stream stream) const;

 private:
  std::unique_ptr<cusparseContext, decltype(&cusparseDestroy)> handle_;
};

}  // namespace gradshard::detail::gpu
