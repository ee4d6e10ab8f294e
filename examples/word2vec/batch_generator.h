#pragma once

#include <boost/random/discrete_distribution.hpp>
#include <boost/random/taus88.hpp>
#include <cstdint>
#include <span>
#include <vector>

#include "corpus.h"
#include "skip_gram.h"

namespace word2vec {

struct Batch {
  std::vector<std::int32_t> words;
  std::vector<Window> windows;        ///< One centered on each word.
  std::vector<std::int32_t> targets;  ///< kTargetCount per word: the word, then its negatives.
};

/// Distributes the text across the workers in short segments, which are shuffled in each epoch. A
/// batch depends only on the seed, the step and the worker index.
class BatchGenerator {
 public:
  BatchGenerator(const Corpus& corpus, std::uint64_t seed, int worker_index, int worker_count);

  std::int64_t get_steps_per_epoch() const { return steps_per_epoch_; }
  /// An upper bound on the size of `Batch::words`.
  std::int64_t get_max_word_count() const { return segments_per_batch_ * kWordsPerSegment; }

  /// `step` starts at 0 and continues across epochs.
  void generate_batch(std::int64_t step, Batch& batch);

 private:
  static constexpr std::int64_t kWordsPerSegment = 256;

  using RandomEngine = boost::random::taus88;

  RandomEngine make_random_engine(std::int64_t epoch, std::int64_t stream_index) const;
  void append_segment(std::span<const std::int32_t> text, RandomEngine& random, Batch& batch) const;

  std::span<const std::int32_t> text_;
  std::uint64_t seed_;
  int worker_index_;
  int worker_count_;
  std::vector<std::uint32_t> keep_thresholds_;  // A word is kept if a draw is at most this.
  boost::random::discrete_distribution<std::int32_t, float> negative_distribution_;
  std::int64_t segments_per_batch_ = 0;
  std::int64_t steps_per_epoch_ = 0;
  std::vector<std::int64_t> segment_order_;
  std::int64_t shuffled_epoch_ = -1;
};

}  // namespace word2vec
