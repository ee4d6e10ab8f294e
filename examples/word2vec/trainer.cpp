#include "trainer.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

namespace word2vec {
namespace {

gs::TableOptions make_table_options(const char* name, std::int64_t vocabulary_size,
                                    const gs::Initializer& init, const ModelOptions& options) {
  return {.name = name,
          .rows = vocabulary_size,
          .dim = options.dim,
          .optimizer = gs::RowwiseAdagrad{.lr = 0.1},
          .init = init,
          .seed = options.seed,
          .device = options.device};
}

}  // namespace

Trainer::Trainer(gs::Cluster& cluster, std::int64_t vocabulary_size, std::int64_t max_word_count,
                 const ModelOptions& options)
    : cluster_(cluster),
      input_table_(cluster.table(make_table_options(
          "inputs", vocabulary_size, gs::Uniform{-0.5 / options.dim, 0.5 / options.dim}, options))),
      output_table_(
          cluster.table(make_table_options("outputs", vocabulary_size, gs::Zeros{}, options))),
      windows_(gs::Tensor::empty({max_word_count, 2}, gs::DType::int32, options.device)),
      errors_(
          gs::Tensor::zeros({max_word_count, kPairsPerWindow}, gs::DType::float32, options.device)),
      rows_(gs::Tensor::empty({max_word_count * (1 + kTargetCount), options.dim},
                              gs::DType::float32, options.device)),
      gradients_(gs::Tensor::empty(rows_.shape(), gs::DType::float32, options.device)) {}

bool Trainer::train_step(const Batch& batch, bool is_save_due) {
  const std::int64_t word_count = std::ssize(batch.words);
  const auto slice_inputs = [&](const gs::Tensor& buffer) { return buffer.slice(0, word_count); };
  const auto slice_outputs = [&](const gs::Tensor& buffer) {
    return buffer.slice(word_count, word_count * (1 + kTargetCount));
  };
  const gs::Found found = cluster_.lookup({{input_table_, batch.words, slice_inputs(rows_)},
                                           {output_table_, batch.targets, slice_outputs(rows_)}});

  slice_inputs(windows_).copy_from(
      {reinterpret_cast<const std::int32_t*>(batch.windows.data()), {word_count, 2}});
  const SkipGram model{.word_count = static_cast<int>(word_count),
                       .dim = static_cast<int>(input_table_.dim()),
                       .windows = static_cast<const Window*>(windows_.raw()),
                       .inputs = found.values(0).data<float>(),
                       .outputs = found.values(1).data<float>(),
                       .errors = errors_.mutable_data<float>(),
                       .input_gradients = slice_inputs(gradients_).mutable_data<float>(),
                       .output_gradients = slice_outputs(gradients_).mutable_data<float>()};
  if (rows_.device().is_cuda()) {
    compute_gradients_on_gpu(model);
  } else {
    compute_gradients_on_cpu(model);
  }

  return cluster_
      .step(found, {slice_inputs(gradients_), slice_outputs(gradients_)},
            {.raise_flag = is_save_due})
      .is_flag_raised;
}

Loss Trainer::estimate_loss(const Batch& batch) const {
  constexpr std::int64_t kSampledWindowCount = 32;
  const std::int64_t window_count = std::min(kSampledWindowCount, std::ssize(batch.words));
  std::vector<float> errors = errors_.slice(0, window_count).to_vector<float>();
  const SkipGram sample{.windows = batch.windows.data(), .errors = errors.data()};
  Loss loss;
  for (int center = 0; center < window_count; ++center) {
    for (int word = center - kWindowRadius; word <= center + kWindowRadius; ++word) {
      if (!sample.is_in_window(center, word)) continue;
      double likelihood = 1;
      for (int target = 0; target < kTargetCount; ++target)
        likelihood *= std::max(1e-7, 1.0 - std::abs(sample.get_errors(center, word)[target]));
      loss.sum -= std::log(likelihood);
      ++loss.pair_count;
    }
  }
  return loss;
}

gs::Tensor Trainer::gather_vectors() const {
  std::vector<std::int32_t> word_ids(cluster_.rank() == 0 ? input_table_.rows() : 0);
  std::ranges::iota(word_ids, 0);
  return input_table_.lookup(word_ids).values();
}

}  // namespace word2vec
