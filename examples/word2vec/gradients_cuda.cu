#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "skip_gram.h"

// In both kernels, each thread block processes one word of the batch.

namespace word2vec {
namespace {

constexpr int kThreadsPerBlock = 64;

__global__ void process_windows(const SkipGram model) {
  const int center = static_cast<int>(blockIdx.x);
  const int thread_index = static_cast<int>(threadIdx.x);
  if (const int word = center - kWindowRadius + thread_index; model.is_in_window(center, word)) {
    model.compute_scores<float>(center, word);
    float* errors = model.get_errors(center, word);
    for (int target = 0; target < kTargetCount; ++target) {
      errors[target] = SkipGram::compute_error(errors[target], target);
    }
  }
  __syncthreads();
  for (int column = thread_index; column < model.dim; column += kThreadsPerBlock) {
    model.compute_output_gradient<float>(center, column);
  }
}

__global__ void process_words(const SkipGram model) {
  for (int column = static_cast<int>(threadIdx.x); column < model.dim; column += kThreadsPerBlock) {
    model.compute_input_gradient<float, 1>(static_cast<int>(blockIdx.x), column);
  }
}

}  // namespace

void compute_gradients_on_gpu(const SkipGram& model) {
  if (model.word_count == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(model.word_count);
  config.blockDim = dim3(kThreadsPerBlock);
  for (const auto kernel : {process_windows, process_words}) {
    if (const cudaError_t status = cudaLaunchKernelEx(&config, kernel, model);
        status != cudaSuccess) {
      throw std::runtime_error(std::string("cannot launch the gradient kernel: ") +
                               cudaGetErrorString(status));
    }
  }
}

}  // namespace word2vec
