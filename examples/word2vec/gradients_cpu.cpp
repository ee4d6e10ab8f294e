#include <oneapi/tbb/parallel_for.h>

#include <algorithm>

#include "skip_gram.h"

// Multiply-adds are not fused, so both clones give bitwise identical results.
#if defined(__x86_64__) && !defined(__clang__)
#define WORD2VEC_VECTORIZED [[gnu::target_clones("avx2", "default"), gnu::flatten]]
#else
#define WORD2VEC_VECTORIZED [[gnu::flatten]]
#endif

namespace word2vec {
namespace {

using Float8 [[gnu::vector_size(32)]] = float;

template <class Lanes>
void process_window(const SkipGram& model, int center) {
  for (int word = model.windows[center].first; word <= model.windows[center].last; ++word) {
    if (word != center) model.compute_scores<Lanes>(center, word);
  }
  // Unused slots are converted too, which keeps the loop branch-free.
  float* errors = model.get_errors(center, center - kWindowRadius);
#pragma omp simd
  for (int pair = 0; pair < kPairsPerWindow; ++pair)
    errors[pair] = SkipGram::compute_error(errors[pair], pair % kTargetCount);
  for (int column = 0; column < model.dim; column += kLaneCount<Lanes>)
    model.compute_output_gradient<Lanes>(center, column);
}

template <class Lanes>
void process_word(const SkipGram& model, int word) {
  constexpr int kTileWidth = 8;
  int column = 0;
  for (; column + kTileWidth * kLaneCount<Lanes> <= model.dim;
       column += kTileWidth * kLaneCount<Lanes>) {
    model.compute_input_gradient<Lanes, kTileWidth>(word, column);
  }
  for (; column < model.dim; column += kLaneCount<Lanes>)
    model.compute_input_gradient<Lanes, 1>(word, column);
}

WORD2VEC_VECTORIZED void process_windows(const SkipGram model, int begin, int end) {
  for (int center = begin; center < end; ++center) {
    if (model.dim % kLaneCount<Float8> == 0) {
      process_window<Float8>(model, center);
    } else {
      process_window<float>(model, center);
    }
  }
}

WORD2VEC_VECTORIZED void process_words(const SkipGram model, int begin, int end) {
  for (int word = begin; word < end; ++word) {
    if (model.dim % kLaneCount<Float8> == 0) {
      process_word<Float8>(model, word);
    } else {
      process_word<float>(model, word);
    }
  }
}

}  // namespace

void compute_gradients_on_cpu(const SkipGram& model) {
  constexpr int kWordsPerTask = 128;
  const tbb::blocked_range<int> word_range(0, model.word_count, kWordsPerTask);
  for (const auto kernel : {process_windows, process_words}) {
    tbb::parallel_for(word_range,
                      [&](const auto& range) { kernel(model, range.begin(), range.end()); });
  }
}

}  // namespace word2vec
