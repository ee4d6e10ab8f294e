#include "batch_generator.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "shuffle.h"

namespace word2vec {
namespace {

constexpr double kSampleThreshold = 1e-4;
constexpr double kWindowsPerStep = 4096;
// A small corpus uses smaller batches, so that an epoch still has enough steps.
constexpr std::int64_t kMinStepsPerEpoch = 100;

/// Mikolov's subsampling formula, which drops most occurrences of frequent words.
double get_keep_probability(double frequency) {
  return std::min(1.0, std::sqrt(kSampleThreshold / frequency) + kSampleThreshold / frequency);
}

}  // namespace

BatchGenerator::BatchGenerator(const Corpus& corpus, std::uint64_t seed, int worker_index,
                               int worker_count)
    : text_(corpus.text),
      seed_(seed),
      worker_index_(worker_index),
      worker_count_(worker_count),
      segment_order_((text_.size() + kWordsPerSegment - 1) / kWordsPerSegment) {
  double kept_fraction = 0;
  std::vector<float> weights;
  for (const std::int64_t count : corpus.counts) {
    const double frequency = static_cast<double>(count) / static_cast<double>(text_.size());
    kept_fraction += frequency * get_keep_probability(frequency);
    keep_thresholds_.push_back(
        static_cast<std::uint32_t>(get_keep_probability(frequency) * UINT32_MAX));
    weights.push_back(static_cast<float>(std::pow(count, 0.75)));
  }
  negative_distribution_ = {weights.begin(), weights.end()};

  const std::int64_t segment_count = std::ssize(segment_order_);
  const std::int64_t segments_per_step =
      std::min<std::int64_t>(std::llround(kWindowsPerStep / kept_fraction / kWordsPerSegment),
                             segment_count / kMinStepsPerEpoch);
  segments_per_batch_ = std::max<std::int64_t>(1, segments_per_step / worker_count);
  steps_per_epoch_ = (segment_count - 1) / (segments_per_batch_ * worker_count) + 1;
}

BatchGenerator::RandomEngine BatchGenerator::make_random_engine(std::int64_t epoch,
                                                                std::int64_t stream_index) const {
  std::seed_seq seeds{seed_, seed_ >> 32, static_cast<std::uint64_t>(epoch),
                      static_cast<std::uint64_t>(stream_index)};
  return RandomEngine(seeds);
}

void BatchGenerator::generate_batch(std::int64_t step, Batch& batch) {
  const std::int64_t epoch = step / steps_per_epoch_;
  if (epoch != shuffled_epoch_) {
    std::ranges::iota(segment_order_, 0);
    shuffle_indices(segment_order_, make_random_engine(epoch, -1)());
    shuffled_epoch_ = epoch;
  }
  batch.words.clear();
  batch.windows.clear();
  batch.targets.clear();

  const std::int64_t batch_index = step % steps_per_epoch_ * worker_count_ + worker_index_;
  RandomEngine random = make_random_engine(epoch, batch_index);
  const std::int64_t end =
      std::min((batch_index + 1) * segments_per_batch_, std::ssize(segment_order_));
  for (std::int64_t i = batch_index * segments_per_batch_; i < end; ++i) {
    const auto remaining_text = text_.subspan(segment_order_[i] * kWordsPerSegment);
    append_segment(remaining_text.first(std::min(kWordsPerSegment, std::ssize(remaining_text))),
                   random, batch);
  }
}

void BatchGenerator::append_segment(std::span<const std::int32_t> text, RandomEngine& random,
                                    Batch& batch) const {
  const auto begin = static_cast<std::int32_t>(batch.words.size());
  std::int32_t end = begin;
  batch.words.resize(begin + text.size());
  for (const std::int32_t word : text) {
    batch.words[end] = word;
    end += random() <= keep_thresholds_[word] ? 1 : 0;
  }
  batch.words.resize(end);

  for (std::int32_t center = begin; center < end; ++center) {
    const auto radius = static_cast<std::int32_t>(1 + random() % kWindowRadius);
    batch.windows.push_back({std::max(center - radius, begin), std::min(center + radius, end - 1)});
    const std::int32_t word = batch.words[center];
    batch.targets.push_back(word);
    while (batch.targets.size() % kTargetCount != 0) {
      if (const std::int32_t negative = negative_distribution_(random); negative != word)
        batch.targets.push_back(negative);
    }
  }
}

}  // namespace word2vec
