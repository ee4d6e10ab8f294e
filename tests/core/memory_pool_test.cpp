#include "core/tensor/memory_pool.h"

#include <gtest/gtest.h>

#include <atomic>
#include <future>
#include <vector>

namespace gradshard::detail {
namespace {

std::atomic<int> live_block_count = 0;

std::shared_ptr<void> allocate_counted(std::int64_t bytes, Device device) {
  const auto memory = allocate(bytes, device);
  ++live_block_count;
  return {memory.get(), [memory](void*) { --live_block_count; }};
}

TEST(MemoryPool, AllocateReusesABlockOnlyAfterAllHandlesAreReleased) {
  MemoryPool pool(Device::cpu(), allocate_counted);
  Tensor slice = pool.allocate_tensor({100}, DType::float32).slice(0, 1);
  const void* first = slice.raw();
  const Tensor second = pool.allocate_tensor({100}, DType::float32);
  EXPECT_NE(second.raw(), first);
  slice = {};
  EXPECT_EQ(pool.allocate_tensor({90}, DType::float32).raw(), first);
  EXPECT_EQ(live_block_count, 2);
}

TEST(MemoryPool, BlocksAreFreedIndividuallyAfterThePoolIsDestroyed) {
  std::vector<Tensor> tensors;
  {
    MemoryPool pool(Device::cpu(), allocate_counted);
    for (int i = 0; i < 3; ++i) tensors.push_back(pool.allocate_tensor({100}, DType::float32));
    tensors.pop_back();
  }
  EXPECT_EQ(live_block_count, 2);
  tensors.pop_back();
  EXPECT_EQ(live_block_count, 1);
  tensors.pop_back();
  EXPECT_EQ(live_block_count, 0);
}

TEST(MemoryPool, AllocateReusesBlocksReleasedByOtherThreads) {
  constexpr int kThreadCount = 4;
  constexpr int kBlocksPerThread = 200;
  MemoryPool pool(Device::cpu(), allocate_counted);
  for (int round = 0; round < 20; ++round) {
    std::vector<std::future<void>> tasks;
    for (int thread_index = 0; thread_index < kThreadCount; ++thread_index) {
      std::vector<Tensor> tensors(kBlocksPerThread);
      for (Tensor& tensor : tensors) {
        tensor = pool.allocate_tensor({1}, DType::int32);
        *tensor.mutable_data<std::int32_t>() = thread_index;
      }
      tasks.push_back(
          std::async(std::launch::async, [thread_index, tensors = std::move(tensors)] mutable {
            for (; !tensors.empty(); tensors.pop_back())
              EXPECT_EQ(*tensors.back().data<std::int32_t>(), thread_index);
          }));
    }
  }
  EXPECT_LE(live_block_count, kThreadCount * kBlocksPerThread);
  pool.release_idle_blocks();
  EXPECT_EQ(live_block_count, 0);
}

}  // namespace
}  // namespace gradshard::detail
