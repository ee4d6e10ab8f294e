#pragma once

#include <gradshard/gradshard.h>

#include <cstdint>

#include "batch_generator.h"

namespace word2vec {

namespace gs = gradshard;

struct ModelOptions {
  int dim = 64;
  std::uint64_t seed = 1;
  gs::Device device = gs::Device::cpu();
};

/// The loss, summed over `pair_count` word pairs.
struct Loss {
  double sum = 0;
  std::int64_t pair_count = 0;
};

/// Trains the two tables on one worker. The constructor, which creates the tables, `train_step` and
/// `gather_vectors` are collective.
class Trainer {
 public:
  /// `max_word_count` is an upper bound on the words in a batch.
  Trainer(gs::Cluster& cluster, std::int64_t vocabulary_size, std::int64_t max_word_count,
          const ModelOptions& options);

  /// Returns whether `is_save_due` was true on any worker.
  bool train_step(const Batch& batch, bool is_save_due);
  /// Returns the loss of the first few windows. `batch` must be that of the last `train_step`.
  Loss estimate_loss(const Batch& batch) const;

  /// Returns all word vectors in host memory on worker 0, and an empty tensor on the others.
  gs::Tensor gather_vectors() const;

 private:
  gs::Cluster& cluster_;
  gs::Table input_table_;
  gs::Table output_table_;

  // Buffers for one batch, on the model's device.
  gs::Tensor windows_;
  gs::Tensor errors_;
  gs::Tensor rows_;
  gs::Tensor gradients_;
};

}  // namespace word2vec
