#pragma once

#include <memory>
#include <memory_resource>

#include "core/kernels/backend.h"
#include "core/kernels/cpu/thread_pool.h"

namespace gradshard::detail::cpu {

std::unique_ptr<Backend> make_backend(const ThreadPool& thread_pool,
                                      std::pmr::memory_resource* vector_memory);

}  // namespace gradshard::detail::cpu
